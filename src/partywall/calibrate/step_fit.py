"""Fit the cost of a step to the steps that an engine was seen to take."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from partywall.controls.shares.core.step_cost import StepCost, Work

Timed = tuple[Work, float]
"""A step's work, and its milliseconds."""
_KNEES = (0, 8, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 768)
_KEPT = 0.98
_WINDOW_STEPS = 50
_SLOW_WINDOW = 0.9
_SPARE = 1.02
_LEAST_TOKEN_MS = 1e-5


def fit(steps: Sequence[Timed]) -> StepCost:
    """Least squares on relative errors, with no negative term. The floor is tried at each of a few token counts."""
    work = np.array([step[0] for step in steps], dtype=float)
    times = np.array([step[1] for step in steps])
    fits = []
    for knee in _KNEES:
        terms = np.column_stack([np.ones(len(work)), np.maximum(knee, work[:, 0]), work[:, 1:]]) / times[:, None]
        errors = np.abs(terms @ _solve(terms) - 1)
        # A first step, or a pause of the whole machine, says nothing of its batch.
        terms = terms[errors <= np.quantile(errors, _KEPT)]
        weights = _solve(terms)
        fits.append((float(np.mean((terms @ weights - 1) ** 2)), knee, weights.tolist()))
    _, knee, (base, token, sequence, context, attention) = min(fits)
    return StepCost(base, knee * token, max(token, _LEAST_TOKEN_MS), sequence, context, attention)


def with_margin(cost: StepCost, steps: Sequence[Timed]) -> StepCost:
    """Scaled so that nine in ten runs of consecutive steps take no longer than it says. Otherwise lag would grow."""
    runs = np.array_split(np.array([(cost.of(work), ms) for work, ms in steps]), max(1, len(steps) // _WINDOW_STEPS))
    scale = _SPARE * float(np.quantile([run[:, 1].sum() / run[:, 0].sum() for run in runs], _SLOW_WINDOW))
    return StepCost(*(float(f"{term * scale:.4g}") for term in cost))


def _solve(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """The weights that bring each row nearest to 1. A term that comes out negative is left out."""
    scales = np.maximum(np.abs(terms).max(axis=0), 1e-30)
    weights, used = np.zeros(terms.shape[1]), np.ones(terms.shape[1], dtype=bool)
    while True:
        weights[:] = 0
        weights[used] = np.linalg.lstsq((terms / scales)[:, used], np.ones(len(terms)), rcond=None)[0]
        if weights.min() >= 0:
            return np.asarray(weights / scales)
        used[weights.argmin()] = False
