"""Whose table a scheduler follows, and what it says of its lag."""

from partywall.controls.shares.core.controller import Controller
from partywall.controls.shares.core.messages import Order, Proposal
from partywall.controls.shares.core.table import Table
from tests.support.dispatching import COST, NOON, SHARES, TICK, add, dispatcher_with, step

ONE, ANOTHER = (Table(TICK, COST, SHARES, joined=joined) for joined in (True, False))


def controlling(dispatcher):
    return Controller(dispatcher, dispatcher.engine.tokens_in)


def ask(controller, now=NOON, **proposal):
    return controller.answer(Order(now, proposal=Proposal(**proposal) if proposal else None), lambda: now)


def test_a_table_counts_as_loaded_when_its_newest_gateway_loaded_it():
    controller = controlling(dispatcher_with())
    assert [ask(controller, table=ONE, since=since).problem for since in (10, 30, 10)] == [None] * 3
    assert "loaded later" in ask(controller, table=ANOTHER, since=20).problem
    assert ask(controller, table=ANOTHER, since=40).problem is None


def test_the_lag_is_that_of_the_last_step_or_of_one_that_is_stuck():
    dispatcher = dispatcher_with()
    controller = controlling(dispatcher)
    add(dispatcher, "r", "a", 10, 1000)
    step(dispatcher, lag=100)
    assert ask(controller, NOON + 3 * TICK + 100).lag == 100
    end = dispatcher.step(dispatcher.next_time(0)).end
    assert ask(controller, end + 10**6).lag == 10**6


def test_a_table_that_comes_after_its_time_starts_ahead():
    dispatcher = dispatcher_with()
    controller = controlling(dispatcher)
    ask(controller, NOON + 10**6 + 1, table=ANOTHER, since=NOON)
    controller.carry_out_orders()
    add(dispatcher, "r", "a", 10, 1000)
    while dispatcher.table != ANOTHER:
        step(dispatcher)
    assert 0 <= dispatcher.clock.began - (NOON + 1_500_000) < TICK
