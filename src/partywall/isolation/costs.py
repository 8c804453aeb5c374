"""How long a policy allows the engine for a request."""

import math

from msgspec import Struct

from partywall.policy.rules import Timing

RESUMED_BYTES_PER_TOKEN = 4
SHORTEST_SEGMENT = 4


class Costs(Struct, frozen=True):
    timing: Timing
    size: int
    """The request, in bytes."""

    def first_token(self, resumed_tokens: int = 0) -> float:
        size = self.size + RESUMED_BYTES_PER_TOKEN * resumed_tokens
        return self.timing.first_token + self.timing.per_prompt_kb * size / 1024

    def tokens_within(self, seconds: float, resumed_tokens: int = 0) -> int:
        return max(0, math.floor((seconds - self.first_token(resumed_tokens)) / self.timing.per_token + 1e-6) + 1)
