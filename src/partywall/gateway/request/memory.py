"""Bound the bytes in flight, for each tenant and in all.

Half of the total is divided among the tenants, and the other half is lent to whoever needs more. So a tenant's
small requests never wait for another's large ones. A masked or sensitive tenant never borrows, since a wait for
borrowed bytes shows the size of others' requests.
"""

import asyncio
from collections import deque

from partywall.gateway.refusal import too_many

_LONGEST_WAIT_SECONDS = 60.0


class CommonPool:
    def __init__(self) -> None:
        self.limit = self.lent = 0
        self.waiting: dict[ByteLimit, None] = {}


class ByteLimit:
    """This limits one tenant's bytes in one direction. One claim always fits by itself, however large."""

    __slots__ = ("_borrowed", "_limit", "_own", "_pool", "_queue", "used")

    def __init__(self, pool: CommonPool) -> None:
        self._pool = pool
        self._own = self._limit = self._borrowed = self.used = 0
        self._queue: deque[tuple[int, asyncio.Future[None]]] | None = None

    def set_terms(self, own: int, limit: int) -> None:
        """Bytes beyond `own` are borrowed, if `limit` is higher."""
        self._own, self._limit = own, limit

    async def claim(self, size: int) -> None:
        """Wait until `size` bytes fit. Claims are served in the order they were made."""
        if not self._queue and self.fits(size):
            self.add(size)
            return
        self._queue = queue = self._queue or deque()
        queue.append(entry := (size, asyncio.get_running_loop().create_future()))
        self._pool.waiting[self] = None
        try:
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                await entry[1]
        except (TimeoutError, asyncio.CancelledError) as error:
            if entry in queue:
                queue.remove(entry)
            self.give_back(0 if entry[1].cancelled() else size)
            if isinstance(error, TimeoutError):
                raise too_many("too_many_bytes", "too many bytes are in flight; see limits.in_flight_mb") from None
            raise

    def fits(self, size: int) -> bool:
        if self.used + size <= self._own:
            return True
        pool, more = self._pool, self._borrowing_at(self.used + size) - self._borrowed
        if self.used and self.used + size > self._limit:
            return False
        return more <= 0 or not pool.lent or pool.lent + more <= pool.limit

    def add(self, size: int) -> None:
        """Count bytes that are already in memory, whether or not they fit."""
        self.used += size
        borrowed = self._borrowing_at(self.used)
        self._pool.lent += borrowed - self._borrowed
        self._borrowed = borrowed

    def give_back(self, size: int) -> None:
        self.add(-size)
        for byte_limit in list(self._pool.waiting):
            byte_limit._admit_waiting()

    def _borrowing_at(self, used: int) -> int:
        return used - self._own if self._limit > self._own < used else 0

    def _admit_waiting(self) -> None:
        queue, admitted = self._queue, False
        while queue and (queue[0][1].cancelled() or self.fits(queue[0][0])):
            size, granted = queue.popleft()
            if not granted.cancelled():
                self.add(size)
                granted.set_result(None)
                admitted = True
        if admitted or not queue:
            del self._pool.waiting[self]
        if admitted and queue:
            self._pool.waiting[self] = None  # Move to the back, so that tenants take turns.


class Claim:
    """A claim is the part of a `ByteLimit` that one request holds."""

    __slots__ = ("_byte_limit", "size")

    def __init__(self, byte_limit: ByteLimit) -> None:
        self._byte_limit, self.size = byte_limit, 0

    async def wait_for(self, size: int) -> None:
        await self._byte_limit.claim(size)
        self.size += size

    def resize(self, size: int) -> bool:
        """Set the claim to `size` bytes in any case, and return whether they fit."""
        more, self.size = size - self.size, size
        if more < 0:
            self._byte_limit.give_back(-more)
        if more <= 0:
            return True
        fits = self._byte_limit.fits(more)
        self._byte_limit.add(more)
        return fits

    def replace(self, size: int) -> bool:
        """Resize the claim, and return whether `size` would have fitted as a new claim."""
        self._byte_limit.add(-self.size)
        fits = size <= self.size or self._byte_limit.fits(size)
        self._byte_limit.add(self.size)
        self.resize(size)
        return fits

    def release(self) -> None:
        self.resize(0)
