"""A tenant's replies start in the order it sent them, and those sent close together also end in order."""

import math
from collections.abc import Callable


class Line:
    __slots__ = ("began", "newest", "unstarted")

    def __init__(self, began: float = -math.inf) -> None:
        self.began = began
        self.unstarted: dict[Place, None] = {}
        self.newest: Place | None = None


def burst_line(last: Line, sent: float, quantum: float) -> Line:
    """A burst counts from its first request, so that steady traffic does not become one endless burst."""
    return last if sent - last.began <= quantum else Line(sent)


class Place:
    __slots__ = ("_after", "_before", "_close", "_line", "_sent", "on_change", "on_start")

    def __init__(self, line: Line, sent: float, close: float) -> None:
        self._line, self._sent, self._close = line, sent, close
        self._before, line.newest = line.newest, self
        self._after: Place | None = None
        self.on_change: Callable[[], object] | None = None
        """This is called when the reply may have been unblocked. It must not call `start` or `leave` directly."""
        self.on_start: Callable[[], object] | None = None
        if self._before:
            self._before._after = self
        line.unstarted[self] = None

    @property
    def may_start(self) -> bool:
        unstarted = self._line.unstarted
        return self not in unstarted or next(iter(unstarted)) is self

    @property
    def may_end(self) -> bool:
        return self.may_start and (self._before is None or self._sent - self._before._sent > self._close)

    def start(self) -> None:
        unstarted = self._line.unstarted
        if self in unstarted:
            del unstarted[self]
            if self.on_start:
                self.on_start()
            if unstarted and (notify := next(iter(unstarted)).on_change):
                notify()

    def leave(self) -> None:
        """Leave the line. It is safe to call this twice."""
        self.start()
        before, after = self._before, self._after
        self._before = self._after = self.on_change = self.on_start = None
        if before:
            before._after = after
        if self._line.newest is self:
            self._line.newest = before
        if after:
            after._before = before
            if after.on_change:
                after.on_change()
