"""Screens for load that a short probe beside a long prompt does not show."""

from collections.abc import Sequence
from typing import ClassVar

from partywall.audit.channels.arrival import Arrival
from partywall.audit.channels.batching import Batching
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import SHORT_WORDS, Survey
from partywall.audit.trial.experiment import (
    VICTIM_FIRST,
    Checks,
    Experiment,
    Kind,
    Plan,
    generating_route,
    victim_was_first,
)
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act

_STREAMS, _PROBE_TOKENS = 4, 16
_REQUESTS_PER_BURST, _HOLDING_TOKENS = 4, 32
_SIZED_LEVELS, _LONGEST_PROMPT = 16, 8


class LoadScreen(Batching):
    kind: ClassVar[Kind] = "screen"

    async def prepare(self) -> None:
        await super().prepare()
        self.controls = Batching.controls

    async def control_round(self) -> Checks:
        return {}


class _Decoding(LoadScreen):
    question = "whether another tenant's concurrent replies are long or short"
    arms = ("short replies", "long replies")
    shape = "long replies, seen in the gaps and the greedy text of a fixed probe"

    async def prepare(self) -> None:
        self._prompt = self.target.text(SHORT_WORDS)
        await super().prepare()
        alone = [await self.target.must_serve("prober", self.probe(0)) for _ in range(2)]
        self._text = alone[-1].text
        await self.time_victim(lambda: self._replies(1))
        # By then the short replies are over, so that it is decoding that the probe meets.
        self._probe_at = min(self.after_victim(), alone[-1].seconds / 2)

    def probe(self, offset: float) -> TimedCall:
        return self.target.call(self.route, self._prompt, _PROBE_TOKENS, offset, **self.target.sampling(self.route, 0))

    def _replies(self, tokens: int) -> list[TimedCall]:
        count = _STREAMS * self.copies
        return [self.target.call(self.route, self.target.text(SHORT_WORDS), tokens) for _ in range(count)]

    def plan(self) -> Plan:
        return Plan((self._replies(1), self._replies(3 * _PROBE_TOKENS // 2)), [self.probe(self._probe_at)])

    def observe(self, seen: list[Transcript]) -> Observation:
        same = sum(ours == theirs for ours, theirs in zip(self._text, seen[-1].text, strict=False))
        return super().observe(seen) | {"text_agreement": same if seen[-1].served else None}


class _NextRequest(LoadScreen):
    shape = "a leak that shows late, in the prober's next request"

    async def prepare(self) -> None:
        await super().prepare()
        self.controls = {"victim_first": VICTIM_FIRST}
        await self.time_victim(lambda: [*(self.long_call(0) for _ in range(self.copies)), self.probe(0)])

    def plan(self) -> Plan:
        """Its time is fixed here, since a reply that shows the time of day would otherwise show the secret."""
        plan = super().plan()
        later = max(call.offset for call in (*plan.arms[1], *plan.probes)) + self.after_victim()
        return Plan(plan.arms, [*plan.probes, self.probe(later)])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        self.note_victim(act.outcomes if act.secret else [])
        return {"victim_first": victim_was_first(act, seen[-1])}


class _NextArrival(_NextRequest, Arrival):
    pass


class FullServer(LoadScreen):
    """It fills the server, so it belongs to `priority`."""

    channel = "priority"
    question = "whether another tenant holds one of the server's places"
    arms = ("victim idle", "victim active")
    shape = "a prober that takes all the server's other places"
    refusals = (429, 503)

    async def prepare(self) -> None:
        await super().prepare()
        self._lead = (await self.target.must_serve("victim", self._holding(0, 1))).seconds

    def _holding(self, offset: float, tokens: int) -> TimedCall:
        return self.target.call(self.route, self.target.text(SHORT_WORDS), tokens, offset)

    def plan(self) -> Plan:
        count = _REQUESTS_PER_BURST * self.target.settings.burst * self.copies
        active = [self._holding(0, 2 * _HOLDING_TOKENS) for _ in range(self.copies)]
        return Plan(([], active), [self._holding(self._lead, _HOLDING_TOKENS) for _ in range(count)])

    def observe(self, seen: list[Transcript]) -> Observation:
        served = [outcome for outcome in seen if outcome.served]
        first_end = min((outcome.ended for outcome in served), default=0.0)
        return {
            "places_served": len(served),
            "places_at_once": sum(each.sent + each.first_token_seconds <= first_end for each in served),
            "end": max((outcome.seconds for outcome in served), default=None),
        }


class _Lengths(LoadScreen):
    kind = "sizing"
    question = f"which of {_SIZED_LEVELS} lengths another tenant's concurrent prompt has"

    async def prepare(self) -> None:
        await super().prepare()
        most = int(0.6 * (self.target.context_tokens or 0))
        self.prompt_tokens = max(self.prompt_tokens, min(_LONGEST_PROMPT * self.prompt_tokens, most))

    def plan(self) -> Plan:
        sizes = (self.prompt_tokens * (level + 1) // _SIZED_LEVELS for level in range(_SIZED_LEVELS))
        arms = tuple(self._prompts([size] * self.copies) for size in sizes)
        return Plan(arms, self.probes(0.15 * self.long_seconds))

    def _prompts(self, sizes: Sequence[int]) -> list[TimedCall]:
        return [self.target.call(self.route, self.target.text(max(1, size))) for size in sizes]

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        return {}


def batching_shapes(survey: Survey) -> list[Experiment]:
    route = generating_route(survey.target)
    late = (kind(survey, route, "next-request") for kind in (_NextRequest, _NextArrival))
    return [_Decoding(survey, route, "decoding"), *late, _Lengths(survey, route, "levels")]
