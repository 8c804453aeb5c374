"""Confidence bounds on the log-score and the advantage. Each holds at 95% however and whenever the run stops."""

import math

import numpy as np

from partywall.leakage.predictor import Floats

DELTA = 0.05
_STAKES = np.array([0.97, 0.7, 0.4, 0.2, 0.08])
# This scale makes the boundary tightest between a few hundred and a few thousand trials.
_MIXTURE_SCALE = 60.0


class LowerBound:
    """This bounds the mean log-score from below, and so the mutual information."""

    def __init__(self, worst_loss: float, most: float = 1.0) -> None:
        self._stakes, self._most = _STAKES / worst_loss, most
        self._log_wealth = np.zeros(len(_STAKES))
        self._trials = 0

    def add(self, scores: Floats) -> None:
        self._log_wealth += np.log1p(scores[:, None] * self._stakes).sum(axis=0)
        self._trials += len(scores)

    def bits(self) -> float:
        if not self._trials:
            return 0.0
        growth = (self._log_wealth - math.log(len(_STAKES) / DELTA)) / self._trials
        return float(np.clip((np.expm1(growth) / self._stakes).max(), 0, self._most))


class AdvantageBound:
    """This bounds the absolute advantage of every rule in a family at once, and so each rule's information."""

    def __init__(self, rules: int) -> None:
        self._gain = np.zeros(rules)
        self._weight = 0.0
        self._trials = 0

    def add(self, guesses: Floats, secrets: Floats, priors: Floats) -> None:
        self._gain += (guesses * 2 * (secrets - priors)[:, None]).sum(axis=0)
        # A trial whose secret was nearly certain beforehand says little, and counts for little.
        self._weight += float((4 * priors * (1 - priors)).sum())
        self._trials += len(secrets)

    def bits(self) -> float:
        if not self._weight:
            return 1.0
        spread = self._trials + _MIXTURE_SCALE
        level = DELTA / len(self._gain)
        radius = math.sqrt(spread * math.log(spread / (_MIXTURE_SCALE * level**2)))
        return min(1.0, (float(np.abs(self._gain).max()) + radius) / self._weight)
