"""OpenAI embeddings."""

from partywall.wire.dialect import OVERRIDDEN, Dialect, Stamp
from partywall.wire.shape import Json, ShapeError

_REQUEST: Json = {
    **OVERRIDDEN,
    "model": str,
    "input": (str, [(str, int, [int])]),
    "encoding_format": {"float", "base64"},
    "dimensions": int,
}
_REPLY: Json = {
    "data": [{"object": str, "index": int, "embedding": (str, list)}],
    "usage": {"prompt_tokens": int, "total_tokens": int},
}


class Embeddings(Dialect):
    name = "embeddings"
    path = "/v1/embeddings"
    prompt_field = "input"
    request_shape, reply_shape = _REQUEST, _REPLY

    def rebuild_reply(self, reply: Json, stamp: Stamp) -> Json:
        if not reply.get("data"):
            raise ShapeError("is required", "data")
        return {"object": "list", "model": stamp.model, **super().rebuild_reply(reply, stamp)}
