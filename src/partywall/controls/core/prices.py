"""What each outcome that a tenant can see costs, in bits.

Invariant: the weights 2^-cost of all the outcomes of one decision sum to at most 1. By Kraft's
inequality, at most 2^B sequences of outcomes then fit in a budget of B bits. Costs only round up.
"""

import math

SLIP_WEIGHT = 0.01
ENDINGS = ("late", "rejected", "failed")

ON_TIME_BITS = -math.log2(1 - SLIP_WEIGHT)


def millibits(bits: float) -> int:
    return math.ceil(bits * 1000)
