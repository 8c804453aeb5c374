"""All that the gateway knows of a control. `partywall.controls.registry` lists the controls.

An engine has one instance of each control that applies to it, from one policy to the next. Each in turn may refuse a
request, change what is sent for it, and replace or wrap its `Schedule`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from partywall.controls.core.demand import Demand
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.engine import Connect, Engine
from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.ticket import Answer, Fetch, Ticket
from partywall.gateway.metric import Metric
from partywall.gateway.offload import Offloader
from partywall.gateway.quota.ledger import Ledger
from partywall.gateway.refusal import Refusal, invalid
from partywall.gateway.release.interface import Schedule
from partywall.gateway.release.timer import DeadlineTimer
from partywall.gateway.store.interface import Store
from partywall.gateway.store.leases import Leases
from partywall.policy.plan import BackendPlan, TenantPlan
from partywall.wire.dialect import Dialect
from partywall.wire.media import Medium
from partywall.wire.shape import Json


@dataclass(frozen=True)
class Services:
    """What the process gives its engines and their controls."""

    controls: Sequence[type["Control"]]
    epoch: float
    """With the loop's time, this gives a time of day that never steps, whatever is done to the system's clock."""
    timer: DeadlineTimer
    leases: Leases
    ledger: Ledger
    store: Store
    connect: Connect
    offloader: Offloader


@dataclass(slots=True)
class Admission:
    """A request on its way to a ticket."""

    tenant: TenantPlan
    user: str
    flagged: bool
    """Its client has asked, by a header, that it be treated as sensitive."""
    dialect: Dialect
    request: Json
    features: dict[str, str]
    """With a field that uses each."""
    media: list[Medium]
    has_bulk: bool
    secret: bytes
    demand: Demand
    schedule: Schedule
    is_public: bool
    salt: str | None = None
    rank: int | None = None
    fetch: Fetch | None = None

    def refuse(self, features: tuple[str, ...], problem: str) -> None:
        for name in features:
            if name in self.features:
                raise invalid(self.features[name], problem)


class Control:
    def __init__(self, engine: Engine, services: Services) -> None:
        self.engine, self.services = engine, services

    @staticmethod
    def applies_to(plan: BackendPlan) -> bool:
        """Raises a `UserError` if it should, and cannot."""
        return True

    def refusal(self, tenant: TenantPlan | None) -> Refusal | None:
        """Why this tenant, or every tenant, must use another engine for now."""

    def longest_request(self, tenant: TenantPlan) -> int | None:
        """In tokens, if this control gives the tenant less than the model's context."""

    def admit(self, admission: Admission) -> None:
        """May raise a `Refusal`."""

    async def run(self) -> None:
        """Runs for as long as the engine is in use."""

    def follow(self, plan: BackendPlan, is_in_force: bool) -> bool:
        """Returns whether it is ready for this plan. For one that is not in force yet, it may raise a `UserError`."""
        return True

    async def check(self, sender: Sender, opening: bool) -> Finding:
        """Checks one model on one route. `opening` asks for the thorough check that a route needs to open."""
        return Finding.PASSED

    async def fetch_own(self, ticket: Ticket) -> Answer | None:
        """Runs one of the gateway's own requests, if this control has a say in when it runs."""

    def report(self, status: dict[str, object]) -> Iterator[Metric]:
        """Gives its metrics, and adds to `status` what `partywall status` shows of it."""
        return iter(())
