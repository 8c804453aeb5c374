"""Who holds which of a few numbered places: a tenant's lanes, or an engine's slots.

Invariants: a place has one holder at most, and keeps a tag only if its last holder left one on purpose.
"""

from itertools import filterfalse


class LeaseTable:
    __slots__ = ("_tags", "busy")

    def __init__(self) -> None:
        self.busy: set[int] = set()
        self._tags: dict[int, str] = {}
        """These are the tags of the free places, longest unused first."""

    def take(self, among: range, tag: str) -> tuple[int, str] | None:
        """Returns a place and its old tag, or None. It prefers this tag, then no tag, then the longest unused."""
        if (index := self._choose(among, tag)) is None:
            return None
        self.busy.add(index)
        return index, self._tags.pop(index, "")

    def leave(self, index: int, tag: str) -> None:
        self.busy.remove(index)
        if tag:
            self._tags[index] = tag

    def _choose(self, among: range, tag: str) -> int | None:
        oldest = None
        for index, held in self._tags.items():
            if index in among:
                if held == tag:
                    return index
                oldest = index if oldest is None else oldest
        for index in filterfalse(self.busy.__contains__, among):
            if index not in self._tags:
                return index
        return oldest
