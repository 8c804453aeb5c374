"""OpenAI chat completions."""

from collections.abc import Iterator
from typing import Any

from partywall.wire.choices import CHOICE, REQUEST, USAGE, ChoicesDialect
from partywall.wire.dialect import SERVER_SIDE_TOOL, Piece, Stamp, dig, image_features, objects
from partywall.wire.shape import ANY, DROP, Json

_TEXT_FIELDS = ("reasoning_content", "reasoning", "content", "refusal")
_CALL: Json = {"index": int, "id": str, "type": str, "function": {"name": str, "arguments": str}}
_SAID: Json = {"role": str, **dict.fromkeys(_TEXT_FIELDS, str), "tool_calls": [_CALL]}
_PART: Json = {
    "type": {"text", "image_url", "refusal"},
    "text": str,
    "refusal": str,
    "image_url": {"url": str, "detail": str},
    "uuid": DROP,
    "cache_control": DROP,
}
_MESSAGE: Json = {
    **_SAID,
    "role": {"system", "developer", "user", "assistant", "tool"},
    "content": (str, [_PART]),
    "name": str,
    "tool_call_id": str,
    "tool_calls": [{**_CALL, "function": {"name": str, "arguments": str, "parsed_arguments": DROP}}],
    "annotations": DROP,
    "parsed": DROP,
    "cache_control": DROP,
}
_FUNCTION = ({"function"}, SERVER_SIDE_TOOL)
_REQUEST: Json = {
    **REQUEST,
    "messages": [_MESSAGE],
    "max_completion_tokens": int,
    "tools": [{"type": _FUNCTION, "function": {"name": str, "description": str, "parameters": ANY, "strict": bool}}],
    "tool_choice": ({"auto", "none", "required"}, {"type": _FUNCTION, "function": {"name": str}}),
    "parallel_tool_calls": bool,
    "reasoning_effort": str,
    "logprobs": bool,
    "top_logprobs": int,
    "store": DROP,
}
_REPLY: Json = {"choices": [{**CHOICE, "message": _SAID}], "usage": USAGE}
_EVENT: Json = {"choices": [{**CHOICE, "delta": _SAID}], "usage": USAGE}


class Chat(ChoicesDialect):
    name = "chat"
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl-"
    prompt_field = "messages"
    request_shape, reply_shape, event_shape = _REQUEST, _REPLY, _EVENT
    reply_object, event_object = "chat.completion", "chat.completion.chunk"

    def rebuild_request(self, body: Json) -> Json:
        request = super().rebuild_request(body)
        if "max_completion_tokens" in request:
            request["max_tokens"] = request.pop("max_completion_tokens")
        return request

    def features(self, request: Json) -> set[str]:
        found = super().features(request)
        if request.get("tools") or request.get("tool_choice", "auto") not in ("auto", "none"):
            found.add("tools")
        for message in request["messages"]:
            content = message.get("content")
            for part in () if type(content) is str else objects(content):
                if "image_url" in part or part.get("type") == "image_url":
                    found |= image_features(dig(part, "image_url", "url"))
        return found

    def prefix_prompt(self, request: Json, prefix: str) -> None:
        first, *rest = request["messages"]
        if first.get("role") == "system" and type(first.get("content")) is str:
            request["messages"] = [{"role": "system", "content": prefix + first["content"]}, *rest]
        else:
            request["messages"] = [{"role": "system", "content": prefix}, first, *rest]

    def simple_request(self, prompt: str, max_tokens: int) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}

    def reply_text(self, reply: Json) -> str:
        return "".join(dig(choice, "message", name) or "" for choice in reply["choices"] for name in _TEXT_FIELDS)

    def split(self, event: Json) -> Iterator[Piece]:
        for choice in event["choices"]:
            index, delta = choice.get("index") or 0, choice.get("delta") or {}
            if delta.get("role"):
                yield self._bare_delta(event, index, {"role": delta["role"], "content": ""})
            for name in _TEXT_FIELDS:
                if text := delta.get(name):
                    yield Piece((index, name), text)
            for call in delta.get("tool_calls") or ():
                position, function = call.get("index") or 0, call.get("function") or {}
                if call.get("id") or function.get("name"):
                    opening = call | {"index": position, "function": function | {"arguments": ""}}
                    yield self._bare_delta(event, index, {"tool_calls": [opening]})
                if text := function.get("arguments"):
                    yield Piece((index, position), text)
            if reason := choice.get("finish_reason"):
                yield self._bare_delta(event, index, {}, reason)
        yield from self.usage_pieces(event)

    def _bare_delta(self, event: Json, index: int, delta: Json, reason: str | None = None) -> Piece:
        return self.bare(event, [{"index": index, "delta": delta, "finish_reason": reason}])

    def text_event(self, channel: Any, text: str, stamp: Stamp) -> Json:
        index, target = channel
        delta: Json = {target: text}
        if type(target) is int:
            delta = {"tool_calls": [{"index": target, "function": {"arguments": text}}]}
        return self.choice_event({"index": index, "delta": delta}, stamp)

    def join(self, chunks: list[Json]) -> Json:
        deltas = [chunk.get("delta") or {} for chunk in chunks]
        texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in _TEXT_FIELDS}
        message: Json = {
            "role": "assistant",
            "content": "",
            **{name: text for name, text in texts.items() if text},
        }
        calls: dict[int, list[Json]] = {}
        for delta in deltas:
            for call in delta.get("tool_calls") or ():
                calls.setdefault(call.get("index") or 0, []).append(call)
        if calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_join_call(parts) for _, parts in sorted(calls.items())]
        return {"message": message}

    def continued(self, request: Json, text: str) -> Json:
        return request | {"messages": [*request["messages"], {"role": "assistant", "content": text}]}


def _join_call(parts: list[Json]) -> Json:
    function = {name: "".join(dig(part, "function", name) or "" for part in parts) for name in ("name", "arguments")}
    return {
        "id": next((part["id"] for part in parts if part.get("id")), ""),
        "type": "function",
        "function": function,
    }
