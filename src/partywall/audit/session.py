"""A whole audit: find out what is there, check the surface, and run each experiment in turn."""

import asyncio
import contextlib
import platform
import random
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import BinaryIO

from partywall import __version__
from partywall.audit.channels import CHANNELS, SHAPED, for_a_shape, screens_and_sizings
from partywall.audit.channels.surface import check_surface
from partywall.audit.record.trials import FORMAT, UNPLANNED, Record, Run, Stop
from partywall.audit.runner import Progress, Runner
from partywall.audit.search import Search
from partywall.audit.settings import Identity, Settings
from partywall.audit.shapes.shape import SWITCHES
from partywall.audit.target.caller import Caller, Connect, connect
from partywall.audit.target.discovery import discover
from partywall.audit.target.endpoint import RejectedError, Target
from partywall.audit.target.identities import proxy_notes
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import Experiment
from partywall.audit.trial.victim import LocalVictim, Victim
from partywall.audit.trial.worker import Brief, spawn
from partywall.audit.verdict.forecast import out_of_time, too_few_trials
from partywall.errors import UserError, did_you_mean
from partywall.net.clock import now
from partywall.wire.engine_names import SIMULATED
from partywall.wire.routes import MODEL_ROUTES

ROUTES = list(MODEL_ROUTES)
_LOAD_TOKENS = 16


class Audit:
    """An audit's `record` is consistent at every moment, so an interrupted audit can still be judged."""

    def __init__(
        self,
        identities: dict[str, Identity],
        settings: Settings,
        *,
        simulated: bool = False,
        connect: Connect = connect,
        rng: random.Random | None = None,
        victim: Victim | None = None,
    ) -> None:
        """`simulated` marks a simulated engine behind a gateway. `connect`, `rng` and `victim` let tests seed a run."""
        self._simulated = simulated
        self._identities, self._settings, self._connect, self._victim = identities, settings, connect, victim
        callers = {role: self._caller(identity) for role, identity in identities.items()}
        self._target = Target(callers, settings, rng or random.SystemRandom())
        self._survey = Survey(self._target)
        self._experiments, others = _choose_experiments(self._survey)
        has_shapes = {"cache", "batching", "arrival"}.intersection(settings.channels)
        self._searches = bool(has_shapes and settings.screens and not settings.sham)
        self._began, self._pass_seconds = 0.0, 0.0
        self._screens = [each for each in others if each.kind == "screen" and settings.screens and not settings.sham]
        self._sizings = [each for each in others if each.kind == "sizing" and settings.sizing and not settings.sham]
        self.record: Record | None = None

    async def run(self, progress: Progress, open_file: Callable[[], BinaryIO] | None = None) -> Record:
        self._began = now()
        try:
            async with asyncio.timeout(self._settings.total_seconds):
                return await self._run(progress, open_file)
        except TimeoutError:
            reason = out_of_time(self._pass_seconds)
            if not (record := self.record):
                raise UserError(reason) from None
        for name in dict.fromkeys((*record.run.experiments, *record.run.screens, *record.setups)):
            if name not in record.stops:
                record.add(Stop(name, reason))
        return record

    async def _run(self, progress: Progress, open_file: Callable[[], BinaryIO] | None) -> Record:
        target, settings = self._target, self._settings
        if warning := too_few_trials(settings):
            progress.warned(warning)
        await discover(target, self._experiments[0].route)
        self.record = record = Record(self._describe())
        if open_file:
            record.write_to(open_file())
        progress.planned(record)
        if settings.surface and not settings.sham:
            prober = self._identities["prober"]
            record.add(await check_surface(target, self._caller(Identity(prober.url, ca_file=prober.ca_file))))
        async with contextlib.AsyncExitStack() as helpers:
            brief = Brief(target.callers["victim"].identity, settings.timeout, sham=settings.sham)
            victim = self._victim or await helpers.enter_async_context(spawn(brief))
            if settings.load:
                await target.try_route("chat")
                template = target.call("chat", "", _LOAD_TOKENS)
                brief = Brief(target.callers["prober"].identity, settings.timeout, load=settings.load, call=template)
                await helpers.enter_async_context(spawn(brief))
            # A watched stream has no prober to disturb, and is timed best at normal priority.
            watched = self._victim or LocalVictim(target.callers["victim"], lambda: secrets.randbits(1))

            def runner_for(experiment: Experiment) -> Runner:
                return Runner(experiment, watched if experiment.observer == "watcher" else victim, record, progress)

            await self._run_all(runner_for, record, progress)
        return record

    async def _run_all(self, runner_for: Callable[[Experiment], Runner], record: Record, progress: Progress) -> None:
        """Run the trials that find leaks first, then those that rule leaks out, and last those that only size one."""
        for each in (*self._experiments, *self._screens):
            if each.is_urgent:
                await _whole(runner_for(each))
        full = {each.name: runner_for(each) for each in self._experiments if not each.is_urgent}
        for runner in full.values():
            await runner.prepare()
            await runner.run(first_look=True)
        if not any(each.name in record.setups for each in self._experiments):
            raise UserError(record.stops[self._experiments[0].name])
        search = Search(self._survey, record, runner_for)
        try:
            if self._searches:
                await search.plan({name for name, runner in full.items() if runner.found_a_leak})
        except RejectedError as error:
            record.add(Stop(UNPLANNED, str(error)))
        if not any(runner.found_a_leak for runner in full.values()):
            ahead = search.seconds + sum(runner.seconds_to_a_pass for runner in full.values())
            self._pass_seconds = now() - self._began + ahead
            progress.foreseen(self._pass_seconds)
        await search.run()
        for each in self._screens:
            if not each.is_urgent:
                await _whole(runner_for(each))
        for runner in sorted(full.values(), key=lambda runner: runner.found_a_leak):
            await runner.run()
        for each in self._sizings:
            if each.channel in full and full[each.channel].found_a_leak:
                await _whole(runner_for(each))

    def _caller(self, identity: Identity) -> Caller:
        return Caller(identity, self._connect(identity), self._settings.timeout)

    def _describe(self) -> Run:
        victim, prober = self._identities["victim"], self._identities["prober"]
        notes = proxy_notes(victim.url)
        if victim.url != prober.url:
            notes.append(f"The prober used {prober.url}.")
        if self._settings.sham:
            notes.append("Sham run: the victim talked to a local sink. This says nothing about the server.")
        return Run(
            format=FORMAT,
            partywall=__version__,
            python=platform.python_version(),
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            target=victim.url,
            settings=self._settings,
            experiments=[experiment.name for experiment in self._experiments],
            model=self._target.model,
            engine=SIMULATED if self._simulated else self._target.engine,
            engine_version=self._target.engine_version,
            notes=notes,
            same_credentials=victim == prober,
            screens=[each.name for each in self._screens] + [UNPLANNED] * self._searches,
            sizings=[each.name for each in self._sizings],
        )


async def _whole(runner: Runner) -> None:
    await runner.prepare()
    await runner.run()


def _choose_experiments(survey: Survey) -> tuple[list[Experiment], list[Experiment]]:
    """Returns the full experiments, and the screens and sizings of the channels that are named without a variant."""
    target = survey.target
    for route in (part for pair in target.settings.routes for part in pair.split(":", 1)):
        if route not in ROUTES:
            raise _unknown("route", route, ROUTES)
    chosen: dict[str, Experiment] = {}
    others = screens_and_sizings(survey)
    for name in target.settings.channels:
        channel = name.partition("/")[0]
        if channel not in CHANNELS:
            raise _unknown("channel", name, list(CHANNELS))
        variants = CHANNELS[channel].variants(survey)
        if name != channel:
            variants += [each for each in others if each.channel == channel and each.kind == "screen"]
        wanted = [each for each in variants if (each.is_default if name == channel else name == each.name)]
        if not (wanted := wanted or [*filter(None, [for_a_shape(survey, name)])]):
            shapes = [f"{channel}/{switch}" for switch in SWITCHES] * (channel in SHAPED)
            raise _unknown("channel", name, [experiment.name for experiment in variants], shapes)
        chosen |= {experiment.name: experiment for experiment in wanted}
    if not chosen:
        raise UserError("name at least one channel")
    if target.settings.sham and any(experiment.observer == "watcher" for experiment in chosen.values()):
        raise UserError("--sham has no meaning for a watcher's channels, which have no prober")
    others = [each for each in others if each.channel in target.settings.channels and each.name not in chosen]
    return list(chosen.values()), others


def _unknown(what: str, name: str, known: list[str], rarer: list[str] | None = None) -> UserError:
    hint = did_you_mean(name, known + (rarer or [])) or f"; choose from {', '.join(known)}"
    return UserError(f"unknown {what} {name!r}{hint}")
