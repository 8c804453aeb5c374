"""What a gateway and a scheduler tell each other: stamps on requests, marks on replies, and control messages."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity, Table

VERSION = 4
FIELD = "partywall"
"""Holds the stamp in a request's `vllm_xargs`, and a mark in a stream's event."""
WITHHELD = "later"
"""In place of a mark, from the scheduler to the API server: this output goes with the next."""
MARKS_HEADER = "x-partywall-marks"
"""Holds a plain reply's mark. On a stream it is an empty list, and says that marks will come."""
CONTROL_PATH = "/partywall/control"
Removal = Literal["hung_up", "too_large", "no_share", "slow_grammar", "looked_up"]


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


class Stamp(NamedTuple):
    id: str
    share: str
    not_before: int
    looks_up: bool = False
    """For a canary: only say how much of its prompt the share has cached. It never joins the share."""
    gateway: str = ""
    slot: int = 0
    """Its bit in the `due` of that gateway's marks."""
    streamed: bool = True
    sender: str = ""
    """For a request that may have a grammar: the same for all of one tenant's."""


@dataclass(frozen=True)
class Mark:
    """Closes the part of a reply that one step made. The first six fields are the same for a gateway's whole step."""

    time: int
    """By when the step had to finish."""
    stalls: int = 0
    """How many this scheduler has had."""
    misses: int = 0
    """How many requests and hang-ups have reached it late."""
    due: int = 0
    """A bit for each of the gateway's requests that has a part from this step."""
    previous: int = 0
    """The `time` of the last step that had a part for the gateway."""
    previous_due: int = 0
    scheduler: str | None = None
    """From here on, only in a reply's first and last marks. Empty if it had no table, or did not accept the stamp."""
    share: str | None = None
    arrived: int | None = None
    """For a stamp with no time: the latest cutoff when the request came. A stamp up to then would have been late."""
    admitted: int | None = None
    cached: int | None = None
    attempt: int = 0
    """On which the request joined its share. Above 0 it was late."""
    late: bool = False
    """It left its share at a time that its own stamps did not fix."""
    cutoff: int | None = None
    """Only in the last mark: every hang-up up to this time should have been carried out."""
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
    level: int = 0
    """When the level of this engine's stalls will have fallen to 0, for a scheduler that has started again."""


@dataclass(frozen=True)
class Order:
    """From a gateway to a scheduler."""

    time: int = 0
    nonce: str = ""
    proposal: Proposal | None = None
    hang_ups: tuple[tuple[str, int], ...] = ()
    """The id of each request's stamp, and when it is to leave."""
    measure: bool = False
    varies: bool = False
    """The numerics probe has given another digest than the table's."""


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
    is_invariant: bool
    """Its settings promise numbers that do not follow the batch, and no probe has shown otherwise."""
    shares: dict[str, ShareStatus]
    lag: int
    misses: int
    stalls: int
    pace: float
    grace: int
    steps: list[tuple[Work, int, int]]
    """If asked to `measure`: each step's work, how long it took, and how much of its grace it used."""

    @property
    def is_joined(self) -> bool:
        return bool(self.table and self.table.on_engine(self.is_invariant).joined)
