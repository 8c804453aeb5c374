"""The store for several workers or replicas: Valkey or Redis."""

import asyncio
import contextlib
import secrets

from partywall.gateway.store.interface import FORMAT, Balance, Draw, Heartbeat, StoreError
from partywall.gateway.store.leases import Leases
from partywall.gateway.store.valkey_leases import LEASE_SECONDS, SharedLeases
from partywall.gateway.store.valkey_link import SERVER_MILLISECONDS, Link

_BATCH = 256
_LEASE = int(LEASE_SECONDS * 1000)
# Times pass through as the text that Python wrote, so that they compare equal when they come back.
_READ = "local row = redis.call('HMGET', KEYS[1], 'used', 'ends_at')\n"
_WRITE = "\nredis.call('HSET', KEYS[1], 'used', string.format('%.0f', used), 'ends_at', ends_at)\n"
_DRAW = f"""{_READ}
local used, ends_at = tonumber(row[1] or ARGV[5]), row[2] or ARGV[6]
if tonumber(ARGV[3]) >= tonumber(ends_at) then used, ends_at = 0, ARGV[4] end
local granted = math.max(0, math.min(tonumber(ARGV[1]), tonumber(ARGV[2]) - used))
used = used + granted {_WRITE} return {{granted, used, ends_at}}"""
_GIVE_BACK = f"""{_READ}
if row[2] ~= ARGV[2] then return end
local used, ends_at = math.max(0, row[1] - ARGV[1]), row[2] {_WRITE}"""
_RESTORE = f"""{_READ}
local used, ends_at = tonumber(row[1] or 0), row[2] or ARGV[2]
used = math.max(used, tonumber(ARGV[1]))
if tonumber(ARGV[2]) > tonumber(ends_at) then ends_at = ARGV[2] end {_WRITE}"""
_RESET = f"local used, ends_at = 0, ARGV[1] {_WRITE}"
_META = "return redis.call('HMGET', KEYS[1], 'format', 'secret')"
_CREATE = f"""redis.call('HSETNX', KEYS[1], 'format', {FORMAT})
if redis.call('HGET', KEYS[1], 'format') == '{FORMAT}' then redis.call('HSETNX', KEYS[1], 'secret', ARGV[1]) end
{_META}"""
_BEAT = f"""{SERVER_MILLISECONDS}
local known, all = redis.call('HGET', KEYS[1], ARGV[1]) or '0|', redis.call('HGETALL', KEYS[1])
for i = 1, #all, 2 do
  local lapses, fingerprint = string.match(all[i + 1], '(%d+)|(.*)')
  if all[i] ~= ARGV[1] then
    if tonumber(lapses) < now then redis.call('HDEL', KEYS[1], all[i])
    elseif fingerprint ~= ARGV[2] then return false end
  end
end
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f|%s', now + {_LEASE}, ARGV[2]))
return {{now, string.match(known, '%d+') - {_LEASE}}}"""


class ValkeyStore:
    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._leases = SharedLeases(self._link)
        self._replica = secrets.token_hex(8)
        self._secret = secrets.token_bytes(32)
        self._last_beat = 0

    async def open(self, serving: bool) -> None:
        version, secret = await self._link.run(_CREATE if serving else _META, "meta", self._secret)
        if version is None:
            raise StoreError("no gateway has used this store yet")
        if version != str(FORMAT).encode():
            raise StoreError(f"the store is not of format {FORMAT}; upgrade Partywall")
        self._secret = secret

    async def secret(self) -> bytes:
        return self._secret

    async def draw(self, draw: Draw) -> tuple[int, Balance]:
        times = repr(draw.now), repr(draw.now + draw.period)
        known = draw.known.used, repr(draw.known.ends_at)
        key = f"account:{draw.account}"
        granted, used, ends_at = await self._link.run(_DRAW, key, draw.wanted, draw.limit, *times, *known)
        return granted, Balance(used, float(ends_at))

    async def give_back(self, account: str, amount: int, ends_at: float) -> None:
        await self._link.run(_GIVE_BACK, f"account:{account}", amount, repr(ends_at))

    async def restore(self, account: str, known: Balance) -> None:
        await self._link.run(_RESTORE, f"account:{account}", known.used, repr(known.ends_at))

    async def balances(self, accounts: list[str]) -> list[Balance]:
        rows = []
        for start in range(0, len(accounts), _BATCH):
            keys = (f"account:{account}" for account in accounts[start : start + _BATCH])
            rows += await asyncio.gather(*(self._link.run(f"{_READ} return row", key) for key in keys))
        return [Balance(int(used or 0), float(ends_at or 0)) for used, ends_at in rows]

    async def reset(self, account: str, now: float) -> None:
        await self._link.run(_RESET, f"account:{account}", repr(now))

    async def heartbeat(self, fingerprint: str) -> Heartbeat:
        await self._leases.renew()
        await self._link.run(_CREATE, "meta", self._secret)
        if not (answer := await self._link.run(_BEAT, "replicas", self._replica, fingerprint)):
            raise StoreError("a running replica has other windows or another secret; stop it before starting this one")
        # A store that was wiped, or restored from a snapshot, does not know this replica's last beat.
        forgotten, self._last_beat = 0 < self._last_beat > answer[1], answer[0]
        return Heartbeat(answer[0] / 1000, data_lost=forgotten)

    def leases(self) -> Leases:
        return self._leases

    async def close(self) -> None:
        await self._leases.settle()
        if self._last_beat:
            with contextlib.suppress(StoreError):
                await self._link.run("redis.call('HDEL', KEYS[1], ARGV[1])", "replicas", self._replica)
        await self._link.close()
