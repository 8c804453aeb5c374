"""The price of each outcome that shares let a tenant see.

`docs/shares-spec.md` lists the outcomes, and shows that their prices satisfy Kraft's inequality.
"""

import math

from partywall.controls.core.prices import ENDINGS, SLIP_WEIGHT

DISPATCH_RUNGS = 32
"""Of the scheduler's ladder for a late request or hang-up. The last is months away."""
HOLD_RUNGS = 64
"""Of the ladder on which a reply that has slipped ends."""
STALL_RUNGS = 32
"""Of the ladders for a stall and for a pause."""
DECISION_OUTCOMES = 2 * STALL_RUNGS
DECISION_KINDS = ("stall", "pause", "outage", "offset")
_EXPECTED_DECISIONS = 16

LATE_REQUEST_BITS = math.log2(DISPATCH_RUNGS / (SLIP_WEIGHT / 4))
"""It joined its share late, and nothing else went wrong."""
TURNED_AWAY_BITS = math.log2(HOLD_RUNGS * len(ENDINGS) / (SLIP_WEIGHT / 4))
"""It never reached the scheduler, and its answer was late or was a failure."""
QUIET_PERIOD_BITS = _EXPECTED_DECISIONS * math.log2(math.e) + 1
"""Covers every step of a period at which nothing is decided."""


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


def running_bits(tokens: int, has_grammar: bool) -> float:
    """Reserved while a request runs. It covers all that the engine can still do to it after its tenant's last slip."""
    return max(LATE_REQUEST_BITS, math.log2(engine_outcomes(tokens, has_grammar)))


def decision_bits(shortest_step: float, period: float, ranks: int = 1) -> float:
    """Of one event that every tenant of a backend sees: its kind, its step and its rung. The times have one unit."""
    positions = max(2 * _EXPECTED_DECISIONS, math.ceil(period / shortest_step)) * ranks * len(DECISION_KINDS)
    return math.log2(positions * DECISION_OUTCOMES / _EXPECTED_DECISIONS)
