"""Can a co-tenant tell that the victim's request, of any shape, holds something that its own needs too?

The victim has one request running at a time, however many shapes and replicas there are. More would load the audit's
own machine in a way that follows the secret, and the server would get the blame.
"""

from partywall.audit.channels.batching import Batching
from partywall.audit.channels.contention import MASKING
from partywall.audit.channels.shaped import Shaped
from partywall.audit.shapes.offer import Offer
from partywall.audit.shapes.shape import BRIEF_WORDS, Shape, request_for
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.replicas import SHORT_WORDS
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Plan, overlap
from partywall.audit.trial.observables import Observation
from partywall.audit.trial.victim import Act

_MARGIN, _MARGIN_SECONDS, _TIMINGS = 1.25, 0.005, 3


class Resource(Shaped):
    question = "whether another tenant has a request of a given kind running"
    arms = ("victim idle", "victim active")
    remedies = {"": f"Requests of this shape wait for something that all tenants share. {MASKING}"}

    def seconds_for_a_trial(self, offer: Offer) -> float:
        return offer.seconds_alone * (1 + len(self.shapes)) / 2.5

    async def prepare(self) -> None:
        await self.fit_shapes()
        route = self.target.route
        self._is_later, loading = "next-request" in self.shapes[0], await self.survey.loading_size(route)
        self.prompt_tokens = loading if self._is_later or self.kind == "full" else min(BRIEF_WORDS, loading)
        self.copies = await self.copies_by_either(loading)
        self.controls = {"victim_first": VICTIM_FIRST} if self._is_later else Batching.controls
        self._times = [await self._time(shape) for shape in self.shapes]
        if self.channel == "batching":
            self.arms = ("victim sent a short request", "victim sent this shape")

    async def _time(self, shape: Shape) -> tuple[float, float, float]:
        """Returns the least seconds to a first token, and the seconds that the victim's and prober's work take."""

        async def sent(role: str, calls: list[TimedCall]) -> list[Transcript]:
            return await self.target.patiently(lambda: self.target.send(role, calls))

        victims = [(await sent("victim", [self._request(shape)]))[0] for _ in range(_TIMINGS)]
        probes = [await sent("prober", self._probes(shape, 0)) for _ in range(_TIMINGS - 1)]
        ends = [each.ended if self._is_later else each.worked_until for each in victims]
        victim = max(end - each.sent for end, each in zip(ends, victims, strict=True))
        probe = min(max(each.worked_until - each.sent for each in copies) for copies in probes)
        return min(each.first_token_seconds for each in (*victims, *probes[0])), victim, probe

    def _request(self, shape: Shape, at: float = 0.0, is_probe: bool = False) -> TimedCall:
        canary, question = self.target.text(SHORT_WORDS), self.target.text(SHORT_WORDS)
        return request_for(shape, self.target, canary, self.prompt_tokens, question, at, is_probe=is_probe)

    def _probes(self, shape: Shape, at: float) -> list[TimedCall]:
        # A later probe is short, or its own load would linger as the victim's does.
        shape = shape - {"prompt"} if self._is_later else shape
        return [self._request(shape, at, is_probe=True) for _ in range(self.copies)]

    def plan(self) -> Plan:
        other, active, probes, at = [], [], [], 0.0
        for shape, (first_token, victim, probe) in zip(self.shapes, self._times, strict=True):
            over = _MARGIN * victim + _MARGIN_SECONDS + self.target.throttle.interval
            lead = over if self._is_later else self.target.rng.uniform(0.04, 0.12) * first_token
            active.append(self._request(shape, at))
            other += [self._request(Shape(), at)] * (self.channel == "batching")
            probes += self._probes(shape, at + lead)
            at += max(victim, lead + probe) + _MARGIN_SECONDS
        return Plan((other, active), probes)

    def observe(self, seen: list[Transcript]) -> Observation:
        return self.observe_shapes(seen, self.copies)

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        pairs = list(zip(act.outcomes, seen[:: self.copies], strict=True)) if act.secret else []
        if self._is_later:
            return {"victim_first": all(victim.ended <= probe.sent for victim, probe in pairs)} if pairs else {}
        return {"together": all(overlap(*pair) for pair in pairs)} if pairs else {}
