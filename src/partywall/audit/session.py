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
from partywall.audit.channels import CHANNELS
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
        self._experiments = _choose_experiments(self._target)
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
            runners = [
                Runner(experiment, watched if experiment.observer == "watcher" else victim, record, progress)
                for experiment in self._experiments
            ]
            # All are prepared first, so that the whole run's cost is known before its first trial.
            for runner in runners:
                await runner.prepare()
            for runner in runners:
                await runner.run()
        if not record.setups:
            raise UserError(next(iter(record.stops.values())))
        return record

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
        )


def _choose_experiments(target: Target) -> list[Experiment]:
    for route in (part for pair in target.settings.routes for part in pair.split(":", 1)):
        if route not in ROUTES:
            raise _unknown("route", route, ROUTES)
    chosen: dict[str, Experiment] = {}
    survey = Survey(target)
    for name in target.settings.channels:
        channel = name.partition("/")[0]
        if channel not in CHANNELS:
            raise _unknown("channel", name, list(CHANNELS))
        variants = CHANNELS[channel].variants(survey)
        wanted = [each for each in variants if (each.is_default if name == channel else name == each.name)]
        if not wanted:
            raise _unknown("channel", name, [experiment.name for experiment in variants])
        chosen |= {experiment.name: experiment for experiment in wanted}
    if not chosen:
        raise UserError("name at least one channel")
    if target.settings.sham and any(experiment.observer == "watcher" for experiment in chosen.values()):
        raise UserError("--sham has no meaning for a watcher's channels, which have no prober")
    return list(chosen.values())


def _unknown(what: str, name: str, known: list[str]) -> UserError:
    close = difflib.get_close_matches(name, known, 1)
    return UserError(
        f"unknown {what} {name!r}; " + (f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}")
    )
