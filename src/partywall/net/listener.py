"""Accept connections. The loop's own server will not do, since it hides a connection until its TLS handshake ends.

Invariants: few are accepted in one loop iteration, and running out of descriptors only delays the rest.
"""

import asyncio
import errno
import socket
from collections.abc import Callable

from partywall.errors import UserError
from partywall.net.kernel import EXHAUSTED

_BACKLOG = 2048
_BATCH = 8
_RETRY_SECONDS = 0.1


async def bind(host: str, port: int, share: bool) -> list[socket.socket]:
    """Returns a listening socket for each address of `host`, all on one port."""
    sockets: list[socket.socket] = []
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        addresses = list(dict.fromkeys((family, address) for family, _, _, _, address in found))
        for family, address in addresses:
            where = (address[0], sockets[0].getsockname()[1] if sockets else port, *address[2:])
            try:
                sockets.append(socket.create_server(where, family=family, backlog=_BACKLOG, reuse_port=share))
            except OSError as error:
                is_disabled = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                if not is_disabled or (not sockets and (family, address) == addresses[-1]):
                    raise
    except OSError as error:
        for sock in sockets:
            sock.close()
        reason = str(error.strerror).partition(" (while")[0]
        raise UserError(f"cannot listen on {host}:{port}: {reason}") from None
    return sockets


class Listener:
    def __init__(
        self, sock: socket.socket, accepted: Callable[[socket.socket, str], None], free_descriptor: Callable[[], bool]
    ) -> None:
        self._socket, self._accepted, self._free_descriptor = sock, accepted, free_descriptor
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        self._watch()

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _watch(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for count in range(_BATCH):
            try:
                sock, address = self._socket.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno == errno.ECONNABORTED:
                    continue
                # Only the first attempt is sure to have had a client waiting.
                if count == 0:
                    self._back_off(error.errno in EXHAUSTED and self._free_descriptor())
                return
            self._accepted(sock, address[0])

    def _back_off(self, made_room: bool) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._retry = self._loop.call_later(0.002 if made_room else _RETRY_SECONDS, self._watch)
