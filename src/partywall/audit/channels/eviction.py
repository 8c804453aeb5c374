"""Can a co-tenant tell from losing its own cache entry that the victim filled the cache? Flushes caches."""

import asyncio

from partywall.audit.caller import Call, Outcome
from partywall.audit.canary import hitting_size, looks_cached
from partywall.audit.experiment import VICTIM_FIRST, Checks, Experiment, Plan, victim_was_first
from partywall.audit.record import OWN_REUSE, Control
from partywall.audit.victim import Act


class Eviction(Experiment):
    channel = "eviction"
    question = "whether another tenant filled the cache"
    arms = ("victim idle", "victim filled the cache")
    controls = {
        OWN_REUSE: Control(
            "the prober's own repeat was seen to hit the cache",
            "Audit when the server is quieter. If reuse is off or masked on purpose, pass --expect-no-reuse.",
        ),
        "filled": Control("the flood was large enough to evict the victim's own entry", "Raise --flood-tokens."),
        "victim_first": VICTIM_FIRST,
    }
    remedies = {
        "llama.cpp": "Give each tenant slots of its own, with `--cache-ram 0 --no-kv-unified --no-cache-idle-slots`.",
        "": "A salt does not stop eviction. Give sensitive tenants their own backend, or turn the prefix cache off.",
    }

    async def prepare(self) -> None:
        self.prompt_tokens = await hitting_size(self.target, self.route, self.route)
        most = max(1, self.target.settings.flood_tokens // self.prompt_tokens)
        self._requests = 1
        while not (filled := await self._flood_evicts_own_entry()) and self._requests < most:
            self._requests = min(most, 2 * self._requests)
        self._filled = filled or self.target.settings.expect_no_reuse
        self._plant_seconds = max([(await self.target.must_serve("prober", self._fresh(0))).seconds for _ in range(3)])

    def _fresh(self, offset: float) -> Call:
        return self.target.call(self.route, self.target.text(self.prompt_tokens), offset=offset)

    async def _flood_evicts_own_entry(self) -> bool:
        serve, own = self.target.must_serve, self._fresh(0)
        first = await serve("victim", own)
        self.note_victim(await asyncio.gather(*(serve("victim", self._fresh(0)) for _ in range(self._requests))))
        again, hit = await serve("victim", own), await serve("victim", own)
        return looks_cached(hit, again, self.prompt_tokens) and looks_cached(hit, first, self.prompt_tokens)

    def plan(self) -> Plan:
        own, flood_at = self._fresh(0), 1.2 * self._plant_seconds + 0.005
        flood = [self._fresh(flood_at) for _ in range(self._requests)]
        return Plan(([], flood), [own, Call(self.route, own.body, flood_at + self.after_victim())])

    async def check(self, plan: Plan, act: Act, seen: list[Outcome], index: int) -> Checks:
        self.note_victim(act.outcomes)
        if act.secret:
            return {"filled": self._filled, "victim_first": victim_was_first(act, seen[1])}
        return {OWN_REUSE: looks_cached(seen[1], seen[0], self.prompt_tokens)}
