"""Anthropic Messages, and its token counter."""

from collections.abc import Iterator
from typing import Any

from partywall.wire.dialect import CONTEXT_EXCEEDED, Dialect, Heading, Piece, Usage, count, dig, named_frame, objects
from partywall.wire.fields.messages import CACHE_COUNTERS, COUNT_REPLY, COUNT_REQUEST, DELTA_TEXT, EVENT, REPLY, REQUEST
from partywall.wire.shape import Json, ShapeError, rebuild

_EVENT_TYPES = {f"{part}_{step}" for part in ("message", "content_block") for step in ("start", "delta", "stop")}
_ERROR_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Messages(Dialect):
    name = "messages"
    path = "/v1/messages"
    id_prefix = "msg_"
    prompt_field = "messages"
    limit_field = "max_tokens"
    request_shape, reply_shape, event_shape = REQUEST, REPLY, EVENT

    def simple_request(self, prompt: str, max_tokens: int) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}

    def rebuild_reply(self, reply: Json, heading: Heading) -> Json:
        if "content" not in reply:
            raise ShapeError("is required", "content")
        head = {"id": heading.id, "type": "message", "role": "assistant", "model": heading.model}
        return head | _fold_cache_counters(rebuild(reply, REPLY), heading)

    def rebuild_event(self, event: Json, heading: Heading) -> Json | None:
        rebuilt = rebuild(event, EVENT)
        if rebuilt.get("type") not in _EVENT_TYPES:
            return None
        if type(event.get("message")) is dict:
            rebuilt["message"] = self.rebuild_reply(event["message"], heading)
        if "usage" in rebuilt and not heading.show_cache_counters:
            # A closing `input_tokens` may have the hit taken off, with no counter to add back.
            rebuilt["usage"] = {"output_tokens": dig(rebuilt, "usage", "output_tokens") or 0}
        return rebuilt

    def usage(self, document: Json) -> Usage | None:
        usage = dig(document, "message", "usage") or document.get("usage")
        if type(usage) is not dict:
            return None
        prompt = sum(count(usage.get(name)) or 0 for name in ("input_tokens", *CACHE_COUNTERS))
        return Usage(prompt, count(usage.get("output_tokens")) or 0, count(usage.get(CACHE_COUNTERS[0])))

    def reply_text(self, reply: Json) -> str:
        return "".join(block.get("text") or block.get("thinking") or "" for block in objects(reply["content"]))

    def split(self, event: Json) -> Iterator[Piece]:
        kind = dig(event, "delta", "type")
        if kind not in DELTA_TEXT:
            yield Piece(None, event=event)
        elif text := event["delta"].get(DELTA_TEXT[kind]):
            yield Piece((event.get("index"), kind), text)

    def text_event(self, channel: Any, text: str, heading: Heading) -> Json:
        index, kind = channel
        return {
            "type": "content_block_delta",
            "index": index,
            "delta": {"type": kind, DELTA_TEXT[kind]: text},
        }

    def is_last(self, event: Json) -> bool:
        return event.get("type") == "message_stop"

    def frame(self, event: Json, position: int) -> bytes:
        return named_frame(event)

    def error(
        self, status: int, code: str, message: str, field: str | None = None, details: Json | None = None
    ) -> Json:
        if details and details.get("reason") == CONTEXT_EXCEEDED:
            message = f"prompt is too long: {message}"  # The words that clients of this API look for.
        kind = _ERROR_KINDS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


class CountTokens(Messages):
    name = "count_tokens"
    path = "/v1/messages/count_tokens"
    limit_field = None  # type: ignore[assignment]
    request_shape, reply_shape = COUNT_REQUEST, COUNT_REPLY
    runs_model = False

    def rebuild_reply(self, reply: Json, heading: Heading) -> Json:
        if "input_tokens" not in reply:
            raise ShapeError("is required", "input_tokens")
        return rebuild(reply, COUNT_REPLY)


def _fold_cache_counters(message: Json, heading: Heading) -> Json:
    """Engines subtract cached tokens from `input_tokens`, so hiding the counters means adding them back."""
    if (usage := message.get("usage")) and not heading.show_cache_counters:
        prompt = sum(usage.get(name) or 0 for name in ("input_tokens", *CACHE_COUNTERS))
        message["usage"] = {"input_tokens": prompt, "output_tokens": usage.get("output_tokens") or 0}
    return message
