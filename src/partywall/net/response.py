"""A response as it arrives, and the interface of whatever produces one."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import Protocol

from partywall.net.clock import now
from partywall.net.joining import LARGE_BYTES, join

MAX_REPLY_BYTES = 64 << 20
_BUFFER_BYTES = 256 << 10


class NetworkError(Exception):
    """The exchange broke. The message never quotes the peer."""


class ConnectError(NetworkError):
    """Nothing was sent."""

    def __init__(self, message: str, refused: bool = False, local: bool = False) -> None:
        super().__init__(message)
        self.refused = refused
        """If this is true, every address of the peer refused the connection, so its process is gone."""
        self.local = local
        """If this is true, this process ran out of descriptors, ports or memory, and the peer may be fine."""


class NetworkTimeout(NetworkError):
    pass


class Response:
    def __init__(self, hang_up: Callable[[], None]) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.sent_at = self.headers_at = self.active_at = now()
        self.finished = False
        self.on_room: Callable[[], object] | None = None
        """This is called when a response that was full has room again."""
        self._hang_up = hang_up
        self._pieces: deque[tuple[float, bytes]] = deque()
        self._size = self._buffered = 0
        self._wants_all = False
        self._error: NetworkError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._take: Callable[[bytes], None] | None = None

    @property
    def is_full(self) -> bool:
        """Returns whether the connection should stop reading until somebody takes what has come."""
        return self._buffered > _BUFFER_BYTES and not (self._wants_all or self.finished)

    async def started(self) -> None:
        while not self.status:
            await self._wait()

    async def read(self) -> tuple[float, bytes] | None:
        """Returns the arrival time and the data of the peer's next write, or None at the end."""
        while not self._pieces:
            if self.finished and not self._error:
                return None
            await self._wait()
        piece = self._pieces.popleft()
        before = self._buffered
        self._buffered -= len(piece[1])
        if before > _BUFFER_BYTES >= self._buffered and self.on_room:
            self.on_room()
        return piece

    async def deliver(self, take: Callable[[bytes], None]) -> None:
        """Hand each write to `take` as it arrives, waking no task until the end. Raises what `take` raises."""
        while self._pieces and (piece := await self.read()):
            take(piece[1])
        self._take = take
        try:
            while self._error or not self.finished:
                await self._wait()
        finally:
            self._take = None

    async def size(self) -> int:
        """Returns an upper bound on the body's size. With no content-length, it waits for the end or a full buffer."""
        announced = self.headers.get("content-length", "").strip()
        while self._error or not (self.finished or announced or self._size > _BUFFER_BYTES):
            await self._wait()
        if self.finished:
            return self._size
        return min(int(announced.lstrip("0") or 0), MAX_REPLY_BYTES) if announced else MAX_REPLY_BYTES

    async def body(self) -> bytes:
        self._wants_all = True
        if self.on_room:
            self.on_room()
        while self._error or not self.finished:
            await self._wait()
        parts = [data for _, data in self._pieces]
        self._pieces.clear()
        size, self._buffered = self._buffered, 0
        return b"".join(parts) if size < LARGE_BYTES else await join(parts)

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
        elif self._take and self._waiter and not self._waiter.done():
            self.active_at = at
            try:
                self._take(data)
            except Exception as error:
                if self._waiter and not self._waiter.done():
                    self._waiter.set_exception(error)
        elif not self.finished:
            self._pieces.append((at, data))
            self._buffered += len(data)
            self._wake(at)

    def finish(self, at: float) -> None:
        self.finished, self.on_room = True, None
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
    """Returns the seconds that `Retry-After` asks for, or None if it is missing or malformed."""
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
        body: bytes | Sequence[bytes] = b"",
        *,
        silence: float,
        pool: str | None = None,
        not_before: float = 0.0,
    ) -> Response:
        """Send a request and return when its headers have come.

        The response fails after `silence` seconds without a byte. With no `pool` the request has a
        connection of its own, made ahead of `not_before`, and is never sent twice. With one, only a GET
        is sent again once it may have been read.
        """

    def close(self) -> None: ...
