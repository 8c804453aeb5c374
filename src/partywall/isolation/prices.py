"""What each outcome that a tenant can see costs, in bits.

Invariant: the weights 2^-cost of all the outcomes of one decision sum to at most 1. By Kraft's
inequality, at most 2^B sequences of outcomes then fit in a budget of B bits. Costs only round up.
"""

import math

from partywall.isolation.costs import Times

SLIP_WEIGHT = 0.01
LADDER = (0, 1 / 64, 1 / 16, 1 / 4, 1, 4)
"""When a late reply is looked at again, in multiples of its whole schedule. The last rung is an abort."""
ENDINGS = ("late", "rejected", "failed")
PUNCTUAL_TURNS_BITS = 2.0
"""Covers every turn of a period that ends on time: n turns of weight 1 - 1/n cost at most this."""
HOLD_RUNGS = 96
"""Of the ladder on which a late reply from a share is released."""
DISPATCH_RUNGS = 42
"""Of the scheduler's ladder for a late request or hang-up. The last is decades away."""

ON_TIME_BITS = -math.log2(1 - SLIP_WEIGHT)


def slip_positions(timing: Times, tokens: int) -> int:
    """At most how many frames a paced reply has at which it can miss."""
    return math.ceil(tokens * timing.per_token / timing.quantum) + 1


def slip_bits(timing: Times, tokens: int) -> float:
    """Every slip costs the same: one of so many positions, at one rung, with one ending, or the abort."""
    positions = slip_positions(timing, tokens)
    return math.log2(positions * (len(LADDER) * len(ENDINGS) + 1) / SLIP_WEIGHT)


def share_positions(tokens: int) -> int:
    """At most how many parts of a reply from a share can be on time."""
    return 4 * tokens + 64


def share_slip_bits(tokens: int, has_grammar: bool = False) -> float:
    """One price for any mixture of a late admission, a late or unstamped abort, and a late or failed reply."""
    # A request joins at a rung. It leaves at a rung of a hang-up or of an abort, or at a token if its grammar is slow.
    in_the_engine = DISPATCH_RUNGS * (2 * DISPATCH_RUNGS + tokens * has_grammar)
    on_release = share_positions(tokens) * HOLD_RUNGS * len(ENDINGS) + 1
    return math.log2(in_the_engine * on_release / SLIP_WEIGHT)


def overrun_bits(turns: tuple[tuple[str, float], ...], period: float) -> float:
    cycles = math.ceil(period / sum(length for _, length in turns)) + 1
    return math.log2(cycles * len(turns))


def bits_for_overruns(allowance: float) -> float:
    """What is left of a backend's allowance once its punctual turns are paid for."""
    return allowance - PUNCTUAL_TURNS_BITS


def millibits(bits: float) -> int:
    return math.ceil(bits * 1000)
