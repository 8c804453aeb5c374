"""Does the order in which a co-tenant's own requests finish give anything away, with no clock at all?"""

from collections.abc import Callable
from itertools import combinations
from statistics import median

from partywall.audit.channels.batching import Batching
from partywall.audit.channels.cache import Cache
from partywall.audit.channels.contention import MASKING
from partywall.audit.record.trials import Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import SHORT_WORDS, Survey
from partywall.audit.trial.experiment import Checks, Experiment, Plan, overlap
from partywall.audit.trial.observables import Observation, completion_order
from partywall.audit.trial.victim import Act

_BURST = Control("the burst's requests overlapped", "The burst ends too soon. Raise --output-tokens.")


class Ordering(Experiment):
    """A burst opens with a long reply. The short ones behind it overtake it only if it is held up."""

    channel = "ordering"
    arms_end_alike = False
    remedies = {"": f"`ordering_leak_mitigation: true` fixes the order, but not the clock. {MASKING}"}

    @classmethod
    def variants(cls, survey: Survey) -> list[Experiment]:
        route = survey.target.route
        return [_ByBatching(survey, route, "batching"), _ByCache(survey, route, "cache")]

    async def time_burst(self, opening: Callable[[], TimedCall], company: int) -> None:
        """Learn how long the opening request takes with only `company` short ones beside it."""

        async def burst() -> float:
            calls = [opening(), *(self._short(0) for _ in range(company))]
            return (await self.target.send("prober", calls))[0].seconds

        self._unhindered = median([await self.target.patiently(burst) for _ in range(5)])

    def burst(self, opening: TimedCall) -> list[TimedCall]:
        delays = (0.05, self.target.rng.uniform(1.0, 1.1))
        return [opening, *(self._short(opening.offset + delay * self._unhindered) for delay in delays)]

    def _short(self, offset: float) -> TimedCall:
        return self.target.call(self.route, self.target.text(SHORT_WORDS), 1, offset)

    def observe(self, seen: list[Transcript]) -> Observation:
        return completion_order(seen)

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        overlapped = any(overlap(*pair) for pair in combinations(seen, 2))
        return super().check(plan, act, seen) | {"burst": overlapped}


class _ByBatching(Ordering, Batching):
    question = f"{Batching.question}, from completion order alone"
    controls = Batching.controls | {"burst": _BURST}

    @property
    def victim_copies(self) -> int:
        return self.copies

    async def prepare(self) -> None:
        await super().prepare()
        await self.time_burst(lambda: self.probe(0), company=1 + self.copies)

    def probes(self, offset: float) -> list[TimedCall]:
        return self.burst(self.probe(offset))


class _ByCache(Ordering, Cache):
    question = f"{Cache.question}, from completion order alone"
    controls = Cache.controls | {"burst": _BURST}
    remedies = Cache.remedies

    async def prepare(self) -> None:
        await super().prepare()
        own = self._opening(self.target.text(self.prompt_tokens), 0)
        await self.target.patiently(lambda: self.target.send("prober", self.target.repeated(own, self.copies)))
        await self.time_burst(lambda: own, company=1)

    def _opening(self, canary: str, offset: float) -> TimedCall:
        return self.target.call(self.route, canary, self.target.settings.output_tokens, offset)

    def probes(self, canary: str, offset: float) -> list[TimedCall]:
        return self.burst(self._opening(canary, offset))
