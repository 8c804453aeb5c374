"""The HTTP client: pools of connections. Invariant: only a GET is sent again once it may have been read."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from partywall.errors import UserError
from partywall.net.address import Address
from partywall.net.client_connection import ClientConnection
from partywall.net.clock import now, sleep_until
from partywall.net.dialing import dial
from partywall.net.response import NetworkError, NetworkTimeout, Response

_CONNECT_AHEAD = 0.25
# vLLM and llama.cpp close an idle connection after 5 s.
_IDLE_SECONDS = 2.0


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
        self._pools: defaultdict[str, list[ClientConnection]] = defaultdict(list)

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
        parts = (body,) if isinstance(body, bytes) else body
        size = sum(map(len, parts))
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if method != "GET":
            lines += f"content-type: application/json\r\ncontent-length: {size}\r\n"
        where = self._address
        head = f"{method} {where.prefix}{path} HTTP/1.1\r\nhost: {where.authority}\r\n{lines}\r\n"
        message = (head.encode(), *parts)
        idle = None if pool is None else self._pools[pool]
        while idle:
            connection = idle.pop()
            if now() - connection.arrived_at > _IDLE_SECONDS or connection.is_stale:
                connection.socket.close()
                continue
            try:
                return await _exchange(connection, message, size, silence, 0.0)
            except NetworkError as error:
                is_safe = method == "GET" or connection.never_arrived
                if connection.received or isinstance(error, NetworkTimeout) or not is_safe:
                    raise
                break  # The peer closed the connection as we wrote, so retry once on a new one.
        if not_before:
            await sleep_until(not_before - _CONNECT_AHEAD)
        connection = await dial(where, self._tls, ClientConnection)
        connection.idle = idle
        return await _exchange(connection, message, size, silence, not_before)

    def close(self) -> None:
        for idle in self._pools.values():
            while idle:
                idle.pop().socket.close()


async def _exchange(
    connection: ClientConnection, message: Sequence[bytes], size: int, silence: float, not_before: float
) -> Response:
    try:
        if not_before:
            await sleep_until(not_before)
        response = connection.send(message, size, silence)
        await response.started()
    except asyncio.CancelledError:
        connection.socket.abort()
        raise
    return response
