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
    """A plan holds all of a trial's requests, and is fixed before the secret is drawn."""

    arms: tuple[list[TimedCall], ...]
    probes: list[TimedCall]

    @property
    def requests(self) -> int:
        """Returns the most requests that the trial can send, whatever its secret."""
        return max(map(len, self.arms)) + len(self.probes)


class Experiment:
    channel: str
    question: str
    arms: tuple[str, str]
    controls: dict[str, Control]
    remedies: dict[str, str]
    """Remedies are keyed by engine, and the key "" stands for any other engine."""
    observer: ClassVar[str] = "co-tenant"
    """A watcher has no probes of its own: it observes the victim's stream."""
    kind: Kind = "full"
    shape = ""
    """For a screen, this describes what it tries that its channel's full experiment does not."""
    found_by = ""
    """If the experiment confirms the shape behind a screen's leak, this is that screen's name."""
    age = 0.0
    """The probes follow the victim's requests by this many seconds. Other trials' victims act meanwhile."""
    refusals: ClassVar[tuple[int, ...]] = ()
    """These HTTP statuses count as observations, not as failures."""
    looks_back: ClassVar[bool] = False
    """If set, trials can be observed only after `look_back`, so they run in batches."""
    is_urgent: ClassVar[bool] = False
    """An urgent experiment runs first, because the audit's other requests would spoil it."""
    is_exact: ClassVar[bool] = False
    """An exact experiment's observations never vary on a server that does not leak."""
    may_not_apply: ClassVar[bool] = False
    """If set, a server that refuses the experiment's requests can pass without it, and the report says so."""
    is_offered = False
    """If set, the server has accepted such requests before, so a refusal now is a failure."""
    arms_end_alike: ClassVar[bool] = False
    """If set, both arms leave the same replies being padded, so those cannot mask the next trial's secret."""
    skips_padding = False
    """If set, the next trial may begin while the victim's reply is only being padded."""

    def __init__(self, survey: Survey, route: str, variant: str = "") -> None:
        self.survey, self.target, self.route, self.variant = survey, survey.target, route, variant
        self.probe_route = route
        self.prober = "prober"
        self.prompt_tokens = 0
        self.copies = 1
        """One party sends this many copies of each request, so that one of them reaches the other's replica."""
        self.sent: list[str] = []
        """An experiment on shapes lists here the routes, models and features of its requests."""
        self.notes: list[str] = []
        self._view = CoTenantView()
        self._victim_seconds: deque[tuple[float, float]] = deque(maxlen=12)
        """Each pair is the victim's seconds until its work ended, and until its replies ended, padding included."""

    @classmethod
    def variants(cls, survey: Survey) -> list["Experiment"]:
        return [cls(survey, survey.target.route)]

    @property
    def is_default(self) -> bool:
        """Returns whether naming the channel alone is enough to run this variant."""
        return True

    @property
    def name(self) -> str:
        return f"{self.channel}/{self.variant}" if self.variant else self.channel

    async def prepare(self) -> None:
        """Choose the sizes and timings of the requests. Nothing done here counts as evidence."""
        self.prompt_tokens = await self.survey.fitting_size(self.route)

    def plan(self) -> Plan:
        raise NotImplementedError

    async def look_back(self) -> None:
        pass

    def observe(self, seen: list[Transcript]) -> Observation:
        return self._view.observe(seen[-1])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        """Returns which controls held in a trial whose calls were all served. By default it checks `victim_first`."""
        self.note_victim(act.outcomes)
        return {"victim_first": self.victim_was_first(act, seen[0])}

    async def control_round(self) -> Checks:
        """Between trials, play one with a single key in both parts. Only the key differs from a real trial."""
        return {}

    async def settle_copies(self, by_reuse: int | None) -> int:
        """Choose `copies` for a cache experiment. Where hits are hidden on purpose, load may still show replicas."""
        if by_reuse or not self.target.settings.expect_no_reuse:
            return by_reuse or 1  # If no hit was seen, the control will say so.
        return await self.copies_by_either(self.prompt_tokens)

    async def copies_by_either(self, tokens: int) -> int:
        if self.target.settings.sham:
            return 1
        if copies := await self.survey.by_either(self.route, tokens):
            return copies
        # Noise or a limit may have hidden the replicas, and under round robin a single copy never meets the probe.
        self.notes.append(_REPLICAS_UNSEEN)
        return self.target.settings.max_replicas

    def note_victim(self, outcomes: list[Transcript]) -> None:
        if outcomes and all(outcome.served for outcome in outcomes):
            began = min(each.sent for each in outcomes)
            worked, ended = max(each.worked_until for each in outcomes), max(each.ended for each in outcomes)
            self._victim_seconds.append((worked - began, ended - began))

    @property
    def padding_seconds(self) -> float:
        """Returns the seconds of padding in the victim's replies that the next trial may overlap."""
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
        """Returns an offset by which the victim should have finished, judged from earlier trials alone."""
        margin = 0.005 + self.target.throttle.interval
        seconds = max(worked if self.skips_padding else ended for worked, ended in self._victim_seconds)
        return seconds * self.target.rng.uniform(1.1, 1.2) + margin


def overlap(first: Transcript, second: Transcript) -> bool:
    return first.sent < second.ended and second.sent < first.ended


VICTIM_FIRST = Control(
    "the victim had finished before the probe",
    "The server's latency varies too much. Audit when it is quieter.",
)
