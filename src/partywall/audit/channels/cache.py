"""Can a co-tenant tell that the victim sent a prefix?"""

from partywall.audit.caller import Call, Outcome
from partywall.audit.canary import hitting_size, looks_cached
from partywall.audit.experiment import VICTIM_FIRST, Checks, Experiment, Plan, victim_was_first
from partywall.audit.record import OWN_REUSE, Control
from partywall.audit.target import Target
from partywall.audit.victim import Act

_CONTROL_EVERY = 8
_SALT = "Give each tenant a secret `cache_salt` that it cannot set itself, as `partywall serve` does."


class Cache(Experiment):
    channel = "cache"
    question = "whether another tenant sent a given prompt lately"
    arms = ("victim sent a decoy", "victim sent the prefix")
    controls = {
        OWN_REUSE: Control(
            "the victim's own repeat was seen to hit the cache",
            "Raise --prompt-tokens. If reuse is off or masked on purpose, pass --expect-no-reuse.",
        ),
        "victim_first": VICTIM_FIRST,
    }
    remedies = {
        "vllm": f"{_SALT} Check that any KV connector keeps the salt.",
        "sglang": f"{_SALT} Close /v1/messages and /v1/embeddings, which ignore it.",
        "llama.cpp": "llama.cpp ignores `cache_salt`. Start it with `-np N --cache-ram 0 --no-kv-unified "
        "--no-cache-idle-slots` and pin each tenant to its own `id_slot`, as `partywall serve` does.",
        "ollama": "Ollama has no partition. Run one server per tenant, or use `partywall serve` with `secret_prefix`.",
        "": "Partition the prefix cache by tenant (`kv_cache_scope: per_tenant` in `partywall serve`), or turn it off.",
    }

    @classmethod
    def variants(cls, target: Target) -> list[Experiment]:
        experiments: list[Experiment] = []
        for routes in target.settings.routes:
            plant, _, probe = routes.partition(":")
            for role in ("prober", "peer"):
                if role in target.callers:
                    labels = [routes] * (target.settings.routes != ("chat",)) + [role] * (role == "peer")
                    experiment = cls(target, plant, "/".join(labels))
                    experiment.probe_route, experiment.prober = probe or plant, role
                    experiments.append(experiment)
        return experiments

    async def prepare(self) -> None:
        self.prompt_tokens = await hitting_size(self.target, self.route, self.probe_route)
        for _ in range(3):
            fresh = self.target.call(self.route, self.target.text(self.prompt_tokens))
            self.note_victim([await self.target.must_serve("victim", fresh)])

    def plan(self) -> Plan:
        decoy, canary = self.target.text(self.prompt_tokens), self.target.text(self.prompt_tokens)
        arms = [self.target.call(self.route, decoy)], [self.target.call(self.route, canary)]
        return Plan(arms, self.probes(canary, self.after_victim()), (decoy, canary))

    def probes(self, canary: str, offset: float) -> list[Call]:
        return [self.target.call(self.probe_route, canary, offset=offset)]

    async def check(self, plan: Plan, act: Act, seen: list[Outcome], index: int) -> Checks:
        self.note_victim(act.outcomes)
        checks = {"victim_first": victim_was_first(act, seen[0])}
        if self.target.settings.expect_no_reuse or (index >= _CONTROL_EVERY and index % _CONTROL_EVERY):
            return checks
        # After the probe and on its route: a hit shows that the entry was there for the prober to find.
        victim = self.target.callers["victim"]
        repeat = await victim.call(self.target.call(self.probe_route, plan.prefixes[act.secret]))
        fresh = await victim.call(self.target.call(self.probe_route, self.target.text(self.prompt_tokens)))
        if repeat.served and fresh.served:
            checks[OWN_REUSE] = looks_cached(repeat, fresh, self.prompt_tokens)
        return checks
