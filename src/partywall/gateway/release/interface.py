"""What the two ways of releasing a reply have in common."""

from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from partywall.controls.core.ordering import Place
from partywall.gateway.backend.ticket import Answer, Ticket
from partywall.gateway.refusal import Refusal
from partywall.net.exchange import Outlet
from partywall.wire.shape import Json


class Ending(Struct, frozen=True):
    refusal: Refusal | None
    """The error that was sent, if any."""
    on_time: bool = True
    scheduled_at: float | None = None


class Recipient(Struct, frozen=True):
    ticket: Ticket
    outlet: Outlet
    headers: Mapping[str, str]
    place: Place
    on_end: Callable[[Ending], None]
    """Called once, with the reply's last write."""


class Release(Protocol):
    """Takes the engine's events, and then `finish` or `fail`. None of them waits."""

    def add(self, event: Json) -> None: ...
    def finish(self, answer: Answer) -> None: ...
    def fail(self, refusal: Refusal) -> None: ...

    def stop(self) -> None:
        """Write nothing more."""

    @property
    def is_holding(self) -> bool:
        """Whether events stay here for now."""
