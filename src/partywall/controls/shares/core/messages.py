"""What a gateway and a scheduler tell each other: stamps on requests, marks on replies, and control messages."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity, Table

VERSION = 4
FIELD = "partywall"
"""This field holds the stamp in a request's `vllm_xargs`, and a mark in a stream's event."""
WITHHELD = "later"
"""The scheduler sends this in place of a mark, to tell the API server that an output goes with the next."""
MARKS_HEADER = "x-partywall-marks"
"""This header holds a plain reply's mark. On a stream it is an empty list, and says that marks will come."""
CONTROL_PATH = "/partywall/control"
Removal = Literal["hung_up", "too_large", "no_share", "slow_grammar", "looked_up"]


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


class Stamp(NamedTuple):
    id: str
    share: str
    not_before: int
    looks_up: bool = False
    """A canary's look-up only reports how much of its prompt the share has cached. It never joins the share."""
    gateway: str = ""
    slot: int = 0
    """The slot is the request's bit in the `due` of that gateway's marks."""
    streamed: bool = True
    sender: str = ""
    """This is set on a request that may have a grammar, and is the same for all of one tenant's requests."""


@dataclass(frozen=True)
class Mark:
    """A mark closes one step's part of a reply. Its first six fields are the same for a gateway's whole step."""

    time: int
    """The step had to finish by this time."""
    stalls: int = 0
    """This counts the scheduler's stalls so far."""
    misses: int = 0
    """This counts the requests and hang-ups that have reached the scheduler late."""
    due: int = 0
    """This has a bit for each of the gateway's requests that has a part from this step."""
    previous: int = 0
    """This is the `time` of the last step that had a part for the gateway."""
    previous_due: int = 0
    scheduler: str | None = None
    """This field and the later ones are set only in a reply's first and last marks.
    The name is empty if the scheduler had no table, or did not accept the stamp."""
    share: str | None = None
    arrived: int | None = None
    """If the stamp had no time, this is the latest cutoff on arrival. A stamp up to then would have been late."""
    admitted: int | None = None
    cached: int | None = None
    attempt: int = 0
    """The request joined its share on this attempt. Above 0, it was late."""
    late: bool = False
    """This is true if the request left its share at a time that its own stamps did not fix."""
    cutoff: int | None = None
    """Only the last mark has a cutoff. Every hang-up up to this time should have been carried out."""
    ending: Removal | None = None
    limit: int | None = None
    """If the ending is `too_large`, this is the number of tokens that the share holds."""


@dataclass(frozen=True)
class Proposal:
    table: Table | None
    since: int
    """The table starts at this time. Of two proposals that differ, the later one wins."""
    to_pool: tuple[str, ...] = ()
    """These shares are gone because their tenants are no longer sensitive."""
    level: int = 0
    """The level of this engine's stalls falls to 0 at this time. A scheduler that has restarted takes it over."""


@dataclass(frozen=True)
class Order:
    """An order goes from a gateway to a scheduler."""

    time: int = 0
    nonce: str = ""
    proposal: Proposal | None = None
    hang_ups: tuple[tuple[str, int], ...] = ()
    """Each pair is the id of a request's stamp, and the time at which the request is to leave."""
    measure: bool = False
    varies: bool = False
    """This is true if the numerics probe has given another digest than the table's."""


@dataclass(frozen=True)
class ShareStatus:
    requests: int
    spent_ms: float
    largest: int
    sequences: int


@dataclass(frozen=True)
class Status:
    """A status is the scheduler's answer to an `Order`."""

    time: int
    nonce: str
    scheduler: str
    problem: str | None
    """This says why the proposal was not taken, or is None if there was no problem."""
    table: Table | None
    whole: Capacity
    kv_tokens: int
    block: int
    is_invariant: bool
    """This is true if the engine's settings promise batch invariance, and no probe has shown otherwise."""
    shares: dict[str, ShareStatus]
    lag: int
    misses: int
    stalls: int
    pace: float
    grace: int
    steps: list[tuple[Work, int, int]]
    """An order to `measure` gets each step's work, how long it took, and how much of its grace it used."""

    @property
    def is_joined(self) -> bool:
        return bool(self.table and self.table.on_engine(self.is_invariant).joined)
