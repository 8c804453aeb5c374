"""Slow down after trouble, and speed up again when it is over.

A `Level` bounds how many public events a source can have, whatever causes them. Each event raises the level by one, and
the level falls at a steady rate. Above its free part, each further event doubles the source's delay, and an event is
followed by that delay. So too many events in a period would take longer than the period. `docs/shares-spec.md` has the
proof. An `Adaptation` only fits a figure to trouble, and bounds nothing.

Invariant: each figure is a function of the events so far and of the time. So it shows no more than they do.

Times are whole microseconds.
"""

import math
from bisect import bisect_right
from typing import NamedTuple

from partywall.controls.shares.core import constants


class Backoff(NamedTuple):
    free: float = 14.0
    """Up to this level, the delay is the calibrated one."""
    interval: int = 2_000_000_000
    """The level falls by one in this time."""

    def most_events(self, period: int, delay: int) -> float:
        """Returns the most events that a source with this calibrated `delay` can have in any span of `period`."""
        return self.free + period / self.interval + math.log2(period / delay) + constants.SPARE_EVENTS


def bits_for(events: float, choices: float) -> float:
    """Returns the most bits that up to `events` events can show, if each is one of `choices` times and outcomes."""
    return events * math.log2(math.e * choices / events)


def least_bits(choices: float, period: int, delay: int) -> float:
    return bits_for(
        math.ceil(max(0.0, math.log2(period / delay)) + constants.SPARE_EVENTS + constants.FEWEST_EVENTS), choices
    )


def backoff_within(bits: float, choices: float, period: int, delay: int) -> Backoff:
    """Returns the gentlest back-off that shows at most `bits` in a period. `bits` must be at least `least_bits`."""
    events = bisect_right(range(1, int(min(bits, choices)) + 1), bits, key=lambda count: bits_for(count, choices))
    spare = max(constants.FEWEST_EVENTS, events - constants.SPARE_EVENTS - max(0.0, math.log2(period / delay)))
    return Backoff(constants.FREE_PART * spare, math.ceil(period / ((1 - constants.FREE_PART) * spare)))


class Level:
    def __init__(self, backoff: Backoff) -> None:
        self.backoff = backoff
        self.zero_at = 0
        """The level will have fallen to 0 at this time."""

    def at(self, time: int) -> float:
        return max(0.0, (self.zero_at - time) / self.backoff.interval)

    def factor(self, time: int) -> float:
        """Returns the source's delay as a multiple of its calibrated delay."""
        excess = (self.zero_at - time) / self.backoff.interval - self.backoff.free
        return 2.0 ** min(excess, constants.MOST_DOUBLINGS) if excess > 0 else 1.0

    def record(self, time: int) -> None:
        self.zero_at = max(self.zero_at, time) + self.backoff.interval

    def raise_to(self, zero_at: int, time: int) -> None:
        """Adopt a higher level from elsewhere. One that no source can reach is ignored, as from a wrong clock."""
        if zero_at < time + (self.backoff.free + constants.MOST_DOUBLINGS) * self.backoff.interval:
            self.zero_at = max(self.zero_at, zero_at)


class Adaptation:
    """An adaptation rises by one for an event that comes soon after another, and falls by one in each quiet stretch."""

    def __init__(self) -> None:
        self._recent, self._relapses, self._since = Level(Backoff()), Level(Backoff()), 0

    def record(self, time: int, interval: int) -> None:
        """An event that follows a fall shows that the fall came too soon, so it lengthens the stretch.

        Lasting trouble thus soon has fewer events than one in each `interval`, and one burst is soon forgotten.
        """
        earlier, time = self._since, max(time, self._since)
        if math.ceil(self._recent.at(time)) < math.ceil(self._recent.at(earlier)):
            self._relapses = _raised(self._relapses, time, 4 * interval)
        self._since = time
        quiet = constants.QUIET_STRETCH * constants.STRETCH_GROWTH ** min(20.0, self._relapses.at(time))
        quiet = min(quiet, max(constants.QUIET_STRETCH, 2 * interval))
        self._recent = _raised(self._recent, time, round(quiet), 1 + constants.MOST_ADAPTATION)

    def at(self, time: int) -> float:
        return max(0.0, self._recent.at(max(time, self._since)) - 1)

    def time_of_fall_to(self, value: int) -> int:
        return self._recent.zero_at - (1 + value) * self._recent.backoff.interval


def _raised(level: Level, time: int, interval: int, most: float = math.inf) -> Level:
    """Returns a level that is one higher, up to `most`, and that falls by one in each `interval`."""
    raised = Level(Backoff(0, interval))
    raised.zero_at = time + round(interval * min(most, level.at(time) + 1))
    return raised
