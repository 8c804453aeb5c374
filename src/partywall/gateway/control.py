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
    """The process gives these to its engines and their controls."""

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
    """The controls read and change this view of a request before its ticket is made."""

    tenant: TenantPlan
    user: str
    flagged: bool
    """This is true if the client has asked, by a header, that the request be treated as sensitive."""
    dialect: Dialect
    request: Json
    features: dict[str, str]
    """This maps each feature that the request uses to a field that uses it."""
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
        """Returns whether the backend needs this control. Raises a `UserError` if it does, and cannot have it."""
        return True

    def refusal(self, tenant: TenantPlan | None) -> Refusal | None:
        """Returns why this tenant (every tenant, for None) must use another engine for now, or None if it need not."""

    def longest_request(self, tenant: TenantPlan) -> int | None:
        """Returns the tenant's longest request in tokens, or None if this control allows the model's whole context."""

    def admit(self, admission: Admission) -> None:
        """Adjust the admission, or raise a `Refusal`."""

    async def run(self) -> None:
        """Do the control's background work, for as long as the engine is in use."""

    def follow(self, plan: BackendPlan, is_in_force: bool) -> bool:
        """Returns whether the control is ready for this plan. A plan not yet in force may raise a `UserError`."""
        return True

    async def check(self, sender: Sender, opening: bool) -> Finding:
        """Checks one model on one route. `opening` asks for the thorough check that a route needs to open."""
        return Finding.PASSED

    async def fetch_own(self, ticket: Ticket) -> Answer | None:
        """Runs one of the gateway's own requests, or returns None if this control has no say in when it runs."""

    def report(self, status: dict[str, object]) -> Iterator[Metric]:
        """Yield the control's metrics, and add to `status` what `partywall status` shows of it."""
        return iter(())
