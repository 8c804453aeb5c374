"""A request that is ready for an engine, and the interfaces through which its call reports."""

import secrets
from functools import partial
from typing import Literal, Protocol

from msgspec import Struct, field

from partywall.controls.core.demand import Demand
from partywall.controls.shares.core.messages import Mark
from partywall.gateway.backend.backend import Backend
from partywall.gateway.store.reservation import HeldLease
from partywall.wire.dialect import Dialect, Heading, Usage
from partywall.wire.shape import Json

CallState = Literal["waiting", "claiming", "running", "in_turn"]
SEED_BITS = 31
"""Every engine takes a seed of this size."""


class ShareTerms(Struct, frozen=True):
    """Fixed when a request is admitted. Times are seconds."""

    name: str
    tick: float
    hold: float
    allowance: float
    """From the request's start to its stamp."""
    hang_up_allowance: float
    most_tokens: int
    has_grammar: bool


class Ticket(Struct, frozen=True, eq=False):
    backend: Backend
    dialect: Dialect
    request: Json
    heading: Heading
    demand: Demand
    salt: str | None
    """None: reuse nothing, and leave nothing to be reused."""
    slots: range | None
    """The engine's slots that it may take, where they are counted."""
    streamed: bool = False
    wants_usage: bool = False
    tenant: str | None = None
    """None for the gateway's own requests, which may use a closed route."""
    bulk: bytes = b""
    """Fields too large to handle on the event loop, as JSON from a comma to the closing brace."""
    rank: int | None = None
    force_reuse: bool = False
    """For canaries only: ask for reuse even in a slot that is someone else's."""
    reservation: HeldLease | None = None
    """For canaries only: the slot, which their check already holds."""
    imposed_cap: int | None = None
    """The cap on output tokens, where the gateway and not the client set it."""
    seed: int = field(default_factory=partial(secrets.randbits, SEED_BITS))
    """Where load is hidden. An engine that samples all requests from one stream lets each count the others' tokens."""
    share: ShareTerms | None = None
    share_stamp: str = ""
    """Sealed, once the request has a start."""

    @property
    def is_public(self) -> bool:
        """Whether what becomes of it may change the backend's health, which every tenant sees."""
        return not (self.share and self.share.name)


class Answer(Struct, frozen=True):
    body: bytes
    """Empty if the reply went to the sink as events."""
    usage: Usage | None
    first_seconds: float = 0.0
    slot_was_warm: bool = True


class Sink(Protocol):
    def add(self, event: Json) -> None:
        """Take one rebuilt event. It never waits, so the engine is drained whatever the client does."""


class Progress(Protocol):
    """The call's owner. Any of these but `overran` may raise a `Refusal` to stop the call."""

    def enter(self, state: CallState) -> None: ...

    def marked(self, mark: Mark) -> None:
        """What follows of a stamped request's reply was made in this tick."""

    def overran(self) -> None:
        """The call has outlasted a whole cancelled turn."""

    def received(self, size: int, collected: bool) -> None:
        """A stream has grown by `size` bytes. `collected`: they are kept until it ends."""

    async def make_room(self, size: int) -> None:
        """A large plain reply of up to `size` bytes is about to be read."""


class Unattended:
    """The sink and the owner of a call that nobody reads or stops."""

    def add(self, event: Json) -> None:
        pass

    def enter(self, state: CallState) -> None:
        pass

    def marked(self, mark: Mark) -> None:
        pass

    def overran(self) -> None:
        pass

    def received(self, size: int, collected: bool) -> None:
        pass

    async def make_room(self, size: int) -> None:
        pass
