"""Rebuild a client's body from the allowlist. It touches no shared state, so a child process can do it."""

from msgspec import Struct

from partywall.gateway.refusal import invalid
from partywall.wire.dialect import Dialect
from partywall.wire.shape import Json, ShapeError, decode_object, encode

_LONGEST_MODEL_NAME = 512
# Each input of an embeddings request is a sequence of its own in the engine.
_BYTES_PER_EXTRA_INPUT = 256
_BULKY_FIELD_BYTES = 4096


class Parsed(Struct, frozen=True):
    request: Json
    features: set[str]
    size: int
    bulky_fields: tuple[str, ...] = ()
    """Left out of `request`."""


def parse(body: bytes, dialect: Dialect) -> Parsed:
    try:
        request = dialect.rebuild_request(decode_object(body))
    except ShapeError as error:
        raise invalid(error.field, error.problem) from None
    if len(request.get("model", "")) > _LONGEST_MODEL_NAME:
        raise invalid("model", "is too long")
    size = len(encode(request))
    if dialect.name == "embeddings" and type(inputs := request["input"]) is list:
        size += _BYTES_PER_EXTRA_INPUT * max(0, sum(type(item) is not int for item in inputs) - 1)
    return Parsed(request, dialect.features(request), size)


def parse_heavy(body: bytes, dialect: Dialect) -> tuple[Parsed, bytes]:
    """Also gives the ticket's `bulk`, so that the gateway never decodes it."""
    parsed = parse(body, dialect)
    # The gateway reads and writes only scalars, which therefore stay in the request.
    names = [name for name, value in parsed.request.items() if type(value) not in (int, float, bool)]
    bulky = {name: parsed.request[name] for name in names if len(encode(parsed.request[name])) > _BULKY_FIELD_BYTES}
    small = {name: value for name, value in parsed.request.items() if name not in bulky}
    return Parsed(small, parsed.features, parsed.size, tuple(bulky)), b"," + encode(bulky)[1:] if bulky else b""
