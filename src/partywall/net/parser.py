"""Read requests off a stream of bytes.

Invariants: nothing is parsed past the end of a request, so a pipeline waits as plain bytes; and what is
accepted or refused does not depend on how the bytes were split.
"""

from collections.abc import Callable

import httptools

from partywall.net.exchange import Exchange
from partywall.net.limits import ConnectionLimits

_BLANK_LINE = b"\r\n\r\n"
_INVALID = "the request is not valid HTTP/1.1"

Begin = Callable[[str, str, dict[str, str], bool, bool], Exchange]
"""This callback takes the method, the path, the headers, and two flags: HTTP/1.0 and keep-alive."""


class BadRequest(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Stop(Exception):
    """This stops llhttp from inside a callback, and `feed` then names the cause."""


class RequestParser:
    def __init__(self, begin: Begin, limits: ConnectionLimits) -> None:
        self.incoming: Exchange | None = None
        """This is the request whose body is being read, if any."""
        self.overhead = 0
        """This counts the bytes of headers, chunk extensions and trailers since the last request or piece of body."""
        self._begin, self._limits = begin, limits
        self._parser = httptools.HttpRequestParser(self)
        self._url = self._tail = b""
        self._headers: dict[str, str] = {}
        self._header_count = self._body_left = 0

    def feed(self, data: bytes, start: int) -> int:
        """Parse from `start`, no further than the end of a head or of a request. Returns where it stopped."""
        if self._body_left:
            end = min(len(data), start + self._body_left)
            self._body_left -= end - start
        else:
            end = self._next_stop(data, start)
            self.overhead += end - start
        if self.overhead > self._limits.head_bytes and not self.incoming:
            raise self._too_large()
        try:
            self._parser.feed_data(data[start:end])
        except httptools.HttpParserUpgrade:
            self._decline_upgrade()
        except httptools.HttpParserError:
            if self._header_count > self._limits.headers:
                raise BadRequest(431, f"there are more than {self._limits.headers} headers") from None
            raise BadRequest(400, _INVALID) from None
        if self.overhead > self._limits.head_bytes:
            raise self._too_large()
        return end

    def close(self) -> None:
        """Break the reference cycle with llhttp, which only the cycle collector would free."""
        self.incoming = None
        self.__dict__.pop("_parser", None)
        self.__dict__.pop("_begin", None)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        self._header_count += 1
        if self._header_count > self._limits.headers:
            raise _Stop
        if self.incoming:
            return  # A trailer must not pass for a header.
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1").strip(" \t")
        self._headers[name] = f"{self._headers[name]}, {value}" if name in self._headers else value

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        version = parser.get_http_version()
        if version not in ("1.1", "1.0"):
            raise _Stop  # An HTTP/0.9 head need not end with a blank line.
        if parser.should_upgrade():
            return
        if length := headers.get("content-length"):
            if len(length) > 20:
                raise _Stop  # The length is padded with zeros, and `int` may refuse so many digits.
            self._body_left = int(length)
        path = self._url.partition(b"?")[0].decode("latin-1")
        is_old = version == "1.0"
        self.incoming = self._begin(parser.get_method().decode(), path, headers, is_old, parser.should_keep_alive())
        if self._body_left > self.incoming.limit:
            self.incoming.check_size(self._body_left)
        self._url, self._headers, self.overhead = b"", {}, 0

    def on_body(self, data: bytes) -> None:
        self.overhead = 0
        if self.incoming:
            self.incoming.add_body(data)

    def on_message_complete(self) -> None:
        if self.incoming:
            self.incoming.end_body()
        self.incoming, self._tail = None, b""
        self.overhead = self._header_count = self._body_left = 0

    def _next_stop(self, data: bytes, start: int) -> int:
        """A head and a chunked body both end with a blank line, which may straddle two reads."""
        tail = self._tail
        if tail and (at := (tail + data[start : start + 3]).find(_BLANK_LINE)) >= 0:
            end = start + at + 4 - len(tail)
        elif (at := data.find(_BLANK_LINE, start)) >= 0:
            end = at + 4
        else:
            end = len(data)
        self._tail = data[end - 3 : end] if end - start >= 3 else (tail + data[start:end])[-3:]
        return end

    def _too_large(self) -> BadRequest:
        return BadRequest(431, f"the headers are larger than {self._limits.head_bytes} bytes")

    def _decline_upgrade(self) -> None:
        """Java's client offers h2c with every request. llhttp then skips the body, so parse the head afresh."""
        method, version = self._parser.get_method(), self._parser.get_http_version()
        url, headers = self._url, self._headers
        if headers.pop("upgrade", None) is None:
            raise BadRequest(400, "tunnels are not supported")
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode("latin-1")
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._headers, self._header_count = b"", {}, 0
        try:
            self._parser.feed_data(b"%b %b HTTP/%b\r\n%b\r\n" % (method, url, version.encode(), lines))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BadRequest(400, _INVALID) from None
