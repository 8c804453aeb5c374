"""Run one experiment: prepare, rehearse, then trial after trial until a stopping rule says so.

Invariants: a trial is fully planned before its secret is drawn; the prober acts the same whatever the
secret is; and once a secret is drawn the trial is recorded, never retried, dropped or reordered.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from partywall.audit.caller import Outcome
from partywall.audit.controls import Tally
from partywall.audit.experiment import Experiment, Plan
from partywall.audit.record import Record, Setup, Stop, Trial
from partywall.audit.settings import Settings
from partywall.audit.surface import echoes
from partywall.audit.target import RejectedError
from partywall.audit.victim import Act, Script, Victim
from partywall.leakage import SequentialTest
from partywall.net.clock import now

_LEAD_SECONDS = (0.006, 0.016)
_FEWEST_TRIALS = 40
_MOST_OBSERVABLES = 256
_MOST_FAILURES_IN_A_ROW = 10


@dataclass(frozen=True)
class Cost:
    """Of one trial, as rehearsed."""

    requests: float
    tokens: float
    seconds: float


class Progress(Protocol):
    def planned(self, record: Record) -> None: ...
    def prepared(self, setup: Setup, cost: Cost) -> None: ...
    def advanced(self, name: str, test: SequentialTest) -> None: ...
    def stopped(self, name: str, reason: str) -> None: ...


class Runner:
    def __init__(self, experiment: Experiment, victim: Victim, record: Record, progress: Progress) -> None:
        self._experiment, self._victim, self._record, self._progress = experiment, victim, record, progress
        self._target, self._settings = experiment.target, experiment.target.settings

    async def run(self) -> None:
        name = self._experiment.name
        try:
            setup = await self._prepare()
        except RejectedError as error:
            reason = str(error)
        else:
            reason = await self._run_trials(setup)
        self._record.add(Stop(name, reason))
        self._progress.stopped(name, reason)

    async def _prepare(self) -> Setup:
        experiment, target = self._experiment, self._target
        for route in (experiment.route, experiment.probe_route):
            await target.try_route(route)
        await experiment.prepare()
        observables: dict[str, float | None] = {}
        started, calls = now(), []
        for arm in (0, 1):
            plan = experiment.plan()
            act, seen = await self._perform(plan, arm)
            observables |= experiment.observe(seen)
            calls += act.outcomes + (seen if plan.probes else [])
            await asyncio.sleep(min(self._settings.timeout, max(outcome.retry_after for outcome in calls)))
        if len(observables) > _MOST_OBSERVABLES:
            raise RejectedError(f"the server's replies have too many headers to watch ({len(observables)} observables)")
        tokens = sum(call.figures.get(name, 0) for call in calls for name in ("prompt_tokens", "output_tokens"))
        setup = Setup(
            experiment=experiment.name,
            question=experiment.question,
            arms=experiment.arms,
            observer=experiment.observer,
            observables=list(observables),
            controls=experiment.controls,
            remedy=experiment.remedies.get(target.engine) or experiment.remedies[""],
            prompt_tokens=experiment.prompt_tokens,
            notes=experiment.notes,
        )
        self._record.add(setup)
        self._progress.prepared(setup, Cost(len(calls) / 2, tokens / 2, (now() - started) / 2))
        return setup

    async def _perform(self, plan: Plan, rehearsed_arm: int | None = None) -> tuple[Act, list[Outcome]]:
        prober = self._target.callers[self._experiment.prober]
        bodies = [prober.prepare(call) for call in plan.probes]
        start = now() + self._target.rng.uniform(*_LEAD_SECONDS)
        await self._victim.begin(Script(start, plan.arms, rehearsed_arm))
        probes = await asyncio.gather(
            *(prober.call(call, start, body) for call, body in zip(plan.probes, bodies, strict=True))
        )
        act = await self._victim.reveal()
        return act, probes if plan.probes else act.outcomes

    async def _run_trials(self, setup: Setup) -> str:
        settings, experiment = self._settings, self._experiment
        test = SequentialTest(setup.observables, settings.alpha / len(self._record.run.experiments))
        tally, failures, deadline = Tally(setup, settings), 0, now() + settings.max_seconds
        while not (reason := _enough(test, tally, settings)):
            plan = experiment.plan()
            act, seen = await self._perform(plan)
            trial = await self._record_trial(setup, plan, act, seen, test.trials)
            test.add(trial.observation, trial.secret)
            tally.add(trial)
            self._progress.advanced(experiment.name, test)
            pause = max(outcome.retry_after for outcome in act.outcomes + seen)
            failures = 0 if trial.served or pause else failures + 1
            if failures >= _MOST_FAILURES_IN_A_ROW:
                return "the server stopped serving"
            if now() + pause > deadline:
                return "the server's rate limit outlasts the time cap" if pause else "the time cap was reached"
            await asyncio.sleep(pause)
        return reason

    async def _record_trial(self, setup: Setup, plan: Plan, act: Act, seen: list[Outcome], index: int) -> Trial:
        observed = self._experiment.observe(seen)
        served = all(outcome.served for outcome in act.outcomes + seen)
        checks: dict[str, bool] = {}
        trial = Trial(
            experiment=setup.experiment,
            index=index,
            secret=act.secret,
            observation={name: value for name in setup.observables if (value := observed.get(name)) is not None},
            served=served,
            checks=checks,
            seconds=sum(outcome.seconds for outcome in seen) / len(seen),
            echoed=bool(plan.probes) and echoes(plan.arms[act.secret], plan.probes, (o.text for o in seen)),
        )
        try:
            if served:
                checks |= await self._experiment.check(plan, act, seen, index)
        finally:
            self._record.add(trial)
        return trial


def _enough(test: SequentialTest, tally: Tally, settings: Settings) -> str | None:
    if test.trials >= settings.max_trials:
        return "the trial cap was reached"
    if test.trials < _FEWEST_TRIALS:
        return None
    bits = test.bits()
    if test.detected_at is not None:
        useful = bits.lower >= bits.estimate / 2 or bits.estimate - bits.lower <= settings.resolution / 4
        return "the leak was sized" if useful and bits.lower > 0 else None
    if test.evidence > test.threshold / 4:
        return None  # Something may be there: do not call it off now.
    if tally.hopeless():
        return "the control kept failing"
    return "the resolution was reached" if bits.upper <= settings.resolution and not tally.doubt() else None
