"""A dispatcher on a simulated engine with two shares, stepped by hand."""

from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.messages import Stamp
from partywall.controls.shares.core.step_cost import StepCost
from partywall.controls.shares.core.table import Capacity, Share, Table
from partywall.sim.batcher import Batchers, Sequence

COST = StepCost(1.1, 5.8, 0.0175, 0.01, 4.15e-5, 8e-7)
TICK, WHOLE, NOON = 14_000, Capacity(28_000, 256, 8192), 14_000 * 10**11
SHARES = {"a": Share(0.05), "b": Share(0.2)}


def dispatcher_with(tick=TICK, table=None):
    """Its latest cutoff is noon."""
    dispatcher = Dispatcher(Batchers(WHOLE, 16), "x")
    dispatcher.set_table(table or Table(tick, COST, SHARES, joined=True), NOON)
    for _ in range(2):
        step(dispatcher)
    return dispatcher


def add(dispatcher, name, share, prompt, output, not_before=NOON + 1):
    dispatcher.add(name, Sequence(name, prompt, output), Stamp(name, share, not_before), dispatcher.cutoff)


def step(dispatcher, lag=0):
    """Gives the step, and each request that it ended with its mark."""
    made = dispatcher.step(dispatcher.next_time(NOON))
    finished = [each for batcher in dispatcher.engine.shares.values() for each in batcher.settle()[1]]
    marks = dispatcher.finish(made.end + lag, [(dispatcher.entries[each.id], True) for each in finished])
    return made, [(entry, mark) for (entry, _, _), mark in zip(made.ended, marks[len(finished) :], strict=True)]


def time_of(made, cost=COST):
    """Of all the step's forward passes, in milliseconds."""
    return sum(cost.of(work) for work in ([made.work] if made.is_joined else made.works.values()) if work.tokens)
