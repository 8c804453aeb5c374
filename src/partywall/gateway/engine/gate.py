"""Keep an engine's windows.

Invariant: each boundary is one public yes/no decision. If the engine is still busy near the end of a
turn, the whole next turn is cancelled, so nobody sees by how much it ran over. A turn opens only if
the backend's allowance can pay for its overrun.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from partywall.gateway.events import warn
from partywall.gateway.ledger.account import Account, Exhausted, Receipt
from partywall.gateway.refusal import allowance_spent, store_unavailable
from partywall.gateway.store.interface import StoreError
from partywall.gateway.store.leases import Leases
from partywall.isolation.calendar import Calendar, Demand, Segment, Turn
from partywall.net.clock import now, sleep_until

# Shares of the guard. A segment may start this much after its nominal time...
_GRACE = 0.25
# ...an overrun is declared this long before the turn ends, and replicas read that this long before.
_DECIDE = 0.6
_READ = 0.2


class WindowGate:
    def __init__(self, name: str, calendar: Calendar, leases: Leases, allowance: Account, price: int) -> None:
        self.name, self.calendar, self._leases, self.allowance, self.price = name, calendar, leases, allowance, price
        self.overruns = 0
        self.exhausted = self._store_failed = False
        self._running: dict[Callable[[], None], int] = {}
        self._held: Receipt | None = None
        self._open = -1
        self._changed = asyncio.Event()

    async def wait(self, demand: Demand, done: int) -> None:
        """Wait until a segment of this request could start."""
        # One event, not a timer each: equal timers wake in an order that depends on everyone else's.
        while not self.segment_now(demand, done):
            await self._changed.wait()
            if self.exhausted or self._store_failed:
                raise allowance_spent() if self.exhausted else store_unavailable()

    def segment_now(self, demand: Demand, done: int) -> Segment | None:
        segment = self.calendar.next_segment(demand, now() - _GRACE * self.calendar.guard, done)
        return segment if segment.start <= now() + 1e-9 and segment.turn.number == self._open else None

    @contextlib.contextmanager
    def running(self, segment: Segment, abort: Callable[[], None]) -> Iterator[None]:
        self._running[abort] = segment.turn.number
        try:
            yield
        finally:
            del self._running[abort]

    async def keep(self) -> None:
        turn, guard = next(self.calendar.from_time(now())), self.calendar.guard
        await self._decide(turn, cancelled=False)
        try:
            while True:
                following = next(self.calendar.from_time(turn.end + guard / 2))
                await sleep_until(turn.end - _DECIDE * guard)
                self._open = -1
                if overran := bool(self._running):
                    await self._declare_overrun(turn, following)
                await sleep_until(turn.end - _READ * guard)
                await self._decide(following, overran)
                turn = following
        finally:
            if self._held:
                self.allowance.refund(self._held, self._held.amount)

    async def _declare_overrun(self, turn: Turn, following: Turn) -> None:
        self.overruns += 1
        paid, self._held = self._held is not None, None
        warn("window_overrun", backend=self.name)
        try:
            await self._leases.raise_flag(f"cancelled:{self.name}:{following.number}", following.end - now() + 1)
        except StoreError:
            paid = False
        for abort, number in list(self._running.items()):
            if number < turn.number or not paid:
                abort()

    async def _decide(self, turn: Turn, cancelled: bool) -> None:
        self._store_failed = False
        try:
            if self._held is None or not self.allowance.is_current(self._held):
                self._held = None
                self._held = await self.allowance.take(self.price)
            self.exhausted = False
            cancelled = cancelled or await self._leases.flag_is_raised(f"cancelled:{self.name}:{turn.number}")
        except Exhausted:
            if not self.exhausted:
                warn("overrun_allowance_spent", backend=self.name)
            cancelled = self.exhausted = True
        except StoreError:
            cancelled = self._store_failed = True
        await sleep_until(turn.start)
        self._open = -1 if cancelled else turn.number
        self._changed.set()
        self._changed = asyncio.Event()
