"""OpenAI Responses, without state: nothing is stored, so nothing can be continued by id."""

import re
from collections.abc import Iterator
from typing import Any

from partywall.wire.dialect import Dialect, Heading, Piece, Usage, count, dig, named_frame, objects
from partywall.wire.fields.common import STORED_STATE
from partywall.wire.fields.responses import EVENT, REPLY, REQUEST
from partywall.wire.shape import Json, Notes, ShapeError, rebuild

_EVENT_TYPE = re.compile(r"response\.[a-z_.]+")


class Responses(Dialect):
    name = "responses"
    path = "/v1/responses"
    id_prefix = "resp_"
    prompt_field = "input"
    limit_field = "max_output_tokens"
    request_shape, reply_shape, event_shape = REQUEST, REPLY, EVENT
    # SGLang takes two off the cap.
    fewest_tokens = 3

    def rebuild_request(self, body: Json, shape: Json, notes: Notes) -> Json:
        request = super().rebuild_request(body, shape, notes)
        if type(items := request["input"]) is list:
            if not all(item.get("type") or item.get("role") for item in items):
                raise ShapeError(STORED_STATE, "input[].id")
            request["input"] = [item for item in items if not _is_empty_reasoning(item)]
        return request | {"store": False}

    def rebuild_reply(self, reply: Json, heading: Heading) -> Json:
        if "status" not in reply:
            raise ShapeError("is required", "status")
        body = rebuild(reply, REPLY)
        # The SDKs' types require every field that is filled in here.
        if usage := body.get("usage"):
            counters = usage.get("input_tokens_details") if heading.show_cache_counters else None
            usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0} | (counters or {})
            usage["output_tokens_details"] = {"reasoning_tokens": 0} | (usage.get("output_tokens_details") or {})
            usage.setdefault("total_tokens", (usage.get("input_tokens") or 0) + (usage.get("output_tokens") or 0))
        head = {"id": heading.id, "object": "response", "created_at": heading.created, "model": heading.model}
        usual = {"output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return head | usual | {name: value for name, value in body.items() if value is not None or name not in usual}

    def rebuild_event(self, event: Json, heading: Heading) -> Json | None:
        rebuilt = rebuild(event, EVENT)
        if not _EVENT_TYPE.fullmatch(rebuilt.get("type") or ""):
            return None
        if type(event.get("response")) is dict:
            rebuilt["response"] = self.rebuild_reply(event["response"], heading)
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

    def text_event(self, channel: Any, text: str, heading: Heading) -> Json:
        return dict(channel, delta=text)

    def assemble(self, events: list[Json], heading: Heading) -> Json:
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

    def error_event(self, status: int, code: str, message: str, details: Json | None = None) -> Json:
        return {"type": "error", "code": code, "message": message, **self.error(status, code, message, details=details)}


def _is_empty_reasoning(item: Json) -> bool:
    """An empty item is all that is left of another vendor's encrypted reasoning, and engines reject it."""
    return item.get("type") == "reasoning" and not (item.get("content") or item.get("summary"))
