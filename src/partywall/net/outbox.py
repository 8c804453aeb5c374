"""The bytes that a connection has yet to send.

Invariants: bytes leave in order; a small write with nothing before it is one immediate write; a large one
is never copied whole, and leaves one piece a loop iteration; the transport holds at most about one piece.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from partywall.net.clock import now

PIECE_BYTES = 256 << 10


class Outbox:
    """The connection's protocol must pass on `pause_writing`, `resume_writing` and `connection_lost`."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.written = 0
        self.moved_at = 0.0
        """The last piece of a large or delayed write went to the transport at this time."""
        self.stalled_since: float | None = None
        self._transport = transport
        self._queue: deque[bytes | memoryview] = deque()
        self._queued = 0
        self._marks: deque[tuple[int, Callable[[], object]]] = deque()
        self._scheduled = self._lost = self._corked = False

    def watch(self, tls: bool) -> None:
        """Have the transport pause on any byte that the kernel leaves. It may do so at once."""
        # A TLS transport pauses at the high-water mark, and a TCP one above it.
        self._transport.set_write_buffer_limits(high=int(tls), low=0)

    @property
    def unread(self) -> int:
        if self.stalled_since is None:
            return self._queued
        return self._queued + self._transport.get_write_buffer_size()

    def send(self, data: bytes) -> None:
        if self._lost or not data or self._transport.is_closing():
            return
        self.written += len(data)
        if self._corked or self._queue or self.stalled_since is not None or len(data) > PIECE_BYTES:
            self._queue.append(data)
            self._queued += len(data)
            self._schedule()
        else:
            self._transport.write(data)

    def send_parts(self, parts: Sequence[bytes], size: int) -> None:
        """`size` is the approximate total length of the parts."""
        if size <= PIECE_BYTES:
            self.send(b"".join(parts))
        else:
            for part in parts:
                self._enqueue(part)
            self._schedule()

    @contextlib.contextmanager
    def corked(self) -> Iterator[None]:
        """What is sent inside leaves at the end, as one write if it is small. It does not nest."""
        self._corked = True
        try:
            yield
        finally:
            self.uncork()

    def uncork(self) -> None:
        if self._corked:
            self._corked = False
            if not self._scheduled:
                self._step()

    def has_left(self, mark: int) -> bool:
        """Returns whether the first `mark` bytes have left, or the connection is lost."""
        return self._lost or self.written - self.unread >= mark

    def when_left(self, mark: int, callback: Callable[[], object]) -> None:
        if (not self._queued and self.stalled_since is None) or self.has_left(mark):
            callback()
        else:
            self._marks.append((mark, callback))

    def pause(self) -> None:
        self.stalled_since = now()

    def resume(self) -> None:
        self.stalled_since = None
        # The next piece is only scheduled, since the transport is in the middle of a write.
        self._schedule()

    def lose(self) -> None:
        self._lost, self.stalled_since, self._queued = True, None, 0
        self._queue.clear()
        self._notify()

    def _enqueue(self, part: bytes) -> None:
        if part and not self._lost:
            self._queue.append(part)
            self._queued += len(part)
            self.written += len(part)

    def _schedule(self) -> None:
        if not (self._scheduled or self._corked) and self.stalled_since is None:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        self._scheduled = False
        if self._transport.is_closing():
            return
        if self._queue and self.stalled_since is None:
            self.moved_at = now()
            self._transport.write(self._take_piece())
            if self._queue:
                self._schedule()
        self._notify()

    def _take_piece(self) -> bytes | memoryview:
        parts: list[bytes | memoryview] = []
        room = PIECE_BYTES
        while self._queue and room:
            part = self._queue.popleft()
            if len(part) > room:
                view = memoryview(part)
                part = view[:room]
                self._queue.appendleft(view[room:])
            parts.append(part)
            room -= len(part)
        self._queued -= PIECE_BYTES - room
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _notify(self) -> None:
        while self._marks and self.has_left(self._marks[0][0]):
            self._marks.popleft()[1]()
