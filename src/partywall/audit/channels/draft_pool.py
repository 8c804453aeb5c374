"""Can a co-tenant tell from its own decoding that the victim generated the same text?"""

from itertools import takewhile

from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.canary import fitting_size
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Experiment, Plan
from partywall.audit.trial.observables import Observation, decoding
from partywall.audit.trial.victim import Act
from partywall.wire.shape import Json

_PROMPT_WORDS = 12
_OUTPUT_TOKENS = 96
# llama.cpp's shared pool matches 24 tokens, and drafts only if it can go on for 48.
_SHARED_TOKENS = 73
# This sampling is repeatable and avoids loops, since a reply that loops drafts from itself, whatever the victim did.
_SAMPLING: Json = {"temperature": 0, "frequency_penalty": 2, "presence_penalty": 2}
_MET = Control(
    "a repeated prompt, sent where the probe is and with one key, hit the cache",
    "The probe may reach another replica than the victim. Raise --max-replicas.",
)


class DraftPool(Experiment):
    channel = "draft-pool"
    question = "whether the engine generated a given text for another tenant lately"
    arms = ("victim generated other text", "victim generated this text")
    controls = {
        "same_text": Control(
            f"the prober generated the victim's text too, for {_SHARED_TOKENS} tokens or more",
            "The engine does not repeat itself at temperature 0, or stops early, so this cannot be measured.",
        ),
        "victim_first": VICTIM_FIRST,
    }
    remedies = {
        "llama.cpp": "Use `--spec-type ngram-simple`, not `ngram-mod` or `--spec-default`: those share one table.",
        "vllm": "Set `suffix_decoding_max_cached_requests` to 0, or use the `ngram` method.",
        "sglang": "NGRAM keeps one corpus for all requests. Use a draft model, or no speculation.",
        "": "Turn off any pool of drafts that requests share. Padding does not help.",
    }

    @classmethod
    def variants(cls, survey: Survey) -> list[Experiment]:
        return [cls(survey, "completions")]

    async def prepare(self) -> None:
        # Private drafts leave no trace even for their own key, so the replicas are counted by the prefix cache.
        self._canary_tokens = await fitting_size(self.target, self.route)
        self.copies = await self.copies_by_either(self._canary_tokens)
        if await self.survey.by_reuse("prober", self.route, self.route, self._canary_tokens):
            self.controls = self.controls | {"met": _MET}
        self.prompt_tokens = _PROMPT_WORDS
        await self.time_victim(lambda: self.target.repeated(self._generation(), self.copies))

    def _generation(self) -> TimedCall:
        return self.target.call(self.route, self.target.text(_PROMPT_WORDS), _OUTPUT_TOKENS, stream=True, **_SAMPLING)

    def plan(self) -> Plan:
        decoy, canary = self._generation(), self._generation()
        arms = self.target.repeated(decoy, self.copies), self.target.repeated(canary, self.copies)
        return Plan(arms, [TimedCall(self.route, canary.body, self.after_victim())])

    def observe(self, seen: list[Transcript]) -> Observation:
        return decoding(seen[0])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        probe, checks = seen[0], super().check(plan, act, seen)
        if act.secret:
            common = max(_common_length(probe.text, other.text) for other in act.outcomes)
            shared = common / max(1, len(probe.text))
            checks["same_text"] = shared * probe.figures.get("output_tokens", len(probe.token_times)) >= _SHARED_TOKENS
        return checks

    async def control_round(self) -> Checks:
        if "met" not in self.controls:
            return {}
        route, tokens = self.route, self._canary_tokens
        return {"met": await self.survey.repeat_hits("prober", route, route, tokens, self.copies)}


def _common_length(one: str, other: str) -> int:
    return sum(takewhile(bool, (ours == theirs for ours, theirs in zip(one, other, strict=False))))
