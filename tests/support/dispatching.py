"""A dispatcher on a simulated engine with two shares, stepped by hand."""

from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.messages import Stamp
from partywall.controls.shares.core.step_cost import StepCost
from partywall.controls.shares.core.table import Capacity, Share, Table
from partywall.sim.batcher import Batchers, Sequence

COST = StepCost(1.1, 5.8, 0.0175, 0.01, 4.15e-5, 8e-7)
TICK, WHOLE, NOON = 14_000, Capacity(28_000, 256, 8192), 14_000 * 10**11
SHARES = {"a": Share(0.05), "b": Share(0.2)}


def dispatcher_with(lending=True):
    dispatcher = Dispatcher(Batchers(WHOLE, 16), "x")
    dispatcher.set_table(Table(TICK, COST, lending, SHARES), 0)
    dispatcher.step(NOON)
    return dispatcher


def add(dispatcher, name, share, prompt, output, not_before=NOON + 1):
    dispatcher.add(name, Sequence(name, prompt, output), Stamp(name, share, not_before), dispatcher.time)


def step(dispatcher):
    work, ended = dispatcher.step(dispatcher.next_time(0))
    for batcher in dispatcher.engine.shares.values():
        for sequence in batcher.settle()[1]:
            dispatcher.forget(sequence.id)
    return work, ended
