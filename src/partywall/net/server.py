"""Listen, run an application for each request, and drain."""

import asyncio
import logging
import ssl
from typing import cast

from partywall.errors import UserError
from partywall.net.clock import now
from partywall.net.connection import Connection, Limits
from partywall.net.exchange import App, Exchange

_SWEEP_SECONDS = 0.5
log = logging.getLogger("partywall")


class Server:
    def __init__(self, app: App, limits: Limits | None = None) -> None:
        self._app, self._limits = app, limits or Limits()
        self._connections: set[Connection] = set()
        self._tasks: dict[Exchange, asyncio.Task[None]] = {}

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None, share: bool = False) -> int:
        """Returns the port, which the system chooses if it is 0."""
        self._loop = asyncio.get_running_loop()
        try:
            self._listener = await self._loop.create_server(
                lambda: Connection(self._dispatch, self._limits, self._connections),
                host,
                port,
                ssl=tls,
                ssl_handshake_timeout=self._limits.head_seconds if tls else None,
                reuse_port=share,
                backlog=2048,
            )
        except OSError as error:
            raise UserError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        self._sweep()
        return int(self._listener.sockets[0].getsockname()[1])

    async def drain(self, seconds: float) -> None:
        """Stop listening, let replies in progress finish for up to `seconds`, and cut the rest."""
        self._listener.close()
        for connection in list(self._connections):
            connection.wind_down()
        deadline = now() + seconds
        while (self._tasks or self._connections) and now() < deadline:
            await asyncio.sleep(0.02)
        self._sweeper.cancel()
        for connection in list(self._connections):
            connection.abort()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _dispatch(self, exchange: Exchange) -> None:
        self._tasks[exchange] = self._loop.create_task(self._run(exchange))

    async def _run(self, exchange: Exchange) -> None:
        try:
            await self._app(exchange)
        except Exception:
            log.exception("request_crashed")
        finally:
            del self._tasks[exchange]
            connection = cast(Connection, exchange.outlet)
            if connection.is_answering(exchange):
                connection.abort()

    def _sweep(self) -> None:
        time = now()
        for connection in list(self._connections):
            connection.enforce_deadlines(time)
        self._sweeper = self._loop.call_later(_SWEEP_SECONDS, self._sweep)
