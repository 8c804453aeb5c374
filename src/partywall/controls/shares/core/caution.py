"""Slow down after trouble, and speed up again when it is over.

Invariant: each figure is a function of the decisions so far, which are priced, and of the time. So it shows no more.

Times are whole microseconds.
"""

_QUIET = 30_000_000
_MOST_NOTCHES = 8
_EVENTS_PER_DOUBLING = 3
_DOUBLINGS_IN_A_BUDGET = 8


class _Count:
    """It falls at a steady rate."""

    def __init__(self) -> None:
        self.value, self.time, self.interval = 0.0, 0, 1.0

    def at(self, time: int) -> float:
        return max(0.0, self.value - max(0, time - self.time) / self.interval)

    def add(self, time: int, interval: float, most: float = float("inf")) -> None:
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


class Hold:
    """How many times its calibrated length a hold is. It falls slowly, so deadlines keep their order."""

    def __init__(self) -> None:
        self._notches, self._spent, self._allowed = Notches(), _Count(), 1.0

    def record(self, time: int, is_small: bool, allowed: float, period: int) -> None:
        """`allowed` decisions can be paid for in a `period`. A longer hold would have prevented a small one."""
        # Half of them come back during the period, and half can be spent at once.
        self._allowed, interval = max(1.0, allowed / 2), 2 * period / allowed
        self._spent.add(time, interval, self._allowed)
        if is_small:
            self._notches.record(time, interval)

    def factor(self, time: int) -> float:
        strain = max(0.0, 2 * self._spent.at(time) / self._allowed - 1)
        return float(1.5 ** self._notches.at(time) * 2 ** (_DOUBLINGS_IN_A_BUDGET * strain))


def rung_for(delay: float, unit: float) -> int:
    """The lowest of a doubling ladder that covers `delay`. Rung r is 2^r units long."""
    return max(0, -int(-delay // unit) - 1).bit_length()
