"""The store for several workers or replicas: Valkey or Redis.

Invariant: a grant counts only if the store was in one epoch, past its recovery, from before the draw until after it.
"""

import contextlib
import secrets
from itertools import islice
from typing import Any

from partywall.gateway.store.interface import FORMAT, Balance, Draw, Heartbeat, StoreError
from partywall.gateway.store.leases import Leases
from partywall.gateway.store.valkey_epoch import Epoch
from partywall.gateway.store.valkey_leases import SharedLeases
from partywall.gateway.store.valkey_link import SERVER_MILLISECONDS, Link, ScriptCall
from partywall.gateway.store.valkey_pool import LEASE_SECONDS
from partywall.net.clock import now

_BATCH = 64
_RENEW_SECONDS = 0.5
_LEASE = int(LEASE_SECONDS * 1000)
# Times pass through as the text that Python wrote, so that they compare equal when they come back.
_READ = "local row = redis.call('HMGET', KEYS[1], 'used', 'ends_at')\n"
_WRITE = "\nredis.call('HSET', KEYS[1], 'used', string.format('%.0f', used), 'ends_at', ends_at)\n"
_DRAW = f"""{_READ}
local used, ends_at = tonumber(row[1] or ARGV[5]), row[2] or ARGV[6]
local noted, now, ends = redis.call('HMGET', KEYS[1], 'length', 'displaced'), tonumber(ARGV[3]), tonumber(ends_at)
local length, displaced = tonumber(noted[1] or 0), tonumber(noted[2] or 0)
if length > 0 and ends > now + 2 * length then
  if ends > displaced then redis.call('HSET', KEYS[1], 'displaced', ends_at) end
  ends_at = string.format('%.1f', math.ceil(now + length))
elseif ends <= now then
  if now < displaced and displaced <= now + length then ends_at = noted[2]
  else used, ends_at, length = 0, ARGV[4], ARGV[4] - now end
  redis.call('HSET', KEYS[1], 'length', length, 'displaced', 0)
end
local granted = math.max(0, math.min(tonumber(ARGV[1]), tonumber(ARGV[2]) - used))
used = used + granted {_WRITE} return {{granted, used, ends_at}}"""
_GIVE_BACK = f"""{_READ}
if row[2] ~= ARGV[2] then return end
local used, ends_at = math.max(0, row[1] - ARGV[1]), row[2] {_WRITE}"""
# A snapshot may be of an earlier period, whose use does not count against this one.
_RESTORE = f"""{SERVER_MILLISECONDS}{_READ}
local used, ends_at = tonumber(row[1] or 0), row[2] or ARGV[2]
if tonumber(ARGV[2]) > tonumber(ends_at) then
  if tonumber(ends_at) * 1000 <= now then used = 0 end
  ends_at = ARGV[2]
end
used = math.max(used, tonumber(ARGV[1])) {_WRITE}"""
_RESET = f"local used, ends_at = 0, ARGV[1] {_WRITE}"
_REPORT_CREDIT = f"""{SERVER_MILLISECONDS}
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2] .. ' ' .. ARGV[3])
local kept_until = now + math.max(0, redis.call('PTTL', KEYS[1]))
redis.call('EXPIREAT', KEYS[1], math.ceil(math.max(tonumber(ARGV[3]), (kept_until - 999) / 1000)))"""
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
_EVICTION = """local text = redis.pcall('INFO', 'memory')
return type(text) == 'string' and string.match(text, 'maxmemory_policy:(%S+)')"""


class ValkeyStore:
    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._epoch = Epoch(self._link)
        self._replica = secrets.token_hex(8)
        self._leases = SharedLeases(self._link, self._epoch, self._replica)
        self._secret = secrets.token_bytes(32)
        self._last_beat = 0
        self._epoch_at_last_beat = ""
        self._restored_epoch = ""

    async def open(self, serving: bool) -> None:
        version, secret = await self._link.run(_META, "meta")
        if serving and version in (None, str(FORMAT).encode()):
            # If the store was wiped, running replicas put their secret back meanwhile.
            await self._epoch.recovered()
            self._restored_epoch = self._epoch.name
            version, secret = await self._link.run(_CREATE, "meta", self._secret)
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
        call = ScriptCall(_DRAW, f"account:{draw.account}", (draw.wanted, draw.limit, *times, *known))
        while True:
            await self._epoch.recovered()
            epoch = self._epoch.name
            ((granted, used, ends_at),) = await self._epoch.check(call)
            # A grant from another epoch is dropped, not given back: that could take away what has been restored.
            if self._epoch.name == epoch:
                return granted, Balance(used, float(ends_at))

    async def give_back(self, account: str, amount: int, ends_at: float) -> None:
        await self._link.run(_GIVE_BACK, f"account:{account}", amount, repr(ends_at))

    async def restore(self, known: dict[str, Balance]) -> None:
        epoch, renewed_at = self._epoch.name, now()
        calls = (
            ScriptCall(_RESTORE, f"account:{name}", (used, repr(ends_at))) for name, (used, ends_at) in known.items()
        )
        while batch := list(islice(calls, _BATCH)):
            await self._epoch.prolong(*batch)
            if now() - renewed_at > _RENEW_SECONDS:
                renewed_at = now()
                await self._leases.renew()
        # If the epoch has moved again, the next heartbeat says so.
        self._restored_epoch = epoch

    async def balances(self, accounts: list[str]) -> list[Balance]:
        rows = await self._for_each(f"{_READ} return row", "account", accounts)
        return [Balance(int(used or 0), float(ends_at or 0)) for used, ends_at in rows]

    async def report_credit(self, credit: dict[str, Balance]) -> None:
        reports = ((name, (self._replica, used, repr(ends_at))) for name, (used, ends_at) in credit.items())
        await self._link.pipeline(
            *(ScriptCall(_REPORT_CREDIT, f"credit:{name}", arguments) for name, arguments in reports)
        )

    async def credit(self, accounts: list[str]) -> list[list[Balance]]:
        rows = await self._for_each("return redis.call('HVALS', KEYS[1])", "credit", accounts)
        return [[Balance(int(used), float(ends_at)) for used, ends_at in map(bytes.split, row)] for row in rows]

    async def _for_each(self, script: str, kind: str, accounts: list[str]) -> list[Any]:
        rows = []
        calls = (ScriptCall(script, f"{kind}:{account}") for account in accounts)
        while batch := list(islice(calls, _BATCH)):
            rows += await self._link.pipeline(*batch)
        return rows

    async def reset(self, account: str, now: float) -> None:
        await self._link.run(_RESET, f"account:{account}", repr(now))

    async def heartbeat(self, fingerprint: str) -> Heartbeat:
        create = ScriptCall(_CREATE, "meta", (self._secret,))
        beat = ScriptCall(_BEAT, "replicas", (self._replica, fingerprint))
        _, answer, eviction = await self._epoch.check(create, beat, ScriptCall(_EVICTION, "meta"))
        if not answer:
            raise StoreError("a running replica has other windows or another secret; stop it before starting this one")
        time, recorded_beat = answer
        # Other replicas can advance the counter past a rollback, but not this replica's own record.
        if 0 < recorded_beat < self._last_beat and self._epoch.name == self._epoch_at_last_beat:
            await self._epoch.restart()
        self._last_beat, self._epoch_at_last_beat = time, self._epoch.name
        await self._leases.renew()
        if eviction not in (None, b"noeviction"):
            self._restored_epoch = ""  # Accounts may be evicted meanwhile, so they are put back afterwards.
            raise StoreError(f"the store may evict keys; set its maxmemory-policy, {eviction.decode()}, to noeviction")
        return Heartbeat(time / 1000, data_lost=self._epoch.name != self._restored_epoch)

    def leases(self) -> Leases:
        return self._leases

    async def close(self) -> None:
        await self._leases.close()
        if self._last_beat:
            with contextlib.suppress(StoreError):
                await self._link.run("redis.call('HDEL', KEYS[1], ARGV[1])", "replicas", self._replica)
        await self._link.close()
