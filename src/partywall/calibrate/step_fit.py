"""Fit the cost of a step to the steps that an engine was seen to take."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from partywall.controls.shares.core.step_cost import StepCost, Work

Timed = tuple[Work, float]
"""A step's work, and its milliseconds."""
Array = NDArray[np.float64]
_KNEES = (0, 8, 16, 32, 48, 64, 96, 128, 192, 256, 288, 320, 352, 384, 448, 512, 768)
# Experts bend the cost over the first hundreds of tokens, and CUDA graphs end at 512.
_BENDS = (0, 4, 16, 32, 64, 128, 256, 384, 512, 544, 1024, 2048, 4096)
_CLEARLY_BETTER = 0.7
_WORTH_BENDING = 0.03
_ROUNDS = 5
_WINDOW_STEPS = 50
_SPARE = 1.02
_LEAST_TOKEN_MS = 1e-5


def fit(steps: Sequence[Timed], may_bend: bool = True) -> StepCost:
    """With no negative term. The floor is tried at each of a few token counts, and a curve if none of them fits."""
    work, times = np.array([step[0] for step in steps], dtype=float), np.array([step[1] for step in steps])
    # Small steps are many and long ones few, and each kind must count.
    kinds = [(step.tokens.bit_length(), step.context.bit_length() // 2) for step, _ in steps]
    counts = Counter(kinds)
    weights, tokens = np.array([counts[kind] ** -0.5 for kind in kinds]), work[:, 0]

    def attempt(*columns: Array) -> tuple[float, list[float]]:
        return _fit(np.column_stack([np.ones(len(work)), *columns, work[:, 1:]]) / times[:, None], weights)

    (error, (base, token, *rest)), knee = min((attempt(np.maximum(knee, tokens)), knee) for knee in _KNEES)
    if may_bend and error > _WORTH_BENDING:
        bends = [bend for bend in _BENDS if bend < tokens.max() / 2] or [0]
        ramps = (np.clip(tokens, low, high) - low for low, high in pairwise([*bends, np.inf]))
        bent_error, (flat, *slopes, sequence, context, attention) = attempt(*ramps)
        if bent_error < _CLEARLY_BETTER * error:
            rises = (slope * (high - low) for slope, (low, high) in zip(slopes, pairwise(bends), strict=False))
            curve = tuple(zip(bends, accumulate(rises, initial=0.0), strict=True))
            return StepCost(flat, 0.0, max(slopes[-1], _LEAST_TOKEN_MS), sequence, context, attention, curve)
    return StepCost(base, knee * token, max(token, _LEAST_TOKEN_MS), rest[0], rest[1], rest[2])


def margin_for(cost: StepCost, steps: Sequence[Timed], part: float) -> float:
    """The scale at which that part of the runs of consecutive steps take no longer than `cost` says."""
    runs = np.array_split(np.array([(cost.of(work), ms) for work, ms in steps]), max(1, len(steps) // _WINDOW_STEPS))
    return _SPARE * float(np.quantile([run[:, 1].sum() / run[:, 0].sum() for run in runs], part))


def _fit(terms: Array, weights: Array) -> tuple[float, list[float]]:
    """The mean relative error and the factors. Large errors count ever less: a pause says nothing of its batch."""
    errors = np.zeros(len(terms))
    for _ in range(_ROUNDS):
        factors = _solve(terms, weights / np.sqrt(np.maximum(errors, _WORTH_BENDING)))
        errors = np.abs(terms @ factors - 1)
    return float(np.average(np.minimum(errors, 0.5), weights=weights**2)), factors.tolist()


def _solve(terms: Array, weights: Array) -> Array:
    """The factors that bring each row nearest to 1. A term that comes out negative is left out."""
    scales = np.maximum(np.abs(terms).max(axis=0), 1e-30)
    rows, factors, used = terms / scales * weights[:, None], np.zeros(len(scales)), np.ones(len(scales), dtype=bool)
    while True:
        factors[:] = 0
        factors[used] = np.linalg.lstsq(rows[:, used], weights, rcond=None)[0]
        if factors.min() >= 0:
            return np.asarray(factors / scales)
        used[factors.argmin()] = False
