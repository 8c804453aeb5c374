"""How long a policy allows the engine for a request."""

import math
from typing import NamedTuple, Protocol

RESUMED_BYTES_PER_TOKEN = 4
SHORTEST_SEGMENT = 4


class Times(Protocol):
    """A policy's deadlines are given in seconds."""

    @property
    def first_token(self) -> float: ...
    @property
    def per_prompt_kb(self) -> float: ...
    @property
    def per_token(self) -> float: ...
    @property
    def quantum(self) -> float: ...


class Costs(NamedTuple):
    timing: Times
    size: int
    """This is the request's size in bytes."""

    def first_token(self, resumed_tokens: int = 0) -> float:
        size = self.size + RESUMED_BYTES_PER_TOKEN * resumed_tokens
        return self.timing.first_token + self.timing.per_prompt_kb * size / 1024

    def tokens_within(self, seconds: float, resumed_tokens: int = 0) -> int:
        return max(0, math.floor((seconds - self.first_token(resumed_tokens)) / self.timing.per_token + 1e-6) + 1)


class Demand(NamedTuple):
    """A demand is the most that a request can ask of the engine."""

    costs: Costs
    tokens: int
    turn: str
    resumable: bool = False
