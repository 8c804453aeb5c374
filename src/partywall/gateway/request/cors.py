"""Let web pages of the policy's origins call the gateway. Keys travel in headers, so cookies are never allowed."""

from partywall.net.address import is_valid_header
from partywall.net.exchange import Exchange
from partywall.policy.schema import Cors

_LIMITS = [f"x-ratelimit-{each}-{unit}" for each in ("limit", "remaining", "reset") for unit in ("requests", "tokens")]
_EXPOSED = ", ".join(["retry-after", "x-request-id", "x-partywall-dropped", "x-partywall-max-tokens", *_LIMITS])


def reply_headers(cors: Cors | None, exchange: Exchange) -> dict[str, str]:
    if cors is None:
        return {}
    allowed = next((origin for origin in cors.origins if origin in ("*", exchange.headers.get("origin"))), None)
    if allowed is None:
        return {"vary": "origin"}
    return {"vary": "origin", "access-control-allow-origin": allowed, "access-control-expose-headers": _EXPOSED}


def is_allowed_preflight(exchange: Exchange, headers: dict[str, str]) -> bool:
    return exchange.method == "OPTIONS" and "access-control-allow-origin" in headers


def preflight_headers(exchange: Exchange) -> dict[str, str]:
    # Any header is allowed, since none is forwarded.
    asked = exchange.headers.get("access-control-request-headers", "")
    return {
        "access-control-allow-methods": "GET, HEAD, POST",
        "access-control-allow-headers": asked if is_valid_header("x", asked) else "",
        "access-control-max-age": "600",
    }
