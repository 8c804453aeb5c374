"""The price of each outcome that shares let a tenant see.

`docs/shares-spec.md` lists the outcomes, and shows that their prices satisfy Kraft's inequality.
"""

import math

from partywall.controls.core.prices import ENDINGS, SLIP_WEIGHT

DISPATCH_RUNGS = 32
"""Of the scheduler's ladder for a late request or hang-up. The last is months away."""
HOLD_RUNGS = 64
"""Of the ladder on which a reply that has slipped ends."""
DELAY_OUTCOMES = 64
"""Of a stall or a pause: 32 rungs, of which the last is years away, and whether the step before was late too."""
OUTAGE_GRID, SHORTEST_OUTAGE = 250_000, 1_000_000
"""Microseconds. Outages and corrections of the clock's offset begin on that grid."""
_OFFSETS = 1 << 15

LATE_REQUEST_BITS = math.log2(DISPATCH_RUNGS / (SLIP_WEIGHT / 4))
"""It joined its share late, and nothing else went wrong."""
TURNED_AWAY_BITS = math.log2(HOLD_RUNGS * len(ENDINGS) / (SLIP_WEIGHT / 4))
"""It never reached the scheduler, and its answer was late or was a failure."""


def share_positions(tokens: int) -> int:
    """At most how many parts a reply from a share has."""
    return tokens + 4


def engine_outcomes(tokens: int, has_grammar: bool) -> int:
    """A request joins at a rung. It leaves by itself, at a rung of a hang-up or an abort, or for its grammar."""
    return (1 + DISPATCH_RUNGS) * (1 + 2 * DISPATCH_RUNGS + tokens * has_grammar)


def share_slip_bits(tokens: int, has_grammar: bool = False) -> float:
    """One price for any other mixture of what can happen to one request in the engine, and on its way out."""
    on_release = share_positions(tokens) * HOLD_RUNGS * len(ENDINGS) + 1
    return math.log2(engine_outcomes(tokens, has_grammar) * on_release / (SLIP_WEIGHT / 2))


def delay_choices(shortest_step: float, period: int) -> float:
    """For one stall or pause: its step, and its outcome. Times are microseconds."""
    return math.ceil(period / shortest_step) * DELAY_OUTCOMES


def outage_choices(shortest_step: float, period: int) -> float:
    """For one outage: its time, and the last step that left. For one correction: its time, and the new offset."""
    return math.ceil(period / OUTAGE_GRID) * (math.ceil(period / shortest_step) + _OFFSETS)
