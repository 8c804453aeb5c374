"""A response as it arrives, and the interface of whatever produces one."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Protocol

from partywall.net.clock import now

MAX_REPLY_BYTES = 64 << 20


class NetworkError(Exception):
    """The exchange broke. The message never quotes the peer."""


class ConnectError(NetworkError):
    """Nothing was sent."""


class NetworkTimeout(NetworkError):
    pass


class Response:
    def __init__(self, hang_up: Callable[[], None]) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.sent_at = self.headers_at = self.active_at = now()
        self.finished = False
        self._hang_up = hang_up
        self._pieces: deque[tuple[float, bytes]] = deque()
        self._size = 0
        self._error: NetworkError | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def started(self) -> None:
        while not self.status:
            await self._wait()

    async def read(self) -> tuple[float, bytes] | None:
        """The peer's next write and when it came, or None at the end."""
        while not self._pieces:
            if self.finished and not self._error:
                return None
            await self._wait()
        return self._pieces.popleft()

    async def body(self) -> bytes:
        while self._error or not self.finished:
            await self._wait()
        parts = [data for _, data in self._pieces]
        self._pieces.clear()
        return b"".join(parts)

    def close(self) -> None:
        if not self.finished:
            self.fail(NetworkError("the request was abandoned"))

    def begin(self, status: int, headers: dict[str, str], at: float) -> None:
        self.status, self.headers, self.headers_at = status, headers, at
        self._wake(at)

    def append(self, data: bytes, at: float) -> None:
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            self.fail(NetworkError(f"the reply is larger than {MAX_REPLY_BYTES >> 20} MB"))
        elif not self.finished:
            self._pieces.append((at, data))
            self._wake(at)

    def finish(self, at: float) -> None:
        self.finished = True
        self._wake(at)

    def fail(self, error: NetworkError) -> None:
        if not self.finished:
            self._error = error
            self.finish(self.active_at)
            self._hang_up()

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self, at: float) -> None:
        self.active_at = at
        if waiter := self._waiter:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` asks for, if it can be read."""
    value = headers.get("retry-after", "")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
        except (ValueError, OverflowError):
            return None


class Transport(Protocol):
    async def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes = b"",
        *,
        silence: float,
        pool: str | None = None,
        not_before: float = 0.0,
    ) -> Response:
        """Send a request and return when its headers have come.

        The response fails after `silence` seconds without a byte. With no `pool` the request has a
        connection of its own, made ahead of `not_before`, and is never sent twice.
        """

    def close(self) -> None: ...
