"""Fit the cost of a step to the steps that an engine was seen to take."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from partywall.controls.shares.core.step_cost import StepCost, Work

Timed = tuple[Work, float]
"""A `Timed` is a step's work and its duration in milliseconds."""
Array = NDArray[np.float64]
_KNEES = (0, 8, 16, 32, 48, 64, 96, 128, 192, 256, 288, 320, 352, 384, 448, 512, 768)
# Experts bend the cost over the first hundreds of tokens, and CUDA graphs end at 512.
_BENDS = (0, 4, 16, 32, 64, 128, 256, 384, 512, 544, 1024, 2048, 4096)
_CLEARLY_BETTER = 0.7
_WORTH_BENDING = 0.03
_LARGEST_ERROR = 0.5
_SHORT_CHUNK, _NEAR_THE_LEAST = 128, 1.1
_ROUNDS = 5
_WINDOW_STEPS = 50
_SPARE = 1.02
_LEAST_TOKEN_MS = 1e-5


def fit(steps: Sequence[Timed], may_bend: bool = True) -> StepCost:
    """Fit a cost with no negative term. If short chunks all take about one time, that becomes its `chunk_floor`."""
    plain = _fit_terms(steps, may_bend)
    if not (short := [ms for work, ms in steps if work.chunks and work.tokens <= _SHORT_CHUNK]):
        return plain
    least = float(np.median(short))
    others = [(work, ms) for work, ms in steps if not (work.chunks and ms < _NEAR_THE_LEAST * least)]
    floored = _fit_terms(others or steps, may_bend)._replace(chunk_floor=least)
    return floored if _error(floored, steps) < _CLEARLY_BETTER * _error(plain, steps) else plain


def _weights(steps: Sequence[Timed]) -> Array:
    """Weight each kind of step, so that the many small steps do not outweigh the few long ones."""
    kinds = [(step.tokens.bit_length(), step.context.bit_length() // 2, not step.chunks) for step, _ in steps]
    counts = Counter(kinds)
    return np.array([counts[kind] ** -0.5 for kind in kinds])


def _error(cost: StepCost, steps: Sequence[Timed]) -> float:
    errors = [min(abs(cost.of(work) / ms - 1), _LARGEST_ERROR) for work, ms in steps]
    return float(np.average(errors, weights=_weights(steps) ** 2))


def _fit_terms(steps: Sequence[Timed], may_bend: bool) -> StepCost:
    """Try the floor at a few token counts, and then a curve if none of them fits. No step may have an image."""
    work = np.array([each._replace(chunks=bool(each.chunks)) for each, _ in steps], dtype=float)
    times, weights, tokens = np.array([ms for _, ms in steps]), _weights(steps), work[:, 0]

    def attempt(*columns: Array) -> tuple[float, list[float]]:
        return _fit(np.column_stack([np.ones(len(work)), *columns, work[:, 1:-1]]) / times[:, None], weights)

    (error, (base, token, *rest)), knee = min((attempt(np.maximum(knee, tokens)), knee) for knee in _KNEES)
    if may_bend and error > _WORTH_BENDING:
        bends = [bend for bend in _BENDS if bend < tokens.max() / 2] or [0]
        ramps = (np.clip(tokens, low, high) - low for low, high in pairwise([*bends, np.inf]))
        bent_error, (flat, *slopes, sequence, context, attention, chunk) = attempt(*ramps)
        if bent_error < _CLEARLY_BETTER * error:
            rises = (slope * (high - low) for slope, (low, high) in zip(slopes, pairwise(bends), strict=False))
            curve = tuple(zip(bends, accumulate(rises, initial=0.0), strict=True))
            return StepCost(flat, 0.0, max(slopes[-1], _LEAST_TOKEN_MS), sequence, context, attention, curve, chunk)
    return StepCost(base, knee * token, max(token, _LEAST_TOKEN_MS), rest[0], rest[1], rest[2], chunk=rest[3])


def margin_for(cost: StepCost, steps: Sequence[Timed], part: float) -> float:
    """Returns the factor by which `cost` must be scaled to cover that `part` of the runs of consecutive steps."""
    runs = np.array_split(np.array([(cost.of(work), ms) for work, ms in steps]), max(1, len(steps) // _WINDOW_STEPS))
    return _SPARE * float(np.quantile([run[:, 1].sum() / run[:, 0].sum() for run in runs], part))


def _fit(terms: Array, weights: Array) -> tuple[float, list[float]]:
    """Returns the mean relative error and the factors. Outliers count less, since a pause is not due to its batch."""
    errors = np.zeros(len(terms))
    for _ in range(_ROUNDS):
        factors = _solve(terms, weights / np.sqrt(np.maximum(errors, _WORTH_BENDING)))
        errors = np.abs(terms @ factors - 1)
    return float(np.average(np.minimum(errors, _LARGEST_ERROR), weights=weights**2)), factors.tolist()


def _solve(terms: Array, weights: Array) -> Array:
    """Returns the factors that bring each row nearest to 1. A term that comes out negative is left out."""
    scales = np.maximum(np.abs(terms).max(axis=0), 1e-30)
    rows, factors, used = terms / scales * weights[:, None], np.zeros(len(scales)), np.ones(len(scales), dtype=bool)
    while True:
        factors[:] = 0
        factors[used] = np.linalg.lstsq(rows[:, used], weights, rcond=None)[0]
        if factors.min() >= 0:
            return np.asarray(factors / scales)
        used[factors.argmin()] = False
