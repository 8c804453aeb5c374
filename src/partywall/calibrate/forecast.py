"""What a tenant will wait for one reply on a quiet engine, by the scheduler's own code over the fitted cost."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from partywall.controls.shares.core.messages import Stamp, microseconds
from partywall.controls.shares.core.table import POOL, Capacity, divide
from partywall.policy.plan import BackendPlan
from partywall.policy.speed import describe_speed, slowness
from partywall.sim.batcher import Sequence
from partywall.sim.stepper import Stepper

_PROMPT, _REPLY, _BYTES_PER_TOKEN, _BLOCK = 1000, 128, 4, 16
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
    """In the smallest share, with its padding."""
    problem: str | None
    """Why nobody would want these figures in a policy."""
    hold: float
    """With the lead."""
    is_joined: bool
    speed: str | None
    """That of the smallest share."""
    slowness: str | None


def forecast(plan: BackendPlan) -> Forecast:
    ticks, table = plan.config.ticks, plan.table
    assert ticks and table
    whole = Capacity((ticks.kv_tokens or 0) // _BLOCK, ticks.sequences, ticks.step_tokens)
    hold = sum(ticks.holds) + table.lead / 1e6
    room = min(ticks.context_tokens or _PROMPT, *(part.blocks * _BLOCK for part in divide(table, whole).values()))
    reply = min(_REPLY, room // 4)
    prompt = min(_PROMPT, room - 2 * reply)
    allowance = ticks.allowance_for(_BYTES_PER_TOKEN * prompt)

    def wait(share: str | None) -> Wait:
        stepper, times = Stepper(table.cost.scaled(1 / ticks.margin).of, whole, _BLOCK), []
        dispatcher, stamp = stepper.dispatcher, None
        if share is not None:
            dispatcher.set_table(table, 0)
            stamp = Stamp("", share, microseconds(allowance))
        dispatcher.add("", Sequence("", prompt, reply), stamp, 0)
        while dispatcher.entries:
            stepper.begin(stepper.next_time(stepper.end), stepper.end)
            if any(stepper.settle()) or stepper.step.ended:
                times.append(stepper.end / 1e6 if share is None else stepper.step.end / 1e6 + hold)
        return Wait(times[0], times[-1])

    stock, sensitive, speed, slow = wait(None), None, None, None
    if owner := min(
        (each for each in plan.members if each.name in table.shares),
        key=lambda each: table.fraction(each.name),
        default=None,
    ):
        sensitive, timing = wait(owner.name), owner.rules.timing
        speed, slow = (say(table, owner.name, not plan.is_private) for say in (describe_speed, slowness))
        if owner.padded:
            # The frames begin at the earliest deadline, half a quantum late on average, even if no token is ready.
            origin = allowance + 2 * table.shortest_step / 1e6 + sum(ticks.holds) + timing.quantum / 2
            frames = math.ceil((sensitive.whole - origin) / timing.quantum) + 1
            rounded = timing.round_frames * math.ceil(frames / timing.round_frames)
            sensitive = Wait(sensitive.first + timing.quantum / 2, origin + (rounded - 1) * timing.quantum)
    added, problem = sum(ticks.holds) + ticks.allowance, None
    if added > max(_LONGEST_ADDED_WAIT, stock.whole / 2):
        problem = (
            f"every reply would wait {added:.1f} s more, so the engine or this machine was busy or paused meanwhile"
        )
    ordinary = None if plan.is_private else wait(POOL)
    return Forecast(prompt, reply, stock, ordinary, sensitive, problem, hold, table.joined, speed, slow)
