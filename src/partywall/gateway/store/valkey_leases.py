"""Leases that replicas share. A lease that its holder stops renewing lapses, and leaves its place with no tag.

Invariants:
- A pool's calls reach the store in the order they were made, in batches, one batch at a time.
- A verified lease is granted outside a recovery, and its tag counts only within its epoch.
- A lease that was ever lost is not held again, and if it was verified it leaves its place with no tag.
"""

import asyncio
import contextlib
import secrets
from collections import Counter
from dataclasses import dataclass, field

from partywall.gateway.background import spawn
from partywall.gateway.store import valkey_pool
from partywall.gateway.store.interface import TIMEOUT_SECONDS, StoreError
from partywall.gateway.store.leases import Lease
from partywall.gateway.store.valkey_epoch import RECOVERY_POLL_SECONDS, Epoch
from partywall.gateway.store.valkey_link import Link, ScriptCall
from partywall.gateway.store.valkey_pool import LEASE_SECONDS, Leave, Take
from partywall.net.clock import now

TRUSTED_SECONDS = 1.5
"""A lease is trusted this long after renewal: less than a recovery, so a cut-off holder stops before another starts."""
_POLL_SECONDS = 0.004
_RETRY_SECONDS = 0.1
_RAISE = "local had = redis.call('EXISTS', KEYS[1]); redis.call('SET', KEYS[1], 1, 'PX', ARGV[1]); return had"
_IS_RAISED = "return redis.call('EXISTS', KEYS[1])"


@dataclass(slots=True, eq=False)
class _Waiter:
    among: range
    tag: str
    verified: bool
    granted: asyncio.Future[Lease]
    holder: str = field(default_factory=lambda: secrets.token_hex(8))
    since: int = 0


@dataclass(slots=True)
class _Holding:
    holder: str
    verified: bool
    epoch: str
    renewed_at: float
    lost: bool = False


@dataclass(slots=True)
class _Queue:
    calls: list[_Waiter | Leave] = field(default_factory=list)
    called: asyncio.Event = field(default_factory=asyncio.Event)


class SharedLeases:
    def __init__(self, link: Link, epoch: Epoch, replica: str) -> None:
        self._link, self._epoch, self._replica = link, epoch, replica
        self._held: dict[Lease, _Holding] = {}
        self._queues: dict[str, _Queue] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self._flags: dict[str, float] = {}

    async def take(self, pool: str, among: range, tag: str = "", *, verified: bool = False) -> Lease:
        granted: asyncio.Future[Lease] = asyncio.get_running_loop().create_future()
        self._enqueue(pool, _Waiter(among, tag, verified, granted))
        try:
            return await granted
        except asyncio.CancelledError:
            if not granted.cancelled() and not granted.exception():
                self.leave(granted.result(), granted.result().previous_tag)
            raise

    def leave(self, lease: Lease, tag: str = "") -> None:
        holding = self._held.pop(lease)
        if holding.verified and tag:
            is_sure = self._epoch.sees_restarts and not self._is_lost(holding)
            tag = f"{holding.epoch}.{tag}" if is_sure else ""
        self._enqueue(lease.pool, Leave(holding.holder, lease.index, tag, holding.verified))

    def still_held(self, lease: Lease) -> bool:
        holding = self._held.get(lease)
        return holding is not None and not self._is_lost(holding) and now() - holding.renewed_at < TRUSTED_SECONDS

    async def raise_flag(self, name: str, seconds: float) -> bool:
        self._flags = {flag: ends for flag, ends in self._flags.items() if ends > now()} | {name: now() + seconds}
        (was_raised,) = await self._link.pipeline(_raise(name, seconds))
        return not was_raised

    async def flag_is_raised(self, name: str) -> bool:
        epoch = self._epoch.name
        (raised,) = await self._epoch.check(ScriptCall(_IS_RAISED, f"flag:{name}"))
        return bool(raised) or self._epoch.recovering or self._epoch.name != epoch

    async def renew(self) -> None:
        """Renew the held leases, and put back the leases and flags that the store has lost."""
        pools: dict[str, list[tuple[Lease, _Holding]]] = {}
        for lease, holding in self._held.items():
            pools.setdefault(lease.pool, []).append((lease, holding))
        calls = [
            valkey_pool.renew(pool, self._epoch.name, [(lease.index, holding.holder) for lease, holding in held])
            for pool, held in pools.items()
        ]
        asked = now()
        flags = [_raise(name, ends - asked) for name, ends in self._flags.items() if ends > asked]
        replies = await self._epoch.check(*calls, *flags)
        for held, answers in zip(pools.values(), replies, strict=False):
            for (_, holding), kept in zip(held, answers, strict=True):
                holding.renewed_at = asked
                holding.lost |= not kept

    async def close(self) -> None:
        if self._serving:
            await asyncio.wait(self._serving, timeout=TIMEOUT_SECONDS)
        for task in self._serving:
            task.cancel()

    def _is_lost(self, holding: _Holding) -> bool:
        return holding.lost or holding.epoch != self._epoch.name

    def _enqueue(self, pool: str, call: _Waiter | Leave) -> None:
        if not (queue := self._queues.get(pool)):
            queue = self._queues[pool] = _Queue()
            task = spawn(self._serve(pool, queue))
            self._serving.add(task)
            task.add_done_callback(self._serving.discard)
        queue.calls.append(call)
        queue.called.set()

    async def _serve(self, pool: str, queue: _Queue) -> None:
        answered_at = now()
        try:
            while queue.calls:
                queue.called.clear()
                batch = [call for call in queue.calls if isinstance(call, Leave) or not call.granted.done()]
                queue.calls = []
                try:
                    unserved = await self._send(pool, batch)
                except StoreError as error:
                    leaves = _fail_waiters(batch + queue.calls, error)
                    # Leaves are retried only until their leases have lapsed by themselves.
                    queue.calls = leaves if now() - answered_at < LEASE_SECONDS else []
                    queue.called.clear()
                    pause = _RETRY_SECONDS
                else:
                    answered_at = now()
                    queue.calls[:0] = unserved
                    pause = RECOVERY_POLL_SECONDS if self._epoch.recovering else _POLL_SECONDS
                if queue.calls:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(pause):
                            await queue.called.wait()
        finally:
            del self._queues[pool]
            _fail_waiters(queue.calls, StoreError("the store is closed"))

    async def _send(self, pool: str, batch: list[_Waiter | Leave]) -> list[_Waiter]:
        """Send one batch, and return the waiters that got no place."""
        epoch, asked = self._epoch.name, now()
        waiters = {call.holder: call for call in batch if isinstance(call, _Waiter)}
        call = valkey_pool.apply(pool, epoch, self._replica, self._steps(batch))
        needs_check = any(waiter.verified for waiter in waiters.values())
        ((time, grants),) = await (self._epoch.check(call) if needs_check else self._link.pipeline(call))
        for holder, index, tag in grants:
            waiter = waiters[holder.decode()]
            if waiter.verified and self._epoch.name != epoch:
                self._enqueue(pool, Leave(waiter.holder, index, "", verified=True))
                waiter.holder = secrets.token_hex(8)
                continue
            is_trusted = self._epoch.sees_restarts or not waiter.verified
            lease = Lease(pool, index, tag.decode() if is_trusted else "")
            self._held[lease] = _Holding(waiter.holder, waiter.verified, epoch, asked)
            del waiters[waiter.holder]
            if waiter.granted.done():
                self.leave(lease, lease.previous_tag)
            else:
                waiter.granted.set_result(lease)
        for waiter in waiters.values():
            waiter.since = waiter.since or time
        return list(waiters.values())

    def _steps(self, batch: list[_Waiter | Leave]) -> list[Take | Leave]:
        leaves = sum(isinstance(call, Leave) for call in batch)
        takes: Counter[range] = Counter()
        steps: list[Take | Leave] = []
        for call in batch:
            if isinstance(call, Leave):
                steps.append(call)
            elif call.verified and self._epoch.recovering:
                continue
            # Send only the waiters that could be served, and one more to keep this replica's place in line.
            elif takes[call.among] <= len(call.among) + leaves:
                takes[call.among] += 1
                prefix = f"{self._epoch.name}." if call.verified else ""
                steps.append(Take(call.holder, call.among.start, call.among.stop, call.tag, prefix, call.since))
        return steps


def _raise(flag: str, seconds: float) -> ScriptCall:
    return ScriptCall(_RAISE, f"flag:{flag}", (max(1, int(seconds * 1000)),))


def _fail_waiters(calls: list[_Waiter | Leave], error: StoreError) -> list[_Waiter | Leave]:
    """Fail the waiters among `calls`, and return the other calls."""
    for call in calls:
        if isinstance(call, _Waiter) and not call.granted.done():
            call.granted.set_exception(StoreError(str(error)))
    return [call for call in calls if isinstance(call, Leave)]
