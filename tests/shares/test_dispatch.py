"""When a request joins and leaves its share."""

import gc
import weakref
from itertools import product

from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.messages import Mark
from partywall.controls.shares.core.table import POOL, Share, Table
from partywall.sim.batcher import Batchers, Sequence
from tests.support.dispatching import COST, NOON, SHARES, TICK, WHOLE, add, dispatcher_with, step


def test_late_requests_hang_ups_and_closed_connections_wait_for_an_attempt():
    seen = {"admitted": set(), "hang_up": set(), "abort": set()}
    for kind, delay in product(seen, range(40)):
        dispatcher = dispatcher_with()
        add(dispatcher, "other", "b", 10, 1000)
        if kind != "admitted":
            add(dispatcher, "r", POOL, 10, 1000)
        for _ in range(delay):
            step(dispatcher)
        if kind == "admitted":
            add(dispatcher, "r", POOL, 10, 1000)
        else:
            dispatcher.hang_up("r", NOON + 1) if kind == "hang_up" else dispatcher.abort("r")
        entry, marks = dispatcher.entries["r"], []
        while not marks and (kind != "admitted" or entry.admitted is None):
            marks = [mark for _, mark in step(dispatcher)[1]]
        seen[kind].add((dispatcher.cutoff - NOON) // TICK - 1)
        assert (marks[0].late if marks else bool(entry.attempt)) == (delay > 0 or kind == "abort")
    assert list(seen.values()) == [{0, 1, 3, 7, 15, 31, 63}] * 3


def test_a_hang_up_that_overtakes_its_request_still_ends_it():
    dispatcher = dispatcher_with()
    add(dispatcher, "other", "b", 10, 1000)
    dispatcher.hang_up("r", NOON + 1)
    step(dispatcher)
    add(dispatcher, "r", POOL, 10, 1000)
    ((_, mark),) = step(dispatcher)[1]
    assert (mark.ending, mark.late, mark.admitted) == ("hung_up", True, None)


def test_a_stamp_for_no_share_never_reaches_the_pool():
    dispatcher = dispatcher_with()
    add(dispatcher, "r", "gone", 10, 10)
    made, ((_, mark),) = step(dispatcher)
    assert (made.work.tokens, mark.ending) == (0, "no_share")


def test_a_request_that_overtakes_its_new_share_waits_for_it():
    dispatcher = dispatcher_with()
    dispatcher.set_table(Table(TICK, COST, SHARES | {"new": Share(0.1)}), NOON + 3 * TICK)
    add(dispatcher, "r", "new", 10, 1000)
    assert [step(dispatcher)[1] for _ in range(4)] == [[]] * 4
    assert dispatcher.entries["r"].admitted == NOON + 4 * TICK


def test_a_request_that_was_hung_up_on_is_not_admitted_later():
    dispatcher = dispatcher_with()
    add(dispatcher, "other", "b", 10, 1000)
    add(dispatcher, "r", "a", 10, 1000, NOON + 3 * TICK)
    dispatcher.hang_up("r", NOON + 1)
    for _ in range(4):
        step(dispatcher)
    assert dispatcher.admitted["a"] == 0


def test_a_request_ends_once():
    dispatcher = dispatcher_with()
    add(dispatcher, "r", "a", 10, 1000)
    dispatcher.hang_up("r", NOON + 1)
    dispatcher.abort("r")
    assert len(step(dispatcher)[1]) == 1


def test_a_request_whose_grammar_is_not_ready_waits_for_an_attempt():
    dispatcher = dispatcher_with()
    add(dispatcher, "r", "a", 10, 1000)
    entry = dispatcher.entries["r"]
    for tick in range(10):
        entry.request.ready = tick >= 2
        step(dispatcher)
    assert (entry.admitted, entry.attempt) == (NOON + 5 * TICK, 2)


def test_a_clock_that_is_set_back_repeats_no_step():
    dispatcher, earlier = Dispatcher(Batchers(WHOLE, 16), "x"), NOON - 10**6
    step(dispatcher)
    dispatcher.add("r", Sequence("r", 10, 10), None, earlier)
    assert dispatcher.next_time(earlier) > NOON


def test_the_steps_of_others_leave_an_idle_pool_alone():
    dispatcher, budgets = dispatcher_with(), []
    dispatcher.engine.queue(POOL).schedule = budgets.append
    add(dispatcher, "r", "a", 10, 1000)
    assert step(dispatcher)[0].work.tokens == 10
    assert not budgets


def test_only_the_first_and_last_marks_say_where_the_request_ran():
    dispatcher = dispatcher_with()
    add(dispatcher, "r", "a", 10, 1000)
    marks = []
    for is_last in (False, False, True):
        end = dispatcher.step(dispatcher.next_time(0)).end
        dispatcher.engine.shares["a"].settle()
        marks += dispatcher.finish(end, [(dispatcher.entries["r"], is_last)])
    first, where = (
        NOON + 3 * TICK + dispatcher.table.grace + dispatcher.table.lead,
        {"scheduler": "x", "share": "a", "admitted": NOON + 2 * TICK},
    )
    assert marks == [Mark(first, **where), Mark(first + TICK), Mark(first + 2 * TICK, **where, cutoff=NOON + 3 * TICK)]


def test_a_request_that_is_gone_is_not_kept_in_memory():
    dispatcher = dispatcher_with()
    add(dispatcher, "r", "a", 10, 1000, NOON + 10**9)
    entry = weakref.ref(dispatcher.entries["r"])
    dispatcher.forget("r")
    gc.collect()
    assert entry() is None


def test_hang_ups_whose_requests_never_come_are_dropped_oldest_first():
    dispatcher = dispatcher_with()
    for number in range(5000):
        dispatcher.hang_up(f"{number:04}", NOON + 1)
    step(dispatcher)
    for name in ("0000", "4999"):
        add(dispatcher, name, "a", 10, 1000)
    assert [entry.id for entry, _ in step(dispatcher)[1]] == ["4999"]
