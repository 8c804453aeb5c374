"""One pipelined connection to Valkey or Redis. Every script touches one key, as a cluster needs.

Invariants: calls on a connection run in the order they were made. None is sent twice, so one that failed may or may
not have run.
"""

import asyncio
import contextlib
import os
from itertools import islice
from typing import Any, NamedTuple

from valkey.asyncio import ConnectionPool, Valkey
from valkey.exceptions import AuthenticationError, ReadOnlyError, ValkeyError

from partywall.gateway.background import spawn
from partywall.gateway.store.interface import TIMEOUT_SECONDS, StoreError

PASSWORD_VARIABLE = "PARTYWALL_STORE_PASSWORD"
SERVER_MILLISECONDS = "local t = redis.call('TIME'); local now = t[1] * 1000 + math.floor(t[2] / 1000)\n"
Argument = str | int | bytes


class ScriptCall(NamedTuple):
    script: str
    key: str
    arguments: tuple[Argument, ...] = ()


class Link:
    def __init__(self, url: str) -> None:
        try:
            self._pool = pool = ConnectionPool.from_url(url)
            pool.connection_kwargs |= {"socket_timeout": TIMEOUT_SECONDS, "retry_on_timeout": False}
            # The password has its own variable, since in the URL its `/`, `@` or `#` would have to be escaped.
            if password := os.environ.get(PASSWORD_VARIABLE):
                pool.connection_kwargs["password"] = password
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, ValkeyError):
            advice = f"write it as redis://host:port, with any password in {PASSWORD_VARIABLE}"
            raise StoreError(f"the store's URL is malformed; {advice}") from None
        self._client, self._is_closed = Valkey(connection_pool=pool), False
        self._waiting: dict[asyncio.Future[list[Any]], tuple[ScriptCall, ...]] = {}
        self._sending: asyncio.Task[None] | None = None

    async def run(self, script: str, key: str, *arguments: Argument) -> Any:
        return (await self.pipeline(ScriptCall(script, key, arguments)))[0]

    async def pipeline(self, *calls: ScriptCall) -> list[Any]:
        """Run the calls in one round trip, which they share with whatever else is waiting."""
        if self._is_closed:
            raise StoreError("the store is closed")
        self._waiting[done := asyncio.get_running_loop().create_future()] = calls
        if not self._sending or self._sending.done():
            self._sending = spawn(self._send())
        return list(await done)

    async def close(self) -> None:
        self._is_closed = True
        if self._sending:
            await asyncio.wait([self._sending])
        await self._disconnect()

    async def _disconnect(self) -> None:
        with contextlib.suppress(ValkeyError, OSError):
            await self._pool.disconnect()

    async def _send(self) -> None:
        while batch := self._waiting:
            self._waiting, pipeline = {}, self._client.pipeline(transaction=False)
            for script, key, arguments in (call for calls in batch.values() for call in calls):
                pipeline.execute_command("EVAL", script, 1, f"partywall:{{{key}}}", *arguments)
            try:
                replies = await pipeline.execute(raise_on_error=False)
                for failure in (reply for reply in replies if isinstance(reply, ValkeyError)):
                    raise failure
            except Exception as error:
                batch, self._waiting = batch | self._waiting, {}
                for done in (each for each in batch if not each.done()):
                    done.set_exception(StoreError(_cause(error)))
                await self._disconnect()  # After a failover, the connection still leads to the former primary.
                continue
            remaining = iter(replies)
            for done, calls in batch.items():
                own = list(islice(remaining, len(calls)))
                if not done.done():
                    done.set_result(own)


def _cause(error: Exception) -> str:
    if isinstance(error, AuthenticationError):
        return "the store refused the password"
    if isinstance(error, ReadOnlyError):
        return "cannot use the store: it is read-only; its address must lead to the primary"
    return f"cannot use the store: {str(error)[:200] or 'it does not answer'}"
