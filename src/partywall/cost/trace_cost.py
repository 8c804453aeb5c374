"""What each control costs on the operator's own traffic: the load that it leaves, and who waits."""

import os
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import uvloop

from partywall.calibrate.driver import driving, require_permission
from partywall.cost.engine_model import EngineModel, engine_model
from partywall.cost.replay import replay_for_real
from partywall.cost.simulate_engine import simulate_partition, simulate_shares
from partywall.cost.simulate_pacing import simulate_pacing
from partywall.cost.simulate_windows import simulate_windows
from partywall.cost.sizing import Sizing, propose
from partywall.cost.timeliness import ENOUGH, LatencyGoals, Replay, Run, Served, sum_up
from partywall.cost.traces import Layout, Request
from partywall.cost.traffic import Traffic, traffic_from
from partywall.cost.variants import Variants
from partywall.errors import UserError
from partywall.gateway.backend.backend import network
from partywall.policy.loading import load_policy
from partywall.policy.plan import Plan

CONTROLS = ("partition", "shares", "dedicated", "windows", "pacing")
USUAL_LOADS = (0.3, 0.6)
"""Of the unprotected engine's capacity."""
Replayer = Callable[[list[Request]], Replay]
_SIMULATORS = {"shares": simulate_shares, "windows": simulate_windows, "pacing": simulate_pacing}
_PRECISION = 0.025
_LEAST_LOAD = 1 / 32
# A short trace would otherwise be copied without end, in the search for a load that the engine cannot take.
_MOST_REQUESTS = 500_000


@dataclass(frozen=True)
class TraceSettings:
    traces: tuple[str, ...]
    controls: tuple[str, ...] | None
    simulate: str | None
    limits: LatencyGoals
    loads: tuple[float, ...]
    """Besides those that a simulation chooses."""
    seconds: float | None


@dataclass(frozen=True)
class Priced:
    control: str
    capacity: float
    """The highest load that was tried and was timely, in times the trace."""
    is_limit: bool
    """Whether a higher load was tried."""
    engines: int
    runs: list[Run]


@dataclass(frozen=True)
class Study:
    settings: TraceSettings
    requests: int
    notes: list[str]
    controls: list[Priced]
    tick: float | None
    sizing: Sizing | None

    @property
    def capacity_kept(self) -> dict[str, float]:
        """For each engine, against a partition alone."""
        unprotected = self.controls[0].capacity
        return {
            each.control: round(each.capacity / each.engines / unprotected, 3) if unprotected else 0.0
            for each in self.controls
        }


@dataclass(frozen=True)
class _Bench:
    traffic: Traffic
    sensitive: list[str]
    settings: TraceSettings

    def price(self, control: str, replayer: Replayer, search: "Search | None") -> Priced:
        runs: dict[float, Run] = {}

        def is_timely(load: float) -> bool:
            if load not in runs:
                requests = self.traffic.at(load)
                replay = self._apart(requests, replayer) if control == "dedicated" else _replay(requests, replayer)
                runs[load] = sum_up(load, requests, replay, self.sensitive, self.settings.limits)
            return runs[load].timely >= ENOUGH

        for load in self.settings.loads:
            is_timely(load)
        if search:
            search(is_timely, max(1.0, _MOST_REQUESTS / len(self.traffic.requests)))
        capacity = max((load for load, run in runs.items() if run.timely >= ENOUGH and run.parties), default=0.0)
        engines = len({name for run in runs.values() for name in run.parties}) if control == "dedicated" else 1
        return Priced(control, capacity, capacity < max(runs), max(1, engines), [runs[load] for load in sorted(runs)])

    def price_at(self, loads: tuple[float, ...], replayer: Replayer) -> list[Run]:
        return replace(self, settings=replace(self.settings, loads=loads)).price("partition", replayer, None).runs

    def _apart(self, requests: list[Request], replayer: Replayer) -> Replay:
        """Each party on an engine of its own."""
        served = [Served()] * len(requests)
        for party in (*self.sensitive, None):
            own = [
                i
                for i, each in enumerate(requests)
                if (each.tenant if each.tenant in self.sensitive else None) == party
            ]
            for i, each in zip(own, _replay([requests[i] for i in own], replayer).served, strict=True):
                served[i] = each
        return Replay(served)


Search = Callable[[Callable[[float], bool], float], None]


def _replay(requests: list[Request], replayer: Replayer) -> Replay:
    return replayer(requests) if requests else Replay([])


def _search(start: float, also: tuple[float, ...], is_timely: Callable[[float], bool], most: float) -> None:
    """Double or halve from `start` until the limit is between two loads, and then narrow it."""
    low = max([0.0, *(load for load in also if is_timely(load))])
    high = min([start, *(load for load in also if load > low)])
    while is_timely(high):
        if high >= most:
            return
        low, high = high, min(most, 2 * high)
    while high - low > _PRECISION * max(start, low) and high > _LEAST_LOAD * start:
        middle = (low + high) / 2
        low, high = (middle, high) if is_timely(middle) else (low, middle)


def study_traces(
    path: Path, settings: TraceSettings, layout: Layout, authorized: bool, say: Callable[[str], None]
) -> Study:
    plan = load_policy(path)
    backend, variants = plan.backends[0], Variants(path, plan)
    usual = [name for name in CONTROLS if name != "shares" or settings.simulate or backend.table]
    if not set(settings.controls or usual) <= set(CONTROLS):
        raise UserError(f"with a trace, --controls takes any of {', '.join(CONTROLS)}")
    controls = [name for name in CONTROLS[1:] if name in (settings.controls or usual)]
    if controls and not variants.sensitive:
        raise UserError(
            f"no tenant of the backend {backend.name} is sensitive; set `sensitive: true` on those to protect"
        )
    ticks = variants.document("shares")["backends"][0].get("ticks")
    is_fitted = backend.config.ticks and backend.config.ticks.kv_tokens
    model = engine_model(settings.simulate or "calibrated", backend, ticks) if settings.simulate or is_fitted else None
    context = model.context if model and settings.simulate else uvloop.run(_context_of(plan, authorized))
    traffic = traffic_from(list(settings.traces), variants.tenants, context, settings.seconds, layout)
    if len(plan.backends) > 1:
        traffic.notes.append(f"Only the first backend, {backend.name}, is priced, with all of its tenants' traffic.")
    bench = _Bench(traffic, variants.sensitive, settings)
    if model and settings.simulate:
        priced = _simulate(bench, variants, model, controls, say)
    else:
        priced = _run_for_real(bench, variants, plan, controls, say)
    table = variants.plan("shares", model.ticks_to_try()).backends[0].table if model else None
    sizing = propose(model, traffic.requests, variants.sensitive, table, settings.limits) if model and table else None
    used = sizing.tick if sizing and "shares" in controls else None
    return Study(settings, len(traffic.requests), traffic.notes, priced, used, sizing)


def _simulate(
    bench: _Bench, variants: Variants, model: EngineModel, controls: list[str], say: Callable[[str], None]
) -> list[Priced]:
    def replayer(control: str) -> Replayer:
        plan = variants.plan(control, model.ticks_to_try())
        return partial(_SIMULATORS.get(control, simulate_partition), model, plan)

    for control in controls:
        replayer(control)  # A policy that cannot be tried is refused before the wait.
    say("Simulating a partition alone.")
    unprotected = bench.price("partition", replayer("partition"), partial(_search, 1.0, ()))
    capacity = unprotected.capacity or 1.0
    loads = tuple(part * capacity for part in USUAL_LOADS)
    usual = bench.price_at(loads, replayer("partition"))
    runs = sorted({run.load: run for run in (*unprotected.runs, *usual)}.values(), key=lambda run: run.load)
    priced = [Priced("partition", unprotected.capacity, unprotected.is_limit, 1, runs)]
    say(f"Simulating {', '.join(controls)}.")
    with ProcessPoolExecutor(max(1, min(len(controls), os.cpu_count() or 1))) as processes:
        search = partial(_search, capacity, loads)
        started = [processes.submit(bench.price, control, replayer(control), search) for control in controls]
        return priced + [each.result() for each in started]


def _run_for_real(
    bench: _Bench, variants: Variants, plan: Plan, controls: list[str], say: Callable[[str], None]
) -> list[Priced]:
    def replayer(control: str, requests: list[Request]) -> Replay:
        say(f"Replaying {len(requests):,} requests over {requests[-1].time:.0f} s, with {control}.")
        return uvloop.run(replay_for_real(variants, plan.backends[0], control, requests))

    for control in controls:
        variants.plan(control)
    return [bench.price(control, partial(replayer, control), None) for control in ("partition", *controls)]


async def _context_of(plan: Plan, authorized: bool) -> int | None:
    first = plan.backends[0]
    require_permission(first, authorized)
    try:
        async with driving(first, network(plan)(first), random.Random(), dense=False) as driver:
            return driver.context
    except UserError as error:
        raise UserError(f"{error}; to use no engine, pass --simulate") from None
