"""Why a request gets no reply, in terms that every dialect can render."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from partywall.net.exchange import JSON, Outlet
from partywall.wire.dialect import Dialect
from partywall.wire.shape import Json, encode


@dataclass(eq=False)
class Refusal(Exception):
    status: int
    code: str
    message: str
    param: str | None = None
    """This names the request's field that is at fault."""
    headers: Mapping[str, str] = field(default_factory=dict)
    did_no_work: bool = False
    """If this is true, the engine turned the request away, so it costs no tokens."""
    details: Json | None = None
    """These are the parts of the engine's error that clients act on."""
    was_sent: bool = True
    """If this is false, no engine has seen the request, so it may be sent to another."""

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[object, ...]:
        return Refusal, tuple(getattr(self, each.name) for each in fields(Refusal))

    def body(self, dialect: Dialect) -> bytes:
        return encode(dialect.error(self.status, self.code, self.message, self.param, self.details))

    def event(self, dialect: Dialect) -> Json:
        return dialect.error_event(self.status, self.code, self.message, self.details)

    def send(self, outlet: Outlet, dialect: Dialect, headers: Mapping[str, str]) -> None:
        outlet.respond(self.status, {**JSON, **headers, **self.headers}, self.body(dialect))


def invalid(param: str, problem: str) -> Refusal:
    return Refusal(400, "invalid_request", f"`{param}` {problem}" if param else f"the body {problem}", param or None)


def unavailable(code: str, message: str) -> Refusal:
    return Refusal(503, code, message, headers={"retry-after": "2"}, did_no_work=True)


def too_many(code: str, message: str) -> Refusal:
    return Refusal(429, code, message, headers={"retry-after": "1"})


def store_unavailable() -> Refusal:
    return unavailable("store_unavailable", "the gateway cannot meter requests just now")


def overruns_spent() -> Refusal:
    return unavailable("overrun_allowance_spent", "the engine's windows overran too often in this period")


def engine_down() -> Refusal:
    return unavailable("engine_unavailable", "the engine is not serving just now")


def unreachable() -> Refusal:
    return Refusal(502, "engine_unreachable", "the engine cannot be reached", did_no_work=True)


def abandoned() -> Refusal:
    return Refusal(499, "client_closed", "the client hung up")
