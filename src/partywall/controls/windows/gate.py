"""Keep an engine's windows by the clock: let calls in during their turn, and make each boundary's decision."""

import asyncio
import contextlib
from collections.abc import Callable

from partywall.controls.core.demand import Demand
from partywall.controls.windows.core.boundaries import Boundaries
from partywall.controls.windows.core.calendar import Calendar, Segment, Turn
from partywall.gateway.events import warn
from partywall.gateway.quota.account import Account, Exhausted, Receipt
from partywall.gateway.refusal import overruns_spent, store_unavailable
from partywall.gateway.store.interface import StoreError
from partywall.gateway.store.leases import Leases
from partywall.net.clock import now, sleep_until

# These are fractions of the guard. A segment may start this much after its nominal time.
_GRACE = 0.25
# An overrun is declared `_DECIDE` before the turn ends, and replicas read that decision `_READ` before it ends.
_DECIDE = 0.6
_READ = 0.2


class WindowGate:
    def __init__(self, name: str, calendar: Calendar, leases: Leases, budget: Account, price: int) -> None:
        self.name, self.calendar, self._leases, self.budget, self.price = name, calendar, leases, budget, price
        self.overruns = 0
        self.exhausted = self._store_failed = False
        self._boundaries = Boundaries()
        self._inside: dict[object, tuple[int, Callable[[], None]]] = {}
        self._held: Receipt | None = None
        self._changed = asyncio.Event()

    async def wait(self, demand: Demand, done: int) -> Turn:
        """Wait until a segment of this request could start, and return that segment's turn."""
        # All wait on one event, since equal timers would wake in an order that depends on everyone else's.
        while not (segment := self.segment_now(demand, done)):
            await self._changed.wait()
            if self.exhausted or self._store_failed:
                raise overruns_spent() if self.exhausted else store_unavailable()
        return segment.turn

    def segment_now(self, demand: Demand, done: int) -> Segment | None:
        segment = self.calendar.next_segment(demand, now() - _GRACE * self.calendar.guard, done)
        is_open = segment.start <= now() + 1e-9 and segment.turn.number == self._boundaries.open_turn
        return segment if is_open else None

    def enter(self, holder: object, segment: Segment, on_overrun: Callable[[], None]) -> None:
        """The engine counts as busy until `holder` leaves."""
        self._inside[holder] = segment.turn.number, on_overrun

    def leave(self, holder: object) -> None:
        self._inside.pop(holder, None)

    async def keep(self) -> None:
        turn, guard = next(self.calendar.from_time(now())), self.calendar.guard
        await self._open(turn)
        try:
            while True:
                following = next(self.calendar.from_time(turn.end + guard / 2))
                await sleep_until(turn.end - _DECIDE * guard)
                self._boundaries.close(engine_is_busy=bool(self._inside))
                if self._boundaries.overran:
                    await self._declare_overrun(turn, following)
                await sleep_until(turn.end - _READ * guard)
                await self._open(following)
                turn = following
        finally:
            if self._held:
                self.budget.refund(self._held, self._held.amount)
            self._held, self.budget.reserved = None, 0

    async def _declare_overrun(self, turn: Turn, following: Turn) -> None:
        if self._held:
            self.overruns += 1
            warn("window_overrun", backend=self.name)
        self._held, told = None, False
        self.budget.reserve(-self.budget.reserved)
        with contextlib.suppress(StoreError):
            await self._leases.raise_flag(self._flag(following), following.end - now() + 1)
            told = True
        # A call gets one cancelled turn in which to finish, if that turn is paid for and the others know of it.
        for number, on_overrun in list(self._inside.values()):
            if number < turn.number or self._boundaries.unpaid or not told:
                on_overrun()

    async def _open(self, turn: Turn) -> None:
        self._store_failed, overran_elsewhere = False, True
        try:
            await self._hold_the_price()
            overran_elsewhere = await self._leases.flag_is_raised(self._flag(turn))
        except Exhausted:
            if not self.exhausted:
                warn("overrun_allowance_spent", backend=self.name)
            self.exhausted = True
        except StoreError:
            self._store_failed = True
        self._boundaries.fund(self._held is not None)
        await sleep_until(turn.start)
        self._boundaries.open(turn.number, overran_elsewhere)
        self._changed.set()
        self._changed = asyncio.Event()

    async def _hold_the_price(self) -> None:
        if self._held is None or not self.budget.is_current(self._held):
            self._held, self.budget.reserved = None, 0
            self._held = await self.budget.take(self.price)
            self.budget.reserve(self.price)
        self.exhausted = False

    def _flag(self, turn: Turn) -> str:
        return f"cancelled:{self.name}:{turn.number}"
