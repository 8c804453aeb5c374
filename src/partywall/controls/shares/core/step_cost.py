"""How long one step of an engine takes, from what is in its batch."""

from collections.abc import Iterable
from typing import NamedTuple


class Work(NamedTuple):
    tokens: int = 0
    sequences: int = 0
    context: int = 0
    """Tokens whose keys and values are read."""
    attention: int = 0
    """Pairs of a new token and an earlier one."""


def work_of(chunks: Iterable[tuple[int, int]]) -> Work:
    """Each chunk is a sequence's new tokens, and how many it had before them."""
    tokens = sequences = context = attention = 0
    for new, before in chunks:
        tokens += new
        sequences += 1
        context += before
        attention += new * (before + new // 2)
    return Work(tokens, sequences, context, attention)


def total(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


class StepCost(NamedTuple):
    """Milliseconds. Reading the weights takes `floor`, and the arithmetic on a few tokens hides behind it."""

    base: float
    floor: float
    token: float
    sequence: float
    context: float
    attention: float

    def beside_weights(self, work: Work) -> float:
        """The part that the floor does not hide."""
        return self.sequence * work.sequences + self.context * work.context + self.attention * work.attention

    def of(self, work: Work) -> float:
        return self.base + max(self.floor, self.token * work.tokens) + self.beside_weights(work)
