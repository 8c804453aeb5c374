"""All that the gateway knows of a control. `partywall.controls.registry` lists the controls.

A backend has one instance of each control that applies to it. Each in turn may refuse a request, change what is sent
for it, and replace or wrap its `Schedule`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from prometheus_client.metrics_core import Metric

from partywall.controls.core.demand import Demand
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.canary import Sender
from partywall.gateway.backend.health import Finding
from partywall.gateway.backend.ticket import Answer, Resume, Ticket
from partywall.gateway.ledger.ledger import Ledger
from partywall.gateway.refusal import Refusal, invalid
from partywall.gateway.release.interface import Schedule
from partywall.gateway.release.timer import DeadlineTimer
from partywall.gateway.store.interface import Store
from partywall.gateway.store.leases import Leases
from partywall.net.response import Transport
from partywall.policy.plan import BackendPlan, TenantPlan
from partywall.wire.dialect import Dialect
from partywall.wire.shape import Json


@dataclass(frozen=True)
class Services:
    """What the process gives its controls."""

    epoch: float
    timer: DeadlineTimer
    leases: Leases
    ledger: Ledger
    store: Store
    connect_control: Callable[[BackendPlan, int], Transport]
    lasting: dict[str, tuple[Any, asyncio.Task[None]]] = field(default_factory=dict)
    """What outlives a backend that a reload replaces, each with its task."""
    in_use: WeakValueDictionary[str, Any] = field(default_factory=WeakValueDictionary)
    """What an engine's old backend and its new one share, for as long as either uses it."""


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
    has_bulk: bool
    secret: bytes
    demand: Demand
    schedule: Schedule
    salt: str | None = None
    rank: int | None = None
    resume: Resume | None = None
    is_public: bool = True

    def refuse(self, features: tuple[str, ...], problem: str) -> None:
        for name in features:
            if name in self.features:
                raise invalid(self.features[name], problem)


class Control:
    def __init__(self, backend: Backend, services: Services) -> None:
        self.backend, self.services = backend, services

    @staticmethod
    def applies_to(plan: BackendPlan) -> bool:
        """Raises a `UserError` if it should, and cannot."""
        return True

    def refusal(self, tenant: TenantPlan) -> Refusal | None:
        """Why the tenant must use another backend for now."""
        return None

    def admit(self, admission: Admission) -> None:
        """May raise a `Refusal`."""

    async def keep(self) -> None:
        """Runs for as long as the backend does."""

    async def take_policy(self, plan: BackendPlan) -> None:
        """Before a reload takes over. Raises a `UserError` if it cannot."""

    def follow(self, plan: BackendPlan) -> None:
        """After a reload, with the plan that is in force: the new one, or the old one if the reload failed."""

    async def settle(self) -> None:
        """Returns when the backend's routes can be checked."""

    async def check(self, sender: Sender, opening: bool) -> Finding:
        """Of one model on one route. `opening`: it gets no traffic unless it passes."""
        return Finding.PASSED

    def canary_fetcher(self) -> Callable[[Ticket], Awaitable[Answer]] | None:
        return None

    def status(self) -> dict[str, object]:
        """For `partywall status`."""
        return {}

    @staticmethod
    def metrics(controls: list[Any]) -> Iterator[Metric]:
        """Of all the instances of this control."""
        return iter(())
