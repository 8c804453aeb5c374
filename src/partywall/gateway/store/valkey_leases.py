"""Leases that replicas share. Each is a lease, which lapses cold if its holder stops renewing it."""

import asyncio
import contextlib
import secrets

from partywall.gateway.background import spawn
from partywall.gateway.store.interface import StoreError
from partywall.gateway.store.leases import Lease
from partywall.gateway.store.valkey_link import SERVER_MILLISECONDS, Link
from partywall.net.clock import now

LEASE_SECONDS = 5.0
_POLL_SECONDS = 0.004
_LEASE = int(LEASE_SECONDS * 1000)

# A lease is "holder|lease end|tag" while held, and "|time left|tag" when free.
_TAKE = f"""{SERVER_MILLISECONDS}
local best, rank, found
for index = tonumber(ARGV[1]), tonumber(ARGV[2]) - 1 do
  local holder, time, tag = string.match(redis.call('HGET', KEYS[1], index) or '|0|', '(.*)|(%d+)|(.*)')
  time = tonumber(time)
  if holder == '' or time < now then
    local own = tag == ARGV[3] and -1 or tag == '' and 0 or time
    if not rank or own < rank then best, rank, found = index, own, tag end
    if rank == -1 then break end
  end
end
if not best then return false end
redis.call('HSET', KEYS[1], best, string.format('%s|%.0f|', ARGV[4], now + {_LEASE}))
return {{best, found}}"""
_LEAVE = f"""{SERVER_MILLISECONDS}
if string.match(redis.call('HGET', KEYS[1], ARGV[1]) or '', '^(.-)|') ~= ARGV[2] then return end
if ARGV[3] == '' then return redis.call('HDEL', KEYS[1], ARGV[1]) end
redis.call('HSET', KEYS[1], ARGV[1], string.format('|%.0f|%s', now, ARGV[3]))"""
_RENEW = f"""{SERVER_MILLISECONDS}
local kept = {{}}
for i = 1, #ARGV, 2 do
  local mine = string.match(redis.call('HGET', KEYS[1], ARGV[i]) or '', '^(.-)|') == ARGV[i + 1]
  if mine then redis.call('HSET', KEYS[1], ARGV[i], string.format('%s|%.0f|', ARGV[i + 1], now + {_LEASE})) end
  kept[#kept + 1] = mine and 1 or 0
end
return kept"""


class SharedLeases:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._holders: dict[Lease, str] = {}
        self._renewed_at: dict[Lease, float] = {}
        self._queues: dict[tuple[str, range], asyncio.Lock] = {}
        self._full_at: dict[tuple[str, range], float] = {}
        self._leaving: set[asyncio.Task[None]] = set()

    async def take(self, pool: str, among: range, tag: str = "") -> Lease:
        asked = now()
        async with self._queues.setdefault((pool, among), asyncio.Lock()):
            # Local and remote waiters poll alike, so a busy replica cannot starve a quiet one.
            while not (lease := await self._try_uncancelled(pool, among, tag)):
                self._full_at[pool, among] = now()
                await asyncio.sleep(_POLL_SECONDS)
        lease.waited = self._full_at.get((pool, among), -1) >= asked
        return lease

    async def _try_uncancelled(self, pool: str, among: range, tag: str) -> Lease | None:
        attempt = asyncio.ensure_future(self._try(pool, among, tag))
        try:
            return await asyncio.shield(attempt)
        except asyncio.CancelledError:
            attempt.add_done_callback(self._leave_unwanted)
            raise

    def _leave_unwanted(self, attempt: asyncio.Future[Lease | None]) -> None:
        if not attempt.cancelled() and not attempt.exception() and (lease := attempt.result()):
            self.leave(lease, lease.previous_tag)

    async def _try(self, pool: str, among: range, tag: str) -> Lease | None:
        holder, asked = secrets.token_hex(8), now()
        if not (found := await self._link.run(_TAKE, f"seats:{pool}", among.start, among.stop, tag, holder)):
            return None
        previous = found[1].decode()
        lease = Lease(pool, found[0], bool(tag) and previous == tag, previous)
        self._holders[lease], self._renewed_at[lease] = holder, asked
        return lease

    def leave(self, lease: Lease, tag: str = "") -> None:
        self._renewed_at.pop(lease, None)
        task = spawn(self._leave(lease, self._holders.pop(lease), tag))
        self._leaving.add(task)
        task.add_done_callback(self._leaving.discard)

    async def _leave(self, lease: Lease, holder: str, tag: str) -> None:
        with contextlib.suppress(StoreError):  # The lease then lapses by itself.
            await self._link.run(_LEAVE, f"seats:{lease.pool}", lease.index, holder, tag)

    def still_held(self, lease: Lease) -> bool:
        return now() - self._renewed_at.get(lease, -LEASE_SECONDS) < LEASE_SECONDS / 2

    async def renew(self) -> None:
        pools: dict[str, list[Lease]] = {}
        for lease in self._renewed_at:
            pools.setdefault(lease.pool, []).append(lease)
        await asyncio.gather(*(self._renew(pool, leases) for pool, leases in pools.items()))

    async def _renew(self, pool: str, leases: list[Lease]) -> None:
        asked, leases = now(), [lease for lease in leases if lease in self._holders]
        arguments = [part for lease in leases for part in (str(lease.index), self._holders[lease])]
        for lease, kept in zip(leases, await self._link.run(_RENEW, f"seats:{pool}", *arguments), strict=True):
            if not kept:
                self._renewed_at.pop(lease, None)
            elif lease in self._renewed_at:
                self._renewed_at[lease] = asked

    async def settle(self) -> None:
        await asyncio.gather(*self._leaving)

    async def raise_flag(self, name: str, seconds: float) -> None:
        await self._link.run(
            "redis.call('SET', KEYS[1], 1, 'PX', ARGV[1])", f"flag:{name}", max(1, int(seconds * 1000))
        )

    async def flag_is_raised(self, name: str) -> bool:
        return bool(await self._link.run("return redis.call('EXISTS', KEYS[1])", f"flag:{name}"))
