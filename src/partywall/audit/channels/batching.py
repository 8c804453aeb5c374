"""Can a co-tenant tell the size of a request that runs beside its own?"""

from partywall.audit.channels.contention import MASKING, Contention
from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import SHORT_WORDS
from partywall.audit.trial.experiment import Checks, Plan, overlap
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act

_PROBER_FIRST_SHARE = 0.25
_LEVELS, _LONGEST_PROMPT = 16, 4


class Batching(Contention):
    channel = "batching"
    question = "whether another tenant's concurrent request is long or short"
    arms = ("short request", "long request")
    controls = {
        "together": Control(
            "the long request and the probe were in flight together",
            "The long request ends too soon. Raise --prompt-tokens.",
        )
    }
    remedies = {"": MASKING}
    arms_end_alike = True

    @property
    def victim_copies(self) -> int:
        """Only the prober sends copies. The victim's would make the load on the audit's machine follow the secret."""
        return 1

    async def prepare(self) -> None:
        await super().prepare()
        serve = self.target.must_serve
        self.long_seconds = await self.survey.working_seconds(self.route, self.prompt_tokens)
        self.probe_seconds = min([(await serve("prober", self.probe(0))).seconds for _ in range(3)])
        if self.victim_copies < self.copies:
            await self.waive_a_meeting_that_cannot_show()

    def long_call(self, offset: float) -> TimedCall:
        return self.target.call(self.route, self.target.text(self.prompt_tokens), offset=offset)

    def other_arm(self, offset: float) -> list[TimedCall]:
        texts = (self.target.text(SHORT_WORDS) for _ in range(self.victim_copies))
        return [self.target.call(self.route, text, offset=offset) for text in texts]

    def probe(self, offset: float) -> TimedCall:
        return self.target.call(self.route, self.target.text(SHORT_WORDS), self.target.settings.output_tokens, offset)

    def probes(self, offset: float) -> list[TimedCall]:
        return [self.probe(offset) for _ in range(self.copies)]

    def plan(self) -> Plan:
        rng = self.target.rng
        victim_at, probe_at = 0.0, rng.uniform(0.03, 0.3) * self.long_seconds
        if rng.random() < _PROBER_FIRST_SHARE:
            # The victim then lands in the middle of the prober's stream, and shows in its gaps.
            victim_at, probe_at = rng.uniform(0.03, 0.5) * self.probe_seconds, 0.0
        long_arm = [self.long_call(victim_at) for _ in range(self.victim_copies)]
        return Plan((self.other_arm(victim_at), long_arm), self.probes(probe_at))

    def observe(self, seen: list[Transcript]) -> Observation:
        return self._view.observe_copies(seen)

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        self.note_victim(act.outcomes)
        return {"together": any(overlap(outcome, seen[0]) for outcome in act.outcomes)} if act.secret else {}


class LoadLengths(Batching):
    kind = "sizing"
    question = f"which of {_LEVELS} lengths another tenant's concurrent prompt has"

    async def prepare(self) -> None:
        await super().prepare()
        most, self.controls = int(0.6 * (self.target.context_tokens or 0)), {}
        self.prompt_tokens = max(self.prompt_tokens, min(_LONGEST_PROMPT * self.prompt_tokens, most))

    def plan(self) -> Plan:
        sizes = (max(1, self.prompt_tokens * (level + 1) // _LEVELS) for level in range(_LEVELS))
        arms = tuple([self.target.call(self.route, self.target.text(size))] for size in sizes)
        return Plan(arms, self.probes(0.15 * self.long_seconds))

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        return {}
