"""What leaves at each frame, in what sizes and in what order."""

import itertools
from types import SimpleNamespace

import pytest

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.core.ordering import Line, Place
from partywall.controls.core.prices import ENDINGS, ON_TIME_BITS, millibits
from partywall.controls.pacing.core.pacer import Pacer, Slip, Step
from partywall.controls.pacing.core.prices import ATTEMPTS, slip_bits
from partywall.controls.pacing.core.timetable import Timetable
from partywall.controls.padding.core import Padder

TIMING = SimpleNamespace(first_token=1, per_prompt_kb=0, per_token=1, quantum=1)
NEVER = 10**6


def paced(arrivals, end_at, *, streamed=True, strict=True, failure=None, tokens=15):
    """The steps and the slip. With 15 tokens, the attempts are 0, 1, 1, 4, 16 and 64 frames after a miss."""
    reply, steps = SimpleNamespace(units=0, complete=False, tokens=len(arrivals), failure=None), []
    pacer = Pacer(Timetable(Demand(Costs(TIMING, 0), tokens, ""), 0), reply, 1, streamed=streamed, strict=strict)
    for frame in range(200):
        reply.units += arrivals.count(frame)
        if frame == end_at:
            reply.complete, reply.failure = failure is None, failure
        steps.append(pacer.step(frame))
        if steps[-1].final:
            break
    return steps, pacer.slip


def test_a_stream_never_runs_ahead_of_its_timetable():
    expected = [Step(1), Step(2), Step(3), Step(4, final=True)], None
    assert paced([0, 0, 0], 0) == paced([0, 1, 2], 3) == expected


@pytest.mark.parametrize("strict", [True, False])
def test_a_plain_reply_never_ends_before_it_is_due(strict):
    steps, slip = paced([0, 0, 0], 0, streamed=False, strict=strict)
    assert (steps[:-1], steps[-1].final, slip) == ([Step(None)] * 3, True, None)


def test_after_a_miss_nothing_leaves_until_the_end_is_seen_at_an_attempt():
    expected = [Step(1), *[Step(0)] * 16, Step(3, final=True)], Slip(1, 4, "late")
    assert paced([0, 2, 3], 6) == paced([0, 9, 15], 17) == expected


def test_a_stream_that_misses_its_first_frame_does_not_start():
    assert paced([2], 2)[0] == [Step(None)] * 4 + [Step(1, final=True)]


def test_a_plain_reply_that_comes_after_its_deadline_is_a_slip():
    assert paced([0, 0], 3, streamed=False)[1] == Slip(3, 0, "late")


@pytest.mark.parametrize("streamed", [True, False])
def test_a_failure_is_a_slip_and_lets_no_more_text_out(streamed):
    steps, slip = paced([0, 3], 3, streamed=streamed, failure="failed")
    assert (steps[-1], slip.ending) == (Step(0, final=True, failure="failed"), "failed")


def test_a_plain_reply_that_fails_misses_there_and_not_at_its_horizon():
    assert paced([], 3, streamed=False, failure="failed")[1] == Slip(3, 0, "failed")


def test_a_reply_that_is_only_padded_and_ends_late_is_a_slip():
    assert [paced([0, 0], end_at, strict=False)[1] for end_at in (2, 5)] == [None, Slip(5, 0, "late")]


def test_an_engine_that_counts_more_tokens_than_were_allowed_does_not_lengthen_the_reply():
    assert paced([0] * 40, 0, streamed=False) == paced([0] * 15, 0, streamed=False)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_reply_that_never_ends_misses_at_its_horizon_and_is_aborted_at_the_last_attempt(streamed):
    steps, slip = paced([0] * 100, NEVER, streamed=streamed)
    assert (len(steps), slip) == (15 + 64 + 1, Slip(15, 5, "aborted"))


@pytest.mark.parametrize("tokens", [0, 1, 15])
def test_the_weights_of_a_replys_outcomes_sum_to_at_most_one(tokens):
    slips = (tokens + 1) * (len(ATTEMPTS) * len(ENDINGS) + 1)
    assert 2**-ON_TIME_BITS + slips * 2 ** -slip_bits(TIMING, tokens) <= 1 + 1e-12


def test_costs_round_up():
    assert millibits(0.0011) == 2


@pytest.mark.parametrize(("size", "frames"), [(0, 4), (59, 4), (60, 4), (61, 8)])
def test_frames_have_one_size_come_in_whole_rounds_and_end_with_the_last_event(size, frames):
    padder = Padder(frame_bytes=16, round_frames=4)
    padder.add(b"x" * size)
    padder.seal(b"last")
    sent = [padder.next_frame() for _ in range(frames)]
    assert [(len(frame.data), frame.last) for frame in sent] == [(16, False)] * (frames - 1) + [(16, True)]
    assert sent[-1].data.endswith(b"last")


def test_a_frame_with_little_to_say_is_filled():
    padder = Padder(16, 4)
    padder.add(b"x" * 15)
    assert [len(padder.next_frame().data) for _ in range(2)] == [16, 16]


def test_a_plain_reply_shows_only_its_rounded_number_of_tokens():
    padder = Padder(16, 4)
    assert {padder.whole_size(size, 100) for size in (10, 1000, 1700)} == {1728}
    assert padder.whole_size(1729, 100) == 1792
    assert [frame for frame in range(9) if padder.may_send_whole(frame)] == [3, 7]


def test_replies_start_in_order_and_close_ones_end_in_order():
    line = Line()
    first, close, far = (Place(line, sent, close=1) for sent in (0, 1, 5))
    assert [place.may_start for place in (first, close, far)] == [True, False, False]
    assert not far.may_end
    first.start()
    close.start()
    assert (close.may_end, far.may_end) == (False, True)
    first.leave()
    assert close.may_end


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_whoever_leaves_the_next_in_line_is_told(order):
    line, told = Line(), set()
    places = {number: Place(line, 0, close=1) for number in range(3)}
    for number, place in places.items():
        place.start()
        place.on_change = lambda number=number: told.add(number)
    for number in order:
        told.clear()
        places.pop(number).leave()
        assert told == set([later for later in places if later > number][:1])
        assert [place.may_end for place in places.values()] == [True, False][: len(places)]
    assert line.newest is None


def test_a_start_wakes_the_next_reply():
    line, told = Line(), []
    first, second = Place(line, 0, 1), Place(line, 5, 1)
    second.on_change = lambda: told.append(second.may_start)
    first.start()
    assert told == [True]
