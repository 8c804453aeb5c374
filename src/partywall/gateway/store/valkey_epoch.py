"""Notice that the store has forgotten things. An epoch is a stretch in which it is known to have forgotten nothing.

Invariants:
- An answer is trusted only if a check made after it finds the epoch in which the question was asked.
- Each epoch begins with a recovery, in which replicas put back what they know and nothing new is granted.
"""

import asyncio
import secrets
from typing import Any

from partywall.gateway.background import spawn
from partywall.gateway.events import warn
from partywall.gateway.store.interface import StoreError
from partywall.gateway.store.valkey_link import SERVER_MILLISECONDS, Link, ScriptCall

RECOVERY_SECONDS = 2.5
"""A recovery outlasts a live replica's return, which takes one timed-out call and the pause between heartbeats."""
RECOVERY_POLL_SECONDS = 0.05

# A restart changes run_id, and a change of primary changes master_replid. An empty store may be a wiped one.
_CHECK = f"""{SERVER_MILLISECONDS}
local known, seen, fresh, recovery, request = ARGV[1], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4]), ARGV[5]
local function info(section, name)
  local text = redis.pcall('INFO', section)
  return type(text) == 'string' and string.match(text, name .. ':(%x+)')
end
local run, history = info('server', 'run_id'), info('replication', 'master_replid')
local server = run and history and run .. ':' .. history
local row = redis.call('HMGET', KEYS[1], 'epoch', 'server', 'beats', 'recovers_at')
local epoch, beats, recovers_at = row[1], tonumber(row[3] or 0), math.min(tonumber(row[4] or 0), now + recovery)
if not epoch or (server and server ~= row[2]) or beats < seen or request == 'restart' then
  epoch, recovers_at = fresh, now + recovery
elseif request == 'prolong' or (known ~= '' and known ~= epoch) then
  recovers_at = math.max(recovers_at, now + math.floor(recovery * 0.6))
end
beats = math.max(beats, seen) + 1
redis.call('HSET', KEYS[1], 'epoch', epoch, 'server', server or row[2] or '',
  'beats', string.format('%.0f', beats), 'recovers_at', string.format('%.0f', recovers_at))
return {{epoch, beats, recovers_at > now and 1 or 0, server and 1 or 0}}"""


class Epoch:
    """This tracks the store's epoch, as of this replica's last check."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._beats = 0
        self._waiting: asyncio.Task[StoreError | None] | None = None
        self.name = ""
        self.recovering = True
        self.sees_restarts = True

    async def check(self, *calls: ScriptCall) -> list[Any]:
        """Run the calls, and a check behind them. The caller compares `name` with what it was before."""
        return await self._check(calls, "")

    async def prolong(self, *calls: ScriptCall) -> None:
        """Run the calls, and keep the recovery going."""
        await self._check(calls, "prolong")

    async def restart(self) -> None:
        """Begin a new epoch, after a loss of data that the check itself did not detect."""
        await self._check((), "restart")

    async def recovered(self) -> None:
        while self.recovering:
            self._waiting = self._waiting or spawn(self._wait())
            if error := await asyncio.shield(self._waiting):
                raise StoreError(str(error))

    async def _wait(self) -> StoreError | None:
        """One task polls for all waiters, so that a crowd of tenants does not slow the recovery."""
        try:
            await self.check()
            while self.recovering:
                await asyncio.sleep(RECOVERY_POLL_SECONDS)
                await self.check()
        except StoreError as error:
            return error
        finally:
            self._waiting = None
        return None

    async def _check(self, calls: tuple[ScriptCall, ...], request: str) -> list[Any]:
        arguments = self.name, self._beats, secrets.token_hex(8), int(RECOVERY_SECONDS * 1000), request
        *replies, verdict = await self._link.pipeline(*calls, ScriptCall(_CHECK, "meta", arguments))
        name, self._beats, recovering, identified = verdict
        self.name, self.recovering = name.decode(), bool(recovering)
        if self.sees_restarts and not identified:
            self.sees_restarts = False
            warn("store_denies_info", action="no slot is reused, and eviction is not checked; allow INFO and restart")
        return replies
