"""Predict each trial's secret from its observation.

Invariant: the prediction for a trial uses that trial's observation and earlier trials, never its own
secret or a later trial. The false-alarm guarantee rests on this alone; the choice of rules only
affects how soon a leak is found. Each rule looks back a fixed distance, so cost is linear in trials.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float64]

CLIP = 0.005
MEMORY = 512
RANK_SPANS = (8, 24, MEMORY)
SLOPES = np.array([-40.0, -12, -5, -2, -0.8, 0.8, 2, 5, 12, 40])
# A cache that hits only some probes makes the quickest part of them certain, and says little about the rest.
TAILS = np.array([0.1, 0.2, 0.32])
_TAIL_CERTAINTY, _TAIL_WIDTH = 0.98, 0.025
KERNEL_BINS = (3, 7, 19)
NEIGHBOURS = np.array([1, 3, 9, 27, 81])
NEIGHBOUR_PRIORS = np.array([0.08, 0.08, 0.1, 0.2, 0.3])
POOLING = np.array([0.25, 0.5, 1.0])
RULES_PER_OBSERVABLE = 3


@dataclass(frozen=True)
class Predictions:
    """Each trial of a block has P(secret = 1), and the guesses (+1, -1, or 0 for none) of the bounded rules."""

    overall: Floats
    by_observable: Floats
    guesses: Floats
    ranks: Floats
    """Each observable is ranked among its last `MEMORY` values."""


def _sum_of_earlier(total: Floats, terms: Floats) -> Floats:
    """Row i is `total` plus the terms before i. Afterwards `total` includes every term."""
    running = np.cumsum(np.concatenate([total[None], terms]), axis=0)
    total[...] = running[-1]
    return running[:-1]


def _sigmoid(logit: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(logit / 2)


class _Mixture:
    """This is a Bayesian average over the last axis: each rule is weighted by its likelihood so far."""

    def __init__(self, log_prior: Floats) -> None:
        self._log_weight = log_prior

    def blend(self, rules: Floats, secrets: Floats) -> Floats:
        rules = np.clip(rules, CLIP, 1 - CLIP)
        truth = secrets.reshape(-1, *[1] * (rules.ndim - 1))
        log_weight = _sum_of_earlier(self._log_weight, np.log(np.where(truth == 1, rules, 1 - rules)))
        weight = np.exp(log_weight - log_weight.max(axis=-1, keepdims=True))
        blended: Floats = (weight * rules).sum(axis=-1) / weight.sum(axis=-1)
        return blended


class Predictor:
    """The predictor mixes logistic, tail, kernel and nearest-neighbour rules, per observable and pooled."""

    def __init__(self, observables: int, base_rate: float) -> None:
        """`base_rate` is the share of secrets that are 1, as known before the first trial."""
        self._base_rate, self._base_logit = base_rate, np.log(base_rate / (1 - base_rate))
        # Unfilled history is infinite, which no observation is.
        self._values = np.full((MEMORY, observables), np.inf)
        self._secrets = np.zeros(MEMORY)
        self._seen = 0
        self._counts = [np.zeros((2, observables, len(RANK_SPANS), bins)) for bins in KERNEL_BINS]
        families = (len(RANK_SPANS) * len(SLOPES), len(RANK_SPANS) * len(KERNEL_BINS), len(NEIGHBOURS), 4 * len(TAILS))
        prior = np.concatenate([np.full(size, -np.log(size)) for size in families])
        self._single = _Mixture(np.tile(prior, (observables, 1)))
        alone, pooled = np.full(observables, 1 / observables), np.full(len(POOLING), 1 / len(POOLING))
        self._overall = _Mixture(np.log(np.concatenate([alone, pooled])))

    def predict_then_learn(self, values: Floats, secrets: Floats) -> Predictions:
        """`values` is (trials, observables), with NaN where an observable was absent."""
        all_values = np.concatenate([self._values, values])
        all_secrets = np.concatenate([self._secrets, secrets])
        self._values, self._secrets = all_values[-MEMORY:], all_secrets[-MEMORY:]
        self._seen += len(values)
        filled = slice(-min(MEMORY, max(self._seen, int(NEIGHBOURS[-1]))), None)
        past = sliding_window_view(np.ascontiguousarray(all_values[:-1].T), MEMORY, axis=1)
        past = past.swapaxes(0, 1)[..., filled]
        past_secrets = sliding_window_view(all_secrets[:-1], MEMORY)[:, None, filled]

        ranks = _ranks(values, past)
        shape = (*values.shape, -1)
        rules = [
            _sigmoid(self._base_logit + (ranks[..., None] - 0.5) * SLOPES).reshape(shape),
            *(_kernel_rule(counts, ranks, secrets) for counts in self._counts),
            _neighbour_rules(values, past, past_secrets),
            _sigmoid(self._base_logit + _tail_logits(ranks[..., -1:])),
        ]
        single = self._single.blend(np.concatenate(rules, axis=-1), secrets)
        leans = (np.log(single / (1 - single)) - self._base_logit).sum(axis=1, keepdims=True)
        pooled = _sigmoid(self._base_logit + leans * POOLING)
        overall = self._overall.blend(np.concatenate([single, pooled], axis=1), secrets)
        learned = np.concatenate([overall[:, None], single], axis=1) - self._base_rate
        leanings = np.concatenate([learned, ranks[..., 1] - 0.5, ranks[..., 2] - 0.5], axis=1)
        return Predictions(overall, single, np.sign(np.round(leanings, 9)), ranks[..., -1])


def _ranks(values: Floats, past: Floats) -> Floats:
    """Returns each value's mid-rank in (0, 1) among recent observations, for each span. Short spans follow drift."""
    now, present = values[..., None], np.isfinite(past)
    lead = ((past < now).astype(np.int8) - (past > now)) * present
    spans = [lead[..., -span:].sum(-1) / (2 * present[..., -span:].sum(-1) + 2) for span in RANK_SPANS]
    ranks: Floats = 0.5 + np.stack(spans, axis=-1)
    return ranks


def _tail_logits(ranks: Floats) -> Floats:
    """Returns a logit for each size of tail, at either end of the ranks, and for either secret."""
    elsewhere = (0.5 - TAILS * _TAIL_CERTAINTY) / (1 - TAILS)
    inside = np.concatenate([_sigmoid((TAILS - side) / _TAIL_WIDTH) for side in (ranks, 1 - ranks)], axis=-1)
    share = inside * _TAIL_CERTAINTY + (1 - inside) * np.tile(elsewhere, 2)
    logits = np.log(share / (1 - share))
    return np.concatenate([logits, -logits], axis=-1)


def _kernel_rule(counts: Floats, ranks: Floats, secrets: Floats) -> Floats:
    bins = counts.shape[-1]
    nearness = np.maximum(0, 1 - np.abs(ranks[..., None] * (bins - 1) - np.arange(bins)))
    arms = np.stack([1 - secrets, secrets], axis=1)[..., None, None, None]
    earlier = _sum_of_earlier(counts, arms * nearness[:, None])
    zeros, ones = (earlier * nearness[:, None]).sum(-1).swapaxes(0, 1)
    share: Floats = (ones + 0.5) / (zeros + ones + 1)
    return share


def _neighbour_rules(values: Floats, past: Floats, past_secrets: Floats) -> Floats:
    now = values[..., None]
    distance = np.abs(past - now)
    if (apart := np.isnan(distance)).any():
        # Absence is an outcome of its own: near other absences, far from every number.
        distance[apart] = np.inf
        distance[np.isnan(past) & np.isnan(now)] = 0
    reach = np.minimum(np.sort(distance, axis=-1)[..., NEIGHBOURS - 1], np.finfo(float).max)
    near = distance[:, :, None, :] <= reach[..., None]
    ones = (near & (past_secrets[:, :, None, :] == 1)).sum(-1)
    shares: Floats = (ones + NEIGHBOUR_PRIORS) / (near.sum(-1) + 2 * NEIGHBOUR_PRIORS)
    return shares
