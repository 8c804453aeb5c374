"""Size a leak whose secret is one of many levels, such as a length.

Invariant: a trial's level is predicted from its observation and from earlier trials alone. Each trial scores
log2(levels x the probability given to its true level), and the mean score cannot exceed the mutual information.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from partywall.leakage.bounds import LowerBound
from partywall.leakage.predictor import Floats
from partywall.leakage.sequential import Bits

_DOUBT = 0.02
"""This part of each prediction is spread evenly over the levels, which bounds what one wrong trial costs."""
_MEMORY, _LINE_MEMORY = 512, 48
_NEIGHBOURS = (1, 4, 16)
_BLURS = (0.1, 0.7, 2.0)
_WIDTHS = (0.7, 2.0)
_LARGEST_VALUE = 1e100


class LevelsTest:
    """This test takes trials one at a time. Each secret must be drawn afresh and evenly from `range(levels)`.

    Its upper bound is only log2(levels), so use it to size a leak that was found, and never to rule one out.
    """

    def __init__(self, observables: Sequence[str], levels: int, alpha: float = 0.001) -> None:
        if not (observables and 2 <= levels <= 256 and 0 < alpha < 1):
            raise ValueError("it needs an observable, 2 to 256 levels, and an alpha between 0 and 1")
        self.observables, self.levels, self.threshold = tuple(observables), levels, -math.log2(alpha)
        self.evidence, self.trials = 0.0, 0
        self.detected_at: int | None = None
        self.scores: list[float] = []
        self._values, self._secrets = np.zeros((0, len(observables))), np.zeros(0, dtype=int)
        rules = len(_NEIGHBOURS) * len(_BLURS) + len(_WIDTHS) + 1
        self._log_weights = np.zeros((len(observables), rules))
        self._lower = LowerBound(-math.log2(_DOUBT), math.log2(levels))
        apart = np.abs(np.arange(levels) - np.arange(levels)[:, None])
        self._blurs = [_normalised(np.exp(-apart / blur)) for blur in _BLURS]

    def add(self, observation: Mapping[str, float | None], secret: int) -> None:
        """Add one trial. An observable that is left out or None counts as absent."""
        if unknown := observation.keys() - set(self.observables):
            raise ValueError(f"unknown observables: {sorted(unknown)}")
        if secret not in range(self.levels):
            raise ValueError(f"every secret must be from 0 to {self.levels - 1}")
        row = np.array([observation.get(name) for name in self.observables], dtype=float)
        row = np.clip(row, -_LARGEST_VALUE, _LARGEST_VALUE)
        beliefs = np.stack([self._rules(past, value) for past, value in zip(self._values.T, row, strict=True)])
        for_the_truth = (1 - _DOUBT) * beliefs[..., secret] + _DOUBT / self.levels
        weights = np.exp(self._log_weights - self._log_weights.max())
        score = math.log2(self.levels * float((weights * for_the_truth).sum() / weights.sum()))
        self._log_weights += np.log(for_the_truth)
        self._values = np.vstack([self._values, row])[-_MEMORY:]
        self._secrets = np.append(self._secrets, secret)[-_MEMORY:]
        self._lower.add(np.array([score]))
        self.scores.append(score)
        self.evidence, self.trials = self.evidence + score, self.trials + 1
        if self.detected_at is None and self.evidence >= self.threshold:
            self.detected_at = self.trials

    def extend(self, observations: Sequence[Mapping[str, float | None]], secrets: Sequence[int]) -> None:
        for observation, secret in zip(observations, secrets, strict=True):
            self.add(observation, secret)

    def bits(self) -> Bits:
        """`lower` holds at 95%, however and whenever the run stops."""
        lower, most = self._lower.bits(), math.log2(self.levels)
        settled = self.scores[len(self.scores) // 4 :]
        return Bits(min(most, max(lower, sum(settled) / max(1, len(settled)))), lower, most)

    def strongest(self) -> str:
        return self.observables[int(self._log_weights.max(axis=1).argmax())]

    def _rules(self, past: Floats, value: float) -> Floats:
        """Returns a row for each rule, with its probability of each level."""
        even, is_known = np.full(self.levels, 1 / self.levels), np.isfinite(past)
        past, secrets = past[is_known], self._secrets[is_known]
        if not (np.isfinite(value) and len(past)):
            return np.tile(even, (self._log_weights.shape[1], 1))
        distance, rules = np.abs(past - value), [even]
        for reach in np.sort(distance)[np.minimum(_NEIGHBOURS, len(past)) - 1]:
            votes = np.bincount(secrets[distance <= reach], minlength=self.levels)
            rules += [_normalised(votes @ blur) for blur in self._blurs]
        return np.stack(rules + self._along_a_line(past[-_LINE_MEMORY:], secrets[-_LINE_MEMORY:], value, even))

    def _along_a_line(self, past: Floats, secrets: np.ndarray, value: float, even: Floats) -> list[Floats]:
        """Predict from a Theil-Sen line, which resists outliers and can predict a level that was never drawn."""
        runs, rises = secrets - secrets[:, None], past - past[:, None]
        if not (runs > 0).any() or not (slope := np.median(rises[runs > 0] / runs[runs > 0])):
            return [even] * len(_WIDTHS)
        offsets = past / slope - secrets
        offset = np.median(offsets)
        spread = max(1.5 * float(np.median(np.abs(offsets - offset))), 0.02)
        misses = np.clip((value / slope - offset - np.arange(self.levels)) / spread, -1e6, 1e6)
        return [_normalised((1 + (misses / width) ** 2 / 6) ** -3.5) for width in _WIDTHS]


def _normalised(weights: Floats) -> Floats:
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares
