"""What a gateway and a scheduler tell each other: stamps on requests, marks on replies, and control messages."""

import hmac
import json
from typing import Any, Literal, NamedTuple

from partywall.controls.shares.core.step_cost import StepCost
from partywall.controls.shares.core.table import Share, Table

VERSION = 2
FIELD = "partywall"
"""Holds the stamp in a request's `vllm_xargs`, and a mark in a stream's event."""
MARKS_HEADER = "x-partywall-marks"
CONTROL_PATH = "/partywall/control"
SECRET_VARIABLE = "PARTYWALL_SECRET"
SHORTEST_SECRET = 16
Removal = Literal["hung_up", "too_large", "no_share", "slow_grammar", "looked_up"]
Message = dict[str, Any]


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


class Stamp(NamedTuple):
    id: str
    share: str
    not_before: int
    looks_up: bool = False
    """For a canary: only say how much of its prompt the share has cached. It never joins the share."""


class Mark(NamedTuple):
    """Stands before the part of a reply that was made in one tick. All but `time` is on the first and last alone."""

    time: int
    scheduler: str | None = None
    """Which one ran the request. Empty if it had no table, or did not accept the stamp."""
    share: str | None = None
    admitted: int | None = None
    cached: int | None = None
    late: bool | None = None
    """The request or its hang-up reached the scheduler after its tick."""
    ending: Removal | None = None
    limit: int | None = None
    """With `too_large`: the tokens that the share holds."""

    def encode(self) -> str:
        return json.dumps({name: value for name, value in self._asdict().items() if value is not None})


def mark_from(fields: Any) -> Mark:
    """Raises `ValueError` for what no scheduler writes."""
    if not (isinstance(fields, dict) and type(fields.get("time")) is int and fields.keys() <= set(Mark._fields)):
        raise ValueError("a malformed mark")
    return Mark(**fields)


class Seal:
    """Authenticates what passes between those who have the secret. A seal is good for one purpose and version."""

    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"partywall shares %d" % VERSION, "sha256")

    def close(self, purpose: str, content: Any) -> bytes:
        body = json.dumps(content).encode()
        return b"%d %b %b" % (VERSION, self._code(purpose, body), body)

    def open(self, purpose: str, sealed: bytes) -> Any:
        """Raises `ValueError` with the cause."""
        version, _, rest = sealed.partition(b" ")
        code, _, body = rest.partition(b" ")
        if version != b"%d" % VERSION:
            raise ValueError(f"it does not speak version {VERSION}; install one release of Partywall on both sides")
        if not hmac.compare_digest(code, self._code(purpose, body)):
            raise ValueError(f"its {SECRET_VARIABLE} is not the same")
        return json.loads(body)

    def write_stamp(self, stamp: Stamp) -> str:
        return self.close("stamp", stamp).decode()

    def read_stamp(self, text: object) -> Stamp | None:
        try:
            return Stamp(*self.open("stamp", str(text).encode()))
        except ValueError:
            return None

    def _code(self, purpose: str, body: bytes) -> bytes:
        return hmac.digest(self._key, b"%b\0%b" % (purpose.encode(), body), "sha256").hex().encode()


def table_from(content: list[Any]) -> Table:
    """The inverse of writing a table as JSON."""
    tick, cost, lending, shares = content
    return Table(tick, StepCost(*cost), lending, {name: Share(*share) for name, share in shares.items()})
