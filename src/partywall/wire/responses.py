"""OpenAI Responses, without state: nothing is stored, so nothing can be continued by id."""

import re
from collections.abc import Iterator
from typing import Any

from partywall.wire.dialect import (
    SAMPLING,
    SERVER_SIDE_TOOL,
    Dialect,
    Piece,
    Stamp,
    Usage,
    count,
    dig,
    image_features,
    named_frame,
    objects,
)
from partywall.wire.shape import ANY, DROP, Json, Refused, ShapeError, rebuild

_STATEFUL = Refused("needs stored state, which has no owner in the engine; send the whole conversation")
_PART: Json = {
    "type": {"input_text", "output_text", "input_image", "refusal", "reasoning_text", "summary_text"},
    "text": str,
    "refusal": str,
    "image_url": str,
    "detail": str,
    **dict.fromkeys(("uuid", "logprobs", "parsed"), DROP),
    "annotations": [{}],
}
_ITEM: Json = {
    "type": {"message", "function_call", "function_call_output", "reasoning"},
    **dict.fromkeys(("id", "status", "role", "call_id", "name", "arguments"), str),
    "content": (str, [_PART]),
    "output": (str, [_PART]),
    "summary": [_PART],
    "parsed_arguments": DROP,
}
_FUNCTION = ({"function"}, SERVER_SIDE_TOOL)
_TOOL: Json = {"type": _FUNCTION, "name": str, "description": str, "parameters": ANY, "strict": bool}
_TOOL_CHOICE = ({"auto", "none", "required"}, {"type": _FUNCTION, "name": str})
_FORMAT: Json = {"type": str, "name": str, "description": str, "schema": ANY, "strict": bool}
_REQUEST: Json = {
    **SAMPLING,
    "input": (str, [_ITEM]),
    "instructions": str,
    "max_output_tokens": int,
    "ignore_eos": bool,
    "tools": [_TOOL],
    "tool_choice": _TOOL_CHOICE,
    "parallel_tool_calls": bool,
    "text": {"format": _FORMAT},
    "reasoning": {"effort": str, "summary": str},
    "truncation": {"disabled"},
    "store": bool,
    "background": bool,
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATEFUL),
}
_REPLY: Json = {
    "status": str,
    "output": [_ITEM],
    "incomplete_details": {"reason": str},
    "tools": [_TOOL],
    "tool_choice": _TOOL_CHOICE,
    "parallel_tool_calls": bool,
    "usage": {
        **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), int),
        "input_tokens_details": {"cached_tokens": int},
        "output_tokens_details": {"reasoning_tokens": int},
    },
}
_EVENT: Json = {
    **dict.fromkeys(("type", "item_id", "delta", "text", "refusal", "arguments", "name"), str),
    **dict.fromkeys(("output_index", "content_index", "summary_index"), int),
    "item": _ITEM,
    "part": _PART,
}
_EVENT_TYPE = re.compile(r"response\.[a-z_.]+")


class Responses(Dialect):
    name = "responses"
    path = "/v1/responses"
    id_prefix = "resp_"
    prompt_field = "input"
    limit_field = "max_output_tokens"
    request_shape, reply_shape, event_shape = _REQUEST, _REPLY, _EVENT

    def rebuild_request(self, body: Json) -> Json:
        request = super().rebuild_request(body)
        for name in ("store", "background"):
            if request.pop(name, False):
                raise ShapeError(_STATEFUL.reason, name)
        for item in objects(request["input"]):
            if not item.get("type") and not item.get("role"):
                raise ShapeError(_STATEFUL.reason, "input[].id")
        return request | {"store": False}

    def features(self, request: Json) -> set[str]:
        found = {"tools"} if request.get("tools") else set()
        if dig(request, "text", "format", "type") not in (None, "text") or dig(request, "text", "format", "schema"):
            found.add("structured_output")
        for item in objects(request["input"]):
            for part in [part for name in ("content", "output", "summary") for part in objects(item.get(name))]:
                if "image_url" in part or part.get("type") == "input_image":
                    found |= image_features(part.get("image_url"))
        return found

    def rebuild_reply(self, reply: Json, stamp: Stamp) -> Json:
        if "status" not in reply:
            raise ShapeError("is required", "status")
        body = rebuild(reply, _REPLY, False)
        if (usage := body.get("usage")) and not stamp.show_cache_counters:
            # The SDKs' types require the field.
            usage["input_tokens_details"] = {"cached_tokens": 0}
        head = {"id": stamp.id, "object": "response", "created_at": stamp.created, "model": stamp.model}
        return head | {"output": []} | body

    def rebuild_event(self, event: Json, stamp: Stamp) -> Json | None:
        rebuilt = rebuild(event, _EVENT, False)
        if not _EVENT_TYPE.fullmatch(rebuilt.get("type") or ""):
            return None
        if type(event.get("response")) is dict:
            rebuilt["response"] = self.rebuild_reply(event["response"], stamp)
        return rebuilt

    def usage(self, document: Json) -> Usage | None:
        usage = dig(document, "response", "usage") or document.get("usage")
        if type(usage) is not dict:
            return None
        cached = count(dig(usage, "input_tokens_details", "cached_tokens"))
        return Usage(count(usage.get("input_tokens")) or 0, count(usage.get("output_tokens")) or 0, cached)

    def reply_text(self, reply: Json) -> str:
        parts = [part for item in objects(reply["output"]) for part in objects(item.get("content"))]
        return "".join(part.get("text") or "" for part in parts)

    def split(self, event: Json) -> Iterator[Piece]:
        if not event["type"].endswith(".delta"):
            yield Piece(None, event=event)
        elif text := event.get("delta"):
            yield Piece(tuple(item for item in event.items() if item[0] != "delta"), text)

    def text_event(self, channel: Any, text: str, stamp: Stamp) -> Json:
        return dict(channel, delta=text)

    def assemble(self, events: list[Json], stamp: Stamp) -> Json:
        if not events or "response" not in events[-1]:
            raise ShapeError("is required", "response")
        return dict(events[-1]["response"])

    def is_last(self, event: Json) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    def frame(self, event: Json, position: int) -> bytes:
        # The engine's own numbers would count its chunks.
        if event["type"].startswith("response.output_text."):
            event = event | {"logprobs": []}
        return named_frame(event | {"sequence_number": position})

    def error_event(self, status: int, code: str, message: str) -> Json:
        return {"type": "error", "code": code, "message": message, **self.error(status, code, message)}
