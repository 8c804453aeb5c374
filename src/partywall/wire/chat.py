"""OpenAI chat completions."""

from collections.abc import Iterator
from typing import Any

from partywall.wire.choices import ChoicesDialect
from partywall.wire.dialect import Heading, Piece, dig
from partywall.wire.fields.chat import CHAT_EVENT, CHAT_REPLY, CHAT_REQUEST, TEXT_FIELDS
from partywall.wire.shape import Json, Notes, ShapeError


class Chat(ChoicesDialect):
    name = "chat"
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl-"
    prompt_field = "messages"
    request_shape, reply_shape, event_shape = CHAT_REQUEST, CHAT_REPLY, CHAT_EVENT
    reply_object, event_object = "chat.completion", "chat.completion.chunk"

    def prefix_prompt(self, request: Json, prefix: str) -> None:
        first, *rest = request["messages"]
        if first.get("role") == "system" and type(first.get("content")) is str:
            request["messages"] = [{"role": "system", "content": prefix + first["content"]}, *rest]
        else:
            request["messages"] = [{"role": "system", "content": prefix}, first, *rest]

    def rebuild_request(self, body: Json, shape: Json, notes: Notes) -> Json:
        request = super().rebuild_request(body, shape, notes)
        for place, tool in enumerate(request.get("tools") or ()):
            if type(tool) is dict and not dig(tool, tool.get("type") or "function", "name"):
                name = str(dig(body["tools"][place], "name") or "")[:64]
                problem = "must hold its name and the rest inside `function` or `custom`, as this route's tools do"
                raise ShapeError(f"{name and f'({name}) '}{problem}", f"tools[{place}]")
        return request

    def simple_request(self, prompt: str, max_tokens: int) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}

    def reply_text(self, reply: Json) -> str:
        return "".join(dig(choice, "message", name) or "" for choice in reply["choices"] for name in TEXT_FIELDS)

    def split(self, event: Json) -> Iterator[Piece]:
        for choice in event["choices"]:
            index, delta = choice.get("index") or 0, choice.get("delta") or {}
            if delta.get("role"):
                yield self._bare_delta(event, index, {"role": delta["role"], "content": ""})
            for name in TEXT_FIELDS:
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

    def text_event(self, channel: Any, text: str, heading: Heading) -> Json:
        index, target = channel
        delta: Json = {target: text}
        if type(target) is int:
            delta = {"tool_calls": [{"index": target, "function": {"arguments": text}}]}
        return self.choice_event({"index": index, "delta": delta}, heading)

    def join(self, chunks: list[Json]) -> Json:
        deltas = [chunk.get("delta") or {} for chunk in chunks]
        texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in TEXT_FIELDS}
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
