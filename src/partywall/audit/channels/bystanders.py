"""Look for hidden cache hits.

A proxy can delay a hit until it looks like a miss, but the engine still did less work. A bystander is a
short request that the prober sends just behind its probe: it waits for that work, and is not delayed.
"""

from statistics import fmean

from partywall.audit.record.trials import Control
from partywall.audit.target.caller import Transcript
from partywall.audit.target.replicas import SHORT_WORDS
from partywall.audit.trial.experiment import Checks, Experiment, Plan, overlap
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act


class WithBystanders(Experiment):
    """List this mixin before an experiment whose last probe either hits or misses the cache."""

    controls = {
        "beside": Control(
            "the bystander was in flight beside the probe", "The probe ends too soon. Raise --prompt-tokens."
        )
    }

    @property
    def is_default(self) -> bool:
        return self.target.settings.expect_no_reuse

    async def settle_copies(self, by_reuse: int | None) -> int:
        # A bystander has a prompt of its own, so routing by prefix can send it elsewhere.
        return max(by_reuse or 1, await self.copies_by_either(self.prompt_tokens))

    async def prepare(self) -> None:
        await super().prepare()
        self._working = await self.survey.working_seconds(self.probe_route, self.prompt_tokens)

    def plan(self) -> Plan:
        plan, target = super().plan(), self.target
        offset = plan.probes[-1].offset + target.rng.uniform(0.1, 0.3) * self._working
        bystanders = [target.call(self.probe_route, target.text(SHORT_WORDS), 1, offset) for _ in range(self.copies)]
        return Plan(plan.arms, plan.probes + bystanders)

    def observe(self, seen: list[Transcript]) -> Observation:
        bystanders = seen[-self.copies :]
        observation: Observation = {
            "bystander_first_token": max(outcome.first_token_seconds for outcome in bystanders),
            "bystander_end": max(outcome.seconds for outcome in bystanders),
            "bystander_mean_end": fmean(outcome.seconds for outcome in bystanders),
        }
        return observation if all(outcome.served for outcome in seen) else dict.fromkeys(observation)

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        probes, bystanders = seen[: -self.copies], seen[-self.copies :]
        return super().check(plan, act, probes) | {"beside": overlap(probes[-1], bystanders[0])}
