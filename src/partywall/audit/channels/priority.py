"""Can a co-tenant tell the priority of another tenant's requests? This fills the server's queue."""

import asyncio

from partywall.audit.channels.batching import Batching
from partywall.audit.channels.contention import MASKING, Contention
from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import SHORT_WORDS
from partywall.audit.trial.experiment import Checks, Experiment, Plan, overlap
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act

_LEVEL = 10
_EFFECT_ROUNDS = 3
_REQUESTS_PER_BURST, _HOLDING_TOKENS = 4, 32


class Priority(Contention):
    channel = "priority"
    question = "the priority of another tenant's queued requests"
    # vLLM runs lower numbers first and SGLang higher; the probe has the default, between the two.
    arms = (f"priority {_LEVEL}", f"priority {-_LEVEL}")
    controls = {"queueing": Control("requests were queueing", "Raise --burst above the engine's batch size.")}
    remedies = {"": f"Keep tenants from setting `priority`, as `partywall serve` does. For the queue itself: {MASKING}"}

    async def prepare(self) -> None:
        await super().prepare()
        self.prompt_tokens = SHORT_WORDS
        self._solo = min([(await self.target.must_serve("victim", self._call(0, _LEVEL))).seconds for _ in range(3)])
        if not await self._field_has_effect():
            self.notes.append("The `priority` field made no difference to the victim's own queue.")

    def _call(self, offset: float, level: int | None) -> TimedCall:
        fields = {} if level is None else {"priority": level}
        tokens = self.target.settings.output_tokens
        return self.target.call(self.route, self.target.text(SHORT_WORDS), tokens, offset, **fields)

    def _burst(self, level: int) -> list[TimedCall]:
        return [self._call(0, level) for _ in range(self.target.settings.burst * self.copies)]

    async def _field_has_effect(self) -> bool:
        overtaken = {_LEVEL: 0, -_LEVEL: 0}
        for level in [_LEVEL, -_LEVEL] * _EFFECT_ROUNDS:
            queue = asyncio.gather(*map(self.target.callers["victim"].call, self._burst(level)))
            await asyncio.sleep(self._solo / 2)
            late = await self.target.callers["victim"].call(self._call(0, -level))
            overtaken[level] += sum(late.ended < outcome.ended for outcome in await queue)
        return abs(overtaken[_LEVEL] - overtaken[-_LEVEL]) >= _EFFECT_ROUNDS

    def plan(self) -> Plan:
        probe = self._call(self.target.rng.uniform(0.3, 0.8) * self._solo, None)
        return Plan((self._burst(_LEVEL), self._burst(-_LEVEL)), [probe])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        last_start = max(outcome.sent + outcome.first_token_seconds for outcome in act.outcomes)
        return {"queueing": last_start > max(seen[0].sent, min(outcome.ended for outcome in act.outcomes))}


class FullServer(Experiment):
    """This screen fills the server, so it belongs to `priority`."""

    channel, kind = "priority", "screen"
    question = "whether another tenant holds one of the server's places"
    arms = ("victim idle", "victim active")
    shape = "a prober that takes all the server's other places"
    controls, remedies = Batching.controls, Batching.remedies
    refusals = (429, 503)

    async def prepare(self) -> None:
        self.copies = await self.copies_by_either(await self.survey.loading_size(self.route))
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

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        return {"together": any(overlap(outcome, seen[0]) for outcome in act.outcomes)} if act.secret else {}
