"""The sequential test: bet on each secret before it is used, and watch the wealth.

With no leak, wealth is a martingale that starts at 1, so it ever reaches 1/alpha with probability at
most alpha (Ville's inequality), whatever the noise does and however often one looks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from partywall.leakage.bounds import AdvantageBound, LowerBound
from partywall.leakage.cells import Fences, assign_cells, count_rules
from partywall.leakage.information import InformationBound
from partywall.leakage.predictor import CLIP, RULES_PER_OBSERVABLE, Floats, Predictor

_BLOCK = 64
_LARGEST_VALUE = 1e150
_EXACT_DELTA = 0.005


@dataclass(frozen=True)
class Bits:
    """These figures are bits per query about a secret. `lower` and `upper` each hold at 95%."""

    estimate: float
    lower: float
    upper: float
    advantage: float = 1.0
    """The advantage bounds 2 x accuracy - 1 for every guessing rule that was tried, at 95%."""


def settled_mean(scores: Floats) -> float:
    """Returns the mean log-score without the first quarter of the trials, during which the predictor learns."""
    return float(np.clip(scores[len(scores) // 4 :].mean(), 0, 1)) if len(scores) else 0.0


class SequentialTest:
    """This test takes trials one at a time. Each secret must be a fresh fair coin, and no trial may be left out."""

    def __init__(self, observables: Sequence[str], alpha: float = 0.001, *, _share: float | None = None) -> None:
        if not 0 < alpha < 1:
            raise ValueError(f"alpha must be between 0 and 1, not {alpha}")
        if not observables:
            raise ValueError("at least one observable is needed")
        self.observables = tuple(observables)
        self.threshold = -math.log2(alpha)
        """A leak is declared when the evidence reaches this many bits."""
        self.evidence = 0.0
        """The evidence is log2 of the wealth."""
        self.trials = 0
        self.detected_at: int | None = None
        self._base_rate = _share or 0.5
        self._predictor = Predictor(len(observables), self._base_rate)
        worst_loss = -math.log2(2 * CLIP)
        if _share is not None:
            worst_loss = math.log2((1 - CLIP) / CLIP) + abs(math.log2(_share / (1 - _share)))
        self._lower = LowerBound(worst_loss)
        self._advantage = AdvantageBound(1 + RULES_PER_OBSERVABLE * len(observables))
        # The bound on cells is derived for fair coins. With shuffled labels the advantage stands in for it.
        self._information = InformationBound(count_rules(len(observables))) if _share is None else None
        self._fences = Fences(len(observables))
        self._scores: list[float] = []
        self._only_row: Floats | None = None
        self._never_varied = _share is None
        self._single_scores: list[Floats] = [np.zeros((0, len(observables)))]

    def rehearse(self, observation: Mapping[str, float | None], secret: int) -> None:
        """Let the predictor learn from a round that is no trial, such as one whose secret was chosen."""
        if self.trials or secret not in (0, 1):
            raise ValueError("a rehearsal comes before the first trial, and its secret is 0 or 1")
        row = np.array([[observation.get(name) for name in self.observables]], dtype=float)
        self._predictor.predict_then_learn(np.clip(row, -_LARGEST_VALUE, _LARGEST_VALUE), np.array([float(secret)]))

    def add(self, observation: Mapping[str, float | None], secret: int) -> None:
        """Add one trial. An observable that is left out or None counts as absent."""
        self.extend([observation], [secret])

    def extend(self, observations: Sequence[Mapping[str, float | None]], secrets: Sequence[int]) -> None:
        """Add several trials, with the same result as one by one."""
        if unknown := set[str]().union(*observations) - set(self.observables):
            raise ValueError(f"unknown observables: {sorted(unknown)}")
        rows = np.array([[each.get(name) for name in self.observables] for each in observations], dtype=float)
        self._extend(rows, np.array(secrets, dtype=float), np.full(len(secrets), 0.5))

    def bits(self) -> Bits:
        lower = self._lower.bits()
        estimate = max(lower, settled_mean(np.array(self._scores)))
        advantage = max(estimate, self._advantage.bits())
        upper = advantage if self._information is None else max(estimate, self._information.bits())
        if self._never_varied and self.trials > 1:
            # No rule has more advantage, or more bits, than twice the chance of another observation than the first.
            exact = max(estimate, 2 * (1 - _EXACT_DELTA ** (1 / (self.trials - 1))))
            upper, advantage = min(upper, exact), min(advantage, exact)
        return Bits(estimate, lower, upper, advantage)

    def _extend(self, values: Floats, secrets: Floats, priors: Floats) -> None:
        if not np.isin(secrets, (0, 1)).all():
            raise ValueError("every secret must be 0 or 1")
        values = np.clip(values, -_LARGEST_VALUE, _LARGEST_VALUE)
        if self._never_varied and len(values):
            self._only_row = values[0] if self._only_row is None else self._only_row
            self._never_varied = np.array_equal(values, np.broadcast_to(self._only_row, values.shape), equal_nan=True)
        for start in range(0, len(secrets), _BLOCK):
            block = slice(start, start + _BLOCK)
            self._add_block(values[block], secrets[block], priors[block])

    def _add_block(self, values: Floats, secrets: Floats, priors: Floats) -> None:
        predictions = self._predictor.predict_then_learn(values, secrets)
        scores = self._log_scores(predictions.overall, secrets, priors)
        evidence = self.evidence + np.cumsum(scores)
        if self.detected_at is None and (reached := evidence >= self.threshold).any():
            self.detected_at = self.trials + int(reached.argmax()) + 1
        self.evidence = float(evidence[-1])
        self.trials += len(scores)
        self._scores += scores.tolist()
        self._single_scores.append(self._log_scores(predictions.by_observable, secrets[:, None], priors[:, None]))
        self._lower.add(scores)
        self._advantage.add(predictions.guesses, secrets, priors)
        if self._information is not None:
            self._information.add(assign_cells(values, predictions, self._fences), secrets)

    def _log_scores(self, belief: Floats, secrets: Floats, priors: Floats) -> Floats:
        """Returns log2 of posterior over prior for the true secret. With a fair coin this is log2(2q)."""
        one, zero = belief / self._base_rate, (1 - belief) / (1 - self._base_rate)
        return np.log2(np.where(secrets == 1, one, zero) / (one * priors + zero * (1 - priors)))
