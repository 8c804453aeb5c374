"""Quantise observations: each rule puts each trial into one of a few cells.

Invariant: a trial's cell depends on its observation and on earlier trials, never on its own secret.
"""

import numpy as np
from numpy.typing import NDArray

from partywall.leakage.predictor import RULES_PER_OBSERVABLE, Floats, Predictions

Cells = NDArray[np.intp]

CELLS = 5
_ABSENT = CELLS - 1
_PROBABILITY_CUTS = (0.15, 0.5, 0.85)
# The outer cuts catch a leak that is rare but certain, which the predictor is slow to learn.
_RANK_CUTS = ((0.04, 0.5, 0.96), (0.2, 0.5, 0.8))


def count_rules(observables: int) -> int:
    by_probability, by_guess = 1 + observables, 1 + RULES_PER_OBSERVABLE * observables
    return by_probability + by_guess + len(_RANK_CUTS) * observables


def assign_cells(values: Floats, predictions: Predictions) -> Cells:
    """The cell of each trial (row) under each rule (column)."""
    probabilities = np.column_stack([predictions.overall, predictions.by_observable])
    # Rounded, so that the last digit of a sum cannot move a trial across a cut.
    by_probability = np.digitize(np.round(probabilities, 9), _PROBABILITY_CUTS)
    by_guess = predictions.guesses.astype(np.intp) + 1
    # An absent value has the rank of a constant one, and its absence may be the leak.
    absent = np.isnan(values)
    by_rank = [np.where(absent, _ABSENT, np.digitize(predictions.ranks, cuts)) for cuts in _RANK_CUTS]
    return np.concatenate([by_probability, by_guess, *by_rank], axis=1)
