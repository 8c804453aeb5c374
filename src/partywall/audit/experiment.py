"""What every channel's experiment provides to the runner."""

from collections import deque
from dataclasses import dataclass
from typing import ClassVar

from partywall.audit.caller import Call, Outcome
from partywall.audit.canary import fitting_size
from partywall.audit.observables import CoTenantView, Observation
from partywall.audit.record import Control
from partywall.audit.target import Target
from partywall.audit.victim import Act

Checks = dict[str, bool]
SHORT_WORDS = 8


@dataclass(frozen=True)
class Plan:
    """One trial, fixed before its secret is drawn."""

    arms: tuple[list[Call], list[Call]]
    probes: list[Call]
    prefixes: tuple[str, str] = ("", "")
    """By arm, the text whose reuse a control looks for."""


class Experiment:
    channel: ClassVar[str]
    question: ClassVar[str]
    arms: ClassVar[tuple[str, str]]
    controls: ClassVar[dict[str, Control]]
    remedies: ClassVar[dict[str, str]]
    """By engine, with "" for any other."""
    observer: ClassVar[str] = "co-tenant"
    """A watcher has no probes of its own: it observes the victim's stream."""

    def __init__(self, target: Target, route: str, variant: str = "") -> None:
        self.target, self.route, self.variant = target, route, variant
        self.probe_route = route
        self.prober = "prober"
        self.prompt_tokens = 0
        self.notes: list[str] = []
        self._view = CoTenantView()
        self._victim_seconds: deque[float] = deque(maxlen=12)

    @classmethod
    def variants(cls, target: Target) -> list["Experiment"]:
        return [cls(target, generating_route(target))]

    @property
    def name(self) -> str:
        return f"{self.channel}/{self.variant}" if self.variant else self.channel

    async def prepare(self) -> None:
        """Size and time things. Nothing done here counts as evidence."""
        self.prompt_tokens = await fitting_size(self.target, self.route)

    def plan(self) -> Plan:
        raise NotImplementedError

    def observe(self, seen: list[Outcome]) -> Observation:
        return self._view.observe(seen[-1])

    async def check(self, plan: Plan, act: Act, seen: list[Outcome], index: int) -> Checks:
        """Which controls held in this trial. Runs after the probes, and only if every call was served."""
        raise NotImplementedError

    def note_victim(self, outcomes: list[Outcome]) -> None:
        if outcomes and all(outcome.served for outcome in outcomes):
            self._victim_seconds.append(max(o.ended for o in outcomes) - min(o.sent for o in outcomes))

    def after_victim(self) -> float:
        """An offset by which the victim should have finished, judged from earlier trials alone."""
        return max(self._victim_seconds) * self.target.rng.uniform(1.1, 1.2) + 0.005


def generating_route(target: Target) -> str:
    routes = (route.partition(":")[0] for route in target.settings.routes)
    return next((route for route in routes if route != "embeddings"), "chat")


def overlap(first: Outcome, second: Outcome) -> bool:
    return first.sent < second.ended and second.sent < first.ended


VICTIM_FIRST = Control(
    "the victim had finished before the probe",
    "The server's latency varies too much. Audit when it is quieter.",
)


def victim_was_first(act: Act, probe: Outcome) -> bool:
    return all(outcome.ended <= probe.sent for outcome in act.outcomes)
