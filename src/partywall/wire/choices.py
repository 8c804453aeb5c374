"""The reply format that chat and completions share: a list of choices, then usage."""

from collections.abc import Iterator
from typing import ClassVar

from partywall.wire.dialect import Dialect, Heading, Piece
from partywall.wire.shape import Json, Notes, ShapeError, rebuild


class ChoicesDialect(Dialect):
    limit_field = "max_tokens"
    terminator = b"data: [DONE]\n\n"
    reply_object: ClassVar[str]
    event_object: ClassVar[str]

    def rebuild_request(self, body: Json, shape: Json, notes: Notes) -> Json:
        request = super().rebuild_request(body, shape, notes)
        # Only `max_tokens` names the cap on every engine. To llama.cpp, a negative `n_predict` means no cap.
        if (limit := request.pop("n_predict", -1)) >= 0:
            request["max_tokens"] = limit
        if "max_completion_tokens" in request:
            request["max_tokens"] = request.pop("max_completion_tokens")
        return request

    def choices(self, request: Json) -> int:
        return int(request.get("n", 1))

    def rebuild_reply(self, reply: Json, heading: Heading) -> Json:
        if not reply.get("choices"):
            raise ShapeError("is required", "choices")
        return self.headed(rebuild(reply, self.reply_shape), heading, self.reply_object)

    def rebuild_event(self, event: Json, heading: Heading) -> Json | None:
        return self.headed(rebuild(event, self.event_shape), heading, self.event_object)

    def headed(self, body: Json, heading: Heading, kind: str) -> Json:
        document = {
            "id": heading.id,
            "object": kind,
            "created": heading.created,
            "model": heading.model,
            "choices": body.get("choices") or [],
        }
        if usage := body.get("usage"):
            if not heading.show_cache_counters:
                usage.pop("prompt_tokens_details", None)
            document["usage"] = usage
        return document

    def choice_event(self, choice: Json, heading: Heading) -> Json:
        return self.headed({"choices": [{"finish_reason": None, **choice}]}, heading, self.event_object)

    def bare(self, event: Json, choices: list[Json]) -> Piece:
        """Returns `event` as a piece with no text, with only these choices and no usage."""
        return Piece(
            None,
            event={name: value for name, value in event.items() if name != "usage"} | {"choices": choices},
        )

    def usage_pieces(self, event: Json) -> Iterator[Piece]:
        if "usage" in event:
            yield Piece(None, event=event | {"choices": []})

    def assemble(self, events: list[Json], heading: Heading) -> Json:
        parts: dict[int, list[Json]] = {}
        usage = None
        for event in events:
            usage = event.get("usage", usage)
            for choice in event["choices"]:
                parts.setdefault(choice.get("index") or 0, []).append(choice)
        if not parts:
            raise ShapeError("is required", "choices")
        choices = [
            {
                "index": index,
                **self.join(chunks),
                "logprobs": _join_logprobs(chunks),
                "finish_reason": next((c["finish_reason"] for c in chunks if c.get("finish_reason")), None),
            }
            for index, chunks in sorted(parts.items())
        ]
        return self.headed({"choices": choices, "usage": usage}, heading, self.reply_object)

    def join(self, chunks: list[Json]) -> Json:
        """Build the body of one choice from its chunks."""
        raise NotImplementedError

    def continued(self, request: Json, text: str) -> Json:
        """Returns the request that makes the engine go on from `text`."""
        raise NotImplementedError


def _join_logprobs(chunks: list[Json]) -> Json | None:
    joined: Json = {}
    for chunk in chunks:
        if type(logprobs := chunk.get("logprobs")) is dict:
            for name, values in logprobs.items():
                if type(values) is list:
                    joined.setdefault(name, []).extend(values)
    return joined or None
