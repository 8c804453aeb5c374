"""One request and its reply, as an application sees them."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol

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
    """Each call is one write, made at once. After a hang-up they do nothing."""

    def respond(self, status: int, headers: Mapping[str, str], body: bytes) -> None: ...
    def start(self, headers: Mapping[str, str], data: bytes = b"") -> None: ...
    def write(self, data: bytes) -> None: ...
    def end(self, data: bytes = b"") -> None: ...


class Exchange:
    def __init__(self, method: str, path: str, headers: dict[str, str], outlet: Outlet, limit: int) -> None:
        self.method, self.path, self.headers, self.outlet = method, path, headers, outlet
        self.hung_up = False
        self.on_hang_up: Callable[[], object] | None = None
        self.limit = limit
        self.complete = False
        """Whether the whole request has been read off the connection."""
        self._parts: list[bytes] = []
        self._size = 0
        self._error: BodyError | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def body(self, limit: int | None = None) -> bytes:
        if limit is not None and limit < self.limit:
            self.limit = limit
            self.check_size(int(self.headers.get("content-length", 0)))
        if not (self.complete or self._error):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error:
            raise self._error
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def add_body(self, data: bytes) -> None:
        if not self._error:
            self._parts.append(data)
            self._size += len(data)
            self.check_size(0)

    def check_size(self, announced: int) -> None:
        if announced > self.limit or self._size > self.limit:
            self.end_body(BodyError(413, f"the body is larger than {self.limit} bytes"))

    def end_body(self, error: BodyError | None = None) -> None:
        if error:
            self._error, self._parts = self._error or error, []
        else:
            self.complete = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def hang_up(self) -> None:
        self.hung_up = True
        self.end_body(BodyError(400, "the connection closed before the body ended"))
        if self.on_hang_up:
            self.on_hang_up()


App = Callable[[Exchange], Coroutine[Any, Any, None]]
