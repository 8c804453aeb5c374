"""Anthropic Messages, and its token counter."""

from collections.abc import Iterator
from typing import Any

from partywall.wire.dialect import (
    OVERRIDDEN,
    SAMPLING,
    SERVER_SIDE_TOOL,
    Dialect,
    Piece,
    Stamp,
    Usage,
    count,
    dig,
    named_frame,
    objects,
)
from partywall.wire.shape import ANY, DROP, Json, ShapeError, rebuild

_TEXT: Json = {"text": str, "citations": DROP, "cache_control": DROP, "parsed_output": DROP}
_SOURCE: Json = {"type": {"base64", "url"}, "media_type": str, "data": str, "url": str}
_BLOCK: Json = {
    "type": {"text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"},
    **_TEXT,
    **dict.fromkeys(("id", "name", "tool_use_id", "thinking", "signature", "data"), str),
    "source": _SOURCE,
    "input": ANY,
    "is_error": bool,
    "caller": DROP,
    "content": (str, [{"type": {"text", "image"}, **_TEXT, "source": _SOURCE}]),
}
_TOOL: Json = {
    "type": ({"custom"}, SERVER_SIDE_TOOL),
    "name": str,
    "description": str,
    "input_schema": ANY,
    "strict": bool,
    "cache_control": DROP,
}
_CONVERSATION: Json = {
    **OVERRIDDEN,
    "model": str,
    "messages": [{"role": {"user", "assistant", "system"}, "content": (str, [_BLOCK])}],
    "system": (str, [{"type": {"text"}, **_TEXT}]),
    "tools": [_TOOL],
    "tool_choice": {"type": {"auto", "any", "tool", "none"}, "name": str, "disable_parallel_tool_use": bool},
    "thinking": {"type": str, "budget_tokens": int},
    "output_config": {"effort": str, "format": {"type": {"json_schema"}, "schema": ANY}},
    "cache_control": DROP,
}
_REQUEST: Json = {**SAMPLING, **_CONVERSATION, "max_tokens": int, "stop_sequences": [str]}
_CACHE_COUNTERS = ("cache_read_input_tokens", "cache_creation_input_tokens")
_USAGE: Json = dict.fromkeys(("input_tokens", "output_tokens", *_CACHE_COUNTERS), int)
_STOP: Json = {"stop_reason": str, "stop_sequence": str}
_DELTA_TEXT = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_REPLY: Json = {"content": [_BLOCK], **_STOP, "usage": _USAGE}
_EVENT: Json = {
    "type": str,
    "index": int,
    "content_block": _BLOCK,
    "delta": {**dict.fromkeys(("type", "signature", *_DELTA_TEXT.values()), str), **_STOP},
    "usage": _USAGE,
}
_EVENT_TYPES = {f"{part}_{step}" for part in ("message", "content_block") for step in ("start", "delta", "stop")}
_ERROR_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_COUNT: Json = {"input_tokens": int}


class Messages(Dialect):
    name = "messages"
    path = "/v1/messages"
    id_prefix = "msg_"
    prompt_field = "messages"
    limit_field = "max_tokens"
    request_shape, reply_shape, event_shape = _REQUEST, _REPLY, _EVENT

    def features(self, request: Json) -> set[str]:
        found = {"tools"} if request.get("tools") else set()
        if dig(request, "output_config", "format"):
            found.add("structured_output")
        blocks = [block for message in request["messages"] for block in objects(message.get("content"))]
        nested = [inner for block in blocks for inner in objects(block.get("content"))]
        for block in blocks + nested:
            if "source" in block or block.get("type") == "image":
                inline = dig(block, "source", "type") == "base64" and not dig(block, "source", "url")
                found |= {"images"} if inline else {"images", "remote_media"}
        return found

    def simple_request(self, prompt: str, max_tokens: int) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}

    def rebuild_reply(self, reply: Json, stamp: Stamp) -> Json:
        if "content" not in reply:
            raise ShapeError("is required", "content")
        head = {"id": stamp.id, "type": "message", "role": "assistant", "model": stamp.model}
        return head | _fold_cache_counters(rebuild(reply, _REPLY, False), stamp)

    def rebuild_event(self, event: Json, stamp: Stamp) -> Json | None:
        rebuilt = rebuild(event, _EVENT, False)
        if rebuilt.get("type") not in _EVENT_TYPES:
            return None
        if type(event.get("message")) is dict:
            rebuilt["message"] = self.rebuild_reply(event["message"], stamp)
        if "usage" in rebuilt and not stamp.show_cache_counters:
            # A closing `input_tokens` may have the hit taken off, with no counter to add back.
            rebuilt["usage"] = {"output_tokens": dig(rebuilt, "usage", "output_tokens") or 0}
        return rebuilt

    def usage(self, document: Json) -> Usage | None:
        usage = dig(document, "message", "usage") or document.get("usage")
        if type(usage) is not dict:
            return None
        prompt = sum(count(usage.get(name)) or 0 for name in ("input_tokens", *_CACHE_COUNTERS))
        return Usage(prompt, count(usage.get("output_tokens")) or 0, count(usage.get(_CACHE_COUNTERS[0])))

    def reply_text(self, reply: Json) -> str:
        return "".join(block.get("text") or block.get("thinking") or "" for block in objects(reply["content"]))

    def split(self, event: Json) -> Iterator[Piece]:
        kind = dig(event, "delta", "type")
        if kind not in _DELTA_TEXT:
            yield Piece(None, event=event)
        elif text := event["delta"].get(_DELTA_TEXT[kind]):
            yield Piece((event.get("index"), kind), text)

    def text_event(self, channel: Any, text: str, stamp: Stamp) -> Json:
        index, kind = channel
        return {
            "type": "content_block_delta",
            "index": index,
            "delta": {"type": kind, _DELTA_TEXT[kind]: text},
        }

    def is_last(self, event: Json) -> bool:
        return event.get("type") == "message_stop"

    def frame(self, event: Json, position: int) -> bytes:
        return named_frame(event)

    def error(self, status: int, code: str, message: str, field: str | None = None) -> Json:
        kind = _ERROR_KINDS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


class CountTokens(Messages):
    name = "count_tokens"
    path = "/v1/messages/count_tokens"
    limit_field = None  # type: ignore[assignment]
    request_shape, reply_shape = _CONVERSATION, _COUNT

    def rebuild_reply(self, reply: Json, stamp: Stamp) -> Json:
        if "input_tokens" not in reply:
            raise ShapeError("is required", "input_tokens")
        return rebuild(reply, _COUNT, False)


def _fold_cache_counters(message: Json, stamp: Stamp) -> Json:
    """Engines subtract cached tokens from `input_tokens`, so hiding the counters means adding them back."""
    if (usage := message.get("usage")) and not stamp.show_cache_counters:
        prompt = sum(usage.get(name) or 0 for name in ("input_tokens", *_CACHE_COUNTERS))
        message["usage"] = {"input_tokens": prompt, "output_tokens": usage.get("output_tokens") or 0}
    return message
