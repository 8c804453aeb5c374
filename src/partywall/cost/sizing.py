"""Propose each sensitive tenant's share and memory from its traffic."""

import math
from dataclasses import dataclass
from pathlib import Path

from partywall.controls.shares.core.step_cost import StepCost, work_of
from partywall.controls.shares.core.table import Table
from partywall.cost.engine_model import EngineModel
from partywall.cost.timeliness import ENOUGH, LatencyGoals
from partywall.cost.traces import Request
from partywall.errors import UserError
from partywall.policy.editing import editing, merge

_HEADROOM = 1.25
_LONGEST_FITTED = 0.99
_TOO_LARGE_A_SHARE = 0.5


@dataclass(frozen=True)
class Sizing:
    tick: float
    """The shortest step."""
    shares: dict[str, float]
    better_dedicated: list[str]
    """Tenants that need so much that an engine of their own costs little more."""
    memory: dict[str, float]


def propose(
    model: EngineModel, requests: list[Request], sensitive: list[str], table: Table, limits: LatencyGoals
) -> Sizing:
    """A share covers its tenant's part of the work with room to spare, and its bursts.

    Its memory holds its longest requests. Free tokens and cache hits are left out, so it errs on the large side.
    """
    usable = 1 - 1000 * model.cost.base / table.tick if table.tick else 1.0
    seconds = [_seconds(model.cost, request) for request in requests]
    shares, memory = {}, {}
    for name in sensitive:
        own = [(request, work) for request, work in zip(requests, seconds, strict=True) if request.tenant == name]
        least = _HEADROOM * sum(work for _, work in own) / sum(seconds)
        percents = range(max(1, math.ceil(100 * least)), 100)
        shares[name] = next((p for p in percents if _keeps_up(own, p / 100 * usable, limits)), 100) / 100
        lengths = sorted(request.prompt + request.output for request, _ in own) or [0]
        longest = lengths[math.ceil(_LONGEST_FITTED * len(lengths)) - 1]
        memory[name] = max(shares[name], math.ceil(100 * longest / model.kv_tokens) / 100)
    too_large = [name for name, part in memory.items() if part >= _TOO_LARGE_A_SHARE]
    return Sizing(table.shortest_step / 1e6, shares, too_large, memory)


def write_sizing(path: Path, sizing: Sizing | None) -> None:
    if not sizing:
        raise UserError("nothing was proposed, so nothing was written; pass --simulate, or calibrate first")
    with editing(path) as (document, _):
        for tenant in document["tenants"]:
            if (name := str(tenant["name"])) in sizing.shares:
                sizes = {"share": sizing.shares[name], "memory": sizing.memory[name]}
                merge(tenant, {"scheduling": {key: f"{min(size, 0.99):.0%}" for key, size in sizes.items()}})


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
