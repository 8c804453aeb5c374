"""OpenAI text completions."""

from collections.abc import Iterator
from typing import Any

from partywall.wire.choices import CHOICE, REQUEST, USAGE, ChoicesDialect
from partywall.wire.dialect import Piece, Stamp
from partywall.wire.shape import Json, ShapeError

_REQUEST: Json = {**REQUEST, "prompt": (str, [str]), "logprobs": int, "echo": bool, "best_of": int}
_REPLY: Json = {"choices": [{**CHOICE, "text": str}], "usage": USAGE}


class Completions(ChoicesDialect):
    name = "completions"
    path = "/v1/completions"
    id_prefix = "cmpl-"
    prompt_field = "prompt"
    request_shape = _REQUEST
    reply_shape = event_shape = _REPLY
    reply_object = event_object = "text_completion"

    def rebuild_request(self, body: Json) -> Json:
        request = super().rebuild_request(body)
        # Client libraries send these at their defaults. Any other value multiplies or bypasses the work.
        if request.pop("echo", False):
            raise ShapeError("is not allowed through this gateway", "echo")
        if request.pop("best_of", 1) != 1:
            raise ShapeError("is not allowed through this gateway", "best_of")
        if type(prompt := request["prompt"]) is list:
            if len(prompt) > 1:
                raise ShapeError("must be one string: send each prompt as a request of its own", "prompt")
            request["prompt"] = prompt[0]
        return request

    def prefix_prompt(self, request: Json, prefix: str) -> None:
        request["prompt"] = prefix + request["prompt"]

    def reply_text(self, reply: Json) -> str:
        return "".join(choice.get("text") or "" for choice in reply["choices"])

    def split(self, event: Json) -> Iterator[Piece]:
        for choice in event["choices"]:
            index = choice.get("index") or 0
            if text := choice.get("text"):
                yield Piece((index, "content"), text)
            if reason := choice.get("finish_reason"):
                yield self.bare(event, [{"index": index, "text": "", "finish_reason": reason}])
        yield from self.usage_pieces(event)

    def text_event(self, channel: Any, text: str, stamp: Stamp) -> Json:
        return self.choice_event({"index": channel[0], "text": text}, stamp)

    def join(self, chunks: list[Json]) -> Json:
        return {"text": "".join(chunk.get("text") or "" for chunk in chunks)}

    def continued(self, request: Json, text: str) -> Json:
        return request | {"prompt": request["prompt"] + text}
