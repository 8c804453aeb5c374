"""Whose each connection is, and which to close when there are too many.

Invariants: a newcomer is never turned away for what others hold, so no reply counts them; room is made
at the cost of whoever holds most; and a connection that has an owner is closed only while it is idle.
"""

from collections.abc import Iterator
from typing import Protocol

from partywall.net.limits import ConnectionLimits


class Member(Protocol):
    def evict(self) -> None:
        """Close, without calling back into the table."""


class _Groups:
    """Members by key, oldest first, with the largest group found without a search."""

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
        # Few: n members make fewer than sqrt(2n) different sizes.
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


class ConnectionTable:
    def __init__(self, limits: ConnectionLimits, descriptors: int) -> None:
        self._limits = limits
        self._most = max(1, min(limits.connections, descriptors // 2))
        self._most_anonymous = max(1, min(limits.anonymous, descriptors // 4))
        self._anonymous, self._large_heads, self._owned = _Groups(), _Groups(), _Groups()
        self._idle: dict[str, dict[Member, None]] = {}
        """By owner, longest idle first."""

    def __len__(self) -> int:
        return len(self._anonymous) + len(self._owned)

    def admit(self, member: Member, address: str) -> None:
        if self._anonymous.size(address) >= self._limits.anonymous_per_address:
            self._evict(self._anonymous.oldest(address))
        elif len(self._anonymous) >= self._most_anonymous:
            self._evict(self._anonymous.oldest_of_largest())
        elif len(self) >= self._most:
            self._evict_idle()
        self._anonymous.add(member, address)

    def note_large_head(self, member: Member) -> None:
        address = self._anonymous.key_of.get(member)
        if address is None or member in self._large_heads.key_of:
            return
        if len(self._large_heads) >= self._limits.anonymous_with_large_heads:
            self._evict(self._large_heads.oldest_of_largest())
        self._large_heads.add(member, address)

    def vouch(self, member: Member) -> None:
        """An application that reads a body without naming an owner has one owner, with no cap."""
        if member in self._anonymous.key_of:
            self.remove(member)
            self._owned.add(member, "")

    def assign(self, member: Member, owner: str, most: int) -> bool:
        """False if the owner has no room and nothing idle. The member then stays what it was."""
        before = self._owned.key_of.get(member)
        if before is None and member not in self._anonymous.key_of:
            return True  # It is gone.
        if self._owned.size(owner) + (before != owner) > most:
            others = (idle for idle in self._idle.get(owner, ()) if idle is not member)
            if (longest_idle := next(others, None)) is None:
                return False
            self._evict(longest_idle)
        if before != owner:
            self.remove(member)
            self._owned.add(member, owner)
        return True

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
        # A lone anonymous connection is most likely the newcomer before this one.
        if self._anonymous and self._anonymous.size(next(self._anonymous.largest_first())) > 1:
            self._evict(self._anonymous.oldest_of_largest())
            return True
        return False

    def _evict_idle(self) -> bool:
        if not self._idle:
            return False
        owner = next(owner for owner in self._owned.largest_first() if owner in self._idle)
        self._evict(next(iter(self._idle[owner])))
        return True

    def _evict(self, member: Member) -> None:
        self.remove(member)
        member.evict()
