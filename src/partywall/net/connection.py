"""One client connection of the server.

Invariants: one request is handled at a time; every wait for the client has a limit; and the bytes held
for a client that does not read are bounded, so an application never has to wait for its client.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import responses
from typing import cast

import httptools

from partywall.net.clock import now
from partywall.net.exchange import JSON, BodyError, Exchange

_MAX_PIPELINED = 16
_LINGER_SECONDS = 5.0


@dataclass(frozen=True)
class Limits:
    head_bytes: int = 64 << 10
    body_bytes: int = 32 << 20
    unread_bytes: int = 16 << 20
    connections: int = 16384
    head_seconds: float = 10
    body_seconds: float = 60
    idle_seconds: float = 75
    unread_seconds: float = 60


class Connection(asyncio.Protocol):
    """Also the `Outlet` of the request being handled."""

    def __init__(self, dispatch: Callable[[Exchange], None], limits: Limits, peers: set["Connection"]) -> None:
        self._dispatch, self._limits, self._peers = dispatch, limits, peers
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[Exchange] = deque()
        self._incoming: Exchange | None = None
        self._url = b""
        self._headers: dict[str, str] = {}
        self._size = 0
        """Bytes since the last piece of body: headers, chunk extensions and trailers."""
        self._last: Exchange | None = None
        self._closing = False
        self._unchunked: Exchange | None = None
        self._read_deadline: float | None = now() + limits.head_seconds
        self._write_deadline: float | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._peers.add(self)
        if len(self._peers) > self._limits.connections:
            self._refuse(503, "too many connections")

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.discard(self)
        self._closing = True
        if self._requests:
            self._requests[0].hang_up()
        self._requests.clear()
        self._incoming = self._last = self._unchunked = None
        del self._parser  # It holds this object: without this, only the cycle collector frees either.

    def data_received(self, data: bytes) -> None:
        if self._closing:
            return
        self._size += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP/1.1")
        else:
            if self._size > self._limits.head_bytes:
                self._refuse(431, f"the headers are larger than {self._limits.head_bytes} bytes")

    def pause_writing(self) -> None:
        self._write_deadline = now() + self._limits.unread_seconds

    def resume_writing(self) -> None:
        self._write_deadline = None

    def enforce_deadlines(self, time: float) -> None:
        if self._write_deadline and time > self._write_deadline:
            self._socket.abort()
        elif self._read_deadline and time > self._read_deadline:
            if self._incoming and not self._incoming.complete and self._requests:
                self._incoming.end_body(BodyError(408, "the body did not arrive in time"))
                self._stop_after(self._incoming)
            elif self._socket.is_closing():
                self._socket.abort()
            elif not self._requests:
                self._socket.close()
                self._read_deadline = time + self._limits.unread_seconds

    def wind_down(self) -> None:
        """Close once the reply in progress, if any, has been sent."""
        if self._requests:
            self._last = self._requests[0]
        else:
            self._socket.close()

    def abort(self) -> None:
        self._socket.abort()

    @property
    def unread(self) -> int:
        return self._socket.get_write_buffer_size()

    def when_flushed(self, callback: Callable[[], object]) -> None:
        callback()

    def belongs_to(self, owner: str, most: int) -> bool:
        return True

    def is_answering(self, exchange: Exchange) -> bool:
        return bool(self._requests) and self._requests[0] is exchange

    def on_message_begin(self) -> None:
        self._url, self._headers = b"", {}
        self._read_deadline = now() + self._limits.head_seconds

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        if self._incoming:
            return  # A trailer: it must not pass for a header.
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1").strip(" \t")
        self._headers[name] = f"{self._headers[name]}, {value}" if name in self._headers else value

    def on_headers_complete(self) -> None:
        if self._closing or self._parser.should_upgrade():
            return
        path = self._url.partition(b"?")[0].decode("latin-1")
        self._incoming = exchange = Exchange(
            self._parser.get_method().decode(), path, self._headers, self, self._limits.body_bytes
        )
        self._size = 0
        self._read_deadline = now() + self._limits.body_seconds
        if self._parser.get_http_version() == "1.0":
            self._unchunked = self._unchunked or exchange
        if self._unchunked or not self._parser.should_keep_alive():
            self._last = self._last or exchange
        self._requests.append(exchange)
        exchange.check_size(int(self._headers.get("content-length", 0)))
        if len(self._requests) > _MAX_PIPELINED:
            self._refuse(400, "too many pipelined requests")
        elif len(self._requests) == 1:
            if self._headers.get("expect", "").lower() == "100-continue":
                self._send(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._dispatch(exchange)
        else:
            self._socket.pause_reading()

    def on_body(self, data: bytes) -> None:
        self._size = 0
        if self._incoming:
            self._incoming.add_body(data)

    def on_message_complete(self) -> None:
        if self._incoming:
            self._incoming.end_body()
        self._incoming, self._size, self._read_deadline = None, 0, None

    def respond(self, status: int, headers: Mapping[str, str], *parts: bytes) -> None:
        if self._requests:
            body = b"".join(parts)
            head = self._head(status, headers, f"content-length: {len(body)}\r\n")
            self._send(head if self._requests[0].method == "HEAD" else head + body)
            self._next()

    def start(self, headers: Mapping[str, str], data: bytes = b"") -> None:
        if self._requests:
            framing = "transfer-encoding: chunked\r\n" if self._chunked else ""
            self._send(self._head(200, headers, framing) + self._chunk(data))

    def write(self, data: bytes) -> None:
        self._send(self._chunk(data))

    def end(self, data: bytes = b"") -> None:
        if self._requests:
            self._send(self._chunk(data) + (b"0\r\n\r\n" if self._chunked else b""))
            self._next()

    @property
    def _chunked(self) -> bool:
        return self._unchunked is None or not self.is_answering(self._unchunked)

    def _chunk(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self._chunked else data

    def _head(self, status: int, headers: Mapping[str, str], framing: str) -> bytes:
        if self._requests and not self._requests[0].complete:
            self._stop_after(self._requests[0])
        if not self._requests or self._requests[0] is self._last:
            framing += "connection: close\r\n"
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        return f"HTTP/1.1 {status} {responses.get(status, '')}\r\n{lines}{framing}\r\n".encode()

    def _send(self, data: bytes) -> None:
        if self._socket.is_closing():
            return
        if self._write_deadline and self._socket.get_write_buffer_size() > self._limits.unread_bytes:
            self._socket.abort()
        else:
            self._socket.write(data)

    def _next(self) -> None:
        done = self._requests.popleft()
        done.on_hang_up = None
        if done is self._last:
            self._requests.clear()
            self._close()
        elif self._requests:
            if len(self._requests) == 1 and not self._socket.is_closing():
                self._socket.resume_reading()
            self._dispatch(self._requests[0])
        elif self._read_deadline is None:
            self._read_deadline = now() + self._limits.idle_seconds

    def _close(self) -> None:
        if self._closing:
            # The client is still sending. Closing now would reset the connection and lose our reply.
            self._incoming, self._read_deadline = None, now() + _LINGER_SECONDS
        else:
            self._closing, self._read_deadline = True, now() + self._limits.unread_seconds
            self._socket.close()

    def _stop_after(self, exchange: Exchange) -> None:
        self._last, self._closing = self._last or exchange, True

    def _refuse(self, status: int, message: str) -> None:
        self._closing = True
        if self._requests:
            self._socket.abort()
            return
        body = b'{"error":{"type":"invalid_request_error","message":"%b"}}' % message.encode()
        self._send(self._head(status, JSON, f"content-length: {len(body)}\r\n") + body)
        self._close()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers h2c with every request. llhttp then skips the body, so parse it afresh."""
        method, headers = self._parser.get_method(), self._headers
        if self._closing or headers.pop("upgrade", None) is None:
            self._refuse(400, "tunnels are not supported")
            return
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode("latin-1")
        self._parser = httptools.HttpRequestParser(self)
        again = b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, self._url, lines, rest)
        try:
            self._parser.feed_data(again)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(400, "the request is not valid HTTP/1.1")
