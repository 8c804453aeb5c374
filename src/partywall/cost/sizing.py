"""Propose each sensitive tenant's share, and the tick, from its traffic."""

import math
from dataclasses import dataclass

from partywall.controls.shares.core.step_cost import StepCost, Work, work_of
from partywall.cost.engine_model import EngineModel
from partywall.cost.timeliness import ENOUGH, POOL, LatencyGoals, Run
from partywall.cost.traces import Request
from partywall.policy.values import whole_ms

_HEADROOM = 1.25
_LONGEST_FITTED = 0.99
_TOO_LARGE_A_SHARE = 0.5
_EMPTY_STEPS_PER_TICK = 2
# A reply is mostly its gaps, so this leaves it under twice as long.
_GAPS_PER_TICK = 1.6
_TICKS_IN_THE_LIMIT = 2


@dataclass(frozen=True)
class Sizing:
    tick: float
    shares: dict[str, float]
    better_dedicated: list[str]
    """Tenants that need so much that an engine of their own costs little more."""


def propose_tick(cost: StepCost, unprotected: Run, limits: LatencyGoals) -> float:
    """A longer tick wastes less. `unprotected` is a run at a usual load."""
    gaps = (unprotected.parties.get(POOL) or next(iter(unprotected.parties.values()))).per_token
    longest = min(_GAPS_PER_TICK * gaps[0] if gaps else math.inf, limits.per_token / _TICKS_IN_THE_LIMIT)
    return whole_ms(max(longest, _EMPTY_STEPS_PER_TICK * cost.of(Work()) / 1000))


def propose(
    model: EngineModel, requests: list[Request], sensitive: list[str], tick: float, limits: LatencyGoals
) -> Sizing:
    """A share covers its tenant's part of the work with room to spare, its bursts, and its longest requests.

    Lending and cache hits are left out, so it errs on the large side.
    """
    usable, seconds = 1 - model.cost.base / 1000 / tick, [_seconds(model.cost, request) for request in requests]
    shares = {}
    for name in sensitive:
        own = [(request, work) for request, work in zip(requests, seconds, strict=True) if request.tenant == name]
        lengths = sorted(request.prompt + request.output for request, _ in own) or [0]
        least = max(
            _HEADROOM * sum(work for _, work in own) / sum(seconds),
            lengths[math.ceil(_LONGEST_FITTED * len(lengths)) - 1] / model.kv_tokens,
        )
        percents = range(max(1, math.ceil(100 * least)), 100)
        shares[name] = next((p for p in percents if _keeps_up(own, p / 100 * usable, limits)), 100) / 100
    return Sizing(tick, shares, [name for name, share in shares.items() if share >= _TOO_LARGE_A_SHARE])


def _seconds(cost: StepCost, request: Request) -> float:
    reading, a_token = work_of([(request.prompt, 0)]), work_of([(1, request.prompt + request.output // 2)])
    in_steps = cost.beside_weights(reading) + request.output * cost.beside_weights(a_token)
    return (in_steps + cost.token * (request.prompt + request.output)) / 1000


def _keeps_up(own: list[tuple[Request, float]], rate: float, limits: LatencyGoals) -> bool:
    """As one queue that works `rate` seconds a second."""
    free_at, timely = 0.0, 0
    for request, work in own:
        free_at = max(free_at, request.time) + work / rate
        timely += free_at - request.time <= limits.first_token + limits.per_prompt_token * request.prompt
    return timely >= ENOUGH * len(own)
