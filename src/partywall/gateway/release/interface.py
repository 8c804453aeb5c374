"""What a control gives a request: a schedule, which at the request's start gives a release."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from msgspec import Struct

from partywall.controls.core.ordering import Place
from partywall.gateway.engine.ticket import Answer, Sink, Ticket
from partywall.gateway.refusal import Refusal
from partywall.gateway.release.timer import DeadlineTimer
from partywall.net.exchange import Outlet


class Ending(Struct, frozen=True):
    refusal: Refusal | None
    """The error that was sent, if any."""
    on_time: bool = True
    scheduled_at: float | None = None
    slip_bits: float = 0.0
    """The price of its slip, where that may be less than was reserved."""


class Recipient(Struct, frozen=True):
    ticket: Ticket
    outlet: Outlet
    headers: Mapping[str, str]
    place: Place
    on_end: Callable[[Ending], None]
    """Called once, with the reply's last write."""
    timer: DeadlineTimer
    rng: random.Random


class Release(Sink, ABC):
    """Takes the engine's events, and then `finish` or `fail`. None of them waits."""

    @abstractmethod
    def finish(self, answer: Answer) -> None: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """Write nothing more."""

    @property
    def is_holding(self) -> bool:
        """Whether events stay here for now."""
        return True

    def hang_up(self, at: float) -> bool:
        """For a request with deadlines. Returns whether it will still end by its schedule."""
        return True


class Schedule(ABC):
    has_deadlines = False
    """Whether all that the tenant sees of the request is by this schedule."""
    worst_bits = 0.0
    """What is reserved for it."""

    async def wait(self, time: float) -> float:
        """Once the request has its lane, from `time`. Returns when it starts. May raise a `Refusal`."""
        return time

    @abstractmethod
    def start(self, to: Recipient, time: float) -> Release:
        """May raise a `Refusal`."""

    def start_behind_a_hold(self, to: Recipient, first: float) -> Release:
        """For events that another release has held to their deadlines, of which none is before `first`."""
        return self.start(to, first)
