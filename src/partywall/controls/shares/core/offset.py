"""How far a scheduler's clock is ahead of this gateway's.

A measurement also shows how busy the engine is, so the estimate takes one only when it is surely wrong. That
correction is a public event. Between corrections, the estimate drifts at the rate that the last two of them imply.

Invariant: the estimate is a function of the corrections and of the time.

Times are seconds.
"""

from partywall.controls.shares.core.constants import FASTEST_DRIFT
from partywall.controls.shares.core.constants import OFFSET_UNIT_SECONDS as _UNIT

_TOLERANCE, _JUMP, _WIDEST_MEASUREMENT = 3 * _UNIT, 8 * _UNIT, 64 * _UNIT


class Offset:
    def __init__(self, time: float) -> None:
        self._value, self._time, self._rate = 0.0, time, 0.0

    def at(self, time: float) -> float:
        return self._value + self._rate * (time - self._time)

    def is_wrong(self, time: float, low: float, high: float) -> bool:
        """Returns whether the estimate is surely wrong, given that the true offset lies between `low` and `high`."""
        return not low - _TOLERANCE <= self.at(time) <= high + _TOLERANCE

    def correct(self, time: float, low: float, high: float) -> bool:
        """Returns False, and changes nothing, if the measurement is too vague."""
        if high - low >= _WIDEST_MEASUREMENT:
            return False
        estimate, middle = self.at(time), (low + high) / 2
        # The bound that shows it to be wrong came from a quick message, so the truth is near that bound.
        value = min(middle, low + _UNIT) if estimate < low else max(middle, high - _UNIT)
        value = _UNIT * round(value / _UNIT)
        rate = (value - self._value) / max(time - self._time, _UNIT)
        if abs(value - estimate) < _JUMP and abs(rate) < FASTEST_DRIFT:
            self._rate = rate
        self._value, self._time = value, time
        return True
