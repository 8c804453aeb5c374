"""Listen, run an application for each request, and drain."""

import asyncio
import logging
import resource
import socket
import ssl
import sys
from functools import cached_property

from partywall.net.clock import now
from partywall.net.connection import Connection, Site
from partywall.net.connection_table import ConnectionTable
from partywall.net.exchange import App, Exchange
from partywall.net.kernel import limit_unsent
from partywall.net.limits import ConnectionLimits
from partywall.net.listener import Listener, bind
from partywall.net.outbox import PIECE_BYTES
from partywall.net.reply import Reply

_SWEEP_SECONDS = 0.5
_SWEEP_SLICE_SECONDS = 0.0002
log = logging.getLogger("partywall")


def _source(peer: str) -> str:
    """Returns the key under which a peer is counted. For IPv6 that is its /64, since one client has all of it."""
    if ":" not in peer:
        return peer
    return socket.inet_pton(socket.AF_INET6, peer.partition("%")[0])[:8].hex()


class Server:
    def __init__(self, app: App, limits: ConnectionLimits | None = None) -> None:
        self._app, self._limits = app, limits or ConnectionLimits()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        table = ConnectionTable(self._limits, sys.maxsize if descriptors == resource.RLIM_INFINITY else descriptors)
        self.site = Site(self._dispatch, self._limits, table)
        self._tasks: dict[Exchange | Connection, asyncio.Task[None]] = {}

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None, share: bool = False) -> int:
        """Returns the port, which the system chooses if it is 0."""
        self._tls, self.site.tls = tls, tls is not None
        sockets = await bind(host, port, share)
        self._listeners = [Listener(sock, self._accepted, self.site.table.free_descriptor) for sock in sockets]
        self._sweeper = self._loop.create_task(self._sweep())
        return int(sockets[0].getsockname()[1])

    async def drain(self, seconds: float) -> None:
        """Stop listening, let replies in progress finish for up to `seconds`, and cut the rest."""
        while self._listeners:
            self._listeners.pop().close()
        connections = self.site.connections
        for connection in list(connections):
            connection.wind_down()
        deadline = now() + seconds
        while (self._tasks or connections) and now() < deadline:
            await asyncio.sleep(0.02)
        for connection in list(connections):
            connection.abort()
        tasks = [self._sweeper, *self._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _accepted(self, sock: socket.socket, peer: str) -> None:
        connection = Connection(self.site, sock, peer)
        self.site.table.admit(connection, _source(peer))
        self.site.connections.add(connection)
        self._tasks[connection] = self._loop.create_task(self._open(connection, sock))

    async def _open(self, connection: Connection, sock: socket.socket) -> None:
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            limit_unsent(sock, PIECE_BYTES)
            await self._loop.connect_accepted_socket(
                lambda: connection,
                sock,
                ssl=self._tls,
                ssl_handshake_timeout=self._limits.head_seconds if self._tls else None,
            )
        except OSError:
            connection.connection_lost(None)
        finally:
            del self._tasks[connection]

    def _dispatch(self, exchange: Exchange, reply: Reply) -> None:
        self._tasks[exchange] = self._loop.create_task(self._run(exchange, reply))

    async def _run(self, exchange: Exchange, reply: Reply) -> None:
        try:
            await self._app(exchange)
        except Exception:
            log.exception("request_crashed")
        finally:
            del self._tasks[exchange]
            if not reply.ended:
                reply.abort()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.site.table.close_excess(now())
            waiting = list(self.site.connections)
            while waiting:
                time = now()
                while waiting and now() - time < _SWEEP_SLICE_SECONDS:
                    waiting.pop().enforce_deadlines(time)
                await asyncio.sleep(0)
