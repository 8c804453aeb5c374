"""One engine as the gateway knows it: what it serves, and which of its routes may get traffic."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from partywall.gateway.backend.adapters import ADAPTERS
from partywall.gateway.backend.adapters.adapter import Facts
from partywall.gateway.backend.health import TRANSITIONS, Event, Finding, Standing, has_leaked
from partywall.gateway.backend.leaks import CheckSize
from partywall.gateway.environment import secret_from
from partywall.gateway.events import warn
from partywall.gateway.offload import Offloader
from partywall.gateway.refusal import Refusal, overruns_spent, unavailable, unreachable
from partywall.gateway.store.leases import Leases
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import ConnectError, NetworkError, Transport
from partywall.policy.plan import BackendPlan, Plan, TenantPlan
from partywall.wire.routes import MODEL_ROUTES

if TYPE_CHECKING:
    from partywall.controls.windows.gate import WindowGate
    from partywall.gateway.control import Control

Connect = Callable[[BackendPlan], Transport]
_INSPECT_SECONDS = 10.0
_ORDINARY = ""


class BusyError(NetworkError):
    """The engine is there, and asks for patience."""


def network(plan: Plan) -> Connect:
    def connect(backend: BackendPlan) -> Client:
        ca_file = backend.config.ca_file
        return Client(Address.parse(backend.config.url), plan.folder / ca_file if ca_file else None)

    return connect


def _party(tenant: TenantPlan) -> str:
    return tenant.name if tenant.sensitive else _ORDINARY


class Backend:
    def __init__(self, plan: BackendPlan, transport: Transport, leases: Leases, offloader: Offloader) -> None:
        self.plan, self.transport, self.leases, self.offloader = plan, transport, leases, offloader
        self.controls: list[Control] = []
        self.gate: WindowGate | None = None
        self.name, self.config = plan.name, plan.config
        self.adapter = ADAPTERS[plan.config.engine](plan.config)
        self.pins_slots = plan.abilities.partition == "slot"
        self.pool = f"engine:{plan.engine_id}"
        self.headers = {}
        if key := plan.config.api_key:
            self.headers["authorization"] = f"Bearer {secret_from(key.env, f'the backend {plan.name}')}"
        self.models: dict[str, str] = dict(self.declared_models)
        self.context_tokens: dict[str, int] = {}
        """By the engine's name for each model."""
        self.facts = Facts()
        self.total_slots = 0
        self.ranks = plan.config.ranks or 1
        self.standings: dict[str, Standing] = {route: "unchecked" for route in plan.routes if route in MODEL_ROUTES}
        self.open_routes: set[str] = set()
        self.address = Address.parse(plan.config.url)
        self.check_size = CheckSize(plan.config.canary_kb, plan.config.replicas)
        self.on_leak: Callable[[str, bool], None] = lambda route, leaks: None
        """Called when a route is found to leak, and when it has lived that down."""
        self.unserved: set[tuple[str, str]] = set()
        """Routes and the engine's models whose canaries were rejected, and have not passed since."""
        self.passed_at: dict[str, float] = {}
        self.reachable = True
        self.failed_for: dict[str, TenantPlan] = {}
        """By party, a tenant whose request has just failed. It may be at fault, so the gateway tries one of its own."""
        self.has_failed = asyncio.Event()
        self.is_working = True
        self.heard_at = now()
        self.restarts = 0
        """How often it may have been replaced. A check that began before the last time says nothing."""
        self.checked = asyncio.Event()
        self.first_model = ""
        """The engine's name for it, as soon as its ranks are known."""
        self._problem: str | None = None

    def adopt(self, plan: BackendPlan, transport: Transport) -> None:
        """Serve under a new plan for which this backend keeps its standing."""
        self.transport.close()
        self.plan, self.config, self.transport = plan, plan.config, transport

    def inherit_leak(self, route: str, found_by: CheckSize) -> None:
        """Another backend of this engine has found it."""
        self.check_size = self.check_size.covering(found_by)
        if self.plan.partitioned and self.standings.get(route, "leaked") != "leaked":
            self._move(route, "leak")
            self.restarts += 1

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
        return self.config.engine == "llama.cpp" and not self.declared_models and len(self.models) == 1

    def slots_for(self, tenant: TenantPlan) -> range | None:
        if self.pins_slots:
            return self.plan.allot_slots(self.total_slots)[tenant.name]
        return range(self.plan.concurrency[tenant.turn]) if self.gate else None

    def refusal(self, route: str, model: str = "") -> Refusal | None:
        """None if the route may get traffic now."""
        if route in self.open_routes and self.reachable and self.is_working and not (self.gate and self.gate.exhausted):
            if (route, model) in self.unserved:
                return Refusal(404, "route_not_served", "the engine does not serve this model on this route", "model")
            return None
        if route not in self.plan.routes and self.plan.has_shares:
            reason = f"a request on the {route} route cannot be kept to a share; serve it from another backend"
            return Refusal(400, "route_not_partitioned", reason)
        if route not in self.plan.routes:
            reason = f"{self.config.engine} cannot keep tenants' caches apart on the {route} route, so it is refused"
            return Refusal(400, "route_not_partitioned", reason)
        if not self.reachable:
            return unreachable()
        if not self.is_working:
            return unavailable("engine_unavailable", "the engine is not serving just now")
        if self.gate and self.gate.exhausted:
            return overruns_spent()
        standing = self.standings.get(route, "unchecked")
        if standing == "not_served":
            return Refusal(404, "route_not_served", Finding.NOT_SERVED.value)
        verb = "has not passed" if standing in ("unchecked", "unproved") else "failed"
        return unavailable("backend_not_verified", f"the engine {verb} its isolation check")

    def note_failure(self, tenant: str) -> None:
        # Where load is hidden, a tenant's failure must not start a request. Shares have a probe of their own.
        if not (self.plan.masked or self.plan.has_shares):
            self.failed_for |= {_party(member): member for member in self.plan.members if member.name == tenant}
            self.has_failed.set()

    def is_suspect_for(self, tenant: TenantPlan) -> bool:
        """A sensitive tenant's failures move only its own requests."""
        return _ORDINARY in self.failed_for or _party(tenant) in self.failed_for

    def record(self, route: str, event: Event) -> None:
        had_leaked = has_leaked(self.standings[route])
        self._move(route, event)
        if event == "leak" or (had_leaked and route in self.open_routes):
            self.on_leak(route, event == "leak")

    def _move(self, route: str, event: Event) -> None:
        self.standings[route] = TRANSITIONS[self.standings[route]][event]
        self.open_routes = {name for name, standing in self.standings.items() if standing == "open"}
        # Tokenising uses no cache, so it has no check of its own.
        if self.open_routes:
            self.open_routes.update(route for route in self.plan.routes if route not in MODEL_ROUTES)
        if event == "pass":
            self.passed_at[route], self._problem = now(), None

    def close_all(self, problem: str) -> None:
        """Until each route has passed again."""
        if problem != self._problem:
            warn("backend_closed", backend=self.name, cause=problem)
        self._problem = problem
        self.restarts += 1
        for route in self.standings:
            self.record(route, "restart")

    def lost_contact(self, error: ConnectError) -> None:
        if not error.local:
            self.reachable = False
        if error.refused:
            # Its process is gone, and the next may have other flags.
            self.close_all(str(error))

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
        status = response.status
        if status == 429:
            raise BusyError("it answers HTTP 429")
        if path == "/v1/models" and status in (401, 403):
            raise NetworkError("it refuses the backend's api_key")
        # A router can fail to list models that it serves, and a policy that declares them needs no list.
        if status in (502, 503, 504) or (path == "/v1/models" and status >= 500 and not self.declared_models):
            raise NetworkError(f"it answers HTTP {status}")
        return body if status == 200 else None
