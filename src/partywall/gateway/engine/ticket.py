"""A request that is ready for an engine, and the interfaces through which its call reports."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

from msgspec import Struct, field

from partywall.controls.core.demand import Costs, Demand
from partywall.gateway.engine.engine import Engine
from partywall.gateway.store.reservation import HeldLease
from partywall.policy.plan import BackendPlan
from partywall.wire.dialect import Dialect, Heading, Usage
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Json, Notes, encode

CallState = Literal["waiting", "claiming", "running", "in_turn"]
SEED_BITS = 31
"""Every engine takes a seed of this size."""


class Ticket(Struct, frozen=True, eq=False):
    engine: Engine
    plan: BackendPlan
    """The engine's, when the ticket was made."""
    dialect: Dialect
    request: Json
    heading: Heading
    demand: Demand
    salt: str | None
    """None: reuse nothing, and leave nothing to be reused."""
    slots: range | None = None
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
    """An engine that samples all requests from one stream lets each count the others' tokens."""
    has_media: bool = False
    party: str = ""
    """Its tenant, if that is sensitive. Each party has connections of its own to the engine."""
    is_public: bool = True
    """Whether what becomes of it may change the backend's health, which every tenant sees."""
    fetch: "Fetch | None" = None
    """A control's own way to run it, in place of one plain call."""


def own_ticket(engine: Engine, dialect: Dialect, body: Json, salt: str | None, **fields: Any) -> Ticket:
    """For a request of the gateway's own, to the backend's first model unless `body` names another."""
    request = dialect.rebuild_request({"model": engine.first_model} | body, dialect.request_shape, Notes())
    demand = Demand(Costs(engine.plan.rules.timing, len(encode(request))), dialect.fewest_tokens, "")
    return Ticket(
        engine, engine.plan, dialect, request, Heading("", 0, ""), fields.pop("demand", demand), salt, **fields
    )


def liveness_ticket(engine: Engine, salt: str | None, **fields: Any) -> Ticket:
    """For the least request that shows whether the engine still completes any."""
    dialect = DIALECTS[min(engine.model_routes, key=lambda route: route not in engine.open_routes)]
    return own_ticket(engine, dialect, dialect.simple_request("Canary: alive?", dialect.fewest_tokens), salt, **fields)


class Answer(Struct, frozen=True):
    body: bytes
    """Empty if the reply went to the sink as events."""
    usage: Usage | None
    first_seconds: float = 0.0
    slot_was_warm: bool = True


class Sink:
    """Takes a reply as it comes. It never waits, so the engine is drained whatever the client does."""

    engine_fields: Json | None = None
    """What it adds to the engine's request."""
    own_events: bytes = b""
    """How the engine's events start that are meant for the sink itself."""
    takes_frames = False
    more_silence = 0.0
    """For how much longer than its `timeout` the engine may rightly say nothing."""

    def add(self, event: Json) -> None:
        """Take one rebuilt event."""

    def forward(self, frame: bytes) -> None:
        """With `takes_frames`: an event that repeats an earlier one with other text, ready to be written."""

    def read_headers(self, status: int, headers: dict[str, str]) -> None:
        """Like `read_own_event`, it may raise a `Refusal` to stop the call."""

    def read_own_event(self, data: bytes) -> None:
        pass


class Progress:
    """The call's owner. Any of these but `overran` may raise a `Refusal` to stop the call."""

    def enter(self, state: CallState) -> None:
        pass

    def overran(self) -> None:
        """The call has outlasted a whole cancelled turn."""

    def received(self, size: int, collected: bool) -> None:
        """A stream has grown by `size` bytes. `collected`: they are kept until it ends."""

    async def make_room(self, size: int) -> None:
        """A large plain reply of up to `size` bytes is about to be read."""


Add = Callable[[Json], None]
Fetch = Callable[[Ticket, Sink, Add | None, Progress], Awaitable[Answer]]
