"""One engine as the gateway knows it: what it serves, and which of its routes may get traffic."""

import asyncio
import hashlib
from collections.abc import Callable
from functools import cached_property

from partywall.gateway.engine.adapters import ADAPTERS
from partywall.gateway.engine.gate import WindowGate
from partywall.gateway.environment import secret_from
from partywall.gateway.events import warn
from partywall.gateway.refusal import Refusal, allowance_spent, unavailable
from partywall.gateway.store.leases import Leases
from partywall.net.address import Address
from partywall.net.response import NetworkError, Transport
from partywall.policy.plan import BackendPlan, TenantPlan

Connect = Callable[[BackendPlan], Transport]
_INSPECT_SECONDS = 10.0


def engine_id(plan: BackendPlan) -> str:
    """Names the engine itself, so that renaming a backend changes nothing about its slots."""
    return hashlib.sha256(str(Address.parse(plan.config.url)).encode()).hexdigest()[:16]


class Backend:
    def __init__(self, plan: BackendPlan, transport: Transport, leases: Leases, gate: WindowGate | None) -> None:
        self.plan, self.transport, self.leases, self.gate = plan, transport, leases, gate
        self.name, self.config = plan.name, plan.config
        self.adapter = ADAPTERS[plan.config.engine](plan.config)
        self.pins_slots = plan.abilities.partition == "slot"
        self.pool = f"engine:{engine_id(plan)}"
        self.headers = {}
        if key := plan.config.api_key:
            self.headers["authorization"] = f"Bearer {secret_from(key.env, f'the backend {plan.name}')}"
        self.models: dict[str, str] = dict(self.declared_models)
        self.total_slots = 0
        self.slots: dict[str, range] = {}
        self.reachable = True
        self.open_routes: set[str] = set()
        self.closed_routes: dict[str, Refusal] = {}
        self.problem: str | None = None
        self.checked = asyncio.Event()

    @cached_property
    def declared_models(self) -> dict[str, str]:
        models = self.config.models or {}
        return models if isinstance(models, dict) else {name: name for name in models}

    def engine_model(self, name: str | None) -> str | None:
        if name is None:
            return next(iter(self.models.values()), None)
        return self.models.get(name) or self.models.get(f"{name}:latest")

    @property
    def takes_any_model(self) -> bool:
        """As llama.cpp itself does, so clients that were written against it keep working."""
        return self.pins_slots and not self.declared_models and len(self.models) == 1

    def slots_for(self, tenant: TenantPlan) -> range | None:
        if self.pins_slots:
            return self.slots[tenant.name]
        return range(self.plan.concurrency[tenant.turn]) if self.gate else None

    def refusal(self, route: str) -> Refusal | None:
        """None if the route may get traffic now."""
        if route in self.open_routes and not (self.gate and self.gate.exhausted):
            return None
        if route not in self.plan.routes:
            reason = f"{self.config.engine} cannot keep tenants' caches apart on the {route} route, so it is refused"
            return Refusal(400, "route_not_partitioned", reason)
        if not self.reachable:
            return Refusal(502, "engine_unreachable", "the engine cannot be reached")
        if self.gate and self.gate.exhausted:
            return allowance_spent()
        if closed := self.closed_routes.get(route):
            return Refusal(closed.status, closed.code, closed.message, headers=closed.headers)
        return unavailable("backend_not_verified", "the engine has not passed its isolation check")

    def close_all(self, problem: str, reachable: bool = True) -> None:
        if problem != self.problem:
            warn("backend_closed", backend=self.name, cause=problem)
        self.open_routes, self.closed_routes, self.problem, self.reachable = set(), {}, problem, reachable

    async def get(self, path: str) -> bytes | None:
        """None if the engine does not offer this page."""
        try:
            async with asyncio.timeout(_INSPECT_SECONDS):
                response = await self.transport.request("GET", path, self.headers, silence=_INSPECT_SECONDS)
                try:
                    body = await response.body()
                finally:
                    response.close()
        except TimeoutError:
            raise NetworkError(f"no answer for {path}") from None
        if path == "/v1/models" and response.status in (401, 403):
            raise NetworkError("it refuses the backend's api_key")
        if path == "/v1/models" and response.status >= 500:
            raise NetworkError(f"it answers HTTP {response.status}")
        return body if response.status == 200 else None
