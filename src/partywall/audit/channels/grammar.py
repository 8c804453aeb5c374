"""Can a co-tenant tell that the victim used a JSON schema or a tool definition?

Engines compile each into a grammar, and keep the result in a cache that no salt covers.
"""

from functools import partial

from partywall.audit.record.trials import OWN_REUSE, Control
from partywall.audit.target.caller import TimedCall
from partywall.audit.target.canary import fitting_size, is_quicker
from partywall.audit.target.replicas import SHORT_WORDS, Survey
from partywall.audit.trial.experiment import VICTIM_FIRST, Checks, Experiment, Plan
from partywall.wire.shape import Json
from partywall.wire.words import WORDS

# A larger schema takes longer to compile, so it shows on a noisier server.
_PROPERTIES = (20, 80)
_TYPES = ("string", "integer", "number", "boolean")


class Grammar(Experiment):
    channel = "grammar"
    question = "whether another tenant used a given JSON schema lately"
    arms = ("victim used a decoy", "victim used the schema")
    controls = {
        OWN_REUSE: Control(
            "the probe was quicker than a new schema when sent with the victim's own key",
            "If the engine keeps no grammars, as llama.cpp does not, or hides them, pass --expect-no-reuse.",
        ),
        "victim_first": VICTIM_FIRST,
    }
    remedies = {
        "vllm": "Install Partywall in vLLM's environment. Its plug-in gives each `cache_salt` a grammar cache.",
        "": "No salt covers compiled grammars. Give sensitive tenants a backend of their own, or keep their schemas "
        "and tools off the shared backend (`unsalted_caches: refused_for_sensitive`).",
    }

    @classmethod
    def variants(cls, survey: Survey) -> list[Experiment]:
        return [Grammar(survey, "chat", "schema"), _Tools(survey, "chat", "tools")]

    def fields(self, schema: Json) -> Json:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}}

    async def prepare(self) -> None:
        self._properties = _PROPERTIES[0]
        await self.time_victim(lambda: [self._call(self.target.text(SHORT_WORDS))])
        copies = await self._grow_until_reused()
        self.prompt_tokens = await fitting_size(self.target, self.route)
        self.copies = await self.settle_copies(copies)
        self.prompt_tokens = SHORT_WORDS
        await self.time_victim(lambda: self.plan().arms[0])

    async def _grow_until_reused(self) -> int | None:
        for properties in () if self.target.settings.sham else _PROPERTIES:
            self._properties = properties
            if copies := await self.survey.fewest_copies(self._repeat_is_quicker):
                return copies
        self._properties = _PROPERTIES[0]
        return None

    async def _repeat_is_quicker(self, copies: int) -> bool:
        send, prompt = partial(self.target.send, "victim"), self.target.text(SHORT_WORDS)
        canary = self._call(prompt)
        await send(self.target.repeated(canary, copies))
        return is_quicker((await send([canary]))[0], (await send([self._call(prompt)]))[0])

    def _call(self, prompt: str) -> TimedCall:
        """With a schema that has never been sent."""
        rng = self.target.rng
        names = ["_".join(rng.sample(WORDS, 3)) for _ in range(self._properties)]
        properties = {name: {"type": _TYPES[i % len(_TYPES)]} for i, name in enumerate(names)}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return self.target.call(self.route, prompt, **self.fields(schema))

    def plan(self) -> Plan:
        # One prompt throughout, so that the prefix cache says nothing and routing by prefix keeps all together.
        prompt = self.target.text(SHORT_WORDS)
        decoy, canary = self._call(prompt), self._call(prompt)
        arms = self.target.repeated(decoy, self.copies), self.target.repeated(canary, self.copies)
        return Plan(arms, [TimedCall(self.route, canary.body, self.after_victim())])

    async def control_round(self) -> Checks:
        if self.target.settings.expect_no_reuse:
            return {}
        plan = self.plan()
        repeat = (await self.target.send("victim", plan.arms[1] + plan.probes))[-1]
        (fresh,) = await self.target.send("victim", plan.arms[0][:1])
        return {OWN_REUSE: is_quicker(repeat, fresh)}


class _Tools(Grammar):
    """Templates also write a tool into the prompt, so a shared prefix cache can give it away too."""

    question = "whether another tenant used a given tool definition lately"
    arms = ("victim used a decoy", "victim used the tool")

    def fields(self, schema: Json) -> Json:
        tool = {"type": "function", "function": {"name": "record", "parameters": schema, "strict": True}}
        return {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "record"}}}
