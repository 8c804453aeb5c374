"""Leaky servers drawn from a seed. They read requests as JSON, and know nothing of the audit's table of features."""

import asyncio
import json
import random

from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.routes import BY_PATH
from tests.support.fleet import peek

APART = {"cache": "per_key", "contention": False, "report_cache": False, "grammars": "per_key"}
MODELS = ["base", "adapter"]
_SECONDS = 0.01


def said(body, role):
    return [turn["content"] for turn in body.get("messages", ()) if turn["role"] == role and len(str(turn)) > 150]


def parts(body, kind):
    contents = (turn.get("content") for turn in body.get("messages", ()))
    return [part for content in contents if isinstance(content, list) for part in content if part["type"] == kind]


def field(name):
    return lambda body: body.get(name)


# What a cache can be keyed on, each with the routes on which it can stand.
EVERY_ROUTE, CHAT = ("chat", "completions", "responses", "messages"), ("chat",)
KEYS = {
    "prompt": (
        lambda b: said(b, "user")[-1:] or (len(str(text := b.get("prompt", b.get("input")))) > 200 and text),
        EVERY_ROUTE,
    ),
    "system": (
        lambda b: said(b, "system") or b.get("system") or b.get("instructions"),
        ("chat", "responses", "messages"),
    ),
    "assistant": (lambda b: said(b, "assistant"), ("chat", "messages")),
    "tool result": (lambda b: said(b, "tool"), CHAT),
    "tools": (field("tools"), ("chat", "responses", "messages")),
    "schema": (lambda b: b.get("response_format") or b.get("text") or b.get("output_config"), EVERY_ROUTE),
    "image": (lambda b: parts(b, "image_url") + parts(b, "image"), ("chat", "messages")),
    "audio": (lambda b: parts(b, "input_audio"), CHAT),
    **{name: (field(name), ("chat", "completions")) for name in ("stop", "seed", "logit_bias", "structured_outputs")},
    **{name: (field(name), EVERY_ROUTE) for name in ("user", "prompt_cache_key")},
    "prediction": (field("prediction"), CHAT),
    "suffix": (field("suffix"), ("completions",)),
}
# What can switch it on.
SWITCHES = {
    "streamed": (field("stream"), EVERY_ROUTE),
    "not streamed": (lambda b: not b.get("stream"), EVERY_ROUTE),
    "temperature 0": (lambda b: b.get("temperature") == 0, EVERY_ROUTE),
    "adapter": (lambda b: b["model"] == "adapter", EVERY_ROUTE),
    "marks": (lambda b: "cache_control" in str(b.get("messages")), ("chat", "messages")),
    "two choices": (lambda b: b.get("n", 1) > 1, ("chat", "completions")),
    "several tokens": (lambda b: b.get("max_tokens", b.get("max_output_tokens")) > 1, EVERY_ROUTE),
    **{name: (field(name), EVERY_ROUTE) for name in ("top_p", "top_k", "user")},
    **{name: (field(name), ("chat", "completions")) for name in ("logprobs", "min_p", "frequency_penalty", "stop")},
    **{name: (field(name), CHAT) for name in ("reasoning_effort", "tools", "response_format", "parallel_tool_calls")},
    **{f"no {name}": (lambda b, name=name: name not in b, CHAT) for name in ("logprobs", "n")},
}
_CAN_BE_REFUSED = ("priority", "store", "documents", "regex", "mirostat", "verbosity", "session_id")


class Generated:
    """A cache or a resource that is keyed on one feature, and switched on by one or two others."""

    def __init__(self, seed, sealed=False):
        rng = random.Random(seed)
        self.kind, self.key = rng.choice(["cache", "cache", "resource"]), rng.choice(sorted(KEYS))
        self.route = rng.choice(KEYS[self.key][1])
        fitting = sorted(name for name, (_, routes) in SWITCHES.items() if self.route in routes and name != self.key)
        self.switches = rng.sample(fitting, rng.choice((1, 2)))
        if {*self.switches} in ({"streamed", "not streamed"}, {"logprobs", "no logprobs"}, {"two choices", "no n"}):
            self.switches.pop()
        self._refused, self._sealed, self._rng = rng.sample(_CAN_BE_REFUSED, 2), sealed, rng
        self._engine, self._seen, self._locks = SimApp(SimSettings(**APART, context=2048, seed=seed)), set(), {}

    def __repr__(self):
        return f"a {self.kind} for {self.key} on {self.route}, with {self.switches}"

    async def __call__(self, exchange):
        if exchange.path == "/v1/models":
            listed = [{"id": name, "max_model_len": 2048} for name in MODELS]
            return exchange.outlet.respond(200, JSON, json.dumps({"data": listed}).encode())
        route = BY_PATH[exchange.path].name if exchange.path in BY_PATH else None
        body = json.loads(await peek(exchange)) if route else {}
        if route not in (None, *EVERY_ROUTE) or any(name in body for name in self._refused):
            return exchange.outlet.respond(400 if route in EVERY_ROUTE else 404, JSON, b"{}")
        if value := self.keyed(route, body):
            await self._use(exchange.headers["authorization"] * self._sealed, str(value))
        return await self._engine(exchange)

    def keyed(self, route, body):
        """What the request's key is, if it reaches the cache or the resource."""
        is_on = route == self.route and all(SWITCHES[name][0](body) for name in self.switches)
        return is_on and KEYS[self.key][0](body)

    async def _use(self, owner, value):
        seconds = _SECONDS * self._rng.uniform(0.8, 1.2)
        if self.kind == "resource":
            async with self._locks.setdefault(owner, asyncio.Lock()):
                await asyncio.sleep(seconds)
        elif (owner, value) not in self._seen:
            await asyncio.sleep(seconds)
            self._seen.add((owner, value))
