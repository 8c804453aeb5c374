"""Decide when each part of a reply from a share may leave.

Invariants:
- A part leaves at the time of its mark plus the hold, if it and all before it were here by then.
- Otherwise the reply has slipped. Nothing more leaves until it is over, and that is looked for only at the rungs
  of a ladder, which starts at the last deadline that was kept.
So the times are a function of the marks and of one decision, which `share_slip_bits` prices.
"""

import math

from partywall.controls.shares.core.prices import HOLD_RUNGS, share_positions

_FIRST_RUNG_SECONDS = 0.1
_RUNG_GROWTH = 1.3


class Holding:
    def __init__(self, first: float, hold: float, tokens: int) -> None:
        """`first` is the earliest mark that the reply can have."""
        self._hold, self._positions = hold, share_positions(tokens)
        self._kept = self._due = first + hold
        self.slipped = False

    def mark(self, time: float) -> None:
        self._due = max(self._due, time + self._hold)

    def part(self, now: float) -> float | None:
        """The deadline of a part that has just come. None: it leaves with the end."""
        self._positions -= 1
        self.slipped |= now > self._due or self._positions <= 0
        if self.slipped:
            return None
        self._kept = self._due
        return self._due

    def end(self, now: float, is_foreseen: bool) -> float:
        """The deadline of the end. A failure that the request alone did not decide is not foreseen, and slips."""
        self.slipped |= not is_foreseen
        if (deadline := self.part(now)) is not None:
            return deadline
        waited = max(now - self._kept, _FIRST_RUNG_SECONDS)
        # The last rung is centuries away.
        rung = min(math.ceil(math.log(waited / _FIRST_RUNG_SECONDS, _RUNG_GROWTH) - 1e-9), HOLD_RUNGS - 1)
        return self._kept + _FIRST_RUNG_SECONDS * _RUNG_GROWTH**rung
