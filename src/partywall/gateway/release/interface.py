"""A control gives each request a `Schedule`, which makes the request's `Release` when the request starts."""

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
    """This is the error that was sent, or None if the reply succeeded."""
    on_time: bool = True
    scheduled_at: float | None = None
    slip_bits: float = 0.0
    """This is the price of the reply's slip, where that may be less than was reserved."""


class Recipient(Struct, frozen=True):
    ticket: Ticket
    outlet: Outlet
    headers: Mapping[str, str]
    place: Place
    on_end: Callable[[Ending], None]
    """This is called once, with the reply's last write."""
    timer: DeadlineTimer
    rng: random.Random


class Release(Sink, ABC):
    """A release takes the engine's events, and then `finish` or `fail`. None of these calls waits."""

    @abstractmethod
    def finish(self, answer: Answer) -> None: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """Write nothing more."""

    @property
    def is_holding(self) -> bool:
        """Returns whether events are being buffered here, and not yet written to the client."""
        return True

    def hang_up(self, at: float) -> bool:
        """Note that the client of a request with deadlines hung up. Returns whether it will still end on schedule."""
        return True


class Schedule(ABC):
    has_deadlines = False
    """If this is true, the schedule fixes the time of everything that the tenant sees of the request."""
    worst_bits = 0.0
    """This many bits of the leakage budget are reserved for the request."""

    async def wait(self, time: float) -> float:
        """Wait until a request that has its lane from `time` may start, and return that time. May raise a `Refusal`."""
        return time

    @abstractmethod
    def start(self, to: Recipient, time: float) -> Release:
        """Make the release for a request that starts at `time`, or raise a `Refusal`."""

    def start_behind_a_hold(self, to: Recipient, first: float) -> Release:
        """Start a release for events that another release has held to their deadlines, all at or after `first`."""
        return self.start(to, first)
