"""Make tokens up, from the same sources of randomness as vLLM's sampler."""

import hashlib
import random
from dataclasses import dataclass

import numpy

_TIES = 1 / 8
"""The part of greedy tokens for which a rounding error decides between two words."""


@dataclass
class Sequence:
    prompt_hash: int
    seed: int | None
    is_greedy: bool
    length: int
    logprobs: int | None = None
    error: int = 0
    """Stands for the rounding errors in its cache. It is 0 while there have been none."""

    def round(self, shape):
        """`shape` is what the kernels' order of adding follows in this pass, or None if it follows nothing."""
        if shape is not None:
            self.error = hash((self.error, shape))

    @property
    def logprob(self):
        return -_fraction("logprob", self.prompt_hash, self.length, self.error)


def _fraction(*key):
    digest = hashlib.blake2b(repr(key).encode(), digest_size=6).digest()
    return int.from_bytes(digest) / (1 << 48)


class Sampler:
    def __init__(self, texts, special, end, seed):
        """`texts` has each token's text, and `end` is the token that ends a reply."""
        # The API server holds back a token that is part of a character, so those are avoided.
        self._is_whole = numpy.array([text.isascii() and token not in special for token, text in enumerate(texts)])
        self._words = [token for token in numpy.flatnonzero(self._is_whole).tolist() if _is_a_word(texts[token])][:2000]
        self._end, self._seed, self._rewinds, self._stream = end, seed, 0, random.Random(seed)

    def sample(self, options, sequence, drafts, mask=None):
        """One token, and one more for each accepted draft. A grammar's `mask` accepts no drafts."""
        if options.rewinds != self._rewinds:
            self._rewinds, self._stream = options.rewinds, random.Random(self._seed)
        if mask is not None:
            return [self._draw(options, sequence, self._allowed_by(mask))]
        tokens = [self._draw(options, sequence, self._words)]
        while len(tokens) <= drafts and _fraction("draft", sequence.prompt_hash, sequence.length) < options.acceptance:
            tokens.append(self._draw(options, sequence, self._words))
        return tokens

    def _draw(self, options, sequence, choices):
        if sequence.is_greedy:
            is_tie = _fraction("tie", sequence.prompt_hash, sequence.length) < _TIES
            fraction = _fraction("prompt", sequence.prompt_hash, sequence.length, *[sequence.error] * is_tie)
        elif sequence.seed is None or options.ignores_seeds:
            fraction = self._stream.random()
        else:
            fraction = _fraction("seed", sequence.seed, sequence.length)
        sequence.length += 1
        return int(choices[int(fraction * len(choices))])

    def _allowed_by(self, mask):
        is_allowed = numpy.unpackbits(mask.view(numpy.uint8), bitorder="little")[: len(self._is_whole)].astype(bool)
        is_allowed[self._end] = False
        if (is_preferred := is_allowed & self._is_whole).any():
            return numpy.flatnonzero(is_preferred)
        return numpy.flatnonzero(is_allowed) if is_allowed.any() else [self._end]


def _is_a_word(text):
    return len(text) > 3 and text[0] == " " and text[1:].isalpha()
