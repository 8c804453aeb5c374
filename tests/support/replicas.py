"""A store that replicas share and that takes time to answer, in memory and in virtual time."""

import asyncio
import contextlib
import tempfile
from collections import defaultdict
from pathlib import Path

from partywall.gateway.background import spawn
from partywall.gateway.store.leases import LocalLeases
from partywall.net.clock import now
from tests.support.world import InlineStore, world


class DistantStore(InlineStore):
    """Also its own `Leases`. `latency` gives the seconds that the next call takes."""

    def __init__(self, path, latency=lambda: 0):
        super().__init__(path)
        self._latency, self._users = latency, 0
        self._local, self._flags, self._order = LocalLeases(), {}, defaultdict(asyncio.Lock)
        self.leases_hold = True

    async def open(self, serving):
        self._users += 1
        if self._users == 1:
            await super().open(serving)

    async def close(self):
        self._users -= 1
        if not self._users:
            await super().close()

    async def draw(self, draw):
        await asyncio.sleep(self._latency())
        return await super().draw(draw)

    def leases(self):
        return self

    @property
    def taken(self):
        return self._local.taken

    async def _round_trip(self, pool):
        async with self._order[pool]:
            await asyncio.sleep(self._latency())

    async def take(self, pool, among, tag="", *, verified=False):
        await asyncio.sleep(0)  # Behind any leave that was made before.
        await self._round_trip(pool)
        return await self._local.take(pool, among, tag)

    def leave(self, lease, tag=""):
        async def arrive():
            await self._round_trip(lease.pool)
            self._local.leave(lease, tag)

        spawn(arrive())

    def still_held(self, lease):
        return self.leases_hold

    async def raise_flag(self, name, seconds):
        is_first, self._flags[name] = not await self.flag_is_raised(name), now() + seconds
        return is_first

    async def flag_is_raised(self, name):
        return now() < self._flags.get(name, 0)


@contextlib.asynccontextmanager
async def replicas(document, count, latency=lambda: 0, **apps):
    with tempfile.TemporaryDirectory() as folder:
        store = DistantStore(Path(folder) / "store.db", latency)
        async with contextlib.AsyncExitStack() as stack:
            yield [await stack.enter_async_context(world(document, store=store, **apps)) for _ in range(count)]
