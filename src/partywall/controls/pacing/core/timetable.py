"""When each token of a reply is due.

Invariant: a timetable is a function of the request's own start and size, and of the policy. It allows for a cache
miss on a fully loaded engine, and for the turns that the request must sit out.
"""

import math

from partywall.controls.core.demand import Demand
from partywall.controls.windows.core.calendar import Calendar


class Timetable:
    def __init__(self, demand: Demand, start: float, calendar: Calendar | None = None) -> None:
        self.start, self.tokens = start, demand.tokens
        self._per_token = demand.costs.timing.per_token
        # Each segment is the time at which its first token is due, and the number of tokens before it.
        self._segments = [] if calendar else [(start + demand.costs.first_token(), 0)]
        done = 0
        while calendar and (done < demand.tokens or not self._segments):
            segment = calendar.next_segment(demand, start, done)
            self._segments.append((segment.start + demand.costs.first_token(done), done))
            start, done = segment.turn.end, done + segment.tokens

    @property
    def first(self) -> float:
        return self._segments[0][0]

    @property
    def last(self) -> float:
        """Returns when the end of the longest reply is due. The end counts as one more token."""
        first, before = self._segments[-1]
        return first + (self.tokens - before) * self._per_token

    def due_by(self, time: float) -> int:
        ceiling = math.inf
        for first, before in reversed(self._segments):
            if time >= first - 1e-7:
                return int(min(ceiling, before + 1 + math.floor((time - first + 1e-7) / self._per_token)))
            ceiling = before
        return 0
