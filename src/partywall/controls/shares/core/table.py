"""The shares of an engine, and the part of it that each has.

Times are whole microseconds of the time of day, and costs are milliseconds.
"""

from typing import NamedTuple

from partywall.controls.shares.core.step_cost import StepCost, Work

POOL = ""
GRAMMAR_BURST_SECONDS, GRAMMAR_SECONDS_PER_TOKEN = 0.02, 0.0005
"""The CPU time that a request's grammar may take on the engine's thread: at once, and on average."""
FEWEST_TOKENS = 16
FEWEST_BLOCKS = 2
_SHORTEST_TICK_MS, _BASES_PER_TICK, _EMPTY_STEPS_PER_TICK = 5.0, 10, 2.5


class Share(NamedTuple):
    fraction: float
    speculates: bool = False
    memory: float = 0.0
    """Its part of the KV blocks, if that is not `fraction`."""


class Table(NamedTuple):
    """All that a policy tells a scheduler."""

    tick: int
    """The length of every step. 0: a step is as long as the pool's work in it."""
    cost: StepCost
    lending: bool
    shares: dict[str, Share]
    """The sensitive ones, by tenant. The rest is the pool."""
    grace: int = 30_000
    """How long after its end a step may finish, without a stall."""
    stalls: float = 100.0
    """How many the budget pays for in a `period`."""
    period: int = 86_400_000_000
    chunk_spacing: int = 0
    """The time that the API server is given for each chunk of a stream. 0: every step sends every token."""

    @property
    def reserved(self) -> float:
        return sum(share.fraction for share in self.shares.values())

    @property
    def shortest_step(self) -> int:
        return self.tick or self.length(Work())

    def length(self, pool: Work) -> int:
        """Of a step with this work of the pool's, at the calibrated pace."""
        if self.tick:
            return self.tick
        empty, left = self.cost.empty, 1 - self.reserved
        return max(1, round(1000 * (min(empty / left, usual_tick(self.cost)) + (self.cost.of(pool) - empty) / left)))

    def fraction(self, name: str) -> float:
        return 1 - self.reserved if name == POOL else self.shares[name].fraction

    def memory(self, name: str) -> float:
        if name == POOL:
            return 1 - sum(map(self.memory, self.shares))
        return self.shares[name].memory or self.shares[name].fraction

    def rates(self, name: str) -> tuple[float, float]:
        """A share's part of the time that is shared out: in all, and for the work that the floor does not hide."""
        fraction = self.fraction(name)
        if not self.tick:
            return fraction, fraction
        return fraction * (1 - 1000 * self.cost.base / self.tick), fraction * (1 - 1000 * self.cost.empty / self.tick)

    def terms_of(self, name: str) -> tuple[object, ...]:
        """What a gateway and a scheduler must agree on, to serve this share."""
        return self.tick, self.cost, self.lending, self.grace, self.chunk_spacing, self.shares.get(name)


def usual_tick(cost: StepCost) -> float:
    """A fixed tick that spends little on the part of a step that every step has, in milliseconds."""
    return max(_SHORTEST_TICK_MS, _BASES_PER_TICK * cost.base, _EMPTY_STEPS_PER_TICK * cost.empty)


class Capacity(NamedTuple):
    blocks: int
    sequences: int
    tokens: int
    """In one step."""


def divide(table: Table, whole: Capacity) -> dict[str, Capacity]:
    """A sensitive share's part depends on its own terms alone. Raises `ValueError` if a part is too small."""
    parts = {}
    for name, share in table.shares.items():
        fractions = table.memory(name), share.fraction, share.fraction
        blocks, sequences, tokens = (int(amount * part + 1e-9) for amount, part in zip(whole, fractions, strict=True))
        parts[name] = Capacity(blocks, max(1, sequences), max(FEWEST_TOKENS, tokens))
    rest = Capacity(*(amount - sum(part[i] for part in parts.values()) for i, amount in enumerate(whole)))
    for name, part in (parts | {POOL: rest}).items():
        who = f"the share of {name}" if name else "the pool"
        if part.blocks < FEWEST_BLOCKS:
            raise ValueError(f"{who} would have {part.blocks} of the engine's {whole.blocks} KV blocks")
        if part.sequences < 1:
            raise ValueError(f"{who} would have no sequence; raise --max-num-seqs from {whole.sequences}")
        if part.tokens < FEWEST_TOKENS:
            raise ValueError(f"{who} would have too few tokens; raise --max-num-batched-tokens from {whole.tokens}")
    return {POOL: rest} | parts
