"""Can a co-tenant tell from losing its own cache entry that the victim filled the cache? This flushes caches."""

from partywall.audit.channels.bystanders import WithBystanders
from partywall.audit.channels.cache import Cache
from partywall.audit.record.trials import OWN_REUSE, Control
from partywall.audit.target.caller import TimedCall, Transcript
from partywall.audit.target.canary import looks_cached
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Experiment, Plan
from partywall.audit.trial.victim import Act

_SIZING_ROUNDS = 12


class Eviction(Experiment):
    channel = "eviction"
    question = "whether another tenant filled the cache"
    arms = ("victim idle", "victim filled the cache")
    controls = {
        OWN_REUSE: Control(
            "the prober's own repeat was seen to hit the cache",
            "Audit when the server is quieter. If a fixed delay dwarfs what a hit saves, as under shares, raise "
            "--prompt-tokens or show the cache counters. If reuse is off or masked on purpose, pass --expect-no-reuse.",
        ),
        "filled": Control(
            "the flood evicted the prober's entry when sent with the prober's own key", "Raise --flood-tokens."
        ),
        "victim_first": VICTIM_FIRST,
    }
    remedies = {
        "llama.cpp": "Give each tenant slots of its own, with `--cache-ram 0 --no-kv-unified --no-cache-idle-slots`.",
        "": "A salt does not stop eviction. Give sensitive tenants their own backend, or on vLLM their own share "
        "(`sensitive_tenants: shares`), or turn the prefix cache off.",
    }

    @classmethod
    def variants(cls, survey: Survey) -> list[Experiment]:
        route = survey.target.route
        return [Eviction(survey, route), _Bystander(survey, route, "bystander")]

    async def prepare(self) -> None:
        target = self.target
        self.prompt_tokens, copies = await self.survey.hitting_size("prober", self.route, self.route)
        self.copies = await self.settle_copies(copies)
        self._plant_seconds = max([await target.patiently(self._time_plants) for _ in range(3)])
        # The flood is spread over the replicas, and each has a cache of its own.
        most = max(1, target.settings.flood_tokens // self.prompt_tokens)
        self._requests = 1 if copies else most
        await self.time_victim(self._flood)
        while self._requests < most and not await self._flood_reliably_evicts():
            self._requests = min(most, 2 * self._requests)
            await self.time_victim(self._flood)
        if not copies and target.settings.expect_no_reuse:
            self.controls = {name: control for name, control in self.controls.items() if name != "filled"}
            self.notes.append("No cache hit was seen, so nothing shows that the flood was large enough.")

    def _fresh(self, offset: float) -> TimedCall:
        return self.target.call(self.route, self.target.text(self.prompt_tokens), offset=offset)

    def _flood(self, offset: float = 0.0) -> list[TimedCall]:
        return [self._fresh(offset) for _ in range(self._requests)]

    async def _time_plants(self) -> float:
        outcomes = await self.target.send("prober", self.target.repeated(self._fresh(0), self.copies))
        return max(outcome.ended for outcome in outcomes) - outcomes[0].sent

    async def _flood_reliably_evicts(self) -> bool:
        for _ in range(_SIZING_ROUNDS):
            if await self.target.patiently(lambda: self._survives(arm=1)):
                return False
        return True

    async def _survives(self, arm: int) -> bool:
        """Returns whether the prober's entry is still cached after a trial in which it plays the victim too."""
        plan = self._plan()
        repeat = (await self.target.send("prober", plan.arms[arm] + plan.probes))[-1]
        (fresh,) = await self.target.send("prober", [self._fresh(0)])
        return looks_cached(repeat, fresh, self.prompt_tokens)

    def plan(self) -> Plan:
        return self._plan()

    def _plan(self) -> Plan:
        own, flood_at = self._fresh(0), 1.2 * self._plant_seconds + 0.005
        repeat = TimedCall(self.route, own.body, flood_at + self.after_victim())
        return Plan(([], self._flood(flood_at)), [*self.target.repeated(own, self.copies), repeat])

    def check(self, plan: Plan, act: Act, seen: list[Transcript]) -> Checks:
        self.note_victim(act.outcomes)
        return {"victim_first": self.victim_was_first(act, seen[-1])} if act.secret else {}

    async def control_round(self) -> Checks:
        if "filled" not in self.controls:
            return {}
        return {OWN_REUSE: await self._survives(arm=0), "filled": not await self._survives(arm=1)}


class _Bystander(WithBystanders, Eviction):
    question = f"{Eviction.question}, from a request of its own beside the probe"
    controls = Eviction.controls | WithBystanders.controls


class LowerTier(Cache):
    """This screen for a second cache tier floods the cache, so it belongs to `eviction`."""

    channel, kind, arms_end_alike = "eviction", "screen", False
    shape = "a prompt that the first tier of the cache has dropped"
    controls = {"victim_first": VICTIM_FIRST}
    remedies = {"": "A second tier of the cache is shared. Give it the tenant's salt, or turn it off."}

    async def prepare(self) -> None:
        tokens = (await self.survey.hitting_size("victim", self.route, self.route))[0]
        first = await self.target.must_serve("victim", self.request(self.route, self.target.text(tokens)))
        self._flood_at = 2 * first.seconds
        await super().prepare()

    def plants(self, text: str) -> list[TimedCall]:
        count = self.target.settings.flood_tokens // self.prompt_tokens
        flood = (self.request(self.route, self.target.text(self.prompt_tokens), self._flood_at) for _ in range(count))
        return [*super().plants(text), *flood]

    async def control_round(self) -> Checks:
        return {}
