"""An engine's error, as a tenant may see it."""

import re

from partywall.gateway.refusal import Refusal, unavailable
from partywall.wire.dialect import CONTEXT_EXCEEDED, count, dig, error_text
from partywall.wire.shape import Json, object_or_empty

_CALLERS_FAULT = (400, 404, 413, 422, 501)
_BUSY = (429, 503, 529)
_SALT_LIKE = re.compile(r"[0-9a-f]{12,}")
_TOO_LONG = re.compile(r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|prompt is too long", re.IGNORECASE)
# llama.cpp reports with a 500 whatever fails while it reads a request or fills in its template.
_IN_THE_REQUEST = re.compile(
    r"^(image|audio|video) input is not supported|^Failed to parse (tool|messages)|^\[json\.exception\.|"
    r"Jinja Exception|requires --jinja flag|^JSON schema conversion failed|^Cannot have 2 or more assistant messages"
)
_WORD = re.compile(r"[A-Za-z_]{1,64}")


def refusal_for(status: int, body: bytes) -> Refusal:
    if status in _CALLERS_FAULT or (status == 500 and _IN_THE_REQUEST.search(error_text(body))):
        words = _SALT_LIKE.sub("[hidden]", error_text(body))[:1000]
        status, details = 404 if status in (404, 501) else 400, _details(_error_in(body), words)
        return Refusal(
            status, "engine_rejected", f"the engine rejected the request: {words}", did_no_work=True, details=details
        )
    if status in _BUSY:
        # The engine's own Retry-After is dropped, since it would reveal other tenants' load.
        return unavailable("engine_busy", "the engine is too busy to take the request")
    return Refusal(502, "engine_failed", f"the engine failed with HTTP {status}", did_no_work=True)


def refusal_inside(body: bytes) -> Refusal:
    """Returns the refusal for an error that came in a reply with status 200."""
    error = _error_in(body)
    is_callers = error.get("type") == "invalid_request_error" or _TOO_LONG.search(error_text(body))
    return refusal_for(count(error.get("code")) or (400 if is_callers else 500), body)


def _error_in(body: bytes) -> Json:
    document = object_or_empty(body)
    error = document.get("error") or dig(document, "response", "error")
    return error if type(error) is dict else document


def _details(error: Json, words: str) -> Json:
    """Returns the fields of an error that a client uses to shorten its conversation."""
    details = {name: error[name] for name in ("n_ctx", "n_prompt_tokens") if count(error.get(name))}
    if type(kind := error.get("type")) is str and _WORD.fullmatch(kind):
        details["type"] = kind
    if error.get("code") == CONTEXT_EXCEEDED:
        details["code"] = CONTEXT_EXCEEDED
    if "code" in details or _TOO_LONG.search(words):
        details["reason"] = CONTEXT_EXCEEDED
    return details
