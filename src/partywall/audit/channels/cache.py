"""Can a co-tenant tell that the victim sent a prefix?"""

from itertools import product

from partywall.audit.channels.bystanders import WithBystanders
from partywall.audit.record.trials import OWN_REUSE, Control
from partywall.audit.target.caller import TimedCall
from partywall.audit.target.canary import looks_cached
from partywall.audit.target.replicas import Survey
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Experiment, Plan

_LEVELS, _LEAST_LEVEL_WORDS = 16, 32
_SALT = "Give each tenant a secret `cache_salt` that it cannot set itself, as `partywall serve` does."


class Cache(Experiment):
    channel = "cache"
    question = "whether another tenant sent a given prompt lately"
    arms = ("victim sent a decoy", "victim sent the prefix")
    controls = {
        OWN_REUSE: Control(
            "the probe hit the cache when sent with the victim's own key",
            "Raise --prompt-tokens or --max-replicas, and check that no replica was out of service when the audit "
            "began. If reuse is off or masked on purpose, pass --expect-no-reuse.",
        ),
        "victim_first": VICTIM_FIRST,
    }
    arms_end_alike = True
    remedies = {
        "vllm": f"{_SALT} Check that any KV connector keeps the salt.",
        "sglang": f"{_SALT} Close /v1/messages and /v1/embeddings, which ignore it.",
        "llama.cpp": "llama.cpp ignores `cache_salt`. Start it with `-np N --cache-ram 0 --no-kv-unified "
        "--no-cache-idle-slots` and pin each tenant to its own `id_slot`, as `partywall serve` does.",
        "ollama": "Ollama has no partition. Run one server per tenant, or use `partywall serve` with `secret_prefix`.",
        "": "Partition the prefix cache by tenant (`kv_cache_scope: per_tenant` in `partywall serve`), or turn it off.",
    }

    @classmethod
    def variants(cls, survey: Survey) -> list[Experiment]:
        experiments: list[Experiment] = []
        all_routes = survey.target.settings.routes
        roles = [role for role in survey.target.callers if role != "victim"]
        for routes, role, kind in product(all_routes, roles, (Cache, _Bystander)):
            plant, _, probe = routes.partition(":")
            labels = {routes: all_routes != ("chat",), "bystander": kind is _Bystander, "peer": role == "peer"}
            experiment = kind(survey, plant, "/".join(label for label, applies in labels.items() if applies))
            experiment.probe_route, experiment.prober = probe or plant, role
            experiments.append(experiment)
        return experiments

    async def prepare(self) -> None:
        self.prompt_tokens, copies = await self.survey.hitting_size("victim", self.route, self.probe_route)
        self.copies = await self.settle_copies(copies)
        await self.time_victim(lambda: self.plants(self.target.text(self.prompt_tokens)))

    def request(self, route: str, text: str, offset: float = 0.0) -> TimedCall:
        return self.target.call(route, text, offset=offset)

    def plants(self, text: str) -> list[TimedCall]:
        return self.target.repeated(self.request(self.route, text), self.copies)

    def plan(self) -> Plan:
        decoy, canary = self.target.text(self.prompt_tokens), self.target.text(self.prompt_tokens)
        return Plan((self.plants(decoy), self.plants(canary)), self.probes(canary, self.after_victim()))

    def probes(self, canary: str, offset: float) -> list[TimedCall]:
        return [self.request(self.probe_route, canary, offset)]

    async def control_round(self) -> Checks:
        if self.target.settings.expect_no_reuse:
            return {}
        plan, send = self.plan(), self.target.send
        repeat = (await send("victim", plan.arms[1] + plan.probes))[self.copies]
        fresh = (await send("victim", self.probes(self.target.text(self.prompt_tokens), 0)))[0]
        return {OWN_REUSE: looks_cached(repeat, fresh, self.prompt_tokens)}


class _Bystander(WithBystanders, Cache):
    question = f"{Cache.question}, from a request of its own beside the probe"
    controls = Cache.controls | WithBystanders.controls
    arms_end_alike = False
    remedies = {
        engine: f"Delaying hits to look like misses does not hide them. {remedy}"
        for engine, remedy in Cache.remedies.items()
    }


class CacheLengths(Cache):
    kind = "sizing"
    question = f"which of {_LEVELS} lengths of a prompt another tenant sent lately"
    controls = {"victim_first": VICTIM_FIRST}

    async def prepare(self) -> None:
        await super().prepare()
        wanted = _LEVELS * max(_LEAST_LEVEL_WORDS, self.prompt_tokens // 8)
        most = max(self.prompt_tokens, int(0.6 * (self.target.context_tokens or 2 * self.prompt_tokens)))
        self.prompt_tokens = min(wanted, most)
        self.forget_victim()
        await self.time_victim(lambda: self.plants(self.target.text(self.prompt_tokens)))

    def plan(self) -> Plan:
        canary, decoy = (self.target.text(self.prompt_tokens).split() for _ in range(2))
        cuts = (len(canary) * (level + 1) // _LEVELS for level in range(_LEVELS))
        arms = tuple(self.plants(" ".join(canary[:cut] + decoy[cut:])) for cut in cuts)
        return Plan(arms, self.probes(" ".join(canary), self.after_victim()))

    async def control_round(self) -> Checks:
        return {}
