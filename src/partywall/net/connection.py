"""One client connection of the server: when to read, when to start a request, and when to close.

Invariants: one request is handled at a time; every wait for the client has a limit; and beyond a body that
the application asked for, it holds one head and about one window of input.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import cast

from partywall.net.clock import now
from partywall.net.connection_table import ConnectionTable
from partywall.net.exchange import JSON, WINDOW_BYTES, BodyError, Exchange
from partywall.net.kernel import unacknowledged, was_reset
from partywall.net.limits import ConnectionLimits
from partywall.net.outbox import PIECE_BYTES, Outbox
from partywall.net.parser import BadRequest, RequestParser
from partywall.net.reply import Reply, head

_UNREAD_BEFORE_NEXT = 64 << 10


@dataclass
class Site:
    """The connections of one server share this state."""

    dispatch: Callable[[Exchange, Reply], None]
    limits: ConnectionLimits
    table: ConnectionTable
    tls: bool = False
    connections: set["Connection"] = field(default_factory=set)
    buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(PIECE_BYTES)))
    window: memoryview = field(default_factory=lambda: memoryview(bytearray(WINDOW_BYTES)))


class Connection(asyncio.BufferedProtocol):
    """Implements `Carrier` for its replies, and `Member` for the table."""

    def __init__(self, site: Site, sock: socket.socket, peer: str) -> None:
        self._site, self._limits, self._socket, self._peer = site, site.limits, sock, peer
        self._parser = RequestParser(self._begin, site.limits)
        self._exchange: Exchange | None = None
        self._reply: Reply | None = None
        self._backlog = b""
        """These bytes have been read and not yet parsed."""
        self._offered = site.window
        self._heard_at = now()
        self._deadline = self._heard_at + site.limits.head_seconds
        self._probe_at = inf
        self._is_open = self._is_idle = self._is_paused = self._is_yielding = self._saw_eof = False
        self._is_last = False
        """If this is set, no request is started after the one in progress."""
        self._is_deaf = False
        """If this is set, input is discarded."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.outbox = Outbox(self._transport)
        self.outbox.watch(self._site.tls)
        self._is_open = True
        if self._is_last:
            self.abort()
        elif self._site.tls:
            transport.set_read_buffer_limits(2 * WINDOW_BYTES)  # type: ignore[attr-defined]

    def connection_lost(self, exc: Exception | None) -> None:
        was_open, exchange = self._is_open, self._exchange
        self._is_open, self._is_last, self._is_deaf = False, True, True
        self._exchange, self._reply, self._backlog = None, None, b""
        self._site.connections.discard(self)
        self._site.table.remove(self)
        self._parser.close()
        if was_open:
            self.outbox.lose()
        if exchange:
            exchange.on_demand = None
            exchange.hang_up()

    def get_buffer(self, sizehint: int) -> memoryview:
        incoming = self._parser.incoming
        # Chunks can be tiny, and each costs a call: only a plain body is read in large pieces.
        is_bulk = incoming and incoming.wanted and "content-length" in incoming.headers
        self._offered = self._site.buffer if is_bulk or self._is_deaf else self._site.window
        return self._offered

    def buffer_updated(self, nbytes: int) -> None:
        self._heard_at = now()
        if nbytes == len(self._offered) and not self._is_yielding:
            # Yield to other connections, since uvloop would read this one up to 32 times in a row.
            self._is_yielding = True
            asyncio.get_running_loop().call_soon(self._stop_yielding)
        if not self._is_deaf:
            self._backlog += self._offered[:nbytes].tobytes()
        self._advance()

    def eof_received(self) -> bool:
        self._saw_eof = True
        exchange, time = self._exchange, now()
        is_half_close = time - self._heard_at <= self._limits.half_close_seconds
        if self._site.tls:
            return False  # The loop's TLS has no half-close.
        if exchange and not (exchange.complete and is_half_close):
            self.abort()
            return False
        if exchange:
            self._probe_at = time + self._limits.probe_seconds
        elif not self._backlog:
            self._close()
        return True

    def pause_writing(self) -> None:
        self.outbox.pause()

    def resume_writing(self) -> None:
        self.outbox.resume()

    def enforce_deadlines(self, time: float) -> None:
        if not self._is_open:
            return
        stalled_since = self.outbox.stalled_since
        if stalled_since is not None and time - stalled_since > self._limits.unread_seconds:
            self.abort()
        elif (self._saw_eof or self._is_paused) and was_reset(self._socket):
            self.abort()  # The loop is not watching this socket.
        elif time > self._probe_at and self._reply:
            # A half-closed client ignores a 100 Continue, while the kernel of one that has left answers with a reset.
            self._probe_at = inf
            self._reply.send_continue()
        elif time > self._deadline:
            self._time_out()

    def wind_down(self) -> None:
        """Close once the reply in progress, if any, has been sent."""
        self._is_last = True
        if not self._is_open:
            self.abort()
        elif not self._exchange:
            self._close()

    def abort(self) -> None:
        self._is_last = self._is_deaf = True
        if self._is_open:
            self._transport.abort()
        else:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # This ends a TLS handshake. The loop closes the socket.

    def evict(self) -> None:
        if self._is_open and self._site.tls and self._is_idle and unacknowledged(self._socket.fileno()):
            self._close()  # The end of a reply may still wait beneath TLS, where the outbox cannot see it.
        else:
            self.abort()

    def belongs_to(self, owner: str, most: int, is_apart: bool = False) -> bool:
        has_room = self._site.table.assign(self, owner, most, is_apart)
        if not has_room:
            self.wind_down()
        elif self._is_idle:
            self._site.table.mark_idle(self)
        return has_room

    def closes_after_reply(self) -> bool:
        self._is_last = self._is_last or not (self._exchange and self._exchange.complete)
        return self._is_last

    def reply_ended(self) -> None:
        if not (exchange := self._exchange):
            return
        exchange.on_hang_up = exchange.on_demand = None
        self._exchange = self._reply = None
        self._deadline = self._probe_at = inf
        if self._is_last:
            self._close()
            return
        if self._backlog or self._saw_eof:
            self._advance()
        if not (self._exchange or self._is_last):
            self.outbox.when_left(self.outbox.written, self._flushed)

    def _begin(self, method: str, path: str, headers: dict[str, str], is_old: bool, keep_alive: bool) -> Exchange:
        self._reply = Reply(self, method == "HEAD", is_old, self._limits.unread_bytes)
        self._exchange = exchange = Exchange(method, path, headers, self._reply, self._limits.body_bytes, self._peer)
        exchange.on_demand = self._demand
        self._is_last = is_old or not keep_alive
        self._deadline = inf
        if self._saw_eof:
            self._probe_at = now() + self._limits.probe_seconds
        if self._is_idle:
            self._is_idle = False
            self._site.table.mark_busy(self)
        self._site.dispatch(exchange, self._reply)
        return exchange

    def _demand(self) -> None:
        """This is called when the application waits for the body, or for its first window."""
        exchange, reply = self._exchange, self._reply
        assert exchange and reply
        if exchange.wanted:
            self._site.table.vouch(self)
        if not (exchange.complete or exchange.error):
            self._deadline = now() + self._limits.body_seconds
            if exchange.wanted and exchange.expects_continue:
                reply.send_continue()
            self._advance()

    def _advance(self) -> None:
        """Parse what may be parsed now, and read on only if there is room."""
        parser, data, at = self._parser, self._backlog, 0
        try:
            while at < len(data) and not self._is_deaf and (parser.incoming or self._may_begin()):
                was_between = not (parser.overhead or parser.incoming)
                at = parser.feed(data, at)
                if was_between and not self._exchange:
                    self._deadline = now() + self._limits.head_seconds
            if parser.overhead > WINDOW_BYTES:
                self._site.table.note_large_head(self)
            self._backlog = data[at:]
        except BadRequest as error:
            self._refuse(error)
        exchange = self._exchange
        if exchange and (exchange.complete or exchange.error or self._holds_a_window()):
            self._deadline = inf
        if self._saw_eof and not self._backlog:
            self._run_dry()
        if self._is_paused or self._is_yielding or self._backlog or parser.incoming:
            self._regulate()

    def _may_begin(self) -> bool:
        return not (self._exchange or self._is_last) and self.outbox.unread <= _UNREAD_BEFORE_NEXT

    def _holds_a_window(self) -> bool:
        incoming = self._parser.incoming
        return incoming is not None and not incoming.wanted and incoming.received > WINDOW_BYTES

    def _regulate(self) -> None:
        is_full = not self._is_deaf and (len(self._backlog) >= WINDOW_BYTES or self._holds_a_window())
        pause = is_full or self._is_yielding
        if pause == self._is_paused or self._saw_eof or self._transport.is_closing():
            return
        self._is_paused = pause
        if pause:
            self._transport.pause_reading()
        else:
            self._heard_at = now()  # An EOF may have waited out the pause.
            self._transport.resume_reading()

    def _stop_yielding(self) -> None:
        self._is_yielding = False
        if self._is_open:
            self._regulate()

    def _run_dry(self) -> None:
        """Handle the end of input, once all that the client sent has been parsed."""
        if not self._exchange:
            self._close()
        elif not self._exchange.complete:
            self._fail_body(BodyError(400, "the connection closed before the body ended"))

    def _flushed(self) -> None:
        if self._exchange or self._is_last or self.outbox.unread:
            return
        self._is_idle = True
        self._site.table.mark_idle(self)
        self._deadline = min(self._deadline, now() + self._limits.idle_seconds)
        if self._backlog:
            self._advance()

    def _time_out(self) -> None:
        self._deadline = inf
        if self._exchange:
            self._fail_body(BodyError(408, "the body did not arrive in time"))
        elif self._transport.is_closing():
            self.abort()
        else:
            self._is_last = self._is_deaf = True
            self.outbox.when_left(self.outbox.written, self._close_transport)

    def _fail_body(self, error: BodyError) -> None:
        assert self._exchange
        self._is_last = self._is_deaf = True
        self._backlog = b""
        self._exchange.end_body(error)
        self._regulate()

    def _refuse(self, error: BadRequest) -> None:
        if self._exchange:
            self._fail_body(BodyError(error.status, str(error)))
            return
        body = b'{"error":{"type":"invalid_request_error","message":"%b"}}' % str(error).encode()
        self.outbox.send(head(error.status, JSON, f"content-length: {len(body)}\r\n", close=True) + body)
        self._is_deaf = True
        self._close()

    def _close(self) -> None:
        """Close once everything written has left."""
        may_be_sending = self._is_deaf or self._is_paused or self._backlog or self._parser.incoming
        self._is_last = self._is_deaf = True
        self._backlog, self._deadline = b"", inf
        self._regulate()
        self.outbox.when_left(self.outbox.written, self._linger if may_be_sending else self._close_transport)

    def _linger(self) -> None:
        """Half-close first, since closing on a client that is still sending would reset it and lose our reply."""
        if self._saw_eof or self._transport.is_closing():
            self._close_transport()
            return
        self._deadline = now() + self._limits.linger_seconds
        self._site.table.mark_idle(self)
        if self._transport.can_write_eof():
            try:
                self._transport.write_eof()
            except OSError:
                self.abort()

    def _close_transport(self) -> None:
        if self._is_open and not self._transport.is_closing():
            self._deadline = now() + self._limits.unread_seconds  # TLS waits for the client's close_notify.
            self._site.table.mark_idle(self)
            self._transport.close()
