"""The price of a slip of a reply from a share."""

import math

from partywall.controls.core.prices import ENDINGS, SLIP_WEIGHT

HOLD_RUNGS = 96
"""Of the ladder on which a late reply from a share is released."""
DISPATCH_RUNGS = 42
"""Of the scheduler's ladder for a late request or hang-up. The last is decades away."""


def share_positions(tokens: int) -> int:
    """At most how many parts of a reply from a share can be on time."""
    return 4 * tokens + 64


def share_slip_bits(tokens: int, has_grammar: bool = False) -> float:
    """One price for any mixture of a late admission, a late or unstamped abort, and a late or failed reply."""
    # A request joins at a rung. It leaves at a rung of a hang-up or of an abort, or at a token if its grammar is slow.
    in_the_engine = DISPATCH_RUNGS * (2 * DISPATCH_RUNGS + tokens * has_grammar)
    on_release = share_positions(tokens) * HOLD_RUNGS * len(ENDINGS) + 1
    return math.log2(in_the_engine * on_release / SLIP_WEIGHT)
