"""Whose turn it is on an engine.

Invariant: the calendar is a function of the policy and the clock alone. A turn is held whether or not
it is used, so nothing that a tenant does moves anyone's turn.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from partywall.controls.core.demand import SHORTEST_SEGMENT, Demand


class Turn(NamedTuple):
    number: int
    owner: str
    start: float
    end: float


class Segment(NamedTuple):
    """A segment is a stretch of generation that fits inside one turn."""

    turn: Turn
    start: float
    tokens: int


class Calendar:
    def __init__(self, turns: tuple[tuple[str, float], ...], guard: float, epoch: float) -> None:
        """Cycles count from 1970, so that replicas agree. `epoch` + the loop's time is the time of day."""
        self.turns, self.guard = turns, guard
        self._cycle = sum(length for _, length in turns)
        self._cycles_before, lead = divmod(epoch, self._cycle)
        self._origin = -lead

    def from_time(self, time: float) -> Iterator[Turn]:
        """Yield the turn at `time`, and all that follow."""
        cycle = math.floor((time - self._origin) / self._cycle)
        while True:
            start = self._origin + cycle * self._cycle
            for position, (owner, length) in enumerate(self.turns):
                if start + length > time:
                    number = (int(self._cycles_before) + cycle) * len(self.turns) + position
                    yield Turn(number, owner, start, start + length)
                start += length
            cycle += 1

    def usable(self, owner: str) -> float:
        return next(length for name, length in self.turns if name == owner) - self.guard

    def longest_resumed(self, demand: Demand) -> int:
        """Returns the most tokens for which the last segment, whose prompt holds all the text so far, fits a turn."""
        usable = self.usable(demand.turn)
        lengths = range(1, demand.tokens + 1)
        return bisect_left(lengths, True, key=lambda done: demand.costs.tokens_within(usable, done) < SHORTEST_SEGMENT)

    def next_segment(self, demand: Demand, time: float, done: int = 0) -> Segment:
        left = max(1, demand.tokens - done)
        least = min(left, SHORTEST_SEGMENT) if demand.resumable else left
        for turn in self.from_time(time):
            if turn.owner != demand.turn:
                continue
            start = max(time, turn.start)
            if (tokens := demand.costs.tokens_within(turn.end - self.guard - start, done)) >= least:
                return Segment(turn, start, min(left, tokens))
            if turn.start >= time:
                break
        raise ValueError("the request fits no turn; it should have been refused")
