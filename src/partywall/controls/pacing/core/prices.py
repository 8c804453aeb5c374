"""The price of a paced reply's slip."""

import math

from partywall.controls.core.demand import Times
from partywall.controls.core.prices import ENDINGS, SLIP_WEIGHT

ATTEMPTS = (0, 1 / 64, 1 / 16, 1 / 4, 1, 4)
"""A late reply is checked again after these multiples of its whole schedule. The last attempt is an abort."""


def slip_positions(timing: Times, tokens: int) -> int:
    """Returns an upper bound on the number of frames at which a paced reply can miss."""
    return math.ceil(tokens * timing.per_token / timing.quantum) + 1


def slip_bits(timing: Times, tokens: int) -> float:
    """Every slip costs the same. Its outcome is a position, with either an attempt and an ending or the abort."""
    positions = slip_positions(timing, tokens)
    return math.log2(positions * (len(ATTEMPTS) * len(ENDINGS) + 1) / SLIP_WEIGHT)
