"""Rebuild a client's body from the allowlist, in a child process if that is heavy work."""

import dataclasses
import re
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from partywall.gateway.offload import ALWAYS_LIGHT_BYTES, LIGHT_BYTES, Offloader, OffloadError, is_light
from partywall.gateway.refusal import Refusal, invalid
from partywall.gateway.request.balancing import conversation_of
from partywall.gateway.request.compression import decompress
from partywall.policy.plan import TenantPlan
from partywall.wire.dialect import Dialect
from partywall.wire.media import MOST_MEGAPIXELS, Medium, media_in
from partywall.wire.overrides import FieldRules, request_shape
from partywall.wire.shape import Json, Notes, ShapeError, decode_object, encode

_LONGEST_MODEL_NAME = 512
_BULKY_FIELD_BYTES = 4096
_MOST_NAMED, _MOST_MEDIA = 8, 1000
# A JSON escape can turn one byte into six, and clients add white space and labels.
_ESCAPE_FACTOR, _LABEL_BYTES = 6, 8192
_PLAIN_JSON = re.compile(rb"\s{0,1024}\{")


class Parsed(Struct, frozen=True):
    request: Json
    features: dict[str, str]
    size: int
    choices: int
    dropped: list[str]
    """These are the first few unknown fields, in characters that suit a header, a log and a metric."""
    conversation: bytes
    """This is a digest of the part of the prompt that stays the same from turn to turn."""
    media: list[Medium] = []
    """Media are measured in the child process, since a small file can be slow to open."""
    bulky_fields: tuple[str, ...] = ()
    """These fields are left out of `request`, and travel in the ticket's `bulk`."""


def largest_body(tenant: TenantPlan) -> int:
    return _ESCAPE_FACTOR * tenant.max_bytes + _LABEL_BYTES


async def parse(
    body: bytes, coding: str, limit: int, dialect: Dialect, tenant: TenantPlan, offloader: Offloader
) -> tuple[Parsed, bytes]:
    """Returns the parsed request and the ticket's `bulk`. `limit` bounds a compressed body once it is decoded."""
    # Some clients name a character set in Content-Encoding, and some proxies decode a body and keep its header.
    coding = "" if coding == "identity" or _PLAIN_JSON.match(body) else coding
    if coding and len(body) <= ALWAYS_LIGHT_BYTES and (plain := decompress(body, coding, min(limit, LIGHT_BYTES))):
        body, coding = plain, ""
    if not coding and is_light(body):
        parsed = rebuilt(body, dialect, tenant.field_rules)
        if not parsed.features.keys() & {"media", "inline_data"}:
            return parsed, b""
    try:
        return await offloader.run(tenant.name, rebuilt_in_bulk, body, coding, limit, dialect, tenant.field_rules)
    except OffloadError:
        raise Refusal(413, "request_too_large", "the request has too many values for the gateway to read") from None


def rebuilt(body: bytes, dialect: Dialect, rules: FieldRules) -> Parsed:
    notes = Notes(rules.unknown)
    try:
        request = dialect.rebuild_request(decode_object(body), request_shape(dialect, rules), notes)
    except ShapeError as error:
        refusal = invalid(error.field, error.problem)
        raise dataclasses.replace(refusal, details={"code": error.code} if error.code else None) from None
    if len(request.get("model", "")) > _LONGEST_MODEL_NAME:
        raise invalid("model", "is too long")
    dropped = [plain_name(path) for path in notes.dropped[:_MOST_NAMED]]
    size, choices = dialect.size(request), dialect.choices(request)
    return Parsed(request, notes.features, size, choices, dropped, conversation_of(dialect, request))


def rebuilt_in_bulk(body: bytes, coding: str, limit: int, dialect: Dialect, rules: FieldRules) -> tuple[Parsed, bytes]:
    plain = decompress(body, coding, limit) if coding else body
    if plain is None:
        raise Refusal(413, "request_too_large", f"the decoded body is larger than {limit} bytes; see max_prompt_kb")
    parsed = rebuilt(plain, dialect, rules)
    parsed = replace(parsed, media=list(islice(media_in(parsed.request), _MOST_MEDIA + 1)))
    if parsed.media:
        parsed.features.setdefault("media", "source")
    if len(parsed.media) > _MOST_MEDIA or any((each.megapixels or 0) > MOST_MEGAPIXELS for each in parsed.media):
        limits = f"{_MOST_MEDIA} images or other media, each of at most {MOST_MEGAPIXELS} megapixels"
        raise Refusal(413, "request_too_large", f"a request may hold {limits}")
    # The gateway reads and writes only numbers and short values, which therefore stay in the request.
    names = [name for name, value in parsed.request.items() if type(value) not in (int, float, bool)]
    bulky = {name: parsed.request[name] for name in names if len(encode(parsed.request[name])) > _BULKY_FIELD_BYTES}
    small = {name: value for name, value in parsed.request.items() if name not in bulky}
    return replace(parsed, request=small, bulky_fields=tuple(bulky)), b"," + encode(bulky)[1:] if bulky else b""


def plain_name(path: str) -> str:
    return re.sub(r"[^\w.\[\]-]", "_", path[:80], flags=re.ASCII) or "_"
