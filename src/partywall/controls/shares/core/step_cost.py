"""How long one step of an engine takes, from what is in its batch."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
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
    curve: tuple[tuple[float, float], ...] = ()
    """Where the cost bends: points of (tokens, ms) that never fall, in place of the floor. `token` goes on after."""

    @property
    def empty(self) -> float:
        return self.base + self.of_tokens(0)

    def of(self, work: Work) -> float:
        return self.base + self.of_tokens(work.tokens) + self.beside_weights(work)

    def of_tokens(self, tokens: float) -> float:
        if not self.curve:
            return max(self.floor, self.token * tokens)
        after = bisect_right(self.curve, tokens, key=itemgetter(0))
        left, ms = self.curve[max(0, after - 1)]
        return ms + self._slope_before(after) * (tokens - left)

    def tokens_within(self, ms: float) -> float:
        """The inverse of `of_tokens`: the most that take no longer."""
        if not self.curve:
            return ms / self.token
        after = max(1, bisect_right(self.curve, ms, key=itemgetter(1)))
        tokens, taken = self.curve[after - 1]
        return tokens + (ms - taken) / self._slope_before(after)

    def beside_weights(self, work: Work) -> float:
        """The part that the floor does not hide."""
        return self.sequence * work.sequences + self.context * work.context + self.attention * work.attention

    def scaled(self, factor: float) -> "StepCost":
        def scale(ms: float) -> float:
            return float(f"{ms * factor:.4g}")

        base, floor, token, sequence, context, attention = map(scale, self[:6])
        curve = tuple((tokens, scale(ms)) for tokens, ms in self.curve)
        return StepCost(base, floor, token, sequence, context, attention, curve)

    def _slope_before(self, point: int) -> float:
        if not 0 < point < len(self.curve):
            return self.token if point else 0.0
        (left, low), (right, high) = self.curve[point - 1 : point + 1]
        return (high - low) / (right - left)
