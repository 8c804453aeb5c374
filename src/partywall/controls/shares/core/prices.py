"""The price of each outcome that shares let a tenant see.

`docs/shares-spec.md` lists the outcomes, and shows that their prices satisfy Kraft's inequality.
"""

import math

from partywall.controls.core.prices import ENDINGS, SLIP_WEIGHT
from partywall.controls.shares.core.constants import (
    DELAY_OUTCOMES,
    DISPATCH_ATTEMPTS,
    LONGEST_OUTAGE_STEP,
    OFFSETS,
    OUTAGE_GRID,
    OUTAGE_GROWTH,
    SHORTEST_OUTAGE,
    SLIP_ATTEMPTS,
)

LATE_REQUEST_BITS = math.log2(DISPATCH_ATTEMPTS / (SLIP_WEIGHT / 4))
"""This is the price if a request joined its share late, and nothing else went wrong."""
TURNED_AWAY_BITS = math.log2(SLIP_ATTEMPTS * len(ENDINGS) / (SLIP_WEIGHT / 4))
"""This is the price if a request never reached the scheduler, and its answer was late or was a failure."""


def share_positions(tokens: int) -> int:
    """Returns the most parts that a reply from a share can have."""
    return tokens + 4


def engine_outcomes(tokens: int, has_grammar: bool) -> int:
    """A request joins at an attempt, and leaves by itself, at an attempt of a hang-up or abort, or for its grammar."""
    return (1 + DISPATCH_ATTEMPTS) * (1 + 2 * DISPATCH_ATTEMPTS + tokens * has_grammar)


def share_slip_bits(tokens: int, has_grammar: bool = False) -> float:
    """Returns the one price of any other mixture of what can happen to a request in the engine and on release."""
    on_release = share_positions(tokens) * SLIP_ATTEMPTS * len(ENDINGS) + 1
    return math.log2(engine_outcomes(tokens, has_grammar) * on_release / (SLIP_WEIGHT / 2))


def delay_choices(shortest_step: float, period: int) -> float:
    """Count the choices of one stall or pause: its step, and its outcome. Times are microseconds."""
    return math.ceil(period / shortest_step) * DELAY_OUTCOMES


def outage_choices(shortest_step: float, period: int) -> float:
    """Count the choices of an outage (its time, the last step that left, its end) or a correction (time, offset)."""
    growing = math.log(LONGEST_OUTAGE_STEP / OUTAGE_GROWTH / SHORTEST_OUTAGE, 1 + OUTAGE_GROWTH)
    ends = 2 + math.ceil(growing + period / LONGEST_OUTAGE_STEP)
    return math.ceil(period / OUTAGE_GRID) * (math.ceil(period / shortest_step) * ends + OFFSETS)
