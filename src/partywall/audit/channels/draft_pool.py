"""Can a co-tenant tell from its own decoding that the victim generated the same text?"""

from itertools import takewhile

from partywall.audit.caller import Call, Outcome
from partywall.audit.experiment import VICTIM_FIRST, Checks, Experiment, Plan, victim_was_first
from partywall.audit.observables import Observation, decoding
from partywall.audit.record import Control
from partywall.audit.target import Target
from partywall.audit.victim import Act
from partywall.wire.shape import Json

_PROMPT_WORDS = 12
_OUTPUT_TOKENS = 96
# llama.cpp's shared pool matches 24 tokens, and drafts only if it can go on for 48.
_SHARED_TOKENS = 73
# Repeatable, and kept out of loops: a reply that loops drafts from itself, whatever the victim did.
_SAMPLING: Json = {"temperature": 0, "frequency_penalty": 2, "presence_penalty": 2}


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
    def variants(cls, target: Target) -> list[Experiment]:
        return [cls(target, "completions")]

    async def prepare(self) -> None:
        self.prompt_tokens = _PROMPT_WORDS
        for _ in range(3):
            self.note_victim([await self.target.must_serve("victim", self._generation())])

    def _generation(self) -> Call:
        return self.target.call(self.route, self.target.text(_PROMPT_WORDS), _OUTPUT_TOKENS, stream=True, **_SAMPLING)

    def plan(self) -> Plan:
        decoy, canary = self._generation(), self._generation()
        return Plan(([decoy], [canary]), [Call(self.route, canary.body, self.after_victim())])

    def observe(self, seen: list[Outcome]) -> Observation:
        return decoding(seen[0])

    async def check(self, plan: Plan, act: Act, seen: list[Outcome], index: int) -> Checks:
        self.note_victim(act.outcomes)
        probe = seen[0]
        checks = {"victim_first": victim_was_first(act, probe)}
        if act.secret:
            matches = (ours == theirs for ours, theirs in zip(probe.text, act.outcomes[0].text, strict=False))
            shared = sum(takewhile(bool, matches)) / max(1, len(probe.text))
            checks["same_text"] = shared * probe.figures.get("output_tokens", len(probe.token_times)) >= _SHARED_TOKENS
        return checks
