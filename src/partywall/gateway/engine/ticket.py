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
    """This is the plan that the engine had when the ticket was made."""
    dialect: Dialect
    request: Json
    heading: Heading
    demand: Demand
    salt: str | None
    """With None, the request reuses nothing and leaves nothing to be reused."""
    slots: range | None = None
    """The request may take one of these slots. None means that the engine's slots are not counted."""
    streamed: bool = False
    wants_usage: bool = False
    tenant: str | None = None
    """The tenant is None for the gateway's own requests, which may use a closed route."""
    bulk: bytes = b""
    """This holds the fields too large to handle on the event loop, as JSON from a comma to the closing brace."""
    rank: int | None = None
    force_reuse: bool = False
    """A canary sets this to ask for reuse even in a slot that is someone else's."""
    reservation: HeldLease | None = None
    """A canary sets this to run in the slot that its check already holds."""
    imposed_cap: int | None = None
    """This is the cap on output tokens if the gateway set it, and None if the client did or there is none."""
    seed: int = field(default_factory=partial(secrets.randbits, SEED_BITS))
    """Each request has a seed, since with one shared random stream a request could count the others' tokens."""
    has_media: bool = False
    party: str = ""
    """The party is the tenant if that is sensitive, or else empty. Each party has its own connections to the engine."""
    is_public: bool = True
    """If this is true, the request's outcome may change the backend's health, which every tenant sees."""
    fetch: "Fetch | None" = None
    """A control may set this to run the ticket in its own way, in place of one plain call."""


def own_ticket(engine: Engine, dialect: Dialect, body: Json, salt: str | None, **fields: Any) -> Ticket:
    """Make a ticket for a request of the gateway's own, to the backend's first model unless `body` names another."""
    request = dialect.rebuild_request({"model": engine.first_model} | body, dialect.request_shape, Notes())
    demand = Demand(Costs(engine.plan.rules.timing, len(encode(request))), dialect.fewest_tokens, "")
    return Ticket(
        engine, engine.plan, dialect, request, Heading("", 0, ""), fields.pop("demand", demand), salt, **fields
    )


def liveness_ticket(engine: Engine, salt: str | None, **fields: Any) -> Ticket:
    """Make a ticket for the smallest request that shows whether the engine still completes any."""
    dialect = DIALECTS[min(engine.model_routes, key=lambda route: route not in engine.open_routes)]
    return own_ticket(engine, dialect, dialect.simple_request("Canary: alive?", dialect.fewest_tokens), salt, **fields)


class Answer(Struct, frozen=True):
    body: bytes
    """The body is empty if the reply went to the sink as events."""
    usage: Usage | None
    first_seconds: float = 0.0
    slot_was_warm: bool = True


class Sink:
    """A sink takes a reply as it comes. It never waits, so the engine is drained whatever the client does."""

    engine_fields: Json | None = None
    """The sink adds these fields to the engine's request."""
    own_events: bytes = b""
    """An engine's event that starts with these bytes goes to `read_own_event`, and not to the client."""
    takes_frames = False
    more_silence = 0.0
    """The engine may be silent for this many seconds beyond its `timeout`."""

    def add(self, event: Json) -> None:
        """Take one rebuilt event."""

    def forward(self, frame: bytes) -> None:
        """Take a ready frame that repeats an earlier event with other text. This needs `takes_frames`."""

    def read_headers(self, status: int, headers: dict[str, str]) -> None:
        """This method and `read_own_event` may raise a `Refusal` to stop the call."""

    def read_own_event(self, data: bytes) -> None:
        pass


class Progress:
    """A call reports to its owner through this. Any method but `overran` may raise a `Refusal` to stop the call."""

    def enter(self, state: CallState) -> None:
        pass

    def overran(self) -> None:
        """The call has outlasted a whole cancelled turn."""

    def received(self, size: int, collected: bool) -> None:
        """The stream has grown by `size` bytes. With `collected`, they are kept until it ends."""

    async def make_room(self, size: int) -> None:
        """A large plain reply of up to `size` bytes is about to be read."""


Add = Callable[[Json], None]
Fetch = Callable[[Ticket, Sink, Add | None, Progress], Awaitable[Answer]]
