"""The connection to Valkey or Redis. Every script touches one key, so each is atomic on a cluster too."""

import asyncio
from typing import Any

from valkey.asyncio import BlockingConnectionPool, Valkey
from valkey.exceptions import AuthenticationError, ValkeyError

from partywall.gateway.store.interface import TIMEOUT_SECONDS, StoreError

_CONNECTIONS = 32
SERVER_MILLISECONDS = "local t = redis.call('TIME'); local now = t[1] * 1000 + math.floor(t[2] / 1000)\n"


class Link:
    def __init__(self, url: str) -> None:
        try:
            self._pool = BlockingConnectionPool.from_url(url, max_connections=_CONNECTIONS, timeout=None)
        except (ValueError, TypeError):
            raise StoreError("the store's URL is malformed; write it as redis://host:port") from None
        self._client = Valkey(connection_pool=self._pool)

    async def run(self, script: str, key: str, *arguments: str | int | bytes) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._client.execute_command("EVAL", script, 1, f"partywall:{{{key}}}", *arguments)  # type: ignore[no-untyped-call]
        except AuthenticationError:
            raise StoreError("the store refused the password") from None
        except (ValkeyError, OSError, TypeError) as error:
            raise StoreError(f"cannot use the store: {str(error)[:200] or 'it does not answer'}") from None

    async def close(self) -> None:
        await self._pool.disconnect()
