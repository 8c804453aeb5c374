"""The framing of one reply. Invariant: once it has ended, it can never write into the next one."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from http.client import responses
from typing import Protocol

from partywall.net.outbox import PIECE_BYTES, Outbox


class Carrier(Protocol):
    """A reply needs this much of its connection."""

    outbox: Outbox

    def closes_after_reply(self) -> bool: ...
    def reply_ended(self) -> None: ...
    def belongs_to(self, owner: str, most: int, is_apart: bool = False) -> bool: ...
    def abort(self) -> None: ...


def head(status: int, headers: Mapping[str, str], framing: str, close: bool) -> bytes:
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    closing = "connection: close\r\n" if close else ""
    return f"HTTP/1.1 {status} {responses.get(status, '')}\r\n{lines}{framing}{closing}\r\n".encode()


class Reply:
    """Implements `Outlet`."""

    def __init__(self, carrier: Carrier, head_only: bool, is_old: bool, unread_bytes: int) -> None:
        self.started = False
        self._carrier, self._outbox = carrier, carrier.outbox
        self._head_only, self._is_old, self._unread_bytes = head_only, is_old, unread_bytes
        self._ended_at: int | None = None
        """This is the offset of the reply's end in the connection's output, or None until it ends."""

    @property
    def ended(self) -> bool:
        return self._ended_at is not None

    @property
    def unread(self) -> int:
        later = self._outbox.written - self._mark
        return max(0, self._outbox.unread - later)

    def respond(self, status: int, headers: Mapping[str, str], *body: bytes) -> None:
        if self._ended_at is not None:
            return
        if self.started:
            self._carrier.abort()  # A second head would be read as part of the stream.
            return
        size = sum(map(len, body))
        first = self._head(status, headers, f"content-length: {size}\r\n")
        if self._head_only:
            self._outbox.send(first)
        elif size <= PIECE_BYTES:
            self._outbox.send(b"".join((first, *body)))
        else:
            self._outbox.send_parts((first, *body), size)
        self._finish()

    def start(self, headers: Mapping[str, str], data: bytes = b"") -> None:
        if self._ended_at is None:
            framing = "" if self._is_old else "transfer-encoding: chunked\r\n"
            self._stream(self._head(200, headers, framing), data, b"")

    def write(self, data: bytes) -> None:
        if self._ended_at is not None:
            return
        if self._outbox.unread > self._unread_bytes:
            self._carrier.abort()
        else:
            self._stream(b"", data, b"")

    def end(self, data: bytes = b"") -> None:
        if self._ended_at is None:
            self._stream(b"", data, b"" if self._is_old else b"0\r\n\r\n")
            self._finish()

    def corked(self) -> AbstractContextManager[None]:
        return self._outbox.corked()

    def send_continue(self) -> None:
        if not (self.started or self._is_old):
            self._outbox.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def when_flushed(self, callback: Callable[[], object]) -> None:
        self._outbox.when_left(self._mark, callback)

    def abort(self) -> None:
        if self._ended_at is None or not self._outbox.has_left(self._ended_at):
            self._carrier.abort()

    def belongs_to(self, owner: str, most: int, is_apart: bool = False) -> bool:
        return self._carrier.belongs_to(owner, most, is_apart)

    @property
    def _mark(self) -> int:
        return self._outbox.written if self._ended_at is None else self._ended_at

    def _head(self, status: int, headers: Mapping[str, str], framing: str) -> bytes:
        self.started = True
        return head(status, headers, framing, self._carrier.closes_after_reply())

    def _stream(self, before: bytes, data: bytes, after: bytes) -> None:
        if self._head_only:
            self._outbox.send(before)
        elif self._is_old or not data:
            self._outbox.send_parts((before, data, after), len(data))
        elif len(data) <= PIECE_BYTES:
            self._outbox.send(b"%b%x\r\n%b\r\n%b" % (before, len(data), data, after))
        else:
            self._outbox.send_parts((before, b"%x\r\n" % len(data), data, b"\r\n", after), len(data))

    def _finish(self) -> None:
        self._ended_at = self._outbox.written
        # The work that follows a reply's end must not delay its last write.
        self._outbox.uncork()
        self._carrier.reply_ended()
