"""Run one experiment: prepare, rehearse, then trial after trial until a stopping rule says so.

Invariant: once a secret is drawn the trial is recorded, never retried, dropped or reordered.
"""

import asyncio
import contextlib
from functools import partial
from typing import Protocol

from partywall.audit.channels.surface import echoes
from partywall.audit.record.trials import SCREEN_TRIALS, Record, Setup, Stop, Trial
from partywall.audit.settings import trials_to_rule_out
from partywall.audit.target.endpoint import RateLimitedError, RejectedError, UnavailableError, Unserved, require_served
from partywall.audit.trial.experiment import Experiment
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.player import Played, Player
from partywall.audit.trial.victim import Victim
from partywall.audit.verdict.controls import Tally
from partywall.audit.verdict.forecast import too_little_time
from partywall.audit.verdict.stopping import Test, enough, has_signs, tellers
from partywall.leakage import LevelsTest, SequentialTest
from partywall.net.clock import now

_REHEARSALS = (0, 1, 1, 0, 1, 0, 0, 1, 0, 0, 1, 1)
_MOST_OBSERVABLES_A_PROBE = 256
_MOST_FAILURES_IN_A_ROW = 10
_FIRST_CONTROLS, _CONTROL_EVERY = 8, 24
_LOOK_EVERY = 5
_TOO_MANY_COPIES = (
    "It takes {} requests at once to reach every replica. Raise the keys' limits, "
    "or lower --max-replicas if the server has fewer"
)


class Progress(Protocol):
    def planned(self, record: Record) -> None: ...
    def prepared(self, setup: Setup) -> None: ...
    def foreseen(self, seconds: float) -> None: ...
    def warned(self, warning: str) -> None: ...
    def advanced(self, name: str, test: Test) -> None: ...
    def stopped(self, name: str, reason: str) -> None: ...


class Runner:
    def __init__(self, experiment: Experiment, victim: Victim, record: Record, progress: Progress) -> None:
        self._experiment, self._record, self._progress = experiment, record, progress
        self._target, self._settings = experiment.target, experiment.target.settings
        self._player = Player(experiment, victim)
        self._setup: Setup | None = None
        self._is_full, self._seconds_left = experiment.name in record.run.experiments, self._settings.max_seconds
        self._failures = self._begun = 0
        self._trial_seconds = 0.0
        self.found_a_leak = self._warned = False

    @property
    def seconds_to_a_pass(self) -> float:
        """Estimate the seconds of trials that a pass still needs, or 0 if the experiment is not running."""
        if not self._setup or self._experiment.name in self._record.stops:
            return 0.0
        trials = trials_to_rule_out(self._settings.resolution, self._experiment.is_exact)
        return max(0, trials - self._begun) * max(0.0, self._trial_seconds - self._experiment.padding_seconds)

    async def prepare(self) -> None:
        experiment, target, started = self._experiment, self._target, now()
        try:
            async with asyncio.timeout(self._settings.max_seconds):
                for route in (experiment.route, experiment.probe_route):
                    await target.try_route(route)
                await experiment.prepare()
            rehearsals = await self._rehearse(started + self._settings.max_seconds)
        except TimeoutError:
            self.stop("the time cap was reached before its first trial; raise --max-seconds, or lower --max-replicas")
            return
        except RejectedError as error:
            crowded = isinstance(error, RateLimitedError) and experiment.copies > 1
            reason = f"{error}. {_TOO_MANY_COPIES.format(experiment.copies)}" if crowded else str(error)
            self.stop(reason, does_not_apply=await self._is_its_own_fault(error))
            return
        self._seconds_left -= now() - started
        self._begin(rehearsals)

    def _begin(self, rehearsals: list[tuple[Observation, int]]) -> None:
        experiment, levels = self._experiment, len(self._experiment.plan().arms)
        present = [(_present(seen), arm) for seen, arm in rehearsals]
        # Each observable costs a screen some of its few trials, so it drops those that no rehearsal showed.
        observed = present if experiment.kind == "screen" and not experiment.looks_back else rehearsals
        setup = self._setup = Setup(
            experiment=experiment.name,
            question=experiment.question,
            arms=experiment.arms,
            observer=experiment.observer,
            observables=list({name: None for observation, _ in observed for name in observation}),
            controls=experiment.controls,
            remedy=experiment.remedies.get(self._target.engine) or experiment.remedies[""],
            prompt_tokens=experiment.prompt_tokens,
            notes=experiment.notes,
            copies=experiment.copies,
            shape=experiment.shape,
            levels=levels,
            rehearsals=present if levels == 2 else [],
            sent=experiment.sent,
            found_by=experiment.found_by,
        )
        self._record.add(setup)
        self._tally, alpha = Tally(setup, self._settings), self._record.run.alpha_of(setup.experiment)
        self._test: Test
        if levels > 2:
            self._test = LevelsTest(setup.observables, levels, alpha)
        else:
            self._test = SequentialTest(setup.observables, alpha)
            for rehearsal in setup.rehearsals:
                self._test.rehearse(*rehearsal)
        if self._is_full:
            self._progress.prepared(setup)
            self._forecast()

    async def _is_its_own_fault(self, error: RejectedError) -> bool:
        """Returns whether the experiment is optional and the server refuses only its shape of request."""
        is_required = self._experiment.is_offered or (self._is_full and not self._experiment.may_not_apply)
        if isinstance(error, RateLimitedError | UnavailableError) or is_required:
            return False
        try:
            await self._target.serves_every_key(next(iter(self._target.styles)))
        except RejectedError:
            return False
        return True

    async def run(self, first_look: bool = False) -> None:
        """Run trials. With `first_look`, pause once there is a leak or no sign of one; a later call resumes."""
        if not self._setup or self._experiment.name in self._record.stops:
            return
        until = now() + self._seconds_left
        reason = await self._run_trials(until, first_look)
        await self._finish_open_trials()
        self._seconds_left = until - now()
        if reason:
            self.stop(reason)

    async def play(self, arms: list[int]) -> list[tuple[Observation, int]]:
        """Play rounds with chosen arms, without recording them."""
        return [(self._experiment.observe(each.seen), each.act.secret) for each in await self._player.play([*arms])]

    def tellers(self) -> set[str]:
        return tellers(self._record.trials[self._experiment.name])

    def stop(self, reason: str, does_not_apply: bool = False) -> None:
        self._record.add(Stop(self._experiment.name, reason, does_not_apply))
        self._progress.stopped(self._experiment.name, reason)

    def _forecast(self) -> None:
        if self._warned or self._experiment.is_exact:
            return
        if warning := too_little_time(self._experiment.name, self._trial_seconds, self._settings):
            self._warned = True
            self._progress.warned(warning)

    async def _rehearse(self, deadline: float) -> list[tuple[Observation, int]]:
        """Play each arm a few times, to learn the observables, what a trial costs, and what a leak would look like."""
        rehearsals: list[tuple[Observation, int]] = []
        seconds = 0.0
        for arm in _REHEARSALS[: 2 if self._experiment.age or not self._is_full else None]:
            rehearse = partial(self._rehearse_arm, arm)
            try:
                # Only one round of each arm is needed.
                played, took = await (self._target.patiently(rehearse) if len(rehearsals) < 2 else rehearse())
            except Unserved:
                break
            rehearsals.append((self._experiment.observe(played.seen), arm))
            seconds += max(took, self._target.throttle.interval * played.plan.requests)
            if len(rehearsals) >= 2 and now() > deadline:
                break
        self._trial_seconds = seconds / len(rehearsals)
        count = len({name for observation, _ in rehearsals for name in observation})
        if count > _MOST_OBSERVABLES_A_PROBE * max(1, len(played.plan.probes)):
            raise RejectedError(f"the server's replies have too many headers to watch ({count} observables)")
        return rehearsals

    async def _rehearse_arm(self, arm: int) -> tuple[Played, float]:
        """Play and time one round. It must be served in full, to show that a trial can be and what it observes."""
        await self._target.throttle.wait()
        started = now()
        plan, act, seen = played = (await self._player.play([arm]))[0]
        require_served("victim", plan.arms[arm], act.outcomes)
        if plan.probes and not self._experiment.refusals:
            require_served(self._experiment.prober, plan.probes, seen)
        return played, now() - started

    async def _run_trials(self, until: float, first_look: bool) -> str | None:
        experiment, test, trials = self._experiment, self._test, self._record.trials[self._experiment.name]
        while self._begun < self._settings.max_trials:
            if len(trials) >= max(SCREEN_TRIALS, test.trials + _LOOK_EVERY):
                self._feed_the_test()
                if self._enough():
                    # The verdict counts every trial that has begun, so the decision to stop must count them too.
                    await self._finish_open_trials()
                    if reason := self._enough():
                        return reason
                is_quiet = not (self.found_a_leak or has_signs(test, trials))
                if first_look and (is_quiet or self.found_a_leak):
                    return None
                # Padding is skipped only while no leak shows, since a leak may need the victim's whole reply.
                experiment.skips_padding = is_quiet and self._is_full and experiment.padding_seconds > 0
            if now() > until:
                return "the time cap was reached"
            if self._target.throttle.free_at > until:
                return "the server's rate limit outlasts the time cap"
            count = min(self._player.batch, self._settings.max_trials - self._begun)
            self._begun += count
            batch = await self._player.play([None] * count)
            for played in batch:
                await self._record_trial(played)
            if batch and not await self._server_still_serves(batch[-1]):
                return "the server stopped serving"
        return "the trial cap was reached"

    def _enough(self) -> str | None:
        trials = self._record.trials[self._experiment.name]
        return enough(self._test, trials, self._tally, self._settings, self._is_full)

    async def _finish_open_trials(self) -> None:
        for played in await self._player.finish():
            await self._record_trial(played)
        self._feed_the_test()

    def _feed_the_test(self) -> None:
        """Add the new trials to the test as one block, which is several times quicker than one by one."""
        if new := self._record.trials[self._experiment.name][self._test.trials :]:
            self._test.extend([trial.observation for trial in new], [trial.secret for trial in new])
        self.found_a_leak = self._test.detected_at is not None
        self._progress.advanced(self._experiment.name, self._test)

    async def _server_still_serves(self, last: Played) -> bool:
        if self._record.trials[self._experiment.name][-1].served:
            self._failures = 0
        elif any(outcome.status == 429 for outcome in last.act.outcomes + last.seen):
            for role in ("victim", self._experiment.prober):
                await self._target.admits_again(role, self._experiment.route)
        else:
            self._failures += 1
            try:
                await self._target.serves_every_key(self._experiment.route)
            except RejectedError as error:
                # Any other answer shows that the server is up, and the next trials will show whether it serves.
                if isinstance(error, UnavailableError):
                    return False
        return self._failures < _MOST_FAILURES_IN_A_ROW

    async def _record_trial(self, played: Played) -> None:
        assert self._setup
        (plan, act, seen), experiment = played, self._experiment
        observed, index = experiment.observe(seen), len(self._record.trials[experiment.name])
        served = all(each.served for each in act.outcomes) and all(
            each.served or each.status in experiment.refusals for each in seen
        )
        checks = experiment.check(plan, act, seen) if served else {}
        trial = Trial(
            experiment=experiment.name,
            index=index,
            secret=act.secret,
            observation={name: value for name in self._setup.observables if (value := observed.get(name)) is not None},
            served=served,
            checks=checks,
            seconds=sum(outcome.seconds for outcome in seen) / len(seen),
            echoed=bool(plan.probes) and echoes(plan.arms[act.secret], plan.probes, (o.text for o in seen)),
        )
        try:
            if served and (index < _FIRST_CONTROLS or index % _CONTROL_EVERY == 0) and not self._settings.sham:
                with contextlib.suppress(Unserved):
                    checks |= await experiment.control_round()
        finally:
            self._record.add(trial)
            self._tally.add(trial)


def _present(observation: Observation) -> Observation:
    return {name: value for name, value in observation.items() if value is not None}
