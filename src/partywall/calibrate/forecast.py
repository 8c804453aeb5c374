"""Forecast a tenant's wait for one reply on a quiet engine, by running the scheduler's code over the fitted cost."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from partywall.controls.shares.core.messages import Stamp, microseconds
from partywall.controls.shares.core.table import POOL, Capacity, Table, divide
from partywall.policy.plan import BackendPlan
from partywall.policy.schema import Ticks
from partywall.policy.speed import CONTEXT, describe_speed, slowness
from partywall.sim.batcher import Sequence
from partywall.sim.stepper import Stepper

_PROMPT, _REPLY, _BYTES_PER_TOKEN, _BLOCK = 1000, 128, 4, 16
_LONG_PROMPT, _BUSY_STREAMS = 25_000, 16
_LONGEST_ADDED_WAIT = 0.5


class Wait(NamedTuple):
    first: float
    whole: float


@dataclass(frozen=True)
class Forecast:
    prompt: int
    reply: int
    stock: Wait
    ordinary: Wait | None
    sensitive: Wait | None
    """This is the wait in the smallest share, with its padding. `speed` describes the same share."""
    problem: str | None
    """This says why the figures are unfit for a policy, if they are."""
    hold: float
    """The hold is in seconds, and includes the lead."""
    is_joined: bool
    speed: str | None
    slowness: str | None


def forecast(plan: BackendPlan) -> Forecast:
    ticks, table = plan.config.ticks, plan.table
    assert ticks and table
    room = min(ticks.context_tokens or _PROMPT, *_room(ticks, table).values())
    reply = min(_REPLY, room // 4)
    prompt = min(_PROMPT, room - 2 * reply)

    def wait(share: str | None) -> Wait:
        return _wait(ticks, table, share, Sequence("", prompt, reply))

    stock, sensitive, speed, slow = wait(None), None, None, None
    if owner := min(
        (each for each in plan.members if each.name in table.shares),
        key=lambda each: table.fraction(each.name),
        default=None,
    ):
        sensitive, timing = wait(owner.name), owner.rules.timing
        speed, slow = speed_of(plan, owner.name), slowness(table, owner.name, not plan.is_private)
        if owner.padded:
            # The frames begin at the earliest deadline, half a quantum late on average, even if no token is ready.
            origin = ticks.allowance_for(_BYTES_PER_TOKEN * prompt) + 2 * table.shortest_step / 1e6
            origin += sum(ticks.holds) + timing.quantum / 2
            origin += plan.verdict_seconds(_BYTES_PER_TOKEN * prompt, room)
            frames = max(0, math.ceil((sensitive.whole - origin) / timing.quantum)) + 1
            rounded = timing.round_frames * math.ceil(frames / timing.round_frames)
            sensitive = Wait(max(origin, sensitive.first + timing.quantum / 2), origin + (rounded - 1) * timing.quantum)
    added, problem = sum(ticks.holds) + ticks.allowance, None
    if added > max(_LONGEST_ADDED_WAIT, stock.whole / 2):
        problem = (
            f"every reply would wait {added:.1f} s more, so the engine or this machine was busy or paused meanwhile"
        )
    ordinary, hold = None if plan.is_private else wait(POOL), sum(ticks.holds) + table.lead / 1e6
    return Forecast(prompt, reply, stock, ordinary, sensitive, problem, hold, table.joined, speed, slow)


def speed_of(plan: BackendPlan, share: str, prompt: int | None = None) -> str:
    """Describe a share's speed and its time to first token for a long prompt, which is shortened to fit."""
    ticks, table = plan.config.ticks, plan.table
    assert ticks and table
    prompt = min(prompt or _LONG_PROMPT, min(ticks.context_tokens or _LONG_PROMPT, _room(ticks, table)[share]) - 1)

    def first(name: str | None, streams: int = 0) -> str:
        requests = (Sequence("", prompt, 1, known=known) for known in (0, max(0, prompt - _BLOCK)))
        cold, cached = (_wait(ticks, table, name, each, streams).first for each in requests)
        return f"{cold:.2f} s cold and {cached:.2f} s cached"

    busy = "" if plan.is_private else f", or {first(share, _BUSY_STREAMS)} while the pool is busy"
    return (
        f"{describe_speed(table, share, not plan.is_private)}. A prompt of {prompt:,} tokens gets its first token "
        f"after {first(share)}{busy}; stock vLLM takes {first(None)}"
    )


def _whole(ticks: Ticks) -> Capacity:
    return Capacity((ticks.kv_tokens or 0) // _BLOCK, ticks.sequences, ticks.step_tokens)


def _room(ticks: Ticks, table: Table) -> dict[str, int]:
    return {name: part.blocks * _BLOCK for name, part in divide(table, _whole(ticks)).items()}


def _wait(ticks: Ticks, table: Table, share: str | None, request: Sequence, streams: int = 0) -> Wait:
    """Simulate a request beside `streams` replies in the pool. If `share` is None, the engine is stock vLLM."""
    stepper, times = Stepper(table.cost.scaled(1 / ticks.margin).of, _whole(ticks), _BLOCK), []
    dispatcher, stamp = stepper.dispatcher, None
    if share is not None:
        dispatcher.set_table(table, 0)
        stamp = Stamp("", share, microseconds(ticks.allowance_for(_BYTES_PER_TOKEN * request.prompt)))
    dispatcher.add("", request, stamp, 0)
    for name in map(str, range(streams)):
        dispatcher.add(name, Sequence(name, CONTEXT, 10**9, known=CONTEXT), Stamp(name, POOL, 0), 0)
    while "" in dispatcher.entries:
        stepper.begin(stepper.next_time(stepper.end), stepper.end)
        if any(request in each for each in stepper.settle()) or "" not in dispatcher.entries:
            times.append(
                stepper.end / 1e6 if share is None else (stepper.step.end + table.lead) / 1e6 + sum(ticks.holds)
            )
    return Wait(times[0], times[-1])
