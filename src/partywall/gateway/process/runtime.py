"""The running gateway: its store, its keys, its fleet and its tenants.

Invariant: a valid policy's keys take over at once, whatever becomes of the rest of it.
"""

import asyncio
import contextlib
import hmac
import os
import random
import time
from collections.abc import Callable, Collection, Sequence

from partywall.controls.core.plugin import SECRET_VARIABLE, SHORTEST_SECRET
from partywall.errors import UserError
from partywall.gateway.background import cancel_all, spawn
from partywall.gateway.control import Control, Services
from partywall.gateway.engine.engine import Connect, network
from partywall.gateway.environment import secret_from
from partywall.gateway.identity.identifier import Identifier
from partywall.gateway.offload import ChildProcesses, Offloader
from partywall.gateway.process import fleet
from partywall.gateway.process.discovery import LookUp, in_dns
from partywall.gateway.quota.ledger import Ledger
from partywall.gateway.quota.meter import Meter
from partywall.gateway.quota.store_health import StoreHealth
from partywall.gateway.release.timer import DeadlineTimer
from partywall.gateway.replica import Replica
from partywall.gateway.request.context import Context
from partywall.gateway.request.lanes import Lanes
from partywall.gateway.request.memory import CommonPool
from partywall.gateway.request.tenant import Tenant, TenantState
from partywall.gateway.store.interface import Store, StoreError
from partywall.net.clock import now
from partywall.net.exchange import JSON, Exchange
from partywall.policy.changes import masking_terms
from partywall.policy.plan import Plan

_SKEW_SECONDS, _SKEW_SHARE_OF_GUARD = 2.0, 0.1
_BEING_CHECKED = "the backends are being checked"


def _is_usable(replica: Replica) -> bool:
    return replica.engine.checked.is_set() and not replica.problem


def _is_awaited(replicas: Collection[Replica]) -> bool:
    """Returns whether no replica is usable and at least one has yet to be checked."""
    return not any(map(_is_usable, replicas)) and not all(each.engine.checked.is_set() for each in replicas)


class Runtime:
    def __init__(
        self,
        store: Store,
        controls: Sequence[type[Control]],
        *,
        connect: Connect = network,
        epoch: float | None = None,
        rng_for: Callable[[str], random.Random] | None = None,
        offloader: Offloader | None = None,
        look_up: LookUp = in_dns,
    ) -> None:
        """The keyword arguments let a simulation replace the network, the epoch, randomness, offloading and DNS."""
        epoch, system = time.time() - now() if epoch is None else epoch, random.SystemRandom()
        self._clock, self._rng_for = lambda: epoch + now(), rng_for or (lambda _: system)
        self.leases, ledger, offloader = store.leases(), Ledger(store, self._clock), offloader or ChildProcesses()
        self.services = Services(controls, epoch, DeadlineTimer(), self.leases, ledger, store, connect, offloader)
        self.fleet = fleet.Fleet(self.services, look_up, self._install)
        self._pools = CommonPool(), CommonPool()
        self._states: dict[str, TenantState] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.draining = self.reload_failed = False
        self.failed_reloads = 0

    async def start(self, plan: Plan) -> None:
        services, identifier = self.services, Identifier(plan)
        await services.store.open(serving=True)
        if SECRET_VARIABLE in os.environ:
            secret = secret_from(SECRET_VARIABLE, "salts", SHORTEST_SECRET).encode()
        else:
            secret = await services.store.secret()
        fingerprint = hmac.digest(secret, repr(masking_terms(plan)).encode(), "sha256").hex()[:32]
        skew = min([_SKEW_SECONDS, *(b.guard * _SKEW_SHARE_OF_GUARD for b in plan.backends if b.turns)])
        health = StoreHealth(services.store, services.ledger, self._clock, fingerprint, skew)
        await health.check()
        self._tasks |= {"store": spawn(health.watch()), "ledger": spawn(services.ledger.keep_reporting())}
        lanes = Lanes(self.leases, services.epoch)
        self.context = Context(secret, services, lanes, health, self._rng_for, plan, {}, identifier)
        await self._finish_identifier(identifier)
        await self.fleet.start(plan)
        self._tasks["fleet"], self._starting_until = spawn(self.fleet.run()), now() + fleet.CHECK_SECONDS

    def take_keys(self, plan: Plan) -> None:
        self.context.identifier = Identifier(plan, self.context.identifier)
        self._reconsider_requests()

    async def reload(self, plan: Plan) -> None:
        """Call `take_keys` first. This raises, and keeps the rest of the old policy, if the new cannot take over."""
        await self._finish_identifier(self.context.identifier)
        await self.fleet.reload(plan)

    async def close(self) -> None:
        await cancel_all(self._tasks.values())
        await self.fleet.close()
        self.services.timer.close()
        self.services.offloader.close()
        await self.services.ledger.close()
        with contextlib.suppress(StoreError):
            await self.services.store.close()

    @property
    def unready(self) -> str | None:
        if self.draining or not self.context.store_health.healthy:
            return "draining" if self.draining else "the store is unavailable"
        # A quick backend must not draw traffic to a new gateway whose other tenants would be refused.
        if now() < self._starting_until and any(_is_awaited(each.replicas) for each in self.context.tenants.values()):
            return _BEING_CHECKED
        if any(map(_is_usable, replicas := self.fleet.current.values())):
            self._starting_until = 0.0
            return None
        return _BEING_CHECKED if _is_awaited(replicas) else "no backend is usable; the log says why"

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

    def _install(self, plan: Plan) -> None:
        half, tenants = int(plan.policy.serving_isolation_policy.limits.total_in_flight_mb * (1 << 20) / 2), {}
        self.services.offloader.keep_apart([name for name, tenant in plan.tenants.items() if tenant.sensitive])
        for pool in self._pools:
            pool.limit = half
        for name, tenant in plan.tenants.items():
            state = self._states.get(name) or self._states.setdefault(name, TenantState(*self._pools))
            for byte_limit in (state.request_bytes, state.reply_bytes):
                byte_limit.set_terms(*tenant.bytes_in_flight(half // len(plan.tenants)))
            tenants[name] = Tenant(tenant, state, Meter(self.services.ledger, tenant), self.fleet.current)
        self.context.plan, self.context.tenants = plan, tenants
        self._reconsider_requests()

    def _reconsider_requests(self) -> None:
        for reconsider in list(self.context.requests.values()):
            reconsider()
