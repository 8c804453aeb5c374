"""What every channel's experiment provides to the runner."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.observables import CoTenantView, Observation
from partywall.audit.trial.victim import Act

Checks = dict[str, bool]
Kind = Literal["full", "screen", "sizing"]
_REPLICAS_UNSEEN = (
    "A key noticed neither its own cache hits nor its own load, so nothing shows that the victim and the prober "
    "reached one replica. Each request had a copy for every replica that --max-replicas allows."
)


@dataclass(frozen=True)
class Plan:
    """One trial, fixed before its secret is drawn."""

    arms: tuple[list[TimedCall], ...]
    probes: list[TimedCall]

    @property
    def requests(self) -> int:
        """At most, whatever the secret."""
        return max(map(len, self.arms)) + len(self.probes)


class Experiment:
    channel: str
    question: str
    arms: tuple[str, str]
    controls: dict[str, Control]
    remedies: dict[str, str]
    """By engine, with "" for any other."""
    observer: ClassVar[str] = "co-tenant"
    """A watcher has no probes of its own: it observes the victim's stream."""
    kind: Kind = "full"
    shape = ""
    """What a screen tries, that its channel's full experiment does not."""
    found_by = ""
    """The screen whose leak it names."""
    age = 0.0
    """Seconds between the victim's requests and the probes. Other trials' victims act meanwhile."""
    refusals: ClassVar[tuple[int, ...]] = ()
    """Statuses that are its observations, and no failures."""
    looks_back: ClassVar[bool] = False
    """Its trials can be observed only after `look_back`, so they are run in batches."""
    is_urgent: ClassVar[bool] = False
    """The audit's own requests would spoil it, so it runs first."""
    is_exact: ClassVar[bool] = False
    """Its observations never vary on a server that does not leak."""
    may_not_apply: ClassVar[bool] = False
    """A server that refuses its requests can pass without it, and the report says so."""
    is_offered = False
    """The server has taken its requests before, so a refusal now is a failure."""
    arms_end_alike: ClassVar[bool] = False
    """Both arms leave the same replies being padded, so those cannot mask the next trial's secret."""
    skips_padding = False
    """The next trial may begin while the victim's reply is only being padded."""

    def __init__(self, survey: Survey, route: str, variant: str = "") -> None:
        self.survey, self.target, self.route, self.variant = survey, survey.target, route, variant
        self.probe_route = route
        self.prober = "prober"
        self.prompt_tokens = 0
        self.copies = 1
        """How many times one party sends each request, so that one reaches the other's replica."""
        self.sent: list[str] = []
        """The routes, models and features of its requests, if it is about their shape."""
        self.notes: list[str] = []
        self._view = CoTenantView()
        self._victim_seconds: deque[tuple[float, float]] = deque(maxlen=12)
        """To the end of its work, and to the end of its replies."""

    @classmethod
    def variants(cls, survey: Survey) -> list["Experiment"]:
        return [cls(survey, survey.target.route)]

    @property
    def is_default(self) -> bool:
        """Whether naming its channel is enough to run it."""
        return True

    @property
    def name(self) -> str:
        return f"{self.channel}/{self.variant}" if self.variant else self.channel

    async def prepare(self) -> None:
        """Size and time things. Nothing done here counts as evidence."""
        self.prompt_tokens = await self.survey.fitting_size(self.route)

    def plan(self) -> Plan:
        raise NotImplementedError

    async def look_back(self) -> None:
        pass

    def observe(self, seen: list[Transcript]) -> Observation:
        return self._view.observe(seen[-1])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        """Which controls held in this trial. Asked only if every call was served. By default, those of reuse."""
        self.note_victim(act.outcomes)
        return {"victim_first": self.victim_was_first(act, seen[0])}

    async def control_round(self) -> Checks:
        """Between trials, play one with a single key in both parts. Only the key differs from a real trial."""
        return {}

    async def settle_copies(self, by_reuse: int | None) -> int:
        """For an experiment on reuse. Where hits are hidden on purpose, load may still show the replicas."""
        if by_reuse or not self.target.settings.expect_no_reuse:
            return by_reuse or 1  # If no hit was seen, the control will say so.
        return await self.copies_by_either(self.prompt_tokens)

    async def copies_by_either(self, tokens: int) -> int:
        if self.target.settings.sham:
            return 1
        if copies := await self.survey.by_either(self.route, tokens):
            return copies
        # Noise or a limit may have hidden the replicas, and in turn one copy never meets the probe.
        self.notes.append(_REPLICAS_UNSEEN)
        return self.target.settings.max_replicas

    def note_victim(self, outcomes: list[Transcript]) -> None:
        if outcomes and all(outcome.served for outcome in outcomes):
            began = min(each.sent for each in outcomes)
            worked, ended = max(each.worked_until for each in outcomes), max(each.ended for each in outcomes)
            self._victim_seconds.append((worked - began, ended - began))

    @property
    def padding_seconds(self) -> float:
        """Of the victim's replies, as far as trials may overlap it."""
        padding = min((ended - worked for worked, ended in self._victim_seconds), default=0.0)
        return padding if self.arms_end_alike else 0.0

    def victim_was_first(self, act: Act, probe: Transcript) -> bool:
        return all((each.worked_until if self.skips_padding else each.ended) <= probe.sent for each in act.outcomes)

    def forget_victim(self) -> None:
        self._victim_seconds.clear()

    async def time_victim(self, arm: Callable[[], list[TimedCall]]) -> None:
        for _ in range(3):
            self.note_victim(await self.target.patiently(lambda: self.target.send("victim", arm())))

    def after_victim(self) -> float:
        """An offset by which the victim should have finished, judged from earlier trials alone."""
        margin = 0.005 + self.target.throttle.interval
        seconds = max(worked if self.skips_padding else ended for worked, ended in self._victim_seconds)
        return seconds * self.target.rng.uniform(1.1, 1.2) + margin


def overlap(first: Transcript, second: Transcript) -> bool:
    return first.sent < second.ended and second.sent < first.ended


VICTIM_FIRST = Control(
    "the victim had finished before the probe",
    "The server's latency varies too much. Audit when it is quieter.",
)
