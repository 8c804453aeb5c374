"""When each step starts and ends. `docs/shares-spec.md` has the formulas.

Invariants:
- Every time is a function of the tables, of the pool's work and of the stalls.
- A step with no work of the pool's is the same whether it is run, or only counted ("taken on paper").

Times are whole microseconds of the time of day.
"""

import math
from typing import NamedTuple

from partywall.controls.core.retry import attempt_for
from partywall.controls.shares.core import constants
from partywall.controls.shares.core.backoff import Adaptation, Backoff, Level
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Table


class Income(NamedTuple):
    """Income is the time that a step gives the shares, before each takes its part."""

    earned: int
    """This is all the time that has been shared out, including this step's."""
    span: int
    """This is the time that this step shares out."""


class Clock:
    def __init__(self) -> None:
        self.began = self.end = 0
        """These are the start and the end of the latest step. A stall moves only its end."""
        self.stalls = 0
        self.lead = 0
        """This is the lead of the table in force, at the calibrated pace."""
        self._earned = 0
        self._longer_grace = 0, 0
        """This pair is the end of a step and that step's grace."""
        self._pace, self.level = Adaptation(), Level(Backoff())

    def reset(self, backoff: Backoff) -> None:
        self._pace, self.level = Adaptation(), Level(backoff)

    def pace(self, time: int) -> float:
        level = math.ceil(self._pace.at(time))
        # The factors grow ever larger, so that the clock catches up with a much slower engine in a few stalls.
        return float(constants.PACE_GROWTH ** (level * (level - 1) // 2 + 1)) if level else 1.0

    def lead_at(self, time: int) -> int:
        """The lead grows with the pace. Unlike the pace it falls smoothly, so that marks keep their order."""
        level = self._pace.at(time)
        return round(self.lead * float(constants.PACE_GROWTH ** (level * (level + 1) / 2)))

    def grace(self, table: Table, time: int) -> int:
        return round(table.grace * self.level.factor(time))

    def latest_grace(self, table: Table) -> int:
        """Returns the latest step's grace and lead. The sum shrinks at half speed at most, to keep marks in order."""
        since, grace = self._longer_grace
        return max(self.lead_at(self.end) + self.grace(table, self.end), grace - (self.end - since) // 2)

    def keep_grace(self, table: Table, sequences: int = 0) -> None:
        """The host's own time for a step grows with its sequences. It delays every step, but does not add up."""
        for_these = round(self.grace(table, self.end) * (1 + sequences / constants.SEQUENCES_PER_GRACE))
        self._longer_grace = self.end, max(self.lead_at(self.end) + for_these, self.latest_grace(table))

    def income(self, table: Table, pool: Work) -> Income:
        """Returns the income of the next step. With a fixed tick it does not depend on `pool`."""
        span = table.span(pool)
        return Income(self._earned + span, span)

    def advance(self, table: Table, pool: Work, steps: int = 1) -> None:
        """Advance the clock by `steps` steps, which all have the same work and the same pace."""
        length = round(table.length(pool) * self.pace(self.end))
        self.end += steps * length
        self.began = self.end - length
        self._earned += steps * table.span(pool)
        if pool.sequences and not table.tick:
            self.keep_grace(table, pool.sequences)

    def idle_until(self, table: Table, time: int) -> int:
        """Take on paper every step that starts by then. Returns the cutoff of the last."""
        cutoff = 0
        while self.end <= time:
            level = math.ceil(self._pace.at(self.end))
            # Stop one step short of a change of pace, so that rounding cannot take a step at the wrong pace.
            last = min(time, self._pace.time_of_fall_to(level - 1) - 3) if level else time
            length = round(table.shortest_step * self.pace(self.end))
            steps = max(1, (last - self.end) // length + 1)
            cutoff = self.began if steps == 1 else self.end + (steps - 2) * length
            self.advance(table, Work(), steps)
        return cutoff

    def stall(self, table: Table, end: int, now: int, is_creeping: bool) -> int:
        """The step that should have ended at `end` has finished too late. Returns how far the clock moves.

        `is_creeping` says that the step before was late too: the engine did not just pause, but is below its pace.
        """
        grace = self.grace(table, end)
        self.stalls += 1
        moved = grace << attempt_for(now - end, grace)
        self.end += moved
        self._longer_grace = self._longer_grace[0] + moved, self._longer_grace[1]
        self.level.record(end + moved)
        if is_creeping:
            self._pace.record(end + moved, table.backoff.interval)
        self.keep_grace(table)
        return moved
