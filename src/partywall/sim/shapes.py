"""Simulated channels whose leak is known exactly, and noise that leaks nothing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mixture = tuple[tuple[float, float, float], ...]
"""A mixture lists normal components, each as (weight, mean, standard deviation)."""


@dataclass(frozen=True)
class Shape:
    arms: tuple[Mixture, Mixture]

    def sample(self, rng: np.random.Generator, trials: int) -> tuple[Floats, NDArray[np.int64]]:
        secrets = rng.integers(0, 2, trials)
        draws = []
        for arm in self.arms:
            weights, means, deviations = np.array(arm).T
            component = rng.choice(len(arm), trials, p=weights)
            draws.append(rng.normal(means[component], deviations[component]))
        return np.where(secrets == 1, draws[1], draws[0]), secrets

    def bits(self) -> float:
        """Returns the mutual information between a fair secret and one observation."""
        masses = self._masses()
        return float((masses * np.log2(masses / masses.mean(axis=0))).sum() / 2)

    def advantage(self) -> float:
        """Returns 2 x accuracy - 1 of the best possible guess."""
        zero, one = self._masses()
        return float(np.abs(zero - one).sum() / 2)

    def _masses(self) -> Floats:
        parts = [part for arm in self.arms for part in arm]
        grid = np.linspace(min(m - 8 * s for _, m, s in parts), max(m + 8 * s for _, m, s in parts), 50_001)
        density = np.array(
            [sum(w / s * np.exp(-(((grid - m) / s) ** 2) / 2) for w, m, s in arm) + 1e-300 for arm in self.arms]
        )
        masses: Floats = density / density.sum(axis=1, keepdims=True)
        return masses


def shift(distance: float) -> Shape:
    """Returns two normal arms, `distance` standard deviations apart."""
    return Shape((((1, distance, 1),), ((1, 0, 1),)))


SHAPES = {
    "small shift": shift(0.5),
    "medium shift": shift(2),
    "separated": shift(20),
    "spread only": Shape((((1, 0, 1),), ((1, 0, 4),))),
    "hits half the time": Shape((((1, 10, 1),), ((0.5, 10, 1), (0.5, 0, 1)))),
    "two modes around one": Shape((((1, 0, 1),), ((0.5, -3, 1), (0.5, 3, 1)))),
    "outliers": Shape((((0.9, 3, 1), (0.1, 30, 20)), ((0.9, 0, 1), (0.1, 30, 20)))),
    "rare but certain": Shape((((1, 10, 1),), ((0.95, 10, 1), (0.05, 0, 1)))),
}


def restless_noise(rng: np.random.Generator, trials: int) -> Floats:
    """Returns latencies with drift, autocorrelation and heavy tails, and no dependence on any secret."""
    wander = np.convolve(rng.normal(size=trials + 39), 0.9 ** np.arange(40), "valid")
    noise: Floats = np.linspace(0, 10, trials) + wander + rng.pareto(1.2, trials)
    return noise
