"""Leases on numbered places: a tenant's lanes, and an engine's slots.

A place keeps the tag that its last holder left. It has none after a crash, or if the lease may have been lost.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from partywall.gateway.store.lease_table import LeaseTable


class Lease(Struct, eq=False):
    pool: str
    index: int
    previous_tag: str = ""


class Leases(Protocol):
    async def take(self, pool: str, among: range, tag: str = "", *, verified: bool = False) -> Lease:
        """Wait in line for a place. Prefer one with this tag, then one with none, then the longest unused.

        Calls to `take` and `leave` on one pool take effect in the order they were made. With `verified`, the
        place is held by nobody else and its tag is the latest, even if the store has forgotten things.
        """

    def leave(self, lease: Lease, tag: str = "") -> None: ...

    def still_held(self, lease: Lease) -> bool: ...

    async def raise_flag(self, name: str, seconds: float) -> bool:
        """Raise a flag for the other replicas to see. Returns whether this call was the first to raise it."""

    async def flag_is_raised(self, name: str) -> bool:
        """Returns True if the flag is raised, and also if the store may have forgotten it."""


@dataclass(slots=True)
class _Pool:
    table: LeaseTable = field(default_factory=LeaseTable)
    waiting: deque[tuple[range, asyncio.Future[Lease]]] = field(default_factory=deque)


class LocalLeases:
    """These leases are kept in memory, for a gateway that has its store to itself."""

    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}

    @property
    def taken(self) -> int:
        return sum(len(pool.table.busy) for pool in self._pools.values())

    async def take(self, pool: str, among: range, tag: str = "", *, verified: bool = False) -> Lease:
        state = self._pools.get(pool) or self._pools.setdefault(pool, _Pool())
        if place := state.table.take(among, tag):
            return Lease(pool, *place)
        granted: asyncio.Future[Lease] = asyncio.get_running_loop().create_future()
        state.waiting.append(entry := (among, granted))
        try:
            return await granted
        except asyncio.CancelledError:
            if granted.cancelled():
                state.waiting.remove(entry)
            else:
                self.leave(granted.result(), granted.result().previous_tag)
            raise

    def leave(self, lease: Lease, tag: str = "") -> None:
        state = self._pools[lease.pool]
        for entry in state.waiting:
            among, granted = entry
            if lease.index in among and not granted.done():
                state.waiting.remove(entry)
                granted.set_result(Lease(lease.pool, lease.index, tag))
                return
        state.table.leave(lease.index, tag)

    def still_held(self, lease: Lease) -> bool:
        return True

    async def raise_flag(self, name: str, seconds: float) -> bool:
        return True

    async def flag_is_raised(self, name: str) -> bool:
        return False
