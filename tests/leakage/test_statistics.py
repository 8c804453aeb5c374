import doctest

import numpy as np
import pytest

import partywall.leakage
from partywall.leakage import SequentialTest, exposure, measure
from partywall.sim.shapes import SHAPES, restless_noise


def test_the_example_in_the_docstring_holds():
    assert doctest.testmod(partywall.leakage) == (0, 2)


@pytest.mark.parametrize("name", SHAPES)
def test_the_estimate_finds_a_known_size(name):
    shape = SHAPES[name]
    estimates = [measure(*shape.sample(np.random.default_rng(seed), 2000)).bits.estimate for seed in range(10)]
    assert np.mean(np.abs(np.array(estimates) - shape.bits())) <= 0.05


@pytest.mark.parametrize("name", SHAPES)
def test_every_bound_covers(name):
    shape = SHAPES[name]
    runs = [measure(*shape.sample(np.random.default_rng(seed), 300)).bits for seed in range(60)]
    assert np.mean([bits.lower <= shape.bits() + 1e-9 for bits in runs]) >= 0.95
    assert np.mean([bits.upper >= shape.bits() - 1e-9 for bits in runs]) >= 0.95
    assert np.mean([bits.advantage >= shape.advantage() - 1e-9 for bits in runs]) >= 0.95


def test_false_alarms_stay_under_alpha_in_restless_noise():
    generators = [np.random.default_rng(seed) for seed in range(1000)]
    runs = [measure(restless_noise(rng, 200), rng.integers(0, 2, 200), alpha=0.05) for rng in generators]
    assert np.mean([run.detected_at is not None for run in runs]) <= 0.05


def test_the_same_noise_does_not_hide_a_leak():
    rng = np.random.default_rng(0)
    secrets = rng.integers(0, 2, 600)
    assert measure(restless_noise(rng, 600) + 4 * secrets, secrets).detected_at


def test_shuffled_labels_raise_no_false_alarms_even_when_unbalanced():
    generators = [np.random.default_rng(seed) for seed in range(200)]
    labels = [0] * 170 + [1] * 30
    runs = [measure(restless_noise(rng, 200), rng.permutation(labels), 0.05, shuffled=True) for rng in generators]
    assert np.mean([run.detected_at is not None for run in runs]) <= 0.05


def test_a_rare_label_cannot_shrink_the_upper_bound():
    rng = np.random.default_rng(0)
    assert measure(rng.normal(size=2000), rng.permutation([0] * 1990 + [1] * 10), shuffled=True).bits.upper == 1


@pytest.mark.parametrize("labels", [[0] * 100 + [1] * 100, [0, 1] * 100])
def test_labels_that_were_not_randomised_are_flagged(labels):
    assert not measure(np.arange(200.0), labels, shuffled=True).randomised


def test_a_prediction_never_depends_on_its_own_or_a_later_secret():
    values, secrets = SHAPES["medium shift"].sample(np.random.default_rng(0), 150)
    flipped = np.concatenate([secrets[:99], 1 - secrets[99:]])
    original, other = (np.diff(measure(values, each).evidence, prepend=0) for each in (secrets, flipped))
    assert original[:99] == pytest.approx(other[:99])
    assert 2 ** original[99] + 2 ** other[99] == pytest.approx(2)


def test_one_trial_at_a_time_agrees_with_all_at_once():
    values, secrets = SHAPES["outliers"].sample(np.random.default_rng(0), 700)
    test = SequentialTest(["value"])
    for value, secret in zip(values, secrets, strict=True):
        test.add({"value": value}, secret)
    whole = measure(values, secrets)
    assert (test.detected_at, test.evidence) == (whole.detected_at, pytest.approx(whole.evidence[-1]))


def test_absence_is_an_observation_and_the_teller_is_named():
    rng = np.random.default_rng(0)
    secrets = rng.integers(0, 2, 100)
    result = measure({"noise": rng.normal(size=100), "field": [1 if secret else None for secret in secrets]}, secrets)
    assert result.detected_at
    assert result.observables[0].name == "field"


@pytest.mark.parametrize("arguments", [([1, 2], [0]), ([1, 2], [0, 2]), ([1, 2], [0, 1], 1.5), ({}, [0])])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=r"secret|alpha|observable"):
        measure(*arguments)


def test_exposure():
    figures = exposure(0.5, 2, secret_bits=32, budget_bits=10)
    assert (figures.bits_per_hour, figures.queries_to_learn, figures.seconds_to_learn) == (3600, 64, 32)
    assert figures.quota_for_budget == 20
    assert exposure(0, 2).queries_to_learn is None


@pytest.mark.parametrize("share", [0.1, 0.2, 0.8])
def test_a_leak_is_found_among_unbalanced_labels(share):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(5000) < 5000 * share)
    result = measure(rng.normal(size=5000) + 0.7 * labels, labels, shuffled=True)
    assert result.detected_at
    assert result.bits.estimate > 0.01
