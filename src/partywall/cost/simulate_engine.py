"""Simulate an engine that gets each request as it arrives: with a partition alone, or with shares."""

import math

from partywall.controls.core.prices import ON_TIME_BITS
from partywall.controls.shares.core.messages import Stamp, microseconds
from partywall.controls.shares.core.table import Table, divide
from partywall.cost.engine_model import PATIENCE_SECONDS, EngineModel, sequence_of, size_of
from partywall.cost.timeliness import REFUSED, Replay, Served
from partywall.cost.traces import Request
from partywall.errors import UserError
from partywall.policy.plan import Plan


def simulate_partition(model: EngineModel, plan: Plan, requests: list[Request]) -> Replay:
    return Replay(_run(model, plan, requests, None))


def simulate_shares(model: EngineModel, plan: Plan, requests: list[Request]) -> Replay:
    """This assumes that requests reach the scheduler, and tokens the gateway, in time. A slow step is a stall."""
    table = plan.backends[0].table
    assert table
    try:
        divide(table, model.whole)
    except ValueError as error:
        raise UserError(f"on the simulated engine, {error}") from None
    served = _run(model, plan, requests, table)
    for number, (request, each) in enumerate(zip(requests, served, strict=True)):
        if each is not REFUSED:
            tenant = plan.tenants[request.tenant]
            frame = tenant.padded * tenant.rules.timing.quantum / 2  # The mean wait for a frame.
            served[number] = Served(each.first + frame, each.last + frame, bits=ON_TIME_BITS)
    return Replay(served)


def _run(model: EngineModel, plan: Plan, requests: list[Request], table: Table | None) -> list[Served]:
    stepper, ticks = model.stepper(), plan.backends[0].config.ticks if table else None
    dispatcher = stepper.dispatcher
    if table:
        dispatcher.set_table(table, 0)
    scopes = {name: tenant.scope() for name, tenant in plan.tenants.items()}
    first, last, refused = [math.inf] * len(requests), [math.inf] * len(requests), set[int]()
    arrived, now, limit = 0, 0.0, requests[-1].time + PATIENCE_SECONDS
    while (arrived < len(requests) or dispatcher.entries) and now < limit:
        if not dispatcher.entries:
            now = max(now, requests[arrived].time)
        while arrived < len(requests) and (request := requests[arrived]).time <= now:
            sequence, stamp = sequence_of(arrived, request, scopes[request.tenant]), None
            if ticks:
                not_before = microseconds(request.time + ticks.allowance_for(size_of(request)))
                stamp = Stamp(sequence.id, plan.tenants[request.tenant].share, not_before)
            dispatcher.add(sequence.id, sequence, stamp, microseconds(now) if ticks else dispatcher.cutoff)
            arrived += 1
        stepper.begin(time := stepper.next_time(1e6 * now), 1e6 * now)
        refused.update(int(entry.id) for entry, _, _ in stepper.step.ended)
        begun, finished = stepper.settle()
        now = leaves = stepper.end / 1e6
        if table and ticks:
            end = stepper.step.end + stepper.step.grace
            now, leaves = max(time / 1e6, now), end / 1e6 + ticks.holds[1]
        for sequence in begun:
            first[int(sequence.id)] = leaves
        for sequence in finished:
            last[int(sequence.id)] = leaves
            if sequence.produced < sequence.output:
                refused.add(int(sequence.id))
        stepper.fast_forward(1e6 * (requests[arrived].time if arrived < len(requests) else limit))
        now = max(now, stepper.end / 1e6)
    return [
        REFUSED if n in refused else Served(first[n] - each.time, last[n] - each.time)
        for n, each in enumerate(requests)
    ]
