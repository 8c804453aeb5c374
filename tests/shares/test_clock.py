"""A step is as long as the pool's own work, on paper as in the engine."""

import pytest

from partywall.controls.shares.core.clock import Clock
from partywall.controls.shares.core.step_cost import Work, work_of
from partywall.controls.shares.core.table import POOL, Share, Table, usual_tick
from tests.support.dispatching import COST, NOON, SHARES, add, dispatcher_with, step

TABLE = Table(0, COST, SHARES)


def test_the_pool_is_slowed_by_its_part_at_every_load():
    for work in (Work(), work_of([(1, 1000)] * 64), work_of([(6000, 0)])):
        assert TABLE.length(work) == pytest.approx(1000 * COST.of(work) / 0.75, abs=1)


def test_a_pool_of_almost_nothing_does_not_make_empty_steps_long():
    assert Table(0, COST, {"a": Share(0.99)}).shortest_step == round(1000 * usual_tick(COST))


@pytest.mark.parametrize("seconds", [0.001, 7, 45, 400])
def test_steps_on_paper_are_the_steps_that_would_have_run(seconds):
    run, paper = Clock(), Clock()
    for clock in (run, paper):
        clock.began = clock.end = NOON
        for _ in range(4):
            clock.advance(TABLE, Work())
            clock.stall(TABLE, clock.end, clock.end + 50_000, is_creeping=True)
    until = run.end + round(seconds * 1e6)
    assert run.pace(run.end) > 1.2
    while run.end <= until:
        cutoff = run.began
        run.advance(TABLE, Work())
    assert paper.idle_until(TABLE, until) == cutoff
    assert (paper.began, paper.end, paper.income(TABLE, Work())) == (run.began, run.end, run.income(TABLE, Work()))
    assert (run.pace(run.end) == 1) == (seconds == 400)


def test_a_stall_moves_the_clock_to_an_attempt_and_makes_no_request_late():
    moves = set()
    for lag in range(0, 2_000_000, 9973):
        dispatcher = dispatcher_with(tick=0)
        add(dispatcher, "running", POOL, 10, 1000)
        add(dispatcher, "inside", "a", 10, 1000, NOON + 40_000)
        before = dispatcher.clock.end + TABLE.length(work_of([(10, 0)]))
        step(dispatcher, lag)
        moves.add(dispatcher.clock.end - before)
        is_late = lag > TABLE.grace + dispatcher.table.lead
        assert dispatcher.clock.stalls == is_late and (not is_late or lag <= max(moves))
        for _ in range(6):
            step(dispatcher)
        assert dispatcher.entries["inside"].admitted and not dispatcher.misses
    assert moves == {0, *(TABLE.grace << attempt for attempt in range(1, 8))}


def test_with_steps_that_overlap_a_stall_is_the_same_whether_or_not_the_next_step_is_real():
    def end_after(next_is_real):
        dispatcher = dispatcher_with(tick=0)
        dispatcher._overlaps = True
        add(dispatcher, "r", POOL, 10, 1000)
        step(dispatcher)
        add(dispatcher, "other", "a", 10, 1000, NOON + 10**7) if next_is_real else None
        dispatcher.hang_up("r", dispatcher.cutoff + 1)
        dispatcher.lag = TABLE.grace
        dispatcher.clock.stall(TABLE, NOON, NOON + 40_000, is_creeping=True)
        late = dispatcher.step(dispatcher.next_time(0))
        dispatcher.step(dispatcher.next_time(0)) if next_is_real else None
        dispatcher.finish(late.end + 100_000, [])
        return dispatcher.clock.began, dispatcher.clock.end, dispatcher.cutoff

    assert end_after(True) == end_after(False)


def test_the_lead_grows_with_the_pace_and_marks_keep_their_order_while_it_falls():
    clock, marks = Clock(), []
    clock.began, clock.end, clock.lead = NOON, NOON, TABLE.lead
    for _ in range(6):
        clock.stall(TABLE, clock.end, clock.end + 50_000, is_creeping=True)
    assert clock.lead_at(clock.end) >= TABLE.lead * clock.pace(clock.end) > 2 * TABLE.lead
    while clock.pace(clock.end) > 1:
        clock.advance(TABLE, Work())
        marks.append(clock.end + clock.latest_grace(TABLE))
    assert marks == sorted(set(marks)) and clock.lead_at(clock.end) == TABLE.lead


@pytest.mark.parametrize("slowdown", [1.05, 1.3, 3])
def test_an_engine_that_is_always_slower_than_its_calibration_keeps_the_calibrated_grace(slowdown):
    clock, now, longest = Clock(), NOON, 0
    clock.began = clock.end = NOON
    while clock.end < NOON + 6 * 3600 * 10**6:
        now = max(now, clock.end) + round(40 * TABLE.shortest_step * slowdown)
        clock.advance(TABLE, Work(), 40)
        if now - clock.end > clock.grace(TABLE, clock.end):
            clock.stall(TABLE, clock.end, now, is_creeping=True)
        longest = max(longest, clock.grace(TABLE, clock.end))
    assert clock.stalls and longest == TABLE.grace
