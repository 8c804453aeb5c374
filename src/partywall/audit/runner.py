"""Run one experiment: prepare, rehearse, then trial after trial until a stopping rule says so.

Invariants: a trial is fully planned before its secret is drawn; the prober acts the same whatever the
secret is; and once a secret is drawn the trial is recorded, never retried, dropped or reordered.
"""

import asyncio
import contextlib
from functools import partial
from typing import Protocol

from partywall.audit.channels.surface import echoes
from partywall.audit.record.trials import Record, Setup, Stop, Trial
from partywall.audit.settings import Settings
from partywall.audit.target.caller import Transcript
from partywall.audit.target.endpoint import RateLimitedError, RejectedError, UnavailableError, Unserved, require_served
from partywall.audit.trial.experiment import Experiment, Plan
from partywall.audit.trial.victim import Act, Script, Victim
from partywall.audit.verdict.controls import Tally
from partywall.audit.verdict.forecast import Cost, too_little_time
from partywall.leakage import SequentialTest
from partywall.net.clock import now

_LEAD_SECONDS = (0.006, 0.016)
_FEWEST_TRIALS = 40
_MOST_OBSERVABLES = 256
_MOST_FAILURES_IN_A_ROW = 10
_CONTROL_EVERY = 8
_LOOK_EVERY = 5
# A control round is a trial and one more probe.
_WITH_CONTROLS = 1 + 1.5 / _CONTROL_EVERY
_TOO_MANY_COPIES = (
    "It takes {} requests at once to reach every replica. Raise the keys' limits, "
    "or lower --max-replicas if the server has fewer"
)


class Progress(Protocol):
    def planned(self, record: Record) -> None: ...
    def prepared(self, setup: Setup, cost: Cost) -> None: ...
    def warned(self, warning: str) -> None: ...
    def advanced(self, name: str, test: SequentialTest) -> None: ...
    def stopped(self, name: str, reason: str) -> None: ...


class Runner:
    def __init__(self, experiment: Experiment, victim: Victim, record: Record, progress: Progress) -> None:
        self._experiment, self._victim, self._record, self._progress = experiment, victim, record, progress
        self._target, self._settings = experiment.target, experiment.target.settings
        self._setup: Setup | None = None
        self._warned = False

    async def prepare(self) -> None:
        experiment, target = self._experiment, self._target
        try:
            for route in (experiment.route, experiment.probe_route):
                await target.try_route(route)
            await experiment.prepare()
            observables, cost = await self._rehearse()
        except RejectedError as error:
            crowded = isinstance(error, RateLimitedError) and experiment.copies > 1
            self._stop(f"{error}. {_TOO_MANY_COPIES.format(experiment.copies)}" if crowded else str(error))
            return
        self._setup = Setup(
            experiment=experiment.name,
            question=experiment.question,
            arms=experiment.arms,
            observer=experiment.observer,
            observables=observables,
            controls=experiment.controls,
            remedy=experiment.remedies.get(target.engine) or experiment.remedies[""],
            prompt_tokens=experiment.prompt_tokens,
            notes=experiment.notes,
            copies=experiment.copies,
        )
        self._record.add(self._setup)
        self._progress.prepared(self._setup, cost)
        self._forecast(cost.seconds)

    async def run(self) -> None:
        if self._setup:
            self._stop(await self._run_trials(self._setup))

    def _stop(self, reason: str) -> None:
        self._record.add(Stop(self._experiment.name, reason))
        self._progress.stopped(self._experiment.name, reason)

    def _forecast(self, seconds_per_trial: float) -> None:
        if not self._warned and (warning := too_little_time(self._experiment.name, seconds_per_trial, self._settings)):
            self._warned = True
            self._progress.warned(warning)

    async def _rehearse(self) -> tuple[list[str], Cost]:
        """Play each arm once, to learn the observables and what a trial costs."""
        observables: dict[str, float | None] = {}
        calls: list[Transcript] = []
        seconds = 0.0
        for arm in (0, 1):
            plan, act, seen, took = await self._target.patiently(partial(self._rehearse_arm, arm))
            observables |= self._experiment.observe(seen)
            calls += act.outcomes + (seen if plan.probes else [])
            seconds += max(took, self._target.throttle.interval * plan.requests)
        if len(observables) > _MOST_OBSERVABLES:
            raise RejectedError(f"the server's replies have too many headers to watch ({len(observables)} observables)")
        tokens = sum(call.figures.get(name, 0) for call in calls for name in ("prompt_tokens", "output_tokens"))
        return list(observables), Cost(*(_WITH_CONTROLS * total / 2 for total in (len(calls), tokens, seconds)))

    async def _rehearse_arm(self, arm: int) -> tuple[Plan, Act, list[Transcript], float]:
        """It must be served in full, to show the observables of a served reply and that a trial can be."""
        await self._target.throttle.wait()
        plan, started = self._experiment.plan(), now()
        act, seen = await self._perform(plan, arm)
        require_served("victim", plan.arms[arm], act.outcomes)
        if plan.probes:
            require_served(self._experiment.prober, plan.probes, seen)
        return plan, act, seen, now() - started

    async def _perform(self, plan: Plan, rehearsed_arm: int | None = None) -> tuple[Act, list[Transcript]]:
        prober = self._target.callers[self._experiment.prober]
        bodies = [prober.prepare(call) for call in plan.probes]
        start = now() + self._target.rng.uniform(*_LEAD_SECONDS)
        await self._victim.begin(Script(start, plan.arms, rehearsed_arm))
        probes = await asyncio.gather(
            *(prober.call(call, start, body) for call, body in zip(plan.probes, bodies, strict=True))
        )
        act = await self._victim.reveal()
        self._target.throttle.note(act.outcomes + probes, plan.requests)
        return act, probes if plan.probes else act.outcomes

    async def _run_trials(self, setup: Setup) -> str:
        settings, experiment, throttle = self._settings, self._experiment, self._target.throttle
        test = SequentialTest(setup.observables, settings.alpha / len(self._record.run.experiments))
        tally, failures, started = Tally(setup, settings), 0, now()
        while not (reason := _enough(test, tally, settings)):
            if now() > started + settings.max_seconds:
                return "the time cap was reached"
            if throttle.free_at > started + settings.max_seconds:
                return "the server's rate limit outlasts the time cap"
            await throttle.wait()
            plan = experiment.plan()
            act, seen = await self._perform(plan)
            trial = await self._record_trial(setup, plan, act, seen, test.trials)
            test.add(trial.observation, trial.secret)
            tally.add(trial)
            self._progress.advanced(experiment.name, test)
            if test.trials >= _FEWEST_TRIALS and not test.detected_at:
                self._forecast((now() - started) / test.trials)
            if trial.served:
                failures = 0
            elif any(outcome.status == 429 for outcome in act.outcomes + seen):
                for role in ("victim", experiment.prober):
                    await self._target.admits_again(role, experiment.route)
            else:
                failures += 1
                if failures >= _MOST_FAILURES_IN_A_ROW or not await self._server_comes_back():
                    return "the server stopped serving"
        return reason

    async def _server_comes_back(self) -> bool:
        try:
            await self._target.serves_every_key(self._experiment.route)
        except RejectedError as error:
            # Any other answer shows that it is there, and the next trials will show whether it serves.
            return not isinstance(error, UnavailableError)
        return True

    async def _record_trial(self, setup: Setup, plan: Plan, act: Act, seen: list[Transcript], index: int) -> Trial:
        observed = self._experiment.observe(seen)
        served = all(outcome.served for outcome in act.outcomes + seen)
        checks = self._experiment.check(plan, act, seen) if served else {}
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
        control_is_due = index < _CONTROL_EVERY or index % _CONTROL_EVERY == 0
        try:
            if served and control_is_due and not self._settings.sham:
                with contextlib.suppress(Unserved):
                    checks |= await self._experiment.control_round()
        finally:
            self._record.add(trial)
        return trial


def _enough(test: SequentialTest, tally: Tally, settings: Settings) -> str | None:
    if test.trials >= settings.max_trials:
        return "the trial cap was reached"
    if test.trials < _FEWEST_TRIALS or test.trials % _LOOK_EVERY:
        return None
    bits = test.bits()
    if test.detected_at is not None:
        useful = bits.lower >= bits.estimate / 2 or bits.estimate - bits.lower <= settings.resolution / 4
        return "the leak was sized" if useful and bits.lower > 0 else None
    if test.evidence > test.threshold / 4:
        return None  # Something may be there: do not call it off now.
    if tally.hopeless():
        return "the control kept failing"
    return "the resolution was reached" if settings.is_resolved(bits) and not tally.doubt() else None
