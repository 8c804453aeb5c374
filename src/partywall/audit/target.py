"""The server under audit, and the calls that the audit makes outside its trials."""

import asyncio
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from partywall.audit.caller import Call, Caller, Outcome
from partywall.audit.settings import Settings
from partywall.errors import UserError
from partywall.net.response import NetworkError
from partywall.wire.dialect import count, dig, objects
from partywall.wire.engine_names import engine_of
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Json, object_or_empty
from partywall.wire.words import random_text

_PATIENT_ATTEMPTS = 5
_LONGEST_WAIT = 120
_TELLING_STRETCH = 8
_KEY_VARIABLE = "PARTYWALL_{}_KEY"


class RejectedError(UserError):
    """The server is there and knows the key, but will not serve this request."""


@dataclass
class Target:
    callers: dict[str, Caller]
    """By role: victim, prober, and perhaps peer."""
    settings: Settings
    rng: random.Random
    model: str = ""
    engine: str = "unknown"
    engine_version: str | None = None
    context_tokens: int | None = None
    optional_fields: dict[str, Json] = field(default_factory=dict)

    def text(self, words: int) -> str:
        return random_text(self.rng, words)

    def call(self, route: str, prompt: str, max_tokens: int = 1, offset: float = 0.0, **fields: Any) -> Call:
        dialect = DIALECTS[route]
        body = {"model": self.model, **dialect.simple_request(prompt, max_tokens)}
        if dialect.limit_field:
            body |= {"stream": self.settings.stream, **self.optional_fields.get(route, {}), **fields}
            if body["stream"] and dialect.terminator:
                body["stream_options"] = {"include_usage": True}
        return Call(route, body, offset)

    async def must_serve(self, role: str, call: Call) -> Outcome:
        """A call outside any trial: a 429 is waited out, and a failure is an error that names its cause."""
        for _ in range(_PATIENT_ATTEMPTS):
            outcome = await self.callers[role].call(call)
            if outcome.status != 429 or outcome.retry_after > _LONGEST_WAIT:
                break
            await asyncio.sleep(outcome.retry_after)
        if outcome.problem is None:
            return outcome
        self._check_key(role, outcome.status)
        where = self.callers[role].identity.url + DIALECTS[call.route].path
        kind = RejectedError if outcome.status else UserError
        raise kind(
            f"{where} did not serve the {role}'s request for model {self.model!r}: {self.scrub(outcome.problem, call)}"
        )

    async def try_route(self, route: str) -> None:
        """Learn whether the route takes `ignore_eos`, which keeps replies at their full length."""
        if route in self.optional_fields:
            return
        self.optional_fields[route] = {"ignore_eos": True}
        try:
            await self.must_serve("victim", self.call(route, self.text(4)))
        except RejectedError:
            self.optional_fields[route] = {}
        try:
            for role in self.callers:
                await self.must_serve(role, self.call(route, self.text(4)))
        except RejectedError:
            del self.optional_fields[route]
            raise

    async def discover(self) -> None:
        victim = self.callers["victim"]
        try:
            response, body = await victim.get("/v1/models", self.settings.timeout)
        except (NetworkError, TimeoutError) as error:
            raise UserError(f"{victim.identity.url}: {str(error) or 'no answer'}") from None
        self._check_key("victim", response.status)
        models = [model for model in objects(object_or_empty(body).get("data")) if type(model.get("id")) is str]
        names = [model["id"] for model in models]
        listed = self.scrub(", ".join(names))
        if not self.settings.model and len(names) != 1:
            problem = f"serves several models ({listed})" if names else f"lists no models (HTTP {response.status})"
            raise UserError(f"{victim.identity.url} {problem}; check the URL, or name one with --model")
        self.model = self.settings.model or names[0]
        if names and not {self.model, f"{self.model}:latest"} & set(names):
            raise UserError(f"the server has no model {self.model!r}; it lists {listed}")
        entry = next((model for model in models if model["id"] == self.model), models[0] if models else {})
        self.engine = engine_of(entry, response.headers)
        self.context_tokens = count(entry.get("max_model_len") or dig(entry, "meta", "n_ctx"))
        self.engine_version = await self._version()

    async def _version(self) -> str | None:
        places = {
            "vllm": ("/version", "version"),
            "llama.cpp": ("/props", "build_info"),
            "ollama": ("/api/version", "version"),
        }
        if self.engine not in places:
            return None
        path, name = places[self.engine]
        try:
            version = object_or_empty((await self.callers["victim"].get(path))[1]).get(name)
        except (NetworkError, TimeoutError):
            return None
        return self.scrub(version) if type(version) is str else None

    def scrub(self, text: str, call: Call | None = None) -> str:
        """One short printable line of the server's words, less any key, salt or prompt that it echoes."""
        private = [call.body[DIALECTS[call.route].prompt_field]] if call else []
        for caller in self.callers.values():
            private += [caller.identity.key, caller.identity.headers, caller.identity.body]
        # Any stretch counts, since servers quote a key without its scheme, or cut a prompt short.
        text, values = text[:2000], [value for value in _strings(private) if len(value) > 4]
        hidden = [False] * len(text)
        for value in values:
            size = min(len(value), _TELLING_STRETCH)
            for start in range(len(text) - size + 1):
                if text[start : start + size] in value:
                    hidden[start : start + size] = [True] * size
        runs = groupby(zip(hidden, text, strict=True), lambda pair: pair[0])
        text = "".join("[hidden]" if secret else "".join(c for _, c in run) for secret, run in runs)
        return re.sub(r"\s+", " ", "".join(c if c.isprintable() else " " for c in text))[:240].strip()

    def _check_key(self, role: str, status: int) -> None:
        if status in (401, 403):
            problem = "was refused" if self.callers[role].identity.key else "is not set, and the server needs one"
            raise UserError(f"the {role}'s key {problem} (HTTP {status}); check {_KEY_VARIABLE.format(role.upper())}")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
