"""What each control costs on the operator's own traffic: the load that it leaves, and who waits."""

import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import uvloop

from partywall.calibrate.driver import driving, require_permission
from partywall.calibrate.forecast import speed_of
from partywall.cost.engine_model import engine_model
from partywall.cost.layouts import DEDICATED, EVERYWHERE, ON_A_FEW, PRIVATE, Layouts, apart, best_of
from partywall.cost.pricing import Bench, Engines, Priced, Replayer
from partywall.cost.replay import replay_for_real
from partywall.cost.sizing import Sizing
from partywall.cost.timeliness import LatencyGoals, Replay
from partywall.cost.traces import Layout, Request
from partywall.cost.traffic import PEAK_SECONDS, traffic_from
from partywall.cost.variants import Variants
from partywall.errors import UserError
from partywall.gateway.engine.engine import network
from partywall.policy.loading import load_policy
from partywall.policy.plan import BackendPlan
from partywall.policy.speed import slowness

CONTROLS = ("partition", "shares", "dedicated", "windows", "pacing")


@dataclass(frozen=True)
class TraceSettings:
    traces: tuple[str, ...]
    controls: tuple[str, ...] | None
    simulate: str | None
    limits: LatencyGoals
    loads: tuple[float, ...]
    """These loads are run in addition to those that a simulation chooses."""
    seconds: float | None
    replicas: int = 1


@dataclass(frozen=True)
class Fleet:
    recommended: str
    holders: int
    """This many replicas have the shares, in a layout where only a few do."""


@dataclass(frozen=True)
class Study:
    settings: TraceSettings
    requests: int
    notes: list[str]
    controls: list[Priced]
    """For a fleet, each entry is a layout instead of a control."""
    tick: float | None = None
    sizing: Sizing | None = None
    proposal: Priced | None = None
    """This is the result for shares of the proposed sizes."""
    fleet: Fleet | None = None
    speeds: list[str] = field(default_factory=list)
    """These sentences say how fast each proposed share will run on one engine."""

    @property
    def capacity_kept(self) -> dict[str, float]:
        return {each.control: self.kept_by(each) for each in self.controls}

    def kept_by(self, priced: Priced) -> float:
        """Returns the capacity per engine, as a fraction of the capacity with a partition alone."""
        unprotected = self.controls[0].capacity
        return round(priced.capacity / priced.engines / unprotected, 3) if unprotected else 0.0


def study_traces(
    path: Path, settings: TraceSettings, layout: Layout, authorized: bool, say: Callable[[str], None]
) -> Study:
    plan, is_fleet = load_policy(path), settings.replicas > 1
    variants = Variants(path, plan, is_fleet=is_fleet)
    backend, controls = variants.backend, _controls(settings, variants)
    ticks = variants.document("shares")["backends"][0].get("ticks")
    is_fitted = backend.config.ticks and backend.config.ticks.kv_tokens
    model = engine_model(settings.simulate or "calibrated", backend, ticks) if settings.simulate or is_fitted else None
    context = model.context if model and settings.simulate else uvloop.run(_context_of(backend, authorized))
    traffic = traffic_from(list(settings.traces), variants.tenants, context, settings.seconds, layout)
    peak = traffic if settings.seconds else traffic.peak(variants.sensitive)
    if len(plan.backends) > 1 and not is_fleet:
        traffic.notes.append(f"Only the backend {backend.name} is priced, with all of its tenants' traffic.")
    if peak is not traffic and model:
        traffic.notes.append(
            f"Capacities and shares are found as if every sensitive tenant, and the pool, had its busiest "
            f"{PEAK_SECONDS / 60:g} minutes at the same time. To use all of the trace, pass its length as --seconds."
        )
    bench = Bench(traffic, peak, variants.sensitive, settings.limits, settings.loads, say)
    study = Study(settings, len(traffic.requests), traffic.notes, [])
    layouts = Layouts(model, variants, settings.replicas) if model else None
    if layouts and settings.simulate:
        with ProcessPoolExecutor() as processes, ThreadPoolExecutor(len(CONTROLS)) as threads:
            processes.submit(int).result()  # A process must not be forked once there are threads.
            bench = replace(bench, processes=processes)
            if is_fleet:
                return _simulate_fleet(study, bench, layouts, threads)
            study = _simulate(study, bench, layouts, controls, threads)
    else:
        sizing = layouts.sizing(bench, None) if layouts and variants.sensitive else None
        study = replace(study, controls=_run_for_real(bench, variants, controls), sizing=sizing)
    # The dedicated layout has an engine for each party that has traffic.
    parties = len({each.tenant if each.tenant in variants.sensitive else "" for each in traffic.requests})
    priced = [replace(each, engines=parties) if each.control == DEDICATED else each for each in study.controls]
    if layouts and study.sizing and "shares" in controls:
        study = replace(study, tick=study.sizing.tick, speeds=_speeds(layouts, study.sizing, traffic.requests))
    return replace(study, controls=priced)


def _speeds(layouts: Layouts, sizing: Sizing, requests: list[Request]) -> list[str]:
    backend = layouts.backend(sizing.sizes)
    longest = {each.tenant: each.prompt for each in sorted(requests, key=lambda each: each.prompt)}
    assert backend.table
    return [
        f"With its proposed share, {name} gets {speed_of(backend, name, longest.get(name))}. "
        f"{slowness(backend.table, name, not backend.is_private) or ''}".rstrip()
        for name in sizing.shares
    ]


def _controls(settings: TraceSettings, variants: Variants) -> list[str]:
    if settings.replicas > 1 and (settings.controls or not settings.simulate):
        raise UserError("--replicas compares layouts by simulation; pass --simulate, and leave out --controls")
    usual = [name for name in CONTROLS if name != "shares" or settings.simulate or variants.backend.table]
    if not set(settings.controls or usual) <= set(CONTROLS):
        raise UserError(f"with a trace, --controls takes any of {', '.join(CONTROLS)}")
    controls = [name for name in CONTROLS[1:] if name in (settings.controls or usual)]
    if controls and not variants.sensitive:
        raise UserError("no tenant is sensitive; set `sensitive: true` on those to protect")
    return controls


def _engines(control: str, replayer: Replayer, variants: Variants) -> list[Engines]:
    return apart(replayer, variants) if control == DEDICATED else [Engines(replayer)]


def _simulate(study: Study, bench: Bench, layouts: Layouts, controls: list[str], threads: ThreadPoolExecutor) -> Study:
    # A policy that cannot be tried is refused here, before the wait.
    tried = {control: _engines(control, layouts.replayer(control), layouts.variants) for control in controls}
    unprotected = bench.search("partition", layouts.stock())
    started = [threads.submit(bench.search, *each, unprotected.capacity) for each in tried.items()]
    sizing, proposal = layouts.sizing(bench, unprotected.capacity) if bench.sensitive else None, None
    if sizing and "shares" in controls:
        proposal = bench.search("the proposed shares", layouts.with_shares(1, sizing.sizes), unprotected.capacity)
    return replace(
        study, controls=[unprotected, *(each.result() for each in started)], sizing=sizing, proposal=proposal
    )


def _simulate_fleet(study: Study, bench: Bench, layouts: Layouts, threads: ThreadPoolExecutor) -> Study:
    replicas = layouts.replicas
    unprotected = bench.search("partition", layouts.stock())
    on_all = threads.submit(layouts.sizing, bench, unprotected.capacity, replicas)
    holders, sizing = layouts.fewest_holders(bench, unprotected.capacity)
    private_holders, private_sizing = layouts.fewest_private(bench)
    sizings = {PRIVATE: private_sizing, EVERYWHERE: on_all.result(), ON_A_FEW: sizing}
    tried = {
        PRIVATE: layouts.private(private_holders, private_sizing.sizes),
        EVERYWHERE: layouts.with_shares(replicas, sizings[EVERYWHERE].sizes),
        ON_A_FEW: layouts.with_shares(holders, sizing.sizes),
    }
    if (for_the_pool := replicas - len(bench.sensitive)) > 0:
        tried[DEDICATED] = apart(layouts.replayer("partition"), layouts.variants, for_the_pool)
    else:
        study.notes.append(f"{replicas} replicas are too few to give each sensitive tenant one, and the pool another.")
    priced = list(threads.map(lambda name: bench.search(name, tried[name], unprotected.capacity), tried))
    best = best_of(priced, bench.loads[0]).control
    fleet = Fleet(best, private_holders if best == PRIVATE else holders)
    if best in sizings:
        chosen = layouts.without_the_pool if best == PRIVATE else layouts
        study = replace(study, sizing=sizings[best], speeds=_speeds(chosen, sizings[best], bench.traffic.requests))
    return replace(study, controls=[unprotected, *priced], fleet=fleet)


def _run_for_real(bench: Bench, variants: Variants, controls: list[str]) -> list[Priced]:
    def replayer(control: str, requests: list[Request]) -> Replay:
        bench.say(f"Replaying {len(requests):,} requests over {requests[-1].time:.0f} s, with {control}.")
        return uvloop.run(replay_for_real(variants, variants.backend, control, requests))

    for control in controls:
        variants.plan(control)
    return [bench.replay(each, _engines(each, partial(replayer, each), variants)) for each in ("partition", *controls)]


async def _context_of(backend: BackendPlan, authorized: bool) -> int | None:
    require_permission(backend, authorized)
    try:
        async with driving(backend, network(backend, backend.address), random.Random(), dense=False) as driver:
            return driver.context
    except UserError as error:
        raise UserError(f"{error}; to use no engine, pass --simulate") from None
