"""Can a co-tenant tell the size of a request that runs beside its own?"""

from partywall.audit.caller import Call, Outcome
from partywall.audit.experiment import SHORT_WORDS, Checks, Experiment, Plan, overlap
from partywall.audit.record import Control
from partywall.audit.victim import Act

MASKING = (
    "No engine setting closes this. Give sensitive tenants a backend of their own, or use `partywall serve` "
    "with `sensitive_tenants: isolated_batches` or `pad_to_quantum: all_requests`."
)
_PROBER_FIRST_SHARE = 0.25


class Batching(Experiment):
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
        self.long_seconds = min([(await serve("victim", self.long_call(0))).seconds for _ in range(3)])
        self.probe_seconds = min([(await serve("prober", self.probe(0))).seconds for _ in range(3)])

    def long_call(self, offset: float) -> Call:
        return self.target.call(self.route, self.target.text(self.prompt_tokens), offset=offset)

    def other_arm(self, offset: float) -> list[Call]:
        return [self.target.call(self.route, self.target.text(SHORT_WORDS), offset=offset)]

    def probe(self, offset: float) -> Call:
        return self.target.call(self.route, self.target.text(SHORT_WORDS), self.target.settings.output_tokens, offset)

    def probes(self, offset: float) -> list[Call]:
        return [self.probe(offset)]

    def plan(self) -> Plan:
        rng = self.target.rng
        victim_at, probe_at = 0.0, rng.uniform(0.03, 0.3) * self.long_seconds
        if rng.random() < _PROBER_FIRST_SHARE:
            # The victim then lands in the middle of the prober's stream, and shows in its gaps.
            victim_at, probe_at = rng.uniform(0.03, 0.5) * self.probe_seconds, 0.0
        return Plan((self.other_arm(victim_at), [self.long_call(victim_at)]), self.probes(probe_at))

    async def check(self, plan: Plan, act: Act, seen: list[Outcome], index: int) -> Checks:
        return {"together": overlap(act.outcomes[0], seen[0])} if act.secret else {}
