"""Whose each connection is, and which to close when there are too many.

Invariants:
- A newcomer is never turned away for what others hold, and room is made at the cost of whoever holds most.
- A connection that has an owner is closed only while it is idle.
- A connection that soon shows its key closes no anonymous one. If its owner is kept apart, it closes only that owner's.
"""

import secrets
from collections.abc import Iterator
from typing import Protocol

from partywall.net.clock import now
from partywall.net.limits import ConnectionLimits


class Member(Protocol):
    def evict(self) -> None:
        """Close, without calling back into the table."""


class _Groups:
    """This groups members by key, oldest first, and finds the largest group without a search."""

    def __init__(self) -> None:
        self.key_of: dict[Member, str] = {}
        self._groups: dict[str, dict[Member, None]] = {}
        self._keys_by_size: dict[int, dict[str, None]] = {}

    def __len__(self) -> int:
        return len(self.key_of)

    def size(self, key: str) -> int:
        return len(self._groups.get(key, ()))

    def oldest(self, key: str) -> Member:
        return next(iter(self._groups[key]))

    def largest_first(self) -> Iterator[str]:
        # The sort is cheap, since n members make fewer than sqrt(2n) different sizes.
        for size in sorted(self._keys_by_size, reverse=True):
            yield from self._keys_by_size[size]

    def oldest_of_largest(self) -> Member:
        return self.oldest(next(self.largest_first()))

    def add(self, member: Member, key: str) -> None:
        self.key_of[member] = key
        group = self._groups.setdefault(key, {})
        group[member] = None
        self._resize(key, len(group) - 1, len(group))

    def discard(self, member: Member) -> None:
        if (key := self.key_of.pop(member, None)) is None:
            return
        group = self._groups[key]
        del group[member]
        self._resize(key, len(group) + 1, len(group))
        if not group:
            del self._groups[key]

    def _resize(self, key: str, before: int, after: int) -> None:
        if before:
            del self._keys_by_size[before][key]
            if not self._keys_by_size[before]:
                del self._keys_by_size[before]
        if after:
            self._keys_by_size.setdefault(after, {})[key] = None


class _Anonymous:
    """This tracks connections that have shown no key. Each is counted only once it has had time to show one."""

    def __init__(self, most: int, most_per_address: int, seconds: float) -> None:
        self._most, self._most_per_address, self._seconds = most, most_per_address, seconds
        self._new: dict[Member, tuple[str, float]] = {}
        self.counted = _Groups()
        self._flood = self._draw_flood()

    def __len__(self) -> int:
        return len(self._new) + len(self.counted)

    def address_of(self, member: Member) -> str | None:
        return self._new[member][0] if member in self._new else self.counted.key_of.get(member)

    def add(self, member: Member, address: str) -> list[Member]:
        """Returns the connections to close: none, unless so many are new that the oldest must be counted early."""
        self._new[member] = address, now()
        if len(self._new) <= self._flood:
            return []
        self._flood = self._draw_flood()
        return self._count(list(self._new)[: len(self._new) // 2])

    def excess(self, time: float) -> list[Member]:
        return self._count([member for member, (_, since) in self._new.items() if time - since >= self._seconds])

    def discard(self, member: Member) -> None:
        self._new.pop(member, None)
        self.counted.discard(member)

    def _count(self, members: list[Member]) -> list[Member]:
        counted, excess = self.counted, []
        for member in members:
            counted.add(member, address := self._new.pop(member)[0])
            is_over = counted.size(address) > self._most_per_address
            if is_over or len(counted) > self._most:
                excess.append(counted.oldest(address) if is_over else counted.oldest_of_largest())
                counted.discard(excess[-1])
        return excess

    def _draw_flood(self) -> int:
        """The threshold is secret, so that nobody can stop just short of it and wait for the next connection."""
        return self._most - secrets.randbelow(self._most // 2 + 1)


class ConnectionTable:
    def __init__(self, limits: ConnectionLimits, descriptors: int) -> None:
        self._most = max(1, min(limits.connections, descriptors // 4))
        most_anonymous, large = max(1, min(limits.anonymous, descriptors // 8)), limits.anonymous_with_large_heads
        self._anonymous = _Anonymous(most_anonymous, limits.anonymous_per_address, limits.uncounted_seconds)
        self._large_heads = _Anonymous(large, large, limits.uncounted_seconds)
        self._owned = _Groups()
        self._apart: set[str] = set()
        """The connections of these owners do not count towards the total."""
        self._idle: dict[str, dict[Member, None]] = {}
        """Each owner's idle connections are kept with the longest idle first."""

    def __len__(self) -> int:
        return len(self._anonymous) + len(self._owned)

    def admit(self, member: Member, address: str) -> None:
        self._evict(*self._anonymous.add(member, address))

    def note_large_head(self, member: Member) -> None:
        address = self._anonymous.address_of(member)
        if address is not None and self._large_heads.address_of(member) is None:
            self._evict(*self._large_heads.add(member, address))

    def close_excess(self, time: float) -> None:
        """Call this on a timer, so that no connection's arrival sets the time at which another is closed."""
        self._evict(*self._anonymous.excess(time))
        self._evict(*self._large_heads.excess(time))

    def vouch(self, member: Member) -> None:
        """If the application reads a body without naming an owner, the connection gets a default, uncapped owner."""
        if self._anonymous.address_of(member) is not None:
            self._own(member, "")

    def assign(self, member: Member, owner: str, most: int, is_apart: bool) -> bool:
        """Returns False, and leaves the member as it was, if the owner has no room and no idle connection."""
        before = self._owned.key_of.get(member)
        if before is None and self._anonymous.address_of(member) is None:
            return True  # The connection has already closed.
        self._apart.add(owner) if is_apart else self._apart.discard(owner)
        if self._owned.size(owner) + (before != owner) > most:
            others = (idle for idle in self._idle.get(owner, ()) if idle is not member)
            if (longest_idle := next(others, None)) is None:
                return False
            self._evict(longest_idle)
        if before != owner:
            self._own(member, owner)
        return True

    def _own(self, member: Member, owner: str) -> None:
        self.remove(member)
        is_full = len(self._owned) >= self._most and owner not in self._apart
        if is_full and len(self._owned) - sum(map(self._owned.size, self._apart)) >= self._most:
            self._evict_idle()
        self._owned.add(member, owner)

    def mark_idle(self, member: Member) -> None:
        if (owner := self._owned.key_of.get(member)) is not None:
            self._idle.setdefault(owner, {})[member] = None

    def mark_busy(self, member: Member) -> None:
        owner = self._owned.key_of.get(member)
        if owner is not None and (idle := self._idle.get(owner)):
            idle.pop(member, None)
            if not idle:
                del self._idle[owner]

    def remove(self, member: Member) -> None:
        self.mark_busy(member)
        self._anonymous.discard(member)
        self._large_heads.discard(member)
        self._owned.discard(member)

    def free_descriptor(self) -> bool:
        """Close a connection that can be spared, if there is one."""
        if self._evict_idle():
            return True
        if counted := self._anonymous.counted:
            self._evict(counted.oldest_of_largest())
            return True
        return False

    def _evict_idle(self) -> bool:
        owners = (owner for owner in self._owned.largest_first() if owner in self._idle and owner not in self._apart)
        if (owner := next(owners, None)) is not None:
            self._evict(next(iter(self._idle[owner])))
        return owner is not None

    def _evict(self, *members: Member) -> None:
        for member in members:
            self.remove(member)
            member.evict()
