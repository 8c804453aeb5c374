"""The stand-in device's own logic, which needs no vLLM."""

from itertools import pairwise
from statistics import mean, stdev

import numpy
import pytest

from tools.standin.cost import step_ms
from tools.standin.device import Options, OptionsReader, Timeline
from tools.standin.sampler import Sampler, Sequence

END = 0
TEXTS = ["<end>", *(f" wo{first}{second}" for first in "abcdefgh" for second in "abcdefgh")][:64]
STEP = step_ms(1) / 1000


def test_experts_make_the_cost_concave():
    gains = [step_ms(tokens + 1, experts=True) - step_ms(tokens, experts=True) for tokens in range(1, 100)]
    assert all(first > second > 0 for first, second in pairwise(gains))
    assert step_ms(100) == step_ms(1)


def test_graphs_pad_a_batch_and_end_at_512_tokens():
    assert step_ms(497, graphs=True) == step_ms(512, graphs=True) == step_ms(512) > step_ms(497)
    assert step_ms(513, graphs=True) == pytest.approx(step_ms(513) + 4)


def test_steps_queue_slow_down_and_pause():
    timeline = Timeline()
    assert timeline.queue(Options(), 10, 1) == pytest.approx(10 + STEP)
    assert timeline.queue(Options(slowdown=2), 10, 1) == pytest.approx(10 + 3 * STEP)
    assert timeline.queue(Options(paused_until=13), 11, 1) == pytest.approx(13 + STEP)
    periodic = Options(pause_every=10, pause_for=2)
    assert [timeline.queue(periodic, now, 1) - STEP for now in (19, 21, 23)] == pytest.approx([19, 22, 23])


def test_noise_keeps_the_mean():
    timeline = Timeline()
    ratios = [(timeline.queue(Options(noise=0.2), now, 1) - now) / STEP for now in range(5000)]
    assert (mean(ratios), stdev(ratios)) == pytest.approx((1, 0.2), abs=0.01)


def test_the_worker_reads_changed_options(tmp_path):
    reader = OptionsReader(tmp_path)
    for options in (Options(), Options(slowdown=1.3)):
        options.write(tmp_path)
        assert reader.read() == options


@pytest.mark.parametrize("bad", [{"noise": -1}, {"slowdown": "2"}, {"acceptance": 2}, {"pause_every": 1}])
def test_a_bad_option_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Options(**bad)


def reply(*, beside=False, drafts=0, prompt=1, seed=None, is_greedy=False):
    sampler, tokens = Sampler(TEXTS, {END}, END, 0), []
    own, other = Sequence(prompt, seed, is_greedy, 5), Sequence(9, None, False, 5)
    while len(tokens) < 20:
        if beside:
            sampler.sample(Options(), other, 0)
        tokens += sampler.sample(Options(), own, drafts)
    return tokens[:20]


def test_only_requests_without_a_seed_share_a_stream():
    assert reply() == reply() != reply(beside=True)
    assert reply(seed=1) == reply(seed=1, beside=True, drafts=3) != reply(seed=2)
    assert reply(is_greedy=True) == reply(is_greedy=True, beside=True, seed=1) != reply(is_greedy=True, prompt=2)


@pytest.mark.parametrize(("allowed", "expected"), [({END, 3, 40}, {3, 40}), ({END}, {END})])
def test_a_reply_ends_only_when_its_grammar_allows_nothing_else(allowed, expected):
    mask = numpy.packbits([token in allowed for token in range(64)], bitorder="little").view(numpy.int32)
    sampler, sequence = Sampler(TEXTS, {END}, END, 0), Sequence(1, None, False, 5)
    assert {token for _ in range(50) for token in sampler.sample(Options(), sequence, 3, mask)} == expected
