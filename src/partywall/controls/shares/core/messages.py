"""What a gateway and a scheduler tell each other: stamps on requests, marks on replies, and control messages."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity, Table

VERSION = 2
FIELD = "partywall"
"""Holds the stamp in a request's `vllm_xargs`, and a mark in a stream's event."""
MARKS_HEADER = "x-partywall-marks"
CONTROL_PATH = "/partywall/control"
SECRET_VARIABLE = "PARTYWALL_SECRET"
SHORTEST_SECRET = 16
Removal = Literal["hung_up", "too_large", "no_share", "slow_grammar", "looked_up"]


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


class Stamp(NamedTuple):
    id: str
    share: str
    not_before: int
    looks_up: bool = False
    """For a canary: only say how much of its prompt the share has cached. It never joins the share."""


@dataclass(frozen=True)
class Mark:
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


@dataclass(frozen=True)
class Proposal:
    table: Table | None
    since: int
    """When it starts. Of two that differ, the later one wins."""
    to_pool: tuple[str, ...] = ()
    """Shares that are gone because their tenants are no longer sensitive."""


@dataclass(frozen=True)
class Order:
    """From a gateway to a scheduler."""

    time: int = 0
    nonce: str = ""
    proposal: Proposal | None = None
    hang_ups: tuple[tuple[str, int], ...] = ()
    """The id of each request's stamp, and when it is to leave."""
    measure: bool = False


@dataclass(frozen=True)
class ShareStatus:
    requests: int
    spent_ms: float
    largest: int
    sequences: int


@dataclass(frozen=True)
class Status:
    """The answer to an `Order`."""

    time: int
    nonce: str
    scheduler: str
    problem: str | None
    """Why the proposal was not taken."""
    table: Table | None
    whole: Capacity
    kv_tokens: int
    block: int
    shares: dict[str, ShareStatus]
    lag: int
    misses: int
    steps: list[tuple[Work, int]]
    """If asked to `measure`: each step's work, and how long it took."""
