"""A whole audit: find out what is there, check the surface, and run each experiment in turn."""

import contextlib
import difflib
import platform
import random
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import BinaryIO

from partywall import __version__
from partywall.audit.channels import CHANNELS, other_shapes
from partywall.audit.channels.surface import check_surface
from partywall.audit.record.trials import FORMAT, Record, Run
from partywall.audit.runner import Progress, Runner
from partywall.audit.settings import Identity, Settings
from partywall.audit.target.caller import Caller, Connect, connect
from partywall.audit.target.discovery import discover
from partywall.audit.target.endpoint import Target
from partywall.audit.target.identities import proxy_notes
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import Experiment
from partywall.audit.trial.victim import LocalVictim, Victim
from partywall.audit.trial.worker import Brief, spawn
from partywall.audit.verdict.forecast import too_few_trials
from partywall.errors import UserError
from partywall.wire.engine_names import SIMULATED
from partywall.wire.routes import MODEL_ROUTES

ROUTES = list(MODEL_ROUTES)
_LOAD_TOKENS = 16


class Audit:
    """`record` is whole at every moment, so an interrupted audit can still be judged."""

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
        """`simulated` labels an engine that a gateway hides. The rest put a seeded world in place of the real one."""
        self._simulated = simulated
        self._identities, self._settings, self._connect, self._victim = identities, settings, connect, victim
        callers = {role: self._caller(identity) for role, identity in identities.items()}
        self._target = Target(callers, settings, rng or random.SystemRandom())
        self._experiments, others = _choose_experiments(self._target)
        self._screens = [each for each in others if each.kind == "screen" and settings.screens and not settings.sham]
        self._sizings = [each for each in others if each.kind == "sizing" and settings.sizing and not settings.sham]
        self.record: Record | None = None

    async def run(self, progress: Progress, open_file: Callable[[], BinaryIO] | None = None) -> Record:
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
            runners = {
                each: Runner(each, watched if each.observer == "watcher" else victim, record, progress)
                for each in (*self._experiments, *self._screens, *self._sizings)
            }
            await self._run_all(runners, record)
        return record

    async def _run_all(self, runners: dict[Experiment, Runner], record: Record) -> None:
        for urgent in [each for each in runners if each.is_urgent]:
            await runners[urgent].prepare()
            await runners.pop(urgent).run()
        full = {each.name: runners.pop(each) for each in self._experiments if each in runners}
        # These are all prepared first, so that their whole cost is known before their first trial.
        for runner in full.values():
            await runner.prepare()
        if not any(each.name in record.setups for each in self._experiments):
            raise UserError(record.stops[self._experiments[0].name])
        for runner in full.values():
            await runner.run()
        leaking = {name for name, runner in full.items() if runner.found_a_leak}
        for each, runner in runners.items():
            if each.kind == "screen" and each.channel == "cache" and "cache" in leaking:
                runner.stop("the plain shape leaks already; close that, and audit again", does_not_apply=True)
            elif each.kind == "screen" or each.channel in leaking:
                await runner.prepare()
                await runner.run()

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
            screens=[each.name for each in self._screens],
            sizings=[each.name for each in self._sizings],
        )


def _choose_experiments(target: Target) -> tuple[list[Experiment], list[Experiment]]:
    """Those to run in full, and the screens and sizings of the channels that are named whole."""
    for route in (part for pair in target.settings.routes for part in pair.split(":", 1)):
        if route not in ROUTES:
            raise _unknown("route", route, ROUTES)
    chosen: dict[str, Experiment] = {}
    survey = Survey(target)
    others = other_shapes(survey)
    for name in target.settings.channels:
        channel = name.partition("/")[0]
        if channel not in CHANNELS:
            raise _unknown("channel", name, list(CHANNELS))
        variants = CHANNELS[channel].variants(survey)
        if name != channel:
            variants += [each for each in others if each.channel == channel and each.kind == "screen"]
        wanted = [each for each in variants if (each.is_default if name == channel else name == each.name)]
        if not wanted:
            raise _unknown("channel", name, [experiment.name for experiment in variants])
        chosen |= {experiment.name: experiment for experiment in wanted}
    if not chosen:
        raise UserError("name at least one channel")
    if target.settings.sham and any(experiment.observer == "watcher" for experiment in chosen.values()):
        raise UserError("--sham has no meaning for a watcher's channels, which have no prober")
    others = [each for each in others if each.channel in target.settings.channels and each.name not in chosen]
    return list(chosen.values()), others


def _unknown(what: str, name: str, known: list[str]) -> UserError:
    close = difflib.get_close_matches(name, known, 1)
    return UserError(
        f"unknown {what} {name!r}; " + (f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}")
    )
