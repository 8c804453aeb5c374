"""Slow down after trouble, and speed up again when it is over.

A `Level` bounds how many public events a source can have, whatever causes them. Each event raises the level by one, and
the level falls at a steady rate. Above its free part, each further event doubles the source's delay, and an event is
followed by that delay. So too many events in a period would take longer than the period. `docs/shares-spec.md` has the
proof. `Notches` only adapt a figure to trouble, and bound nothing.

Invariant: each figure is a function of the events so far and of the time. So it shows no more than they do.

Times are whole microseconds.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

_QUIET = 30_000_000
_MOST_NOTCHES = 8
_EVENTS_PER_DOUBLING = 3
_FREE_PART, _SLACK, _FEWEST_SPARE = 0.25, 3, 4
_MOST_DOUBLINGS = 32


class Backoff(NamedTuple):
    free: float = 14.0
    """The level up to which the delay is the calibrated one."""
    interval: int = 2_000_000_000
    """The time in which the level falls by one."""

    def most_events(self, period: int, delay: int) -> float:
        """In any span of that length, for a source with that calibrated delay."""
        return self.free + period / self.interval + math.log2(period / delay) + _SLACK


def bits_for(events: float, choices: float) -> float:
    """All that so many events or fewer can show, if each is one of so many choices of a time and an outcome."""
    return events * math.log2(math.e * choices / events)


def least_bits(choices: float, period: int, delay: int) -> float:
    return bits_for(math.ceil(max(0.0, math.log2(period / delay)) + _SLACK + _FEWEST_SPARE), choices)


def backoff_within(bits: float, choices: float, period: int, delay: int) -> Backoff:
    """The gentlest one whose events show no more than `bits` in a period. `bits` must be `least_bits` or more."""
    events = bisect_right(range(1, int(min(bits, choices)) + 1), bits, key=lambda count: bits_for(count, choices))
    spare = max(_FEWEST_SPARE, events - _SLACK - max(0.0, math.log2(period / delay)))
    return Backoff(_FREE_PART * spare, math.ceil(period / ((1 - _FREE_PART) * spare)))


class Level:
    def __init__(self, backoff: Backoff) -> None:
        self.backoff = backoff
        self.zero_at = 0
        """When it will have fallen to 0."""

    def at(self, time: int) -> float:
        return max(0.0, (self.zero_at - time) / self.backoff.interval)

    def factor(self, time: int) -> float:
        """How many times its calibrated length the source's delay is."""
        excess = (self.zero_at - time) / self.backoff.interval - self.backoff.free
        return 2.0 ** min(excess, _MOST_DOUBLINGS) if excess > 0 else 1.0

    def record(self, time: int) -> None:
        self.zero_at = max(self.zero_at, time) + self.backoff.interval

    def raise_to(self, zero_at: int, time: int) -> None:
        """To what was known elsewhere. No source can reach the highest levels, so those come from a wrong clock."""
        if zero_at < time + (self.backoff.free + _MOST_DOUBLINGS) * self.backoff.interval:
            self.zero_at = max(self.zero_at, zero_at)


class _Count:
    """It falls at a steady rate."""

    def __init__(self) -> None:
        self.value, self.time, self.interval = 0.0, 0, 1.0

    def at(self, time: int) -> float:
        return max(0.0, self.value - max(0, time - self.time) / self.interval)

    def add(self, time: int, interval: float, most: float = math.inf) -> None:
        self.value, self.time, self.interval = min(most, self.at(time) + 1), max(time, self.time), interval


class Notches:
    """An event raises it by one if it comes soon after another, and each quiet stretch lowers it by one."""

    def __init__(self) -> None:
        self._recent, self._today = _Count(), _Count()

    def record(self, time: int, interval: float) -> None:
        """The stretch grows if events keep coming more often than one in each `interval`."""
        self._today.add(time, interval)
        quiet = _QUIET * 2 ** min(20.0, self._today.value / _EVENTS_PER_DOUBLING)
        self._recent.add(time, min(quiet, max(_QUIET, 2 * interval)), 1 + _MOST_NOTCHES)

    def at(self, time: int) -> float:
        return max(0.0, self._recent.at(time) - 1)

    def falls_to(self, notches: int) -> int:
        """When."""
        return self._recent.time + int((self._recent.value - 1 - notches) * self._recent.interval) + 1


def rung_for(delay: float, unit: float) -> int:
    """The lowest of a doubling ladder that covers `delay`. Rung r is 2^r units long."""
    return max(0, -int(-delay // unit) - 1).bit_length()
