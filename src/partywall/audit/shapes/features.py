"""The features that a request can have. Those with a structure are written here; the rest come from `wire/fields`."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from partywall.audit.shapes.content import Content
from partywall.wire.fields.common import LABEL
from partywall.wire.routes import DIALECTS, MODEL_ROUTES
from partywall.wire.shape import NUMBER, Json

CONVERSING = ("chat", "responses", "messages")
_GENERATING = (*CONVERSING, "completions")
_OPENAI = ("chat", "completions")
_CALL_ID = "call00001"  # Mistral's template takes exactly nine letters and digits.
GRAMMAR_FIX = (
    "No `cache_salt` covers compiled grammars. On vLLM, install Partywall in the engine's environment: its plug-in "
    "gives each salt a grammar cache. Elsewhere, keep sensitive tenants' schemas and tools off the shared backend."
)
_MEDIA_FIX = "No `cache_salt` covers the caches of media. `partywall serve` salts media on vLLM, or refuses them."


class Feature(NamedTuple):
    meaning: str
    routes: tuple[str, ...]
    fields: Callable[[Content], Json]
    holds: Literal["", "prompt", "grammar", "media", "label"] = ""
    """This says where the feature puts the canary, and is "" if it holds none."""

    @property
    def fix(self) -> str | None:
        return {"grammar": GRAMMAR_FIX, "media": _MEDIA_FIX}.get(self.holds)


def _system(c: Content) -> Json:
    text = c.text("system")
    by_route: dict[str, Json] = {"messages": {"system": c.said(text)}, "responses": {"instructions": text}}
    return by_route.get(c.route) or c.turns({"role": "system", "content": c.said(text)})


def _tool(c: Content, name: str, description: str, schema: Json, choice: str) -> Json:
    """`choice` is none, auto or forced."""
    function: Json = {"name": name, "description": description}
    if c.route == "messages":
        chosen = {"type": "tool", "name": name} if choice == "forced" else {"type": choice}
        return {"tools": [function | {"input_schema": schema}], "tool_choice": chosen}
    function |= {"parameters": schema, "strict": choice == "forced"}
    tool, named = ({"function": each} if c.route == "chat" else each for each in (function, {"name": name}))
    kind = {"type": "function"}
    return {"tools": [kind | tool], "tool_choice": kind | named if choice == "forced" else choice}


def _tool_result(c: Content) -> Json:
    query, result = c.name("call"), c.text("result")
    call = {"name": "look_up", "arguments": f'{{"query": "{query}"}}'}
    turns: list[Json] = [
        {"role": "assistant", "content": "", "tool_calls": [{"id": _CALL_ID, "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": _CALL_ID, "content": result},
    ]
    if c.route == "responses":
        turns = [{"type": "function_call", "call_id": _CALL_ID} | call]
        turns += [{"type": "function_call_output", "call_id": _CALL_ID, "output": result}]
    elif c.route == "messages":
        use = {"type": "tool_use", "id": _CALL_ID, "name": "look_up", "input": {"query": query}}
        turns = [{"role": "assistant", "content": [use]}]
        turns += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": _CALL_ID, "content": result}]}]
    return c.turns({"role": "user", "content": "Look it up."}, *turns, {"role": "assistant", "content": "Yes."})


def _earlier(c: Content, **fields: str) -> Json:
    return c.turns({"role": "user", "content": "Go."}, {"role": "assistant", "content": "Yes."} | fields)


def _schema(c: Content) -> Json:
    schema, kind = c.schema("schema"), {"type": "json_schema"}
    if c.route == "messages":
        return {"output_config": {"format": kind | {"schema": schema}}}
    named = {"name": "record", "schema": schema}
    if c.route == "responses":
        return {"text": {"format": kind | named}}
    return {"response_format": kind | {"json_schema": named}}


def _image(c: Content) -> Json:
    data = c.picture()
    url = f"data:image/png;base64,{data}"
    parts: dict[str, Json] = {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "responses": {"type": "input_image", "image_url": url, "detail": "auto"},
        "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }
    return c.exchange([parts[c.route]])


def _audio(c: Content) -> Json:
    return c.exchange([{"type": "input_audio", "input_audio": {"data": c.sound(), "format": "wav"}}])


def _file(c: Content) -> Json:
    data = "data:text/plain;base64," + base64.b64encode(c.text("file").encode()).decode()
    return c.exchange([{"type": "file", "file": {"filename": "notes.txt", "file_data": data}}])


def _logprobs(c: Content) -> Json:
    by_route: dict[str, Json] = {"chat": {"logprobs": True, "top_logprobs": 2}, "completions": {"logprobs": 2}}
    return by_route.get(c.route) or {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}


def _reasoning(c: Content) -> Json:
    return {"reasoning_effort": "low"} if c.route == "chat" else {"reasoning": {"effort": "low"}}


def _field(name: str, routes: tuple[str, ...], value: Any, holds: Any = "") -> dict[str, Feature]:
    """`value` may be a function of the content."""
    return {name: Feature(f"`{name}`", routes, lambda c: {name: value(c) if callable(value) else value}, holds)}


def _named(place: str, c: Content) -> str:
    return c.name(place)


_OBJECT: Json = {"type": "object", "properties": {}}
# Features are listed in merge order: turns follow each other, and a later value replaces an earlier one.
_WRITTEN: dict[str, Feature] = {
    "prompt": Feature("the prompt", MODEL_ROUTES, lambda c: {}, "prompt"),
    "system": Feature("a system message", CONVERSING, _system, "prompt"),
    "earlier-turn": Feature("an earlier turn", CONVERSING, lambda c: c.exchange("Go.", c.text("turn")), "prompt"),
    "tool-result": Feature("a tool's call and result", CONVERSING, _tool_result, "prompt"),
    "tools": Feature(
        "a tool's definition", CONVERSING, lambda c: _tool(c, "look_up", c.text("tool"), _OBJECT, "none"), "prompt"
    ),
    "earlier-reasoning": Feature(
        "an earlier turn's reasoning", ("chat",), lambda c: _earlier(c, reasoning_content=c.text("why", 16)), "prompt"
    ),
    "name": Feature("a turn's `name`", ("chat",), lambda c: _earlier(c, name=c.name("name")), "prompt"),
    **_field("documents", ("chat",), lambda c: [{"title": "Notes", "text": c.text("documents", 36)}], "prompt"),
    **_field("suffix", ("completions",), lambda c: c.text("suffix"), "prompt"),
    "schema": Feature("a JSON schema", _GENERATING, _schema, "grammar"),
    "auto-tool": Feature(
        "a tool that the model may call",
        CONVERSING,
        lambda c: _tool(c, "note", "Note.", c.schema("auto-tool"), "auto"),
        "grammar",
    ),
    "forced-tool": Feature(
        "a tool that the model must call",
        CONVERSING,
        lambda c: _tool(c, "record", "Record.", c.schema("forced-tool"), "forced"),
        "grammar",
    ),
    **_field("structured_outputs", _OPENAI, lambda c: {"regex": "|".join(c.choices("outputs"))}, "grammar"),
    **_field("regex", _OPENAI, lambda c: "|".join(c.choices("regex")), "grammar"),
    **_field("grammar", _OPENAI, lambda c: 'root ::= "' + '" | "'.join(c.choices("grammar")) + '"', "grammar"),
    "image": Feature("an image", CONVERSING, _image, "media"),
    "audio": Feature("a sound", ("chat",), _audio, "media"),
    "file": Feature("a file", ("chat",), _file, "media"),
    **_field("prediction", ("chat",), lambda c: {"type": "content", "content": c.text("prediction")}, "label"),
    **_field("metadata", CONVERSING, lambda c: {"user_id": c.name("metadata")}, "label"),
    **_field("prompt_cache_key", _GENERATING, partial(_named, "key"), "label"),
    **_field("session_id", _GENERATING, partial(_named, "session"), "label"),
    **_field("stop", _OPENAI, lambda c: [c.name("stop")], "label"),
    **_field("stop_sequences", ("messages",), lambda c: [c.name("stop")], "label"),
    **_field("logit_bias", _OPENAI, lambda c: {str(n): 1 for n in c.rng("bias").sample(range(200, 250), 6)}, "label"),
    "sampling": Feature("a temperature above 0", _GENERATING, lambda c: {"temperature": 0.7}),
    "greedy": Feature("temperature 0", _GENERATING, lambda c: {"temperature": 0}),
    # This is greedy too, since stock vLLM on a CPU dies if it splits the prompt of a request that samples with a seed.
    "seed": Feature(
        "a seed at temperature 0",
        (*_OPENAI, "responses"),
        lambda c: {"seed": c.rng("seed").getrandbits(31), "temperature": 0},
        "label",
    ),
    "logprobs": Feature("logprobs", (*_OPENAI, "responses"), _logprobs),
    "reasoning": Feature("an effort of reasoning", ("chat", "responses"), _reasoning),
    "parts": Feature("content in parts", CONVERSING, lambda c: {}),
    "cache-control": Feature("`cache_control` marks", ("chat", "messages"), lambda c: {}),
    **_field("n", _OPENAI, 2),
    **_field("priority", _GENERATING, 1),
    **_field("store", ("chat", "responses"), True),
    **_field("service_tier", CONVERSING, "auto"),
    **_field("cache_prompt", _GENERATING, True),
    **_field("prompt_cache_retention", ("chat", "responses"), "24h"),
    **_field("chat_template_kwargs", CONVERSING, {"enable_thinking": False}),
}
# The audit sets these fields itself, so they are not taken from the tables.
_OWN = {"model", "stream", "temperature", "instructions", "query", "reasoning_effort", "ignore_eos"}
_OWN |= {"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"}


def _from_the_tables() -> dict[str, Feature]:
    """Make a feature, with a harmless value, of each request field that holds one number, flag or name."""
    features: dict[str, Feature] = {}
    for route in MODEL_ROUTES:
        for name, decision in DIALECTS[route].request_shape.items():
            is_text = decision is str or (decision is LABEL and name in ("user", "safety_identifier"))
            value = partial(_named, name) if is_text else True if decision is bool else 1 if decision is int else 0.9
            if (is_text or decision in (bool, int, NUMBER)) and name not in _OWN and name not in _WRITTEN:
                routes = (*features[name].routes, route) if name in features else (route,)
                features |= _field(name, routes, value, "label" if is_text else "")
    return features


FEATURES = _WRITTEN | _from_the_tables()
OVERWRITTEN = {"sampling": {"greedy", "seed"}, "auto-tool": {"forced-tool"}}
"""Each key's value is overwritten by the features that it maps to, so it needs a request without them."""
