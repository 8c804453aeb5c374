"""Run one experiment: prepare, rehearse, then trial after trial until a stopping rule says so.

Invariants: a trial is fully planned before its secret is drawn; the prober acts the same whatever the
secret is; and once a secret is drawn the trial is recorded, never retried, dropped or reordered.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Protocol

from partywall.audit.channels.surface import echoes
from partywall.audit.record.trials import SCREEN_TRIALS, Record, Setup, Stop, Trial
from partywall.audit.target.caller import Transcript
from partywall.audit.target.endpoint import RateLimitedError, RejectedError, UnavailableError, Unserved, require_served
from partywall.audit.trial.experiment import Experiment, Plan
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act, Script, Victim
from partywall.audit.verdict.controls import Tally
from partywall.audit.verdict.forecast import Cost, too_little_time
from partywall.audit.verdict.stopping import Test, enough
from partywall.leakage import LevelsTest, SequentialTest
from partywall.net.clock import now

_LEAD_SECONDS = (0.006, 0.016)
_REHEARSALS = (0, 1, 1, 0, 1, 0, 0, 1, 0, 0, 1, 1)
_MOST_OBSERVABLES = 256
_MOST_FAILURES_IN_A_ROW = 10
_CONTROL_EVERY = 8
# More could push each other out of a small cache.
_AGED_AT_ONCE = 8
# More than a screen needs, since looking back can spoil the next batch.
_LOOKED_BACK_ON = 65
# A control round is a trial and one more probe.
_WITH_CONTROLS = 1 + 1.5 / _CONTROL_EVERY
_TOO_MANY_COPIES = (
    "It takes {} requests at once to reach every replica. Raise the keys' limits, "
    "or lower --max-replicas if the server has fewer"
)


class Progress(Protocol):
    def planned(self, record: Record) -> None: ...
    def preparing(self, name: str) -> None: ...
    def prepared(self, setup: Setup, cost: Cost) -> None: ...
    def warned(self, warning: str) -> None: ...
    def advanced(self, name: str, test: Test) -> None: ...
    def stopped(self, name: str, reason: str) -> None: ...


class Runner:
    def __init__(self, experiment: Experiment, victim: Victim, record: Record, progress: Progress) -> None:
        self._experiment, self._victim, self._record, self._progress = experiment, victim, record, progress
        self._target, self._settings = experiment.target, experiment.target.settings
        self._setup: Setup | None = None
        self._warned = self.found_a_leak = False
        self._is_full, self._seconds_left = experiment.name in record.run.experiments, 0.0

    async def prepare(self) -> None:
        experiment, target, started = self._experiment, self._target, now()
        self._progress.preparing(experiment.name)
        try:
            async with asyncio.timeout(self._settings.max_seconds):
                for route in (experiment.route, experiment.probe_route):
                    await target.try_route(route)
                await experiment.prepare()
            rehearsals, cost = await self._rehearse(started + self._settings.max_seconds)
        except TimeoutError:
            self.stop("the time cap was reached before its first trial; raise --max-seconds, or lower --max-replicas")
            return
        except RejectedError as error:
            crowded = isinstance(error, RateLimitedError) and experiment.copies > 1
            reason = f"{error}. {_TOO_MANY_COPIES.format(experiment.copies)}" if crowded else str(error)
            self.stop(reason, does_not_apply=await self._is_its_own_fault(error))
            return
        self._seconds_left, levels = started + self._settings.max_seconds - now(), len(experiment.plan().arms)
        self._setup = Setup(
            experiment=experiment.name,
            question=experiment.question,
            arms=experiment.arms,
            observer=experiment.observer,
            observables=list({name: None for observation, _ in rehearsals for name in observation}),
            controls=experiment.controls,
            remedy=experiment.remedies.get(target.engine) or experiment.remedies[""],
            prompt_tokens=experiment.prompt_tokens,
            notes=experiment.notes,
            copies=experiment.copies,
            shape=experiment.shape,
            levels=levels,
            rehearsals=[(_present(seen), arm) for seen, arm in rehearsals if levels == 2],
        )
        self._record.add(self._setup)
        if self._is_full:
            self._progress.prepared(self._setup, cost)
            self._forecast(cost.seconds)

    async def _is_its_own_fault(self, error: RejectedError) -> bool:
        """Whether the server refuses only this shape of request."""
        if isinstance(error, RateLimitedError | UnavailableError) or self._is_full:
            return False
        try:
            await self._target.serves_every_key(next(iter(self._target.styles)))
        except RejectedError:
            return False
        return True

    async def run(self) -> None:
        if self._setup:
            self.stop(await self._run_trials(self._setup))

    def stop(self, reason: str, does_not_apply: bool = False) -> None:
        self._record.add(Stop(self._experiment.name, reason, does_not_apply))
        self._progress.stopped(self._experiment.name, reason)

    def _forecast(self, seconds_per_trial: float) -> None:
        if not self._warned and (warning := too_little_time(self._experiment.name, seconds_per_trial, self._settings)):
            self._warned = True
            self._progress.warned(warning)

    async def _rehearse(self, deadline: float) -> tuple[list[tuple[Observation, int]], Cost]:
        """Play each arm a few times, to learn the observables, what a trial costs, and what a leak would look like."""
        rehearsals: list[tuple[Observation, int]] = []
        calls: list[Transcript] = []
        seconds, rounds = 0.0, _REHEARSALS[: 2 if self._experiment.age or not self._is_full else None]
        for arm in rounds:
            rehearse = partial(self._rehearse_arm, arm)
            try:
                # Only one round of each arm is needed.
                plan, act, seen, took = await (self._target.patiently(rehearse) if len(rehearsals) < 2 else rehearse())
            except Unserved:
                break
            rehearsals.append((self._experiment.observe(seen), arm))
            calls += act.outcomes + (seen if plan.probes else [])
            seconds += max(took, self._target.throttle.interval * plan.requests)
            if len(rehearsals) >= 2 and now() > deadline:
                break
        if (count := len({name for observation, _ in rehearsals for name in observation})) > _MOST_OBSERVABLES:
            raise RejectedError(f"the server's replies have too many headers to watch ({count} observables)")
        tokens = sum(call.figures.get(name, 0) for call in calls for name in ("prompt_tokens", "output_tokens"))
        return rehearsals, Cost(*(_WITH_CONTROLS * total / len(rehearsals) for total in (len(calls), tokens, seconds)))

    async def _rehearse_arm(self, arm: int) -> tuple[Plan, Act, list[Transcript], float]:
        """It must be served in full, to show the observables of a served reply and that a trial can be."""
        await self._target.throttle.wait()
        plan, started = self._experiment.plan(), now()
        act, seen = await self._perform(plan, arm)
        require_served("victim", plan.arms[arm], act.outcomes)
        if plan.probes and not self._experiment.refusals:
            require_served(self._experiment.prober, plan.probes, seen)
        return plan, act, seen, now() - started

    async def _perform(self, plan: Plan, rehearsed_arm: int | None = None) -> tuple[Act, list[Transcript]]:
        start = now() + self._target.rng.uniform(*_LEAD_SECONDS)
        probing = self._probe(plan, start)
        await self._victim.begin(Script(start, plan.arms, rehearsed_arm))
        probes = await probing()
        act = await self._victim.reveal()
        self._target.throttle.note(self._unexpected(act.outcomes + probes) or probes[:1], plan.requests)
        return act, probes if plan.probes else act.outcomes

    def _probe(self, plan: Plan, start: float) -> Callable[[], Awaitable[list[Transcript]]]:
        """The bodies are written now, so that the probes leave on time."""
        prober = self._target.callers[self._experiment.prober]
        calls = [partial(prober.call, call, start, prober.prepare(call)) for call in plan.probes]
        return lambda: asyncio.gather(*(call() for call in calls))

    def _unexpected(self, outcomes: list[Transcript]) -> list[Transcript]:
        return [outcome for outcome in outcomes if outcome.status not in self._experiment.refusals]

    async def _trials(self) -> AsyncIterator[tuple[Plan, Act, list[Transcript]]]:
        experiment, throttle = self._experiment, self._target.throttle
        while not (experiment.age or experiment.looks_back):
            await throttle.wait()
            yield (plan := experiment.plan()), *await self._perform(plan)
        # In a batch, whether a trial is observed depends only on the trials before it.
        while True:
            batch = []
            for _ in range(min(_AGED_AT_ONCE if experiment.age else _LOOKED_BACK_ON, self._settings.max_trials)):
                await throttle.wait()
                plan = experiment.plan()
                act, seen = await self._perform(Plan(plan.arms, []) if experiment.age else plan)
                batch.append((plan, act, seen, now() + experiment.age))
            with contextlib.suppress(RejectedError):
                await experiment.look_back()
            for plan, act, seen, due in batch:
                if experiment.age:
                    await throttle.wait()
                    throttle.note(seen := await self._probe(plan, max(due, now()))(), len(plan.probes))
                yield plan, act, seen

    async def _run_trials(self, setup: Setup) -> str:
        experiment, throttle, alpha = (
            self._experiment,
            self._target.throttle,
            self._record.run.alpha_of(setup.experiment),
        )
        test: Test
        if setup.levels > 2:
            test = LevelsTest(setup.observables, setup.levels, alpha)
        else:
            test = SequentialTest(setup.observables, alpha)
            for rehearsal in setup.rehearsals:
                test.rehearse(*rehearsal)
        tally, failures, started, trials = Tally(setup, self._settings), 0, now(), self._trials()
        while not (reason := enough(test, tally, self._settings, self._is_full)):
            if now() > started + self._seconds_left:
                return "the time cap was reached"
            if throttle.free_at > started + self._seconds_left:
                return "the server's rate limit outlasts the time cap"
            plan, act, seen = await anext(trials)
            trial = await self._record_trial(setup, plan, act, seen, test.trials)
            test.add(trial.observation, trial.secret)
            tally.add(trial)
            self.found_a_leak = test.detected_at is not None
            self._progress.advanced(experiment.name, test)
            if self._is_full and test.trials >= SCREEN_TRIALS and not test.detected_at:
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
        served = all(outcome.served for outcome in act.outcomes + self._unexpected(seen))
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


def _present(observation: Observation) -> Observation:
    return {name: value for name, value in observation.items() if value is not None}
