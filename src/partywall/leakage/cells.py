"""Quantise observations: each rule puts each trial into one of a few cells.

Invariant: a trial's cell depends on its observation and on earlier trials, never on its own secret.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from partywall.leakage.predictor import MEMORY, RULES_PER_OBSERVABLE, Floats, Predictions

Cells = NDArray[np.intp]

CELLS = 5
_ABSENT = CELLS - 1
_PROBABILITY_CUTS = (0.15, 0.5, 0.85)
# The outer cuts catch a leak that is rare but certain, which the predictor is slow to learn.
_RANK_CUTS = ((0.04, 0.5, 0.96), (0.2, 0.5, 0.8))
_FENCE_DISTANCE = 3
_FENCES_EVERY = 64


class Fences:
    """Tukey's outer fences: is a value far below, near or far above the bulk of earlier ones?

    A cut by rank mixes a rare leak with ordinary trials unless it is just as rare as the cut. A fence does not.
    """

    def __init__(self, observables: int) -> None:
        self._recent: deque[Floats] = deque(maxlen=MEMORY)
        self._low, self._high = np.full(observables, -np.inf), np.full(observables, np.inf)
        self._seen = 0

    def place_then_learn(self, values: Floats) -> Cells:
        cells = np.empty(values.shape, np.intp)
        for trial, row in enumerate(values):
            cells[trial] = 1 - (row < self._low) + (row > self._high)
            self._recent.append(row)
            self._seen += 1
            if self._seen % _FENCES_EVERY == 0:
                self._move()
        return cells

    def _move(self) -> None:
        ordered = np.sort(self._recent, axis=0)  # Absent values go last.
        present, columns = (~np.isnan(ordered)).sum(axis=0), np.arange(ordered.shape[1])
        lower, upper = ordered[present // 4, columns], ordered[3 * present // 4, columns]
        reach = _FENCE_DISTANCE * (upper - lower)
        self._low, self._high = lower - reach, upper + reach


def count_rules(observables: int) -> int:
    by_probability, by_guess = 1 + observables, 1 + RULES_PER_OBSERVABLE * observables
    return by_probability + by_guess + (len(_RANK_CUTS) + 1) * observables


def assign_cells(values: Floats, predictions: Predictions, fences: Fences) -> Cells:
    """Returns the cell of each trial (row) under each rule (column)."""
    probabilities = np.column_stack([predictions.overall, predictions.by_observable])
    # Probabilities are rounded, so that the last digit of a sum cannot move a trial across a cut.
    by_probability = np.digitize(np.round(probabilities, 9), _PROBABILITY_CUTS)
    by_guess = predictions.guesses.astype(np.intp) + 1
    # An absent value has the rank of a constant one, and its absence may be the leak.
    absent = np.isnan(values)
    by_rank = [np.where(absent, _ABSENT, np.digitize(predictions.ranks, cuts)) for cuts in _RANK_CUTS]
    by_fence = np.where(absent, _ABSENT, fences.place_then_learn(values))
    return np.concatenate([by_probability, by_guess, *by_rank, by_fence], axis=1)
