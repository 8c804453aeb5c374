"""OpenAI text completions."""

from collections.abc import Iterator
from typing import Any

from partywall.wire.choices import ChoicesDialect
from partywall.wire.dialect import Heading, Piece
from partywall.wire.fields.chat import COMPLETIONS_REPLY, COMPLETIONS_REQUEST
from partywall.wire.shape import Json, Notes


class Completions(ChoicesDialect):
    name = "completions"
    path = "/v1/completions"
    id_prefix = "cmpl-"
    prompt_field = "prompt"
    request_shape = COMPLETIONS_REQUEST
    reply_shape = event_shape = COMPLETIONS_REPLY
    reply_object = event_object = "text_completion"

    def rebuild_request(self, body: Json, shape: Json, notes: Notes) -> Json:
        request = super().rebuild_request(body, shape, notes)
        if type(prompt := request["prompt"]) is list and len(prompt) == 1 and type(prompt[0]) is str:
            request["prompt"] = prompt[0]
        elif type(prompt) is list:
            notes.features["moves_prefix"] = "prompt"  # There is no one text to put a prefix before.
        return request

    def choices(self, request: Json) -> int:
        prompt = request["prompt"]
        is_one = type(prompt) is str or all(type(token) is int for token in prompt)
        return super().choices(request) * (1 if is_one else len(prompt))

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

    def text_event(self, channel: Any, text: str, heading: Heading) -> Json:
        return self.choice_event({"index": channel[0], "text": text}, heading)

    def join(self, chunks: list[Json]) -> Json:
        return {"text": "".join(chunk.get("text") or "" for chunk in chunks)}

    def continued(self, request: Json, text: str) -> Json:
        return request | {"prompt": request["prompt"] + text}
