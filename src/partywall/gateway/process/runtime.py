"""The running gateway's state, and the swap from one policy to the next."""

import asyncio
import contextlib
import hmac
import os
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from partywall.errors import UserError
from partywall.gateway.background import spawn
from partywall.gateway.engine.backend import Backend, Connect, engine_id
from partywall.gateway.engine.gate import WindowGate
from partywall.gateway.engine.supervisor import Supervisor
from partywall.gateway.environment import secret_from
from partywall.gateway.ledger.account import Account
from partywall.gateway.ledger.meter import Ledger, Meter
from partywall.gateway.ledger.store_health import StoreHealth
from partywall.gateway.ledger.terms import allowance_account
from partywall.gateway.release.lateness import Lateness
from partywall.gateway.release.timer import DeadlineTimer
from partywall.gateway.request.identity import Identifier
from partywall.gateway.request.tenant import Tenant, TenantState
from partywall.gateway.store.interface import Store, StoreError
from partywall.isolation.calendar import Calendar
from partywall.isolation.prices import millibits, overrun_bits
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.exchange import JSON, Exchange
from partywall.policy.plan import BackendPlan, Plan

SECRET_VARIABLE = "PARTYWALL_SECRET"
_SHORTEST_SECRET = 16
_SKEW_SECONDS = 2.0
_SKEW_SHARE_OF_GUARD = 0.1
_RELOAD_CHECK_SECONDS = 120


@dataclass
class Config:
    """Everything that follows from one policy. Requests keep the one they started with."""

    plan: Plan
    identifier: Identifier
    backends: dict[str, Backend]
    supervisors: dict[str, Supervisor]
    tenants: dict[str, Tenant] = field(default_factory=dict)
    tasks: list[asyncio.Task[None]] = field(default_factory=list)

    def retire(self) -> None:
        for task in self.tasks:
            task.cancel()
        for backend in self.backends.values():
            backend.transport.close()


def network(plan: Plan) -> Connect:
    def connect(backend: BackendPlan) -> Client:
        ca_file = backend.config.ca_file
        return Client(Address.parse(backend.config.url), plan.folder / ca_file if ca_file else None)

    return connect


def _windows(plan: Plan) -> dict[str, object]:
    return {
        engine_id(backend): (backend.name, backend.turns, backend.guard) for backend in plan.backends if backend.turns
    }


def _handed_over(old: Plan, new: Plan) -> str | None:
    """A backend that loses a tenant, and whose remaining ones could then read its whole cache."""
    earlier = {engine_id(backend): {member.name for member in backend.members} for backend in old.backends}
    for backend in new.backends:
        covered = backend.partitioned or backend.abilities.partitioned_routes == backend.routes
        if not covered and earlier.get(engine_id(backend), set()) - {member.name for member in backend.members}:
            return backend.name
    return None


class Runtime:
    def __init__(
        self,
        store: Store,
        *,
        connect: Callable[[Plan], Connect] = network,
        epoch: float | None = None,
        rng_for: Callable[[str], random.Random] | None = None,
    ) -> None:
        """The keyword arguments put a seeded, in-process world in place of the real one."""
        self._store, self._connect = store, connect
        self._epoch = time.time() - now() if epoch is None else epoch
        system = random.SystemRandom()
        self._rng_for = rng_for or (lambda _: system)
        self._ledger = Ledger(store, self.clock)
        self._states: dict[str, TenantState] = {}
        self._gates: dict[str, WindowGate] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._configs: list[Config] = []
        self.leases = store.leases()
        self.timer = DeadlineTimer()
        self.lateness = Lateness()
        self.anonymous: Counter[str] = Counter()
        self.draining = False

    def clock(self) -> float:
        """The time of day. It never steps, whatever is done to the system's clock."""
        return self._epoch + now()

    async def start(self, plan: Plan) -> None:
        await self._store.open(serving=True)
        if SECRET_VARIABLE in os.environ:
            self.secret = secret_from(SECRET_VARIABLE, "salts", _SHORTEST_SECRET).encode()
        else:
            self.secret = await self._store.secret()
        fingerprint = hmac.digest(self.secret, repr(sorted(_windows(plan).items())).encode(), "sha256").hex()[:32]
        skew = min([_SKEW_SECONDS, *(b.guard * _SKEW_SHARE_OF_GUARD for b in plan.backends if b.turns)])
        self.health = StoreHealth(self._store, self._ledger, self.clock, fingerprint, skew)
        await self.health.check()
        self._tasks.append(spawn(self.health.watch()))
        self._install(await self._prepare(plan, None))

    async def reload(self, plan: Plan) -> None:
        """Raises, and keeps the old policy, if the new one cannot take over."""
        old = self.config
        if _windows(plan) != _windows(old.plan):
            raise UserError("the windows differ, and two calendars cannot share an engine; restart instead")
        if (plan.policy.store, plan.policy.tls is None) != (old.plan.policy.store, old.plan.policy.tls is None):
            raise UserError("the store, and whether TLS is on, change only with a restart")
        if name := _handed_over(old.plan, plan):
            raise UserError(f"{name} holds a former tenant's prompts outside any partition; restart it and the gateway")
        new = await self._prepare(plan, old)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELOAD_CHECK_SECONDS):
                for backend in new.backends.values():
                    await backend.checked.wait()
        self._install(new)
        old.retire()
        self._configs.remove(old)

    async def close(self) -> None:
        for config in self._configs:
            config.retire()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, *(t for c in self._configs for t in c.tasks), return_exceptions=True)
        self.timer.close()
        await self._ledger.close()
        with contextlib.suppress(StoreError):
            await self._store.close()

    @property
    def unready(self) -> str | None:
        backends = self.config.backends.values()
        if self.draining or not self.health.healthy:
            return "draining" if self.draining else "the store is unavailable"
        if not all(backend.checked.is_set() for backend in backends):
            return "the backends are being checked"
        usable = any(backend.refusal(route) is None for backend in backends for route in backend.open_routes)
        return None if usable else "no backend is usable; the log says why"

    def answer_probe(self, exchange: Exchange) -> bool:
        if exchange.path not in ("/health", "/ready") or exchange.method not in ("GET", "HEAD"):
            return False
        problem = self.unready if exchange.path == "/ready" else None
        body = f'{{"status":"not ready","reason":"{problem}"}}' if problem else '{"status":"ok"}'
        exchange.outlet.respond(503 if problem else 200, JSON, body.encode())
        return True

    async def _prepare(self, plan: Plan, old: Config | None) -> Config:
        identifier, connect = Identifier(plan), self._connect(plan)
        if identifier.tokens:
            await identifier.tokens.refresh()
        backends = {each.name: Backend(each, connect(each), self.leases, self._gate(each)) for each in plan.backends}
        config = Config(plan, identifier, backends, {name: Supervisor(each) for name, each in backends.items()})
        for name, supervisor in config.supervisors.items():
            if old and name in old.supervisors:
                supervisor.inherit(old.supervisors[name])
            config.tasks.append(spawn(supervisor.watch()))
        if identifier.tokens:
            config.tasks.append(spawn(identifier.tokens.keep_fresh()))
        self._configs.append(config)
        return config

    def _install(self, config: Config) -> None:
        for name, tenant in config.plan.tenants.items():
            state = self._states.get(name) or self._states.setdefault(name, TenantState(self._rng_for(name)))
            config.tenants[name] = Tenant(tenant, state, Meter(self._ledger, tenant), config.backends)
        for backend in config.backends.values():
            if backend.gate:
                backend.gate.allowance, backend.gate.price = self._allowance(backend.plan)
        self.config = config

    def _gate(self, backend: BackendPlan) -> WindowGate | None:
        if backend.turns and backend.name not in self._gates:
            calendar = Calendar(backend.turns, backend.guard, self._epoch)
            self._gates[backend.name] = gate = WindowGate(
                backend.name, calendar, self.leases, *self._allowance(backend)
            )
            self._tasks.append(spawn(gate.keep()))
        return self._gates[backend.name] if backend.turns else None

    def _allowance(self, backend: BackendPlan) -> tuple[Account, int]:
        terms = allowance_account(backend)
        return self._ledger.account(terms), millibits(overrun_bits(backend.turns, terms.period))
