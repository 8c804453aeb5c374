"""A request that is ready for an engine."""

import asyncio
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from partywall.isolation.calendar import Demand
from partywall.wire.dialect import Dialect, Stamp, Usage
from partywall.wire.shape import Json

if TYPE_CHECKING:
    from partywall.gateway.engine.backend import Backend


class Sink(Protocol):
    def add(self, event: Json) -> None:
        """Take one rebuilt event. It never waits, so the engine is drained whatever the client does."""


class Job(Struct, eq=False):
    backend: "Backend"
    dialect: Dialect
    request: Json
    stamp: Stamp
    demand: Demand
    salt: str | None
    """None: reuse nothing, and leave nothing to be reused."""
    slots: range | None
    """The engine's leases that it may take, where they are counted."""
    streamed: bool = False
    wants_usage: bool = False
    needs_open_route: bool = False
    """True of every tenant's job. A route can close while it waits."""
    force_reuse: bool = False
    """For canaries only: ask for reuse even in a slot that is someone else's."""

    usage: Usage | None = None
    reached_engine: bool = False
    slot_was_warm: bool = True
    first_seconds: float = 0.0
    abandoned: bool = False
    must_continue: bool = False
    """While true, hanging up on the engine would leave its state unknown."""
    task: asyncio.Task[Any] | None = None

    def abandon(self) -> None:
        self.abandoned = True
        if self.task and not self.must_continue:
            self.task.cancel()
