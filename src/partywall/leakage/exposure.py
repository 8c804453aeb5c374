"""What a leak per query adds up to."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Exposure:
    """The last three figures are None where the leak is zero."""

    bits_per_query: float
    queries_per_hour: float
    bits_per_hour: float
    secret_bits: float
    budget_bits: float
    queries_to_learn: int | None
    seconds_to_learn: float | None
    quota_for_budget: int | None


def exposure(
    bits_per_query: float, queries_per_second: float, *, secret_bits: float = 32, budget_bits: float = 64
) -> Exposure:
    """Scale a leak by a query rate, as if every query asked a new and useful yes/no question."""
    if not (0 <= bits_per_query < math.inf and 0 <= budget_bits < math.inf):
        raise ValueError("bits_per_query and budget_bits must be finite and not negative")
    if not (0 < queries_per_second < math.inf and 0 < secret_bits < math.inf):
        raise ValueError("queries_per_second and secret_bits must be finite and positive")
    queries = math.ceil(secret_bits / bits_per_query) if bits_per_query else None
    return Exposure(
        bits_per_query=bits_per_query,
        queries_per_hour=queries_per_second * 3600,
        bits_per_hour=bits_per_query * queries_per_second * 3600,
        secret_bits=secret_bits,
        budget_bits=budget_bits,
        queries_to_learn=queries,
        seconds_to_learn=queries / queries_per_second if queries else None,
        quota_for_budget=math.floor(budget_bits / bits_per_query) if bits_per_query else None,
    )
