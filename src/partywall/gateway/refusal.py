"""Why a request gets no reply, in terms that every dialect can render."""

from collections.abc import Mapping

from partywall.net.exchange import JSON, Outlet
from partywall.wire.dialect import Dialect
from partywall.wire.shape import encode


class Refusal(Exception):
    def __init__(
        self, status: int, code: str, message: str, field: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.field, self.headers = status, code, message, field, headers or {}

    def send(self, outlet: Outlet, dialect: Dialect, headers: Mapping[str, str]) -> None:
        body = encode(dialect.error(self.status, self.code, self.message, self.field))
        outlet.respond(self.status, {**JSON, **headers, **self.headers}, body)


def invalid(field: str, problem: str) -> Refusal:
    return Refusal(400, "invalid_request", f"`{field}` {problem}" if field else f"the body {problem}", field or None)


def unavailable(code: str, message: str) -> Refusal:
    return Refusal(503, code, message, headers={"retry-after": "2"})


def store_unavailable() -> Refusal:
    return unavailable("store_unavailable", "the gateway cannot meter requests just now")


def allowance_spent() -> Refusal:
    return unavailable("overrun_allowance_spent", "the engine's windows overran too often in this period")


def abandoned() -> Refusal:
    return Refusal(499, "client_closed", "the client hung up")
