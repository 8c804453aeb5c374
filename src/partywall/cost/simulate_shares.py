"""Simulate an engine with shares, by the dispatcher that runs inside vLLM."""

import math

from partywall.controls.core.prices import ON_TIME_BITS
from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.messages import Stamp, microseconds
from partywall.controls.shares.core.prices import share_slip_bits
from partywall.controls.shares.core.table import divide
from partywall.cost.engine_model import PATIENCE_SECONDS, EngineModel, sequence_of, size_of
from partywall.cost.timeliness import REFUSED, Replay, Served
from partywall.cost.traces import PREFIX_TOKENS, Request
from partywall.errors import UserError
from partywall.policy.plan import Plan
from partywall.sim.batcher import Batchers, Sequence


def simulate_shares(model: EngineModel, plan: Plan, requests: list[Request]) -> Replay:
    """Requests are taken to reach the scheduler in time. A reply slips if a step that served it ends after the hold."""
    table, ticks = plan.backends[0].table, plan.backends[0].config.ticks
    assert table and ticks
    try:
        divide(table, model.whole)
    except ValueError as error:
        raise UserError(f"on the simulated engine, {error}") from None
    batchers = Batchers(model.whole, PREFIX_TOKENS)
    dispatcher = Dispatcher[Sequence](batchers, "simulated")
    dispatcher.set_table(table, 0)
    dispatcher.step(0)
    first, last, refused, slipped = [math.inf] * len(requests), [math.inf] * len(requests), set[int](), set[int]()
    arrived, free_at, end = 0, 0.0, microseconds(requests[-1].time + PATIENCE_SECONDS)
    while (arrived < len(requests) or dispatcher.entries) and dispatcher.time < end:
        now = dispatcher.time / 1e6 if dispatcher.entries else requests[arrived].time
        while arrived < len(requests) and (request := requests[arrived]).time <= now:
            tenant = plan.tenants[request.tenant]
            not_before = microseconds(request.time + ticks.allowance_for(size_of(request)))
            sequence, stamp = sequence_of(arrived, request, tenant.scope()), str(arrived)
            dispatcher.add(stamp, sequence, Stamp(stamp, tenant.share, not_before), microseconds(now))
            arrived += 1
        work, ended = dispatcher.step(dispatcher.next_time(0))
        time = dispatcher.time / 1e6
        refused.update(int(entry.id) for entry, _ in ended)
        if not work.tokens:
            continue
        free_at = max(free_at, time) + model.cost.of(work) / 1000
        is_late = free_at > time + ticks.hold
        for name, batcher in batchers.shares.items():
            if not dispatcher.admitted[name]:
                continue
            if is_late:
                slipped.update(int(sequence.id) for sequence in batcher.sampled)
            begun, finished = batcher.settle()
            for sequence in begun:
                first[int(sequence.id)] = time + ticks.hold
            for sequence in finished:
                dispatcher.forget(sequence.id)
                last[int(sequence.id)] = max(time + ticks.hold, free_at)
                if sequence.produced < sequence.output:
                    refused.add(int(sequence.id))

    def served(number: int, request: Request) -> Served:
        if number in refused:
            return REFUSED
        # The reply's random phase, on average.
        tenant = plan.tenants[request.tenant]
        delay = (tenant.rules.timing.quantum if tenant.padded else ticks.tick) / 2 - request.time
        bits = share_slip_bits(model.context) if number in slipped else ON_TIME_BITS
        return Served(first[number] + delay, last[number] + delay, slipped=number in slipped, bits=bits)

    return Replay([served(number, request) for number, request in enumerate(requests)])
