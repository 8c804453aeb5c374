"""Bound from above the information that a trial's cell gives about a fair secret.

A cell's bias is the mean of 2 P(secret = 1) - 1 over its trials. A normal-mixture martingale confines
each rule's biases to an ellipsoid, at every number of trials at once. The bound is the most
information that any point of any rule's ellipsoid has.
"""

import math

import numpy as np

from partywall.leakage.bounds import DELTA
from partywall.leakage.cells import CELLS, Cells
from partywall.leakage.predictor import Floats

# This is rho, the precision of the mixture's prior on each cell.
_MIXTURE_SCALE = 10.0
_LOG_MULTIPLIERS = (-5.0, 7.0)
_BISECTIONS = 10


def bits_of_bias(bias: Floats) -> Floats:
    """Returns 1 - h((1 + bias) / 2), where h is the binary entropy."""
    sides = np.maximum([1 + bias, 1 - bias], np.finfo(float).tiny)
    bits: Floats = (sides * np.log2(sides)).mean(axis=0)
    return bits


# bits_of_bias is convex, so its chords lie above it: the grid can only raise the bound.
# The knots crowd towards 0, where the bits are few, and towards 1, where the curve is steep.
_KNOTS = np.sin(np.linspace(0, math.pi / 2, 33)) ** 3
_SLOPES = np.diff(bits_of_bias(_KNOTS)) / np.diff(_KNOTS)
_INTERCEPTS = bits_of_bias(_KNOTS[:-1]) - _SLOPES * _KNOTS[:-1]


class InformationBound:
    """The bound holds at 95% for all the rules at once, however and whenever the run stops."""

    def __init__(self, rules: int) -> None:
        self._tallies = np.zeros((rules, CELLS, 2))

    def add(self, cells: Cells, secrets: Floats) -> None:
        rules = np.arange(len(self._tallies))
        np.add.at(self._tallies, (rules, cells, secrets.astype(np.intp)[:, None]), 1)

    def bits(self) -> float:
        zeros, ones = self._tallies[..., 0], self._tallies[..., 1]
        counts = zeros + ones
        if not counts.any():
            return 1.0
        budgets = math.log(len(counts) / DELTA) + np.log1p(counts / _MIXTURE_SCALE).sum(axis=1) / 2
        return most_information(counts, ones - zeros, budgets)


def most_information(counts: Floats, sums: Floats, budgets: Floats) -> float:
    """Bound the largest sum(m bits_of_bias(a)) / n with sum((S - m a)^2 / (2 (m + rho))) <= budget.

    Rows are rules and columns are cells, with counts m, sums S and biases a. By weak duality every
    Lagrange multiplier gives a bound, so the search for a good one affects only how tight it is.
    """
    trials = counts[0].sum()
    # The floor of 1 only avoids a division by zero. An empty cell is still weighted by its count of 0 below.
    sizes = np.maximum(counts, 1)
    centres = np.abs(sums) / sizes
    stiffness = sizes / (2 * (sizes + _MIXTURE_SCALE))

    bounds = np.full(len(counts), trials)
    log_multipliers = np.full(len(counts), np.mean(_LOG_MULTIPLIERS))
    step = np.ptp(_LOG_MULTIPLIERS) / 4
    attained = 0.0
    live = np.arange(len(counts))
    for _ in range(_BISECTIONS):
        multipliers = np.exp(log_multipliers[live])
        bits, moves = _best_moves(centres[live], multipliers[:, None] * stiffness[live])
        information = (counts[live] * bits).sum(axis=1)
        slack = budgets[live] - (counts[live] * stiffness[live] * moves**2).sum(axis=1)
        bounds[live] = np.minimum(bounds[live], information + multipliers * slack)
        log_multipliers[live] -= step * np.sign(slack)
        step /= 2
        # A rule whose bound is below what another attains cannot be the largest.
        attained = information.max(where=slack >= 0, initial=attained)
        live = live[bounds[live] > attained]
        if not len(live):
            break
    return float(bounds.max() / trials)


def _best_moves(centres: Floats, penalties: Floats) -> tuple[Floats, Floats]:
    """Returns, for each cell, the bits and the move that maximise chords(centre + move) - penalty x move^2.

    The maximum is exact: the chords' envelope is the largest of their lines, and a line less a
    parabola peaks at a known point.
    """
    centre, penalty = centres.reshape(-1, 1), penalties.reshape(-1, 1)
    moves = np.minimum(_SLOPES * (0.5 / penalty), 1 - centre)
    bits = _INTERCEPTS + _SLOPES * (centre + moves)
    best = np.arange(len(centre)), (bits - penalty * moves**2).argmax(axis=1)
    return bits[best].reshape(centres.shape), moves[best].reshape(centres.shape)
