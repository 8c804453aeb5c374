"""Measure a finished set of trials."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from partywall.leakage.predictor import CLIP, Floats
from partywall.leakage.sequential import Bits, SequentialTest, settled_mean

_RUNS_TEST_LEVEL = 0.001
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class ObservableSummary:
    """These figures judge one observable alone. Medians are indexed by the secret; an empty arm gives None."""

    name: str
    bits: float
    evidence: float
    medians: tuple[float | None, float | None]
    auc: float | None
    separation: float | None


@dataclass(frozen=True)
class Measurement:
    trials: int
    detected_at: int | None
    """The evidence first reached `threshold` at this trial. None means that it never did."""
    bits: Bits
    threshold: float
    evidence: tuple[float, ...]
    """The evidence is log2 of the wealth after each trial."""
    observables: tuple[ObservableSummary, ...]
    """The observables are ordered by their evidence, strongest first."""
    randomised: bool
    """This is False if the order of the secrets fails a runs test. Nothing else in the result then holds."""


def measure(
    observations: ArrayLike | Mapping[str, ArrayLike],
    secrets: ArrayLike,
    alpha: float = 0.001,
    *,
    shuffled: bool = False,
    resolution: float = 1e-6,
    rehearsals: Iterable[tuple[Mapping[str, float | None], int]] = (),
) -> Measurement:
    """Test trials, given in the order they were run, for a leak, and size it.

    `observations` is one number a trial, or a mapping from names to such columns; None or NaN means
    absent. `secrets` are fair coin flips, or with `shuffled` a fixed set of labels in random order.
    `resolution` is the smallest step of the clock, which floors the noise in `separation`.
    `rehearsals` are earlier rounds, each an observation and its secret, that the predictor only learns from.
    """
    named = observations if isinstance(observations, Mapping) else {"value": observations}
    labels = np.asarray(secrets, dtype=float)
    columns = {name: np.asarray(column, dtype=float) for name, column in named.items()}
    for name, column in columns.items():
        if column.ndim != 1 or column.shape != labels.shape:
            raise ValueError(f"{name} needs one number for each of the {labels.size} secrets")
    share = float(np.clip(labels.mean(), CLIP, 1 - CLIP)) if shuffled and len(labels) else None
    test = SequentialTest(list(columns), alpha, _share=share)
    for observation, secret in rehearsals:
        test.rehearse(observation, secret)
    priors = np.full(len(labels), 0.5)
    if shuffled:
        priors = np.cumsum(labels[::-1])[::-1] / np.arange(len(labels), 0, -1)
    test._extend(np.stack(list(columns.values()), axis=1), labels, priors)
    scores = np.concatenate(test._single_scores).T
    summaries = [
        _summarise(name, column, labels, score, resolution)
        for (name, column), score in zip(columns.items(), scores, strict=True)
    ]
    return Measurement(
        trials=test.trials,
        detected_at=test.detected_at,
        bits=test.bits(),
        threshold=test.threshold,
        evidence=tuple(np.cumsum(test._scores).tolist()),
        observables=tuple(sorted(summaries, key=lambda summary: -summary.evidence)),
        randomised=not shuffled or _passes_runs_test(labels),
    )


def _summarise(name: str, values: Floats, secrets: Floats, scores: Floats, floor: float) -> ObservableSummary:
    cold, warm = (np.sort(values[(secrets == arm) & np.isfinite(values)]) for arm in (0, 1))
    cold_median, warm_median = (float(np.median(arm)) if len(arm) else None for arm in (cold, warm))
    auc = separation = None
    if cold_median is not None and warm_median is not None:
        below = np.searchsorted(cold, warm, "left") + np.searchsorted(cold, warm, "right")
        auc = float(below.sum() / (2 * len(cold) * len(warm)))
        spread = np.median(np.abs(np.concatenate([cold - cold_median, warm - warm_median])))
        separation = (cold_median - warm_median) / max(float(spread) * _MAD_TO_SIGMA, floor)
    return ObservableSummary(
        name, settled_mean(scores), float(scores.sum()), (cold_median, warm_median), auc, separation
    )


def _passes_runs_test(labels: Floats) -> bool:
    """Apply the two-sided Wald-Wolfowitz test, which both long blocks and strict alternation fail."""
    total, ones = len(labels), float(labels.sum())
    if not 0 < ones < total:
        return False
    mean = 1 + 2 * ones * (total - ones) / total
    variance = (mean - 1) * (mean - 2) / (total - 1)
    runs = 1 + int((labels[1:] != labels[:-1]).sum())
    return variance <= 0 or math.erfc(abs(runs - mean) / math.sqrt(2 * variance)) >= _RUNS_TEST_LEVEL
