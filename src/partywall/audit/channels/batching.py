"""Can a co-tenant tell the size of a request that runs beside its own?"""

from partywall.audit.channels.contention import MASKING, Contention
from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import SHORT_WORDS
from partywall.audit.trial.experiment import Checks, Plan, overlap
from partywall.audit.trial.victim import Act

_PROBER_FIRST_SHARE = 0.25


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

    async def prepare(self) -> None:
        await super().prepare()
        serve = self.target.must_serve
        self.long_seconds = await self.survey.working_seconds(self.route, self.prompt_tokens)
        self.probe_seconds = min([(await serve("prober", self.probe(0))).seconds for _ in range(3)])

    def long_call(self, offset: float) -> TimedCall:
        return self.target.call(self.route, self.target.text(self.prompt_tokens), offset=offset)

    def other_arm(self, offset: float) -> list[TimedCall]:
        return [self.target.call(self.route, self.target.text(SHORT_WORDS), offset=offset) for _ in range(self.copies)]

    def probe(self, offset: float) -> TimedCall:
        return self.target.call(self.route, self.target.text(SHORT_WORDS), self.target.settings.output_tokens, offset)

    def probes(self, offset: float) -> list[TimedCall]:
        return [self.probe(offset)]

    def plan(self) -> Plan:
        rng = self.target.rng
        victim_at, probe_at = 0.0, rng.uniform(0.03, 0.3) * self.long_seconds
        if rng.random() < _PROBER_FIRST_SHARE:
            # The victim then lands in the middle of the prober's stream, and shows in its gaps.
            victim_at, probe_at = rng.uniform(0.03, 0.5) * self.probe_seconds, 0.0
        long_arm = [self.long_call(victim_at) for _ in range(self.copies)]
        return Plan((self.other_arm(victim_at), long_arm), self.probes(probe_at))

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        return {"together": any(overlap(outcome, seen[0]) for outcome in act.outcomes)} if act.secret else {}
