"""How long one forward pass of an engine takes, from what is in its batch."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple


class Work(NamedTuple):
    tokens: int = 0
    sequences: int = 0
    context: int = 0
    """This counts the tokens whose keys and values are read."""
    attention: int = 0
    """This counts the pairs of a new token and an earlier one."""
    chunks: int = 0
    """This counts the sequences that read a part of a prompt."""
    images: int = 0
    """This counts the runs of the vision encoder, each priced as the largest image's."""

    def plus(self, new: int, before: int, count: int, is_chunk: bool) -> "Work":
        """Returns this work plus `count` sequences, which each have `new` tokens after `before` earlier ones."""
        return Work(
            self.tokens + count * new,
            self.sequences + count,
            self.context + count * before,
            self.attention + count * new * (before + new // 2),
            self.chunks + count * is_chunk,
            self.images,
        )


def work_of(rows: Iterable[tuple[int, int]], longest_decode: int = 1) -> Work:
    """Each row is a sequence's new tokens, and how many it had before them."""
    tokens = sequences = context = attention = chunks = 0
    for new, before in rows:
        tokens += new
        sequences += 1
        context += before
        attention += new * (before + new // 2)
        chunks += new > longest_decode
    return Work(tokens, sequences, context, attention, chunks)


def total(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


class StepCost(NamedTuple):
    """All terms are milliseconds. Reading the weights takes `floor`, which hides the arithmetic on a few tokens."""

    base: float
    floor: float
    token: float
    sequence: float
    context: float
    attention: float
    curve: tuple[tuple[float, float], ...] = ()
    """These (tokens, ms) points never fall, and replace the floor. After the last one, the slope is `token`."""
    chunk: float = 0.0
    """A chunk of a prompt takes a pass off its CUDA graph, which adds this."""
    chunk_floor: float = 0.0
    """A pass with a chunk takes at least this long, since the host then launches each kernel."""
    image: float = 0.0
    """Encoding the largest allowed image takes this long. That work cannot be cut into chunks."""

    @property
    def empty(self) -> float:
        return self.base + self.of_tokens(0)

    @property
    def overhead(self) -> float:
        """Returns a long chunk's cost beside its tokens. A curve's `base` can include time that such a chunk hides."""
        tokens, ms = self.curve[-1] if self.curve else (0, 0.0)
        return self.base + self.chunk + min(0.0, ms - self.token * tokens)

    def of(self, work: Work) -> float:
        ms = self.base + self.of_tokens(work.tokens) + self.beside_weights(work)
        return max(ms + self.chunk, self.chunk_floor) if work.chunks else ms

    def of_tokens(self, tokens: float) -> float:
        if not self.curve:
            return max(self.floor, self.token * tokens)
        after = bisect_right(self.curve, tokens, key=itemgetter(0))
        left, ms = self.curve[max(0, after - 1)]
        return ms + self._slope_before(after) * (tokens - left)

    def beside_weights(self, work: Work) -> float:
        """Returns the part of the cost that the floor does not hide."""
        per_token = self.context * work.context + self.attention * work.attention
        return self.sequence * work.sequences + per_token + self.image * work.images

    def scaled(self, factor: float) -> "StepCost":
        def scale(ms: float) -> float:
            return float(f"{ms * factor:.4g}")

        base, floor, token, sequence, context, attention = map(scale, self[:6])
        curve = tuple((tokens, scale(ms)) for tokens, ms in self.curve)
        return StepCost(base, floor, token, sequence, context, attention, curve, *map(scale, self[7:]))

    def _slope_before(self, point: int) -> float:
        if not 0 < point < len(self.curve):
            return self.token if point else 0.0
        (left, low), (right, high) = self.curve[point - 1 : point + 1]
        return (high - low) / (right - left)
