"""The connection to Valkey or Redis: one, and pipelined. Every script touches one key, as a cluster needs.

Invariants: calls on a connection run in the order they were made. None is sent twice, so one that failed may or may
not have run.
"""

import asyncio
import contextlib
import os
from collections import deque
from typing import Any, NamedTuple

from valkey.asyncio import ConnectionPool
from valkey.asyncio.connection import AbstractConnection
from valkey.exceptions import AuthenticationError, ReadOnlyError, ValkeyError

from partywall.gateway.background import spawn
from partywall.gateway.store.interface import TIMEOUT_SECONDS, StoreError
from partywall.net.clock import now

PASSWORD_VARIABLE = "PARTYWALL_STORE_PASSWORD"
SERVER_MILLISECONDS = "local t = redis.call('TIME'); local now = t[1] * 1000 + math.floor(t[2] / 1000)\n"
Argument = str | int | bytes


class ScriptCall(NamedTuple):
    script: str
    key: str
    arguments: tuple[Argument, ...] = ()


class _Pipeline(NamedTuple):
    size: int
    replies: list[Any]
    done: asyncio.Future[list[Any]]


class Link:
    def __init__(self, url: str) -> None:
        try:
            self._settings = ConnectionPool.from_url(url)
            # The session keeps the time itself, and reads while it is idle.
            self._settings.connection_kwargs["socket_timeout"] = None
            # Apart from the URL, in which a password's `/`, `@` or `#` would have to be escaped.
            if password := os.environ.get(PASSWORD_VARIABLE):
                self._settings.connection_kwargs["password"] = password
            self._settings.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, ValkeyError):
            raise StoreError(
                f"the store's URL is malformed; write it as redis://host:port, with any password in {PASSWORD_VARIABLE}"
            ) from None
        self._session: _Session | None = None
        self._closed = False

    async def run(self, script: str, key: str, *arguments: Argument) -> Any:
        return (await self.pipeline(ScriptCall(script, key, arguments)))[0]

    async def pipeline(self, *calls: ScriptCall) -> list[Any]:
        """One round trip."""
        if self._closed:
            raise StoreError("the store is closed")
        if self._session is None or self._session.ended:
            self._session = _Session(self._settings.make_connection())  # type: ignore[no-untyped-call]
        return await self._session.send(calls) if calls else []

    async def close(self) -> None:
        self._closed = True
        if self._session:
            self._session.end("the store is closed")
            await asyncio.wait([self._session.task])


class _Session:
    """One connection. Any error ends it: after a failover it still leads to the former primary."""

    def __init__(self, connection: AbstractConnection) -> None:
        self._connection = connection
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._unanswered: deque[_Pipeline] = deque()
        self._heard_at = now()
        self._watchdog: asyncio.TimerHandle | None = None
        self.ended = False
        self.task = spawn(self._run())

    def send(self, calls: tuple[ScriptCall, ...]) -> asyncio.Future[list[Any]]:
        for script, key, arguments in calls:
            self._unsent += self._connection.pack_command("EVAL", script, 1, f"partywall:{{{key}}}", *arguments)
        self._has_unsent.set()
        if not self._unanswered:
            self._heard_at = now()
        pipeline = _Pipeline(len(calls), [], asyncio.get_running_loop().create_future())
        self._unanswered.append(pipeline)
        if self._watchdog is None:
            self._watch()
        return pipeline.done

    def end(self, cause: str) -> None:
        if self.ended:
            return
        self.ended = True
        self.task.cancel()
        if self._watchdog:
            self._watchdog.cancel()
        for pipeline in self._unanswered:
            if not pipeline.done.done():
                pipeline.done.set_exception(StoreError(cause))
        self._unanswered.clear()

    def _watch(self) -> None:
        """Only silence is a failure. A long queue that moves is not."""
        self._watchdog = None
        if not self._unanswered:
            return
        if (left := self._heard_at + TIMEOUT_SECONDS - now()) > 0:
            self._watchdog = asyncio.get_running_loop().call_later(left, self._watch)
        else:
            self.end("cannot use the store: it does not answer")

    async def _run(self) -> None:
        writer = None
        try:
            await self._connection.connect()  # type: ignore[no-untyped-call]
            writer = spawn(self._write())
            await self._read()
        except (ValkeyError, OSError) as error:
            self.end(_cause(error))
        finally:
            self.end("cannot use the store: the connection was closed")
            if writer:
                writer.cancel()
            with contextlib.suppress(ValkeyError, OSError):
                await self._connection.disconnect(nowait=True)

    async def _write(self) -> None:
        try:
            while await self._has_unsent.wait() and not self.ended:
                self._has_unsent.clear()
                data, self._unsent = b"".join(self._unsent), []
                await self._connection.send_packed_command(data, check_health=False)
        except (ValkeyError, OSError, RuntimeError) as error:
            self.end(_cause(error))

    async def _read(self) -> None:
        while not self.ended:
            reply = await self._connection.read_response()
            if not self._unanswered:
                return
            self._heard_at = now()
            size, replies, done = self._unanswered[0]
            replies.append(reply)
            if len(replies) == size:
                self._unanswered.popleft()
                if not done.done():
                    done.set_result(replies)


def _cause(error: Exception) -> str:
    if isinstance(error, AuthenticationError):
        return "the store refused the password"
    if isinstance(error, ReadOnlyError):
        return "cannot use the store: it is read-only; its address must lead to the primary"
    return f"cannot use the store: {str(error)[:200] or 'it does not answer'}"
