"""One connection of the client. Bytes are timestamped as they are read from the socket, before any task runs.

Invariants: it carries one request at a time, and goes back to its pool only with nothing left on either side.
"""

import asyncio
from collections.abc import Sequence
from typing import cast

import httptools

from partywall.net.clock import now
from partywall.net.kernel import readability, unacknowledged
from partywall.net.outbox import Outbox
from partywall.net.response import NetworkError, NetworkTimeout, Response

_MAX_HEAD_BYTES = 1 << 18
_LARGE_READ_BYTES = 128 << 10


class ClientConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.idle: list[ClientConnection] | None = None
        self.arrived_at = 0.0
        self.received = 0
        self.never_arrived = False
        """This is true if the last request provably did not reach the peer."""
        self._request_at = self._overhead = 0
        self._is_unasked = False
        self._is_paused = self._is_yielding = False
        self._parser = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._headers: dict[str, str] = {}
        self._silence = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        self._descriptor: int = transport.get_extra_info("socket").fileno()
        self._is_readable = readability(self._descriptor)
        self._outbox = Outbox(self.socket)
        self._outbox.watch(tls=transport.get_extra_info("ssl_object") is not None)

    @property
    def is_stale(self) -> bool:
        """Returns whether the peer has closed this idle connection, even if the loop has not seen that yet."""
        return self.socket.is_closing() or bool(self._is_readable())

    def send(self, parts: Sequence[bytes], size: int, silence: float) -> Response:
        self.received, self.never_arrived = 0, self.socket.is_closing()
        if self.never_arrived:
            raise NetworkError("the connection closed")
        self._response = response = Response(self.socket.abort)
        response.on_room = self._regulate
        self._request_at = self._outbox.written
        self._outbox.send_parts(parts, size)
        # A timer left from an earlier request serves this one too, and is cheaper than a new one.
        if not self._watchdog or silence != self._silence:
            self._silence = silence
            self._watch_in(silence)
        return response

    def _watch_in(self, seconds: float) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        self._watchdog = asyncio.get_running_loop().call_later(seconds, self._watch)

    def _watch(self) -> None:
        self._watchdog = None
        if not (response := self._response):
            return
        # The peer does not count as silent while we pause reading, or while it is still reading the request.
        active_at = now() if self._is_paused else max(response.active_at, self._outbox.moved_at)
        if (left := active_at + self._silence - now()) > 0.002 or self._is_paused:
            self._watch_in(left)
        else:
            response.fail(NetworkTimeout(f"no answer for {self._silence:g} s"))

    def data_received(self, data: bytes) -> None:
        self.arrived_at = now()
        self.received += len(data)
        self._overhead += len(data)
        response = self._response
        try:
            self._parser.feed_data(data)
            valid = response is not None and self._overhead < _MAX_HEAD_BYTES and not self._is_unasked
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            valid = False
        if not valid:
            if response:
                response.fail(NetworkError("the reply is not valid HTTP"))
            self.socket.abort()
        elif self.received > _LARGE_READ_BYTES:
            if len(data) > _LARGE_READ_BYTES and self._response and not self._is_yielding:
                # Yield to other connections, since uvloop would read this one up to 32 times in a row.
                self._is_yielding = True
                asyncio.get_running_loop().call_soon(self._stop_yielding)
            self._regulate()

    def _stop_yielding(self) -> None:
        self._is_yielding = False
        self._regulate()

    def _regulate(self) -> None:
        response = self._response
        pause = response is not None and (response.is_full or self._is_yielding)
        if pause == self._is_paused or self.socket.is_closing():
            return
        self._is_paused = pause
        if pause:
            self.socket.pause_reading()
            return
        if response:
            response.active_at = now()
        self.socket.resume_reading()

    def pause_writing(self) -> None:
        self._outbox.pause()

    def resume_writing(self) -> None:
        self._outbox.resume()

    def eof_received(self) -> None:
        if self._response and not self.received:
            # A FIN acknowledges all that the peer received, so a wholly unacknowledged request came after the close.
            handed_over = self._outbox.written - self._outbox.unread - self._request_at
            in_flight = unacknowledged(self._descriptor)
            self.never_arrived = in_flight is not None and in_flight >= handed_over
        if self._outbox.unread:
            self.socket.abort()  # A close would wait for a peer that may never read.

    def connection_lost(self, exc: Exception | None) -> None:
        self._outbox.lose()
        if self.idle and self in self.idle:
            self.idle.remove(self)
        if self._watchdog:
            self._watchdog.cancel()
        if response := self._response:
            framed = "content-length" in response.headers or "transfer-encoding" in response.headers
            if response.status and not framed and not exc:
                response.finish(now())
            else:
                response.fail(NetworkError("the connection closed before the reply ended"))
        self._response = None
        del self._parser  # The parser refers to this object, and only the cycle collector would free the two.

    def on_message_begin(self) -> None:
        if not self._response:
            self._is_unasked = True  # An unsolicited reply would pass for the reply to the next request.

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._response and not self._response.status:  # A trailer must not pass for the next reply's header.
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        headers, self._headers = self._headers, {}
        if self._response and (status := self._parser.get_status_code()) >= 200:
            self._overhead = 0
            self._response.begin(status, headers, self.arrived_at)

    def on_body(self, data: bytes) -> None:
        self._overhead = 0
        if self._response:
            self._response.append(data, self.arrived_at)

    def on_message_complete(self) -> None:
        response = self._response
        if not response or not response.status:
            return
        self._response, self._overhead = None, 0
        response.finish(self.arrived_at)
        # llama.cpp closes after a stream although it says Keep-Alive.
        doomed = response.headers.get("server") == "llama.cpp" and "transfer-encoding" in response.headers
        if self._outbox.unread:
            self.socket.abort()  # The peer answered early, and would read the rest of this request as the next one.
        elif self.idle is not None and self._parser.should_keep_alive() and not doomed:
            self.idle.append(self)
        else:
            self.socket.close()
