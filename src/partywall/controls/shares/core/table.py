"""The shares of an engine, and the part of it that each has.

Times are whole microseconds of the time of day, and costs are milliseconds.
"""

import math
from typing import NamedTuple

from partywall.controls.shares.core import constants
from partywall.controls.shares.core.backoff import Backoff
from partywall.controls.shares.core.step_cost import StepCost, Work

POOL = ""


class Share(NamedTuple):
    fraction: float
    speculates: bool = False
    memory: float = 0.0
    """This is the share's part of the KV blocks. If it is 0, `fraction` applies."""


class Table(NamedTuple):
    """A table is all that a policy tells a scheduler."""

    tick: int
    """Every step has this length. If it is 0, a step's length follows the pool's work in it."""
    cost: StepCost
    shares: dict[str, Share]
    """These are the sensitive shares, by tenant. The rest of the engine is the pool."""
    grace: int = 30_000
    """A step may finish this long after its end without a stall."""
    backoff: Backoff = Backoff()
    chunk_spacing: int = 0
    """The API server is given this time for each chunk of a stream. If it is 0, every step sends every token."""
    joined: bool = False
    """If true, the shares' rows join the pool's forward pass. Otherwise each share has passes of its own."""
    probe: str = ""
    """If this digest of the numerics probe is set, passes are joined only while the engine is seen to be invariant."""
    context: int = 0
    """No share can hold a request of more tokens than this."""

    @property
    def reserved(self) -> float:
        return sum(share.fraction for share in self.shares.values())

    @property
    def shortest_step(self) -> int:
        return self.tick or self.length(Work())

    def on_engine(self, is_invariant: bool) -> "Table":
        """Returns the table that the engine follows: one with a probe is joined only if the engine is invariant."""
        return self._replace(joined=False) if self.probe and not is_invariant else self

    def length(self, pool: Work) -> int:
        """Returns the length of a step with this work of the pool's, at the calibrated pace."""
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

    @property
    def parts(self) -> dict[str, float]:
        """Returns each share's part of the time that a step shares out. With a fixed tick, the pool has one too."""
        if self.tick:
            return {name: self.fraction(name) for name in (POOL, *self.shares)}
        reserved = self.reserved
        return {name: share.fraction / reserved for name, share in self.shares.items()}

    def unpaid(self, pool: Work) -> Work | None:
        """Returns the work of the step's forward pass that no share pays for, if any. Joined rows go into it."""
        work = Work() if self.tick else pool
        return work if self.joined or work.tokens else None

    def span(self, pool: Work) -> int:
        """A step shares out all its time but the unpaid pass. So an empty pool's time is shared too."""
        unpaid = self.unpaid(pool)
        return max(0, round(self.length(pool) - (1000 * self.cost.of(unpaid) if unpaid is not None else 0)))

    @property
    def longest_pass(self) -> float:
        """A share's work may cost this much at once, which leaves room for tokens beside a chunk's fixed costs."""
        cost = self.cost
        deepest = cost.empty + cost.chunk + 2 * cost.context * self.context
        own = max(2 * cost.empty, 3 * cost.overhead, 1.1 * cost.of(Work(2, 1, chunks=1, images=1)), deepest)
        return own - cost.empty * self.joined

    @property
    def lead(self) -> int:
        """The shares' work may put the engine this far behind the clock. Every mark is later by this much."""
        least = min(self.parts.values(), default=0)
        return math.ceil(1000 * self.longest_pass * min(constants.MOST_PASSES_BEHIND, 1 / least)) if least else 0

    @property
    def steady_part(self) -> float:
        """This part of a share's income comes in every step. The rest comes in its phases."""
        if min(self.parts.values(), default=1) * constants.MOST_PASSES_BEHIND > 1 - 1e-9:
            return 1.0
        # A joined decode is cheap, and should not wait for a phase.
        return 0.5 if self.joined else 0.0

    def terms_of(self, name: str) -> tuple[object, ...]:
        """Returns what a gateway and a scheduler must agree on to serve this share."""
        common = self.tick, self.cost, self.grace, self.backoff, self.chunk_spacing, self.joined, self.probe
        return *common, self.shares.get(name)


def usual_tick(cost: StepCost) -> float:
    """Returns a tick, in milliseconds, that is long enough for a step's fixed cost to be a small part of it."""
    return max(
        constants.SHORTEST_TICK_MS, constants.BASES_PER_TICK * cost.base, constants.EMPTY_STEPS_PER_TICK * cost.empty
    )


class Capacity(NamedTuple):
    blocks: int
    sequences: int
    tokens: int
    """One forward pass holds at most this many tokens."""


def divide(table: Table, whole: Capacity) -> dict[str, Capacity]:
    """A sensitive share's part depends on its own terms alone. Raises `ValueError` if a part is too small."""
    parts = {}
    for name, share in table.shares.items():
        fractions = table.memory(name), share.fraction, share.fraction
        blocks, sequences, tokens = (int(amount * part + 1e-9) for amount, part in zip(whole, fractions, strict=True))
        parts[name] = Capacity(blocks, max(1, sequences), max(constants.FEWEST_TOKENS, tokens))
    parts[POOL] = Capacity(*(amount - sum(part[i] for part in parts.values()) for i, amount in enumerate(whole)))
    if not table.joined:
        parts = {name: part._replace(tokens=whole.tokens) for name, part in parts.items()}
    for name, part in parts.items():
        who = f"the share of {name}" if name else "the pool"
        if part.blocks < constants.FEWEST_BLOCKS:
            raise ValueError(f"{who} would have {part.blocks} of the engine's {whole.blocks} KV blocks")
        if part.sequences < 1:
            raise ValueError(f"{who} would have no sequence; raise --max-num-seqs from {whole.sequences}")
        if part.tokens < constants.FEWEST_TOKENS:
            raise ValueError(f"{who} would have too few tokens; raise --max-num-batched-tokens from {whole.tokens}")
    return {POOL: parts[POOL]} | parts
