"""The running gateway, and the swap from one policy to the next.

Invariant: a valid policy's keys take over at once, whatever becomes of the rest of it.
"""

import asyncio
import contextlib
import hmac
import os
import random
import time
from collections.abc import Callable, Collection

from partywall.controls.shares.connection import ConnectControl, control_over_network
from partywall.controls.shares.core.messages import SECRET_VARIABLE, SHORTEST_SECRET
from partywall.controls.shares.core.table import POOL
from partywall.errors import UserError
from partywall.gateway.backend.backend import Backend, Connect, network
from partywall.gateway.background import cancel_all, spawn
from partywall.gateway.control import Services
from partywall.gateway.environment import secret_from
from partywall.gateway.events import note, warn
from partywall.gateway.identity.identifier import Identifier
from partywall.gateway.ledger.ledger import Ledger
from partywall.gateway.ledger.meter import Meter
from partywall.gateway.ledger.store_health import StoreHealth
from partywall.gateway.offload import ChildProcess, Offloader
from partywall.gateway.process.backends import Backends
from partywall.gateway.process.discovery import LookUp, addresses_of, in_dns
from partywall.gateway.process.slices import in_slices
from partywall.gateway.release.timer import DeadlineTimer
from partywall.gateway.request.context import Context
from partywall.gateway.request.lanes import Lanes
from partywall.gateway.request.memory import CommonPool
from partywall.gateway.request.tenant import Tenant, TenantState
from partywall.gateway.store.choice import is_shared
from partywall.gateway.store.interface import Store, StoreError
from partywall.net.clock import now
from partywall.net.exchange import JSON, Exchange
from partywall.policy.changes import masking_terms, restart_reasons
from partywall.policy.plan import Plan, TenantPlan
from partywall.policy.replicas import hosts_to_discover, with_replicas
from partywall.policy.resolve import PolicyProblems

_SKEW_SECONDS = 2.0
_SKEW_SHARE_OF_GUARD = 0.1
_RELOAD_CHECK_SECONDS = 120
_DISCOVERY_SECONDS = 2.0
_MB = 1 << 20
_BEING_CHECKED = "the backends are being checked"


def _is_usable(backend: Backend) -> bool:
    return backend.checked.is_set() and any(backend.refusal(route) is None for route in backend.open_routes)


def _is_awaited(backends: Collection[Backend]) -> bool:
    """None is usable, and one may yet be."""
    return not any(map(_is_usable, backends)) and not all(backend.checked.is_set() for backend in backends)


class Runtime:
    def __init__(
        self,
        store: Store,
        *,
        connect: Callable[[Plan], Connect] = network,
        connect_control: ConnectControl = control_over_network,
        epoch: float | None = None,
        rng_for: Callable[[str], random.Random] | None = None,
        offloader: Offloader | None = None,
        look_up: LookUp = in_dns,
    ) -> None:
        """The keyword arguments put a seeded, in-process world in place of the real one."""
        self._store, self._look_up = store, look_up
        self._addresses: dict[str, frozenset[str]] = {}
        self._epoch = time.time() - now() if epoch is None else epoch
        system = random.SystemRandom()
        self._rng_for = rng_for or (lambda _: system)
        self._offloader = offloader or ChildProcess()
        self._ledger = Ledger(store, self._clock)
        self._timer = DeadlineTimer()
        self._pools = CommonPool(), CommonPool()
        self._states: dict[str, TenantState] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.leases = store.leases()
        services = Services(self._epoch, self._timer, self.leases, self._ledger, store, connect_control)
        self.backends = Backends(connect, self._offloader, services)
        self.draining = False
        self.reload_failed = False
        self.failed_reloads = 0

    def _clock(self) -> float:
        return self._epoch + now()

    async def start(self, plan: Plan) -> None:
        identifier = Identifier(plan)
        plan.work_out()
        await self._store.open(serving=True)
        if SECRET_VARIABLE in os.environ:
            secret = secret_from(SECRET_VARIABLE, "salts", SHORTEST_SECRET).encode()
        else:
            secret = await self._store.secret()
        fingerprint = hmac.digest(secret, repr(masking_terms(plan)).encode(), "sha256").hex()[:32]
        skew = min([_SKEW_SECONDS, *(b.guard * _SKEW_SHARE_OF_GUARD for b in plan.backends if b.turns)])
        health = StoreHealth(self._store, self._ledger, self._clock, fingerprint, skew)
        await health.check()
        self._tasks["store"] = spawn(health.watch())
        self._tasks["credit"] = spawn(self._ledger.keep_reporting())
        lanes = Lanes(self.leases, self._epoch)
        self.context = Context(
            secret, self._epoch, lanes, self._timer, self._offloader, health, self._rng_for, plan, {}, identifier
        )
        await self._finish_identifier(identifier)
        self._addresses = await addresses_of(plan, {}, self._look_up)
        expanded = with_replicas(plan, self._addresses)
        self.backends.leaks.learn(self._addresses)
        with self.backends.prepared_for(expanded) as prepared:
            await self._install(expanded, prepared)
        self._starting_until = now() + _RELOAD_CHECK_SECONDS
        self._follow_replicas_of(plan)

    def take_keys(self, identifier: Identifier) -> None:
        self.context.identifier = identifier
        self._reconsider_requests()

    async def reload(self, plan: Plan) -> None:
        """After `take_keys`. Raises, and keeps the rest of the old policy, if the new one cannot take over."""
        await self._finish_identifier(self.context.identifier)
        deadline = now() + _RELOAD_CHECK_SECONDS
        try:
            addresses = await self._check_backends_of(plan, deadline)
            in_force = self.declared
            try:
                await cancel_all([self._tasks["discovery"]])
                await self._take_over(plan, addresses, patience=deadline - now())
                in_force = plan
            finally:
                self._follow_replicas_of(in_force)
        finally:
            self.backends.start_next(None)

    async def _check_backends_of(self, plan: Plan, deadline: float) -> dict[str, frozenset[str]]:
        """The new and changed ones, while the old policy serves and follows its replicas. Returns their addresses."""
        addresses = await addresses_of(plan, self._addresses, self._look_up)
        backends = self.backends.start_next(self._expanded(plan, addresses))
        while now() < deadline and not all(backend.checked.is_set() for backend in backends):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_DISCOVERY_SECONDS, deadline - now())):
                    for backend in backends:
                        await backend.checked.wait()
            if (latest := await addresses_of(plan, addresses | self._addresses, self._look_up)) != addresses:
                addresses, backends = latest, self.backends.start_next(self._expanded(plan, latest))
        return addresses

    def _follow_replicas_of(self, plan: Plan) -> None:
        self.declared = plan
        """The policy as it is written, in which a backend may stand for several replicas."""
        self._tasks["discovery"] = spawn(self._follow_replicas(plan))

    async def _follow_replicas(self, plan: Plan) -> None:
        while hosts_to_discover(plan):
            await asyncio.sleep(_DISCOVERY_SECONDS)
            if (addresses := await addresses_of(plan, self._addresses, self._look_up)) != self._addresses:
                staying = {host: each & self._addresses[host] for host, each in addresses.items()}
                # An address that has left must go even if a new one is refused.
                if not await self._take_addresses(plan, addresses) and staying != self._addresses:
                    await self._take_addresses(plan, staying)

    async def _take_addresses(self, plan: Plan, addresses: dict[str, frozenset[str]]) -> bool:
        try:
            # A new replica gets no traffic until it has passed, so the others need not wait for that.
            await self._take_over(plan, addresses, patience=0)
        except UserError as error:
            warn("discovery_failed", cause=str(error))
            return False
        note("replicas_changed", replicas=sorted(self.backends.current))
        return True

    def _expanded(self, declared: Plan, addresses: dict[str, frozenset[str]]) -> Plan:
        """With a backend for each replica. Raises a `UserError` if that cannot take over from the running plan."""
        try:
            plan = with_replicas(declared, addresses) if addresses else declared
        except PolicyProblems as error:
            raise UserError(error.problems[0][1]) from None
        for reason in restart_reasons(self.context.plan, plan, is_shared(self.context.plan)):
            raise UserError(reason)
        self.backends.leaks.learn(addresses)
        return plan

    async def _take_over(self, declared: Plan, addresses: dict[str, frozenset[str]], patience: float) -> None:
        plan = self._expanded(declared, addresses)
        with self.backends.prepared_for(plan) as prepared:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self.backends.take_policy(plan, prepared)
            await self._install(plan, prepared)
            self._addresses = addresses

    async def close(self) -> None:
        await cancel_all(self._tasks.values())
        await self.backends.close()
        self._timer.close()
        self._offloader.close()
        await self._ledger.close()
        with contextlib.suppress(StoreError):
            await self._store.close()

    @property
    def unready(self) -> str | None:
        if self.draining:
            return "draining"
        if not self.context.store_health.healthy:
            return "the store is unavailable"
        backends = self.backends.current.values()
        # A quick backend must not draw traffic to a new gateway whose other tenants would be refused.
        if now() < self._starting_until and any(_is_awaited(each.backends) for each in self.context.tenants.values()):
            return _BEING_CHECKED
        if any(map(_is_usable, backends)):
            self._starting_until = 0.0
            return None
        return _BEING_CHECKED if _is_awaited(backends) else "no backend is usable; the log says why"

    def answer_probe(self, exchange: Exchange) -> None:
        problem = self.unready if exchange.path == "/ready" else None
        body = f'{{"status":"not ready","reason":"{problem}"}}' if problem else '{"status":"ok"}'
        exchange.outlet.respond(503 if problem else 200, JSON, body.encode())

    async def _finish_identifier(self, identifier: Identifier) -> None:
        if earlier := self._tasks.pop("jwt", None):
            earlier.cancel()
        if identifier.jwt:
            self._tasks["jwt"] = spawn(identifier.jwt.keep_fresh())
            await identifier.jwt.refresh()
        if identifier.problems:
            raise UserError(identifier.problems[0])

    async def _install(self, plan: Plan, backends: dict[str, Backend]) -> None:
        half = int(plan.policy.serving_isolation_policy.limits.total_in_flight_mb * _MB / 2)
        tenants = {}
        async for part in in_slices(plan.tenants.values()):
            for tenant in part:
                state = self._state(tenant, half // len(plan.tenants))
                tenants[tenant.name] = Tenant(tenant, state, Meter(self._ledger, tenant), backends)
        self.backends.install(plan, backends)
        for pool in self._pools:
            pool.limit = half
        self.context.plan, self.context.tenants = plan, tenants
        self._reconsider_requests()

    def _state(self, tenant: TenantPlan, even_share: int) -> TenantState:
        state = self._states.get(tenant.name) or self._states.setdefault(tenant.name, TenantState(*self._pools))
        limit = int(tenant.rules.limits.in_flight_mb * _MB)
        own = min(limit, even_share)
        if tenant.masked:
            own = limit = min(limit, max(own, 2 * tenant.lanes * tenant.max_bytes))
        elif tenant.follows_ticks and tenant.share != POOL:
            own = limit
        state.request_bytes.set_terms(own, limit)
        state.reply_bytes.set_terms(own, limit)
        return state

    def _reconsider_requests(self) -> None:
        for request in list(self.context.requests):
            request.reconsider()
