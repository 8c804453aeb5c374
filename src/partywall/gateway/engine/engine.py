"""The engine at one address: what it serves, and which of its routes may get traffic. It outlives policies."""

import asyncio
from collections.abc import Callable

from partywall.gateway.engine.adapters import ADAPTERS
from partywall.gateway.engine.adapters.adapter import SPECULATION, Facts
from partywall.gateway.engine.health import TRANSITIONS, CheckSize, Event, Finding, Health
from partywall.gateway.environment import secret_from
from partywall.gateway.events import warn
from partywall.gateway.offload import Offloader
from partywall.gateway.refusal import Refusal, engine_down, unavailable, unreachable
from partywall.gateway.store.leases import Leases
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import ConnectError, Transport
from partywall.policy.changes import check_terms, keeps_health
from partywall.policy.plan import BackendPlan, TenantPlan
from partywall.policy.schema import MOST_REPLICAS
from partywall.wire.routes import MODEL_ROUTES

Connect = Callable[[BackendPlan, Address], Transport]


def network(plan: BackendPlan, address: Address) -> Client:
    return Client(address, plan.folder / plan.config.ca_file if plan.config.ca_file else None)


def credentials(plan: BackendPlan) -> dict[str, str]:
    key = plan.config.api_key and secret_from(plan.config.api_key, f"the backend {plan.name}", folder=plan.folder)
    return {"authorization": f"Bearer {key}"} if key else {}


class Engine:
    def __init__(self, plan: BackendPlan, transport: Transport, leases: Leases, offloader: Offloader) -> None:
        self.leases, self.offloader, self.pool = leases, offloader, f"engine:{plan.engine_id}"
        self.health: dict[str, Health] = dict.fromkeys(MODEL_ROUTES, "unchecked")
        self.leaks: dict[str, CheckSize] = {}
        """This maps each route that leaked to the largest check that found a leak, until the route opens again."""
        self.on_leak: Callable[[str], None] = lambda route: None
        """This is called when a route enters `leaks`, and when it leaves."""
        self.unserved: set[tuple[str, str]] = set()
        """The engine rejected the canaries of these (route, model) pairs, and they have not passed since."""
        self.passed: dict[str, tuple[float, object]] = {}
        """This maps each route to the time of its last pass, and to the `check_terms` that held then."""
        self.models = dict(plan.declared_models)
        self.first_model = ""
        """This is the engine's name for its first model. It is empty until the engine's ranks are known."""
        self.context_tokens: dict[str, int] = {}
        self.facts, self.ranks, self.total_slots = Facts(), 1, 0
        self.reachable, self.is_working, self.heard_at = True, True, now()
        self.failed_for: set[str] = set()
        """A request of each of these tenants just failed. The tenant may be at fault, so the prober tries its own."""
        self.failures = asyncio.Queue[TenantPlan]()
        self.generation = 0
        """This rises whenever earlier checks become outdated. A pass that began in an earlier generation is ignored."""
        self.checked = asyncio.Event()
        self.problem: str | None = None
        self._take(plan, transport)

    def adopt(self, plan: BackendPlan, transport: Transport) -> None:
        """Serve under a new policy. Routes stay open if what their canaries showed still holds."""
        earlier, was_misfit = self.plan, self.misfit()
        self.transport.close()
        self._take(plan, transport)
        self.offer(plan.declared_models or self.models)
        if not keeps_health(earlier, plan):
            self.forget("its settings have changed, and it is being checked again")
        elif self.first_model and (problem := self.misfit()):
            self.close_all(problem)
        elif check_terms(earlier) != check_terms(plan) or was_misfit != self.misfit():
            self.generation += 1

    def forget(self, cause: str | None) -> None:
        """Forget all but the engine's leaks, since another engine may now be at this address."""
        self.facts, self.ranks, self.first_model, self.is_working = Facts(), self.config.ranks or 1, "", True
        self.failed_for.clear()
        self.checked.clear()
        self.close_all(cause)

    def _take(self, plan: BackendPlan, transport: Transport) -> None:
        self.plan, self.name, self.config, self.transport = plan, plan.name, plan.config, transport
        self.adapter, self.headers = ADAPTERS[plan.config.engine](plan.config), credentials(plan)
        self.ranks = plan.config.ranks or self.ranks
        self.model_routes = [route for route in plan.routes if route in MODEL_ROUTES]
        self._find_open_routes()

    def offer(self, models: dict[str, str]) -> None:
        """Offer those of these models that have been checked, under whatever name."""
        self.models = {name: model for name, model in models.items() if model in self.models.values()}

    def misfit(self) -> str | None:
        """Returns how the engine's facts contradict the policy, or None if they do not."""
        facts, declared = self.facts, self.config
        if facts.trouble_with_seeds and self.plan.hides_load:
            return facts.trouble_with_seeds
        if declared.plugin and not facts.has_plugin:
            return "it is declared `plugin: true`, but its /metrics do not show this release of Partywall's plug-in"
        if SPECULATION.index(facts.speculation or "none") > SPECULATION.index(declared.speculation):
            return f"it is declared `speculation: {declared.speculation}`, but shows {facts.speculation}"
        if self.pins_slots and (facts.slots or 0) < (declared.slots or 1):
            advice = "check `engine` and `slots`. Router mode must be dedicated"
            return f"its /props shows {facts.slots or 'no'} slots; {advice}"
        return self.plan.shortage(self.total_slots) if self.pins_slots else None

    @property
    def takes_seeds(self) -> bool:
        return self.plan.adds_seeds and not self.facts.trouble_with_seeds

    @property
    def pins_slots(self) -> bool:
        """In llama.cpp's router mode each model has its own slots, so with one partition the engine may pick them."""
        plan = self.plan
        return plan.abilities.partition == "slot" and bool(self.facts.slots or plan.partitioned or not plan.dedicated)

    @property
    def check_size(self) -> CheckSize:
        replicas = max(self.config.replicas, min(self.facts.workers, MOST_REPLICAS))
        return CheckSize(self.config.canary_kb, replicas).covering(*self.leaks.values())

    @property
    def check_terms(self) -> object:
        """When these terms change, each route has a thorough check again."""
        return check_terms(self.plan), self.facts.workers > 1

    def engine_model(self, name: str | None) -> str | None:
        if name is None:
            return next(iter(self.models.values()), None)
        return self.models.get(name) or self.models.get(f"{name}:latest")

    def is_checking(self, route: str, name: str | None) -> bool:
        model = self.plan.declared_models.get(name or "")
        return bool(model) and (route, model) not in self.unserved

    @property
    def takes_any_model(self) -> bool:
        """A llama.cpp server with one model accepts any model name, so the gateway does too for its clients' sake."""
        return self.config.engine == "llama.cpp" and not self.config.models and len(self.models) == 1

    def slots_for(self, tenant: TenantPlan) -> range | None:
        return self.plan.allot_slots(self.total_slots)[tenant.name] if self.pins_slots else self.plan.places(tenant)

    def refusal(self, route: str, model: str = "") -> Refusal | None:
        """Returns None if the route may get traffic now."""
        if route in self.open_routes and self.reachable and self.is_working:
            if (route, model) in self.unserved:
                return Refusal(404, "route_not_served", "the engine does not serve this model on this route", "model")
            return None
        if route not in self.plan.routes:
            return Refusal(400, "route_not_partitioned", self.plan.why_not(route))
        if not (self.reachable and self.is_working):
            return engine_down() if self.reachable else unreachable()
        health = self.health.get(route, "unchecked")
        if health == "not_served":
            return Refusal(404, "route_not_served", Finding.NOT_SERVED.value)
        verb = "has not passed" if health in ("unchecked", "unproved") else "failed"
        return unavailable("backend_not_verified", f"the engine {verb} its isolation check")

    def note_failure(self, name: str) -> None:
        for tenant in self.plan.members if self.plan.probes_on_failure else ():
            if tenant.name == name and name not in self.failed_for:
                self.failed_for.add(name)
                self.failures.put_nowait(tenant)

    def is_suspect_for(self, tenant: TenantPlan) -> bool:
        """A tenant's failures move only its own requests, until a request of the prober's fails too."""
        return tenant.name in self.failed_for

    def record(self, route: str, event: Event, size: CheckSize | None = None) -> None:
        """Apply a check's result. `size` is the check's size when it began, since a reload may have changed it."""
        # With no partition nothing is checked, so an earlier leak neither closes the route nor is cleared.
        is_moot = route in self.leaks and not self.plan.partitioned
        health = self.health[route] = TRANSITIONS["unchecked" if is_moot else self.health[route]][event]
        if event == "pass":
            self.passed[route], self.problem = (now(), self.check_terms), None
        if event == "leak":
            self.leaks[route] = self.check_size.covering(size or self.check_size)
            self.on_leak(route)
        elif health == "open" and route in self.leaks and not is_moot:
            del self.leaks[route]
            self.on_leak(route)
        self._find_open_routes()

    def inherit_leak(self, route: str, found_by: CheckSize) -> None:
        """Record a leak that was found under another address of this engine."""
        self.leaks[route] = found_by.covering(self.check_size)
        if self.plan.partitioned and self.health[route] != "leaked":
            self.health[route] = "leaked"
            self.generation += 1
            self._find_open_routes()

    def close_all(self, problem: str | None) -> None:
        """Close every route until it has passed a check again."""
        if problem and problem != self.problem:
            warn("backend_closed", backend=self.name, cause=problem)
        self.problem, self.open_routes = problem, set[str]()
        self.generation += 1
        self.health = {route: "leaked" if route in self.leaks else "unchecked" for route in MODEL_ROUTES}

    def lost_contact(self, error: ConnectError) -> None:
        self.reachable &= error.local
        if error.refused:
            self.close_all(str(error))  # Its process is gone, and the next may have other flags.

    def _find_open_routes(self) -> None:
        opened = {route for route in self.model_routes if self.health[route] == "open"}
        # Tokenising uses no cache, so it has no check of its own.
        self.open_routes = opened and opened | set(self.plan.routes).difference(MODEL_ROUTES)
