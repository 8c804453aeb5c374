"""The HTTP client. Bytes are stamped as they leave the socket, before any task runs."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import httptools

from partywall.errors import UserError
from partywall.net.address import Address
from partywall.net.clock import now, sleep_until
from partywall.net.response import ConnectError, NetworkError, NetworkTimeout, Response

_CONNECT_SECONDS = 5.0
_CONNECT_AHEAD = 0.25
# vLLM and llama.cpp close an idle connection after 5 s.
_IDLE_SECONDS = 2.0
_MAX_HEAD_BYTES = 1 << 18


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.idle: list[_Connection] | None = None
        self.arrived_at = 0.0
        self.received = 0
        self._parser = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._headers: dict[str, str] = {}
        self._silence = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)

    def send(self, message: bytes, silence: float) -> Response:
        self.received = 0
        self._response = response = Response(self.socket.abort)
        if self.socket.is_closing():
            self._response = None
            raise NetworkError("the connection closed")
        self.socket.write(message)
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
        if (left := response.active_at + self._silence - now()) > 0.002:
            self._watch_in(left)
        else:
            response.fail(NetworkTimeout(f"no answer for {self._silence:g} s"))

    def data_received(self, data: bytes) -> None:
        self.arrived_at = now()
        self.received += len(data)
        response = self._response
        try:
            self._parser.feed_data(data)
            valid = response is not None and (response.status or self.received < _MAX_HEAD_BYTES)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            valid = False
        if not valid:
            if response:
                response.fail(NetworkError("the reply is not valid HTTP"))
            self.socket.abort()

    def connection_lost(self, exc: Exception | None) -> None:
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

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        headers, self._headers = self._headers, {}
        if self._response and (status := self._parser.get_status_code()) >= 200:
            self._response.begin(status, headers, self.arrived_at)

    def on_body(self, data: bytes) -> None:
        if self._response:
            self._response.append(data, self.arrived_at)

    def on_message_complete(self) -> None:
        response = self._response
        if not response or not response.status:
            return
        self._response = None
        response.finish(self.arrived_at)
        # llama.cpp closes after a stream although it says Keep-Alive.
        doomed = response.headers.get("server") == "llama.cpp" and "transfer-encoding" in response.headers
        if self.idle is not None and self._parser.should_keep_alive() and not doomed:
            self.idle.append(self)
        else:
            self.socket.close()


def _trusting(ca_file: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"cannot load the CA file {ca_file}: {error.strerror}") from None


class Client:
    """Implements `Transport`. Pools are named so that callers who must not notice each other share none."""

    def __init__(self, address: Address, ca_file: Path | None = None) -> None:
        self._address = address
        self._tls = _trusting(ca_file) if address.tls else None
        self._pools: defaultdict[str, list[_Connection]] = defaultdict(list)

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
        body = body if isinstance(body, bytes) else b"".join(body)
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if method != "GET":
            lines += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        where = self._address
        head = f"{method} {where.prefix}{path} HTTP/1.1\r\nhost: {where.authority}\r\n{lines}\r\n"
        message = head.encode() + body
        idle = None if pool is None else self._pools[pool]
        while idle:
            connection = idle.pop()
            if now() - connection.arrived_at > _IDLE_SECONDS:
                connection.socket.close()
                continue
            try:
                return await _exchange(connection, message, silence, 0.0)
            except NetworkError as error:
                if connection.received or isinstance(error, NetworkTimeout):
                    raise
                break  # The peer closed it as we wrote: once more, on a new one.
        if not_before:
            await sleep_until(not_before - _CONNECT_AHEAD)
        connection = await self._connect()
        connection.idle = idle
        return await _exchange(connection, message, silence, not_before)

    def close(self) -> None:
        for idle in self._pools.values():
            while idle:
                idle.pop().socket.close()

    async def _connect(self) -> _Connection:
        where = self._address
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                loop = asyncio.get_running_loop()
                _, connection = await loop.create_connection(_Connection, where.host, where.port, ssl=self._tls)
        except TimeoutError:
            raise ConnectError("timed out connecting") from None
        except ssl.SSLCertVerificationError as error:
            raise ConnectError(f"its TLS certificate is not trusted ({error.verify_message})") from None
        except ssl.SSLError:
            raise ConnectError("the TLS handshake failed") from None
        except OSError as error:
            raise ConnectError(f"cannot connect ({error.strerror or 'no address answered'})") from None
        return connection


async def _exchange(connection: _Connection, message: bytes, silence: float, not_before: float) -> Response:
    try:
        if not_before:
            await sleep_until(not_before)
        response = connection.send(message, silence)
        await response.started()
    except asyncio.CancelledError:
        connection.socket.abort()
        raise
    return response
