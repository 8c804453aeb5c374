"""The calendar, the timetables on it, and the decision at each boundary."""

from itertools import islice
from types import SimpleNamespace

import pytest

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.pacing.core.timetable import Timetable
from partywall.controls.windows.core.boundaries import Boundaries, bits_for_overruns, overrun_bits
from partywall.controls.windows.core.calendar import Calendar

TURNS = (("a", 10.0), ("b", 6.0))
CALENDAR = Calendar(TURNS, guard=2, epoch=0)
COSTS = Costs(SimpleNamespace(first_token=1, per_prompt_kb=0, per_token=1, quantum=1), 0)


def test_replicas_that_started_at_different_times_agree_on_the_turns():
    def turns(epoch):
        found = islice(Calendar(TURNS, 2, epoch).from_time(1000 - epoch), 3)
        return [(turn.number, turn.owner, turn.start + epoch) for turn in found]

    assert turns(0) == turns(37) == [(124, "a", 992), (125, "b", 1002), (126, "a", 1008)]


def test_the_first_token_allows_for_the_prompt_and_for_resumed_text():
    costs = Costs(SimpleNamespace(first_token=1, per_prompt_kb=2, per_token=1), 2048)
    assert (costs.first_token(), costs.first_token(256)) == (5, 7)
    assert [costs.tokens_within(seconds) for seconds in (1, 4.9, 5, 7.5)] == [0, 0, 1, 3]
    assert costs.tokens_within(7.5, 256) == 1


@pytest.mark.parametrize(
    ("turn", "tokens", "time", "start"), [("a", 3, 5, 5), ("a", 3, 5.5, 16), ("b", 3, 0, 10), ("a", 1, 10, 16)]
)
def test_a_request_runs_whole_in_its_own_turn_and_ends_before_the_guard(turn, tokens, time, start):
    segment = CALENDAR.next_segment(Demand(COSTS, tokens, turn), time)
    assert (segment.turn.owner, segment.start, segment.tokens) == (turn, start, tokens)


@pytest.mark.parametrize(("tokens", "time", "start"), [(12, 4, 4), (12, 5, 16), (2, 6, 6)])
def test_a_segment_is_at_least_four_tokens_or_the_rest_of_the_reply(tokens, time, start):
    assert CALENDAR.next_segment(Demand(COSTS, tokens, "a", resumable=True), time).start == start


def test_a_request_that_fits_no_turn_gets_none():
    assert CALENDAR.usable("b") == 4
    with pytest.raises(ValueError, match="fits no turn"):
        CALENDAR.next_segment(Demand(COSTS, 5, "b"), 0)


def test_a_resumed_reply_is_due_only_in_its_own_turns():
    timetable = Timetable(Demand(COSTS, 12, "a", resumable=True), 3, CALENDAR)
    assert [timetable.due_by(time) for time in (3.9, 4, 8, 16.9, 17, 24)] == [0, 1, 5, 5, 6, 13]
    assert (timetable.first, timetable.last) == (4, 24)


def cross(boundaries, *, busy=False, in_hand=True, elsewhere=False):
    """Whether the next turn opens."""
    boundaries.close(busy)
    boundaries.fund(in_hand)
    boundaries.open(7, elsewhere)
    return boundaries.open_turn == 7


@pytest.mark.parametrize("doubt", [{"busy": True}, {"in_hand": False}, {"elsewhere": True}], ids=str)
def test_each_doubt_alone_cancels_one_turn(doubt):
    boundaries = Boundaries()
    assert [cross(boundaries), cross(boundaries, **doubt), cross(boundaries)] == [True, False, True]


def test_an_overrun_spends_the_price_in_hand():
    boundaries = Boundaries()
    boundaries.fund(True)
    boundaries.close(engine_is_busy=True)
    assert (boundaries.funded, boundaries.unpaid) == (False, False)


def test_an_unpaid_overrun_lasts_until_it_is_paid():
    boundaries = Boundaries()
    cross(boundaries, busy=True, in_hand=False)
    assert [cross(boundaries, in_hand=in_hand) for in_hand in (False, True, True, True)] == [False, False, False, True]


@pytest.mark.parametrize(("period", "most_turns"), [(16, 3), (17, 4), (1600, 201)])
def test_the_weights_of_all_sets_of_cancelled_turns_sum_to_at_most_one(period, most_turns):
    for_punctual_turns = 100 - bits_for_overruns(100)
    price = overrun_bits(TURNS, period)
    assert 2**price >= most_turns
    assert 2**-for_punctual_turns * (1 + 2**-price) ** most_turns <= 1
