"""One request and its reply, as an application sees them."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from partywall.net.joining import LARGE_BYTES, join

WINDOW_BYTES = 16 << 10
"""This much of a body is read before the application asks for it."""
_SMALL_PART_BYTES = 1 << 10

JSON = {"content-type": "application/json"}
EVENT_STREAM = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class BodyError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Outlet(Protocol):
    """A small write is made at once, and a large one in pieces. After the end or a hang-up, writes do nothing."""

    def respond(self, status: int, headers: Mapping[str, str], *body: bytes) -> None: ...
    def start(self, headers: Mapping[str, str], data: bytes = b"") -> None: ...
    def write(self, data: bytes) -> None: ...
    def end(self, data: bytes = b"") -> None: ...

    def corked(self) -> AbstractContextManager[None]:
        """Merge the writes inside the block, which must not await, into one. Ending the reply sends it at once."""

    @property
    def unread(self) -> int:
        """Returns the number of written bytes that the kernel has not taken yet."""

    def when_flushed(self, callback: Callable[[], object]) -> None:
        """Call back once all that is written so far has left or the connection is gone; at once if so already."""

    def abort(self) -> None:
        """Cut the connection, unless the whole reply has left."""

    def belongs_to(self, owner: str, most: int, is_apart: bool = False) -> bool:
        """Count the connection towards `owner`, whose longest idle one is closed if it would have over `most`.

        Returns False if none is idle; the connection then closes after the reply. With `is_apart`, the owner's
        connections count towards no limit but its own.
        """


class Exchange:
    def __init__(
        self, method: str, path: str, headers: dict[str, str], outlet: Outlet, limit: int, peer: str = ""
    ) -> None:
        self.method, self.path, self.headers, self.outlet = method, path, headers, outlet
        self.peer = peer
        self.hung_up = False
        self.on_hang_up: Callable[[], object] | None = None
        self.limit = limit
        self.complete = False
        """This is true once the whole request has been read from the connection."""
        self.received = 0
        self.error: BodyError | None = None
        self.wanted = False
        """This is true once the application has asked for the body."""
        self.on_demand: Callable[[], object] | None = None
        """This callback tells the connection that the application needs bytes from the client."""
        self._parts: list[bytes] = []
        self._waiter: asyncio.Future[None] | None = None

    @property
    def expects_continue(self) -> bool:
        return self.headers.get("expect", "").lower() == "100-continue"

    async def size(self, limit: int | None = None) -> int:
        """Returns an upper bound on the body's size. It waits only for the first window of a chunked body."""
        self._tighten(limit)
        announced = self.headers.get("content-length")
        is_known = self.complete or self.error or announced or self.received > WINDOW_BYTES
        if not (is_known or self.expects_continue):
            await self._wait()
        if self.error:
            raise self.error
        return self.received if self.complete else int(announced or self.limit)

    async def body(self, limit: int | None = None) -> bytes:
        if limit is not None:
            self._tighten(limit)
        self.wanted = True
        if not (self.complete or self.error):
            await self._wait()
        elif self.on_demand:
            self.on_demand()
        if self.error:
            raise self.error
        parts, self._parts = self._parts, []
        return b"".join(parts) if self.received < LARGE_BYTES else await join(parts)

    def add_body(self, data: bytes) -> None:
        if self.error:
            return
        if self._parts and len(self._parts[-1]) + len(data) < _SMALL_PART_BYTES:
            self._parts[-1] += data  # Tiny chunks would cost many times their size.
        else:
            self._parts.append(data)
        self.received += len(data)
        if self.received > self.limit:
            self.check_size(0)
        elif self.received > WINDOW_BYTES and not self.wanted:
            self._wake()

    def check_size(self, announced: int) -> None:
        if announced > self.limit or self.received > self.limit:
            self.end_body(BodyError(413, f"the body is larger than {self.limit} bytes"))

    def end_body(self, error: BodyError | None = None) -> None:
        if error:
            self.error, self._parts = self.error or error, []
        else:
            self.complete = True
        if self._waiter:
            self._wake()

    def hang_up(self) -> None:
        self.hung_up = True
        self.end_body(BodyError(400, "the connection closed before the body ended"))
        if self.on_hang_up:
            self.on_hang_up()

    def _tighten(self, limit: int | None) -> None:
        if limit is not None and limit < self.limit:
            self.limit = limit
            self.check_size(int(self.headers.get("content-length", 0)))

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        if self.on_demand:
            self.on_demand()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


App = Callable[[Exchange], Coroutine[Any, Any, None]]
