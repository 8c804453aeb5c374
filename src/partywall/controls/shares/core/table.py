"""The shares of an engine, and the part of it that each has.

Times are whole microseconds of the time of day, and costs are milliseconds.
"""

from typing import NamedTuple

from partywall.controls.shares.core.step_cost import StepCost

POOL = ""
GRAMMAR_BURST_SECONDS, GRAMMAR_SECONDS_PER_TOKEN = 0.02, 0.0005
"""The CPU time that a request's grammar may take on the engine's thread: at once, and on average."""
FEWEST_TOKENS = 16
FEWEST_BLOCKS = 2


class Share(NamedTuple):
    fraction: float
    speculates: bool = False


class Table(NamedTuple):
    """All that a policy tells a scheduler."""

    tick: int
    cost: StepCost
    lending: bool
    shares: dict[str, Share]
    """The sensitive ones, by tenant. The rest is the pool."""

    def fraction(self, name: str) -> float:
        if name == POOL:
            return 1 - sum(share.fraction for share in self.shares.values())
        return self.shares[name].fraction

    def rates(self, name: str) -> tuple[float, float]:
        """A share's milliseconds in each tick: in all, and for the work that the floor does not hide."""
        spare, fraction = self.tick / 1000 - self.cost.base, self.fraction(name)
        return fraction * spare, fraction * (spare - self.cost.floor)

    def terms_of(self, name: str) -> tuple[object, ...]:
        """What a gateway and a scheduler must agree on, to serve this share."""
        return self.tick, self.cost, self.lending, self.shares.get(name)


class Capacity(NamedTuple):
    blocks: int
    sequences: int
    tokens: int
    """In one step."""


def divide(table: Table, whole: Capacity) -> dict[str, Capacity]:
    """A sensitive share's part depends on its own fraction alone. Raises `ValueError` if a part is too small."""
    parts = {}
    for name, share in table.shares.items():
        blocks, sequences, tokens = (int(amount * share.fraction + 1e-9) for amount in whole)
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
