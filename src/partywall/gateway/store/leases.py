"""Numbered places of which there are only so many: a tenant's lanes, and an engine's slots.

A lease remembers a tag, which says whose tokens its slot holds. A tag is kept only by a holder that
leaves it on purpose: after a crash or a doubt the lease is cold, and is used with reuse turned off.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Protocol

from msgspec import Struct


class Lease(Struct, eq=False):
    pool: str
    index: int
    warm: bool
    """It holds the taker's tag."""
    previous_tag: str = ""
    waited: bool = False


class Leases(Protocol):
    async def take(self, pool: str, among: range, tag: str = "") -> Lease:
        """First come, first served. Prefers a lease with this tag, then a cold one, then the longest unused."""

    def leave(self, lease: Lease, tag: str = "") -> None: ...

    def still_held(self, lease: Lease) -> bool: ...

    async def raise_flag(self, name: str, seconds: float) -> None:
        """Tell the other replicas, if there are any."""

    async def flag_is_raised(self, name: str) -> bool: ...


@dataclass(slots=True)
class _Pool:
    busy: set[int] = field(default_factory=set)
    tags: dict[int, str] = field(default_factory=dict)
    """Of free leases, longest unused first."""
    waiting: deque[tuple[range, str, asyncio.Future[Lease]]] = field(default_factory=deque)


class LocalLeases:
    """For a gateway that has its store to itself."""

    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}

    @property
    def taken(self) -> int:
        return sum(len(pool.busy) for pool in self._pools.values())

    async def take(self, pool: str, among: range, tag: str = "") -> Lease:
        state = self._pools.get(pool) or self._pools.setdefault(pool, _Pool())
        if (index := _choose(state, among, tag)) is not None:
            return _occupy(state, pool, index, tag, waited=False)
        granted: asyncio.Future[Lease] = asyncio.get_running_loop().create_future()
        state.waiting.append(entry := (among, tag, granted))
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
        state.busy.remove(lease.index)
        if tag:
            state.tags[lease.index] = tag
        for entry in state.waiting:
            among, wanted, granted = entry
            if lease.index in among and not granted.done():
                state.waiting.remove(entry)
                granted.set_result(_occupy(state, lease.pool, lease.index, wanted, waited=True))
                return

    def still_held(self, lease: Lease) -> bool:
        return True

    async def raise_flag(self, name: str, seconds: float) -> None:
        """There is nobody to tell."""

    async def flag_is_raised(self, name: str) -> bool:
        return False


def _choose(state: _Pool, among: range, tag: str) -> int | None:
    oldest = None
    for index, held in state.tags.items():
        if index in among:
            if held == tag:
                return index
            oldest = index if oldest is None else oldest
    for index in filterfalse(state.busy.__contains__, among):
        if index not in state.tags:
            return index
    return oldest


def _occupy(state: _Pool, pool: str, index: int, tag: str, waited: bool) -> Lease:
    state.busy.add(index)
    previous = state.tags.pop(index, "")
    return Lease(pool, index, bool(tag) and previous == tag, previous, waited)
