"""The routes that generate nothing: embeddings, reranking and tokenising."""

from collections.abc import Sized

from partywall.wire.dialect import BYTES_PER_EXTRA_INPUT, Dialect, Heading
from partywall.wire.fields import encoding as fields
from partywall.wire.shape import Json, ShapeError, encode


class Embeddings(Dialect):
    name = "embeddings"
    path = "/v1/embeddings"
    prompt_field, other_prompt_field = "input", "messages"
    request_shape, reply_shape = fields.EMBEDDINGS_REQUEST, fields.EMBEDDINGS_REPLY

    def size(self, request: Json) -> int:
        inputs = request.get("input")
        count = sum(type(item) is not int for item in inputs) if type(inputs) is list else 1
        return super().size(request) + BYTES_PER_EXTRA_INPUT * max(0, count - 1)

    def rebuild_reply(self, reply: Json, heading: Heading) -> Json:
        if not reply.get("data"):
            raise ShapeError("is required", "data")
        return {"object": "list", "model": heading.model, **super().rebuild_reply(reply, heading)}


class Rerank(Dialect):
    name = "rerank"
    path = "/v1/rerank"
    aliases = ("/v2/rerank", "/v1/reranking")
    id_prefix = "rerank-"
    prompt_field = "documents"
    request_shape, reply_shape = fields.RERANK_REQUEST, fields.RERANK_REPLY

    def size(self, request: Json) -> int:
        # The engine reads the query again before each document.
        repeated = len(encode([request.get("query"), request.get("instruction")])) + BYTES_PER_EXTRA_INPUT
        return super().size(request) + repeated * (len(_documents(request["documents"])) - 1)

    def simple_request(self, prompt: str, max_tokens: int) -> Json:
        return {"query": prompt, "documents": ["yes"]}

    def rebuild_reply(self, reply: Json, heading: Heading) -> Json:
        if "results" not in reply:
            raise ShapeError("is required", "results")
        return {"id": heading.id, "model": heading.model, **super().rebuild_reply(reply, heading)}


def _documents(value: Json | list[object]) -> Sized:
    return value.get("content") or [value] if isinstance(value, dict) else value


class Tokenize(Dialect):
    name = "tokenize"
    path = "/tokenize"
    prompt_field = ""  # Each engine has its own name for the prompt.
    runs_model = False
    request_shape, reply_shape = fields.TOKENIZE_REQUEST, fields.TOKENIZE_REPLY


class Detokenize(Dialect):
    name = "detokenize"
    path = "/detokenize"
    prompt_field = "tokens"
    runs_model = False
    request_shape, reply_shape = fields.DETOKENIZE_REQUEST, fields.DETOKENIZE_REPLY
