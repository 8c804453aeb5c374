"""Can a co-tenant tell that the victim sent a given request, of any shape?"""

from typing import Self

from partywall.audit.channels.shaped import Shaped
from partywall.audit.record.trials import OWN_REUSE, Control
from partywall.audit.shapes.features import FEATURES
from partywall.audit.shapes.offer import Offer
from partywall.audit.shapes.shape import AGE_SECONDS, BRIEF_WORDS, REPEATS, Shape, holders, in_order, request_for
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.canary import looks_cached
from partywall.audit.target.replicas import SHORT_WORDS, Survey
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Experiment, Plan, overlap
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act

_ANY_CACHE = "A cache or a tier of one is shared for this shape of request. Key it by tenant, or turn it off."
_ROUTER = "A router may send a prompt to the replica that has seen it, whoever asks. Route by tenant, or in turn."
_TOGETHER = Control("the victim's request and the probe were in flight together", "Raise --output-tokens.")
_OWN_HIT = Control(
    "the probe was quicker than a new request when sent with the victim's own key",
    "If the server keeps no such cache, as llama.cpp keeps no grammars, or hides it, pass --expect-no-reuse.",
)
_BUSY_REPLIES, _FEW = 4, 2


class Reuse(Shaped):
    question = "whether another tenant sent a given request lately"
    arms = ("victim sent a decoy", "victim sent this request")
    remedies = {"": _ANY_CACHE}

    @classmethod
    def of_one(cls, survey: Survey, channel: str, shape: Shape, offer: Offer | None = None) -> Self:
        held = [FEATURES[name] for name in in_order(holders(shape))]
        is_grammar = bool(held) and all(feature.holds == "grammar" for feature in held)
        experiment = super().of_one(survey, "grammar" if is_grammar and offer else channel, shape, offer)
        fix = next(filter(None, (feature.fix for feature in held)), _ROUTER if "busy" in shape else _ANY_CACHE)
        experiment.remedies = {"": fix}
        if held and held[0].holds != "prompt":
            experiment.question = f"whether another tenant used {held[0].meaning} that it can guess"
        return experiment

    def seconds_for_a_trial(self, offer: Offer) -> float:
        return max(offer.seconds_alone, offer.seconds * len(self.shapes)) * (1 + ("long" in self.shapes[0]))

    async def prepare(self) -> None:
        await self.fit_shapes()
        self._conditions = self.shapes[0]
        self.age = AGE_SECONDS * ("aged" in self._conditions)
        self.controls = {"together": _TOGETHER} if "during" in self._conditions else {"victim_first": VICTIM_FIRST}
        route, self._gap = self.target.route, 0.0
        self.prompt_tokens, copies = await self.survey.hitting_size("victim", route, route)
        offer, tokens = self._offer, self.prompt_tokens
        self._too_large = {shape for shape in self.shapes if offer and not await offer.takes(shape, tokens * 9 // 8)}
        if self.kind == "full":
            self.controls |= {OWN_REUSE: _OWN_HIT}
            copies = await self._copies_for_an_own_hit()
        self.copies = await self.settle_copies(copies)
        await self.time_victim(lambda: self._plants(self._fresh(), self._fresh()))
        if "repeated" in self._conditions and not (self._offer and self._offer.at_once > 1):
            self._gap = self.after_victim()
        if "repeated" in self._conditions:
            self.forget_victim()
            await self.time_victim(lambda: self._plants(self._fresh(), self._fresh(), REPEATS))
        self._first_token = (await self.target.must_serve("prober", self._own_request(0, 1))).first_token_seconds

    async def _copies_for_an_own_hit(self) -> int | None:
        async def hits(copies: int) -> bool:
            self.copies, canary, question = copies, self._fresh(), self._fresh()
            await self.target.send("victim", self._plants(canary, question))
            return await self._is_quicker(canary, question)

        if self.target.settings.sham or (copies := await self.survey.fewest_copies(hits)):
            return None if self.target.settings.sham else copies
        if self.channel != "grammar" or "long" in self.shapes[0]:
            return None
        self.shapes = [self.shapes[0] | {"long"}]
        return await self._copies_for_an_own_hit()

    async def _is_quicker(self, canary: str, question: str) -> bool:
        calls = (self._request(self.shapes[0], each, question, is_probe=True) for each in (canary, self._fresh()))
        repeat, fresh = [(await self.target.send("victim", [call]))[0] for call in calls]
        return looks_cached(repeat, fresh, self.prompt_tokens)

    def _fresh(self) -> str:
        return self.target.text(SHORT_WORDS)

    def _request(self, shape: Shape, canary: str, question: str, at: float = 0.0, is_probe: bool = False) -> TimedCall:
        own = f"{canary} {self.shapes.index(shape)}"
        # In a large group, only the streamed shapes with few features are sized to show a prefix cache.
        is_sized = len(self.shapes) <= _FEW or (len(shape) <= _FEW + 1 and "plain" not in shape)
        words = (
            self.prompt_tokens if is_sized and shape not in self._too_large else min(self.prompt_tokens, BRIEF_WORDS)
        )
        return request_for(shape, self.target, own, words, question, at, is_probe=is_probe)

    def _plants(self, canary: str, question: str, times: int = 1) -> list[TimedCall]:
        calls = [self._request(shape, canary, question, n * self._gap) for n in range(times) for shape in self.shapes]
        return [copy for call in calls for copy in self.target.repeated(call, self.copies)]

    def _own_request(self, offset: float, tokens: int) -> TimedCall:
        return self.target.call(self.target.route, self._fresh(), tokens, offset)

    def plan(self) -> Plan:
        decoy, canary, question = self._fresh(), self._fresh(), self._fresh()
        times, own = REPEATS if "repeated" in self._conditions else 1, []
        at = 0.0 if self.age else self.after_victim()
        if "during" in self._conditions:
            at *= self.target.rng.uniform(0.05, 0.25)
        if "busy" in self._conditions:
            own = [self._own_request(at, _BUSY_REPLIES * self.target.settings.output_tokens)]
            at += self._first_token
        probes = [self._request(shape, canary, question, at, is_probe=True) for shape in self.shapes]
        return Plan((self._plants(decoy, question, times), self._plants(canary, question, times)), probes + own)

    def observe(self, seen: list[Transcript]) -> Observation:
        own = self._view.observe(seen[-1]) if "busy" in self._conditions else {}
        return self.observe_shapes(seen, 1) | {f"{name} #0": value for name, value in own.items()}

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        checks = super().check(plan, act, seen)
        is_together = any(overlap(outcome, seen[0]) for outcome in act.outcomes)
        return checks if "victim_first" in self.controls else {"together": is_together}

    async def control_round(self) -> Checks:
        if OWN_REUSE not in self.controls or self.target.settings.expect_no_reuse:
            return {}
        canary, question = self._fresh(), self._fresh()
        await self.target.send("victim", self._plants(canary, question))
        return {OWN_REUSE: await self._is_quicker(canary, question)}


class Grammar(Experiment):
    """Engines compile each schema and each tool into a grammar, and keep the result."""

    channel = "grammar"

    @classmethod
    def variants(cls, survey: Survey) -> list[Experiment]:
        schema, tools = (Reuse.of_one(survey, cls.channel, Shape([name])) for name in ("schema", "forced-tool"))
        tools.variant = "tools"
        return [schema, tools]
