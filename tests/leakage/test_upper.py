"""`upper`: the bound on the information in cells."""

import numpy as np
import pytest

from partywall.leakage import Bits, SequentialTest, measure
from partywall.leakage.information import bits_of_bias, most_information
from partywall.sim.shapes import SHAPES


def every_look(values, secrets):
    test = SequentialTest(["value"])
    for value, secret in zip(values, secrets, strict=True):
        test.add({"value": value}, secret)
        yield test.bits()


def largest_on_the_ellipse(counts, sums, budget):
    """The maximisation for two cells, by brute force. A convex function peaks on the boundary."""
    angles = np.linspace(0, 2 * np.pi, 20_000)
    radii = np.sqrt(2 * budget * (counts + 10)) / counts
    biases = np.clip(sums / counts + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1), -1, 1)
    return (bits_of_bias(biases) @ counts).max() / counts.sum()


def random_rules(rng, rules, trials):
    first = rng.integers(1, trials, rules)
    counts = np.stack([first, trials - first], axis=1)
    ones = rng.binomial(counts, 0.5 + rng.uniform(-0.5, 0.5, counts.shape) * rng.choice([0, 0.3, 1]))
    return counts.astype(float), 2.0 * ones - counts, rng.uniform(5, 20, rules)


@pytest.mark.parametrize("trials", [3, 40, 500, 10_000, 1_000_000])
def test_the_dual_is_never_below_the_maximum_and_stays_near_it(trials):
    rng = np.random.default_rng(0)
    for _ in range(20):
        rules = random_rules(rng, 4, trials)
        maximum = max(largest_on_the_ellipse(*rule) for rule in zip(*rules, strict=True))
        # The duality gap nears this factor where no cell leans: bits_of_bias(1) over its parabola at 0.
        assert maximum - 1e-12 <= most_information(*rules) <= 2 * np.log(2) * maximum


def test_pruning_keeps_the_largest_rule():
    rules = random_rules(np.random.default_rng(0), 150, 2000)
    alone = [most_information(*(part[rule : rule + 1] for part in rules)) for rule in range(150)]
    assert most_information(*rules) == pytest.approx(max(alone))


def test_no_leak_among_24_observables_is_bounded_tightly():
    rng = np.random.default_rng(0)
    bits = measure({str(name): rng.normal(size=2000) for name in range(24)}, rng.integers(0, 2, 2000)).bits
    assert bits.upper <= 0.05 < bits.advantage


def test_upper_covers_where_the_entropy_of_the_advantage_does_not():
    shape = SHAPES["hits half the time"]
    runs = [measure(*shape.sample(np.random.default_rng(seed), 3000)).bits for seed in range(5)]
    assert all(bits.upper >= shape.bits() for bits in runs)
    assert all(bits_of_bias(np.array(bits.advantage)) < shape.bits() for bits in runs)


@pytest.mark.parametrize("name", ["small shift", "hits half the time", "rare but certain"])
def test_upper_covers_wherever_the_run_stops(name):
    shape = SHAPES[name]
    run = every_look(*shape.sample(np.random.default_rng(0), 400))
    assert min(bits.upper for bits in run) >= shape.bits()


def test_a_rare_but_certain_leak_is_covered_though_the_estimate_misses_it():
    shape = SHAPES["rare but certain"]
    runs = [measure(*shape.sample(np.random.default_rng(seed), 3000)).bits for seed in range(5)]
    assert all(bits.estimate < shape.bits() <= bits.upper for bits in runs)


@pytest.mark.parametrize("odd", [np.nan, 0.0, 2.0])
def test_a_rare_absence_or_break_in_a_constant_is_covered(odd):
    rng = np.random.default_rng(0)
    secrets = rng.integers(0, 2, 3000)
    values = np.where((secrets == 1) & (rng.random(3000) < 0.05), odd, 1.0)
    assert measure(values, secrets).bits.upper >= SHAPES["rare but certain"].bits()


@pytest.mark.parametrize("value", [1.0, None, np.inf])
def test_an_observable_that_never_changes_is_bounded_tightly(value):
    assert 0 < measure([value] * 1000, np.random.default_rng(0).integers(0, 2, 1000)).bits.upper <= 0.05


def test_upper_is_the_same_one_trial_at_a_time():
    rng = np.random.default_rng(0)
    values = np.where(rng.random(300) < 0.1, np.nan, rng.integers(0, 4, 300))
    secrets = rng.integers(0, 2, 300)
    *_, last = every_look(values, secrets)
    assert last.upper == measure(values, secrets).bits.upper


def test_shuffled_labels_are_bounded_by_the_advantage():
    rng = np.random.default_rng(0)
    bits = measure(rng.normal(size=500), rng.permutation([0, 1] * 250), shuffled=True).bits
    assert bits.upper == bits.advantage < 1


def test_no_trials_bound_nothing():
    assert SequentialTest(["value"]).bits() == Bits(0, 0, 1)
