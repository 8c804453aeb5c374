"""One account's credit in this process, drawn from the store ahead of need.

Invariant: nothing is spent that the store has not already recorded. A crash therefore only
over-charges, by the credit in hand: at most 1.5% of the limit, plus what requests had reserved at once.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable

from msgspec import Struct

from partywall.gateway.background import spawn
from partywall.gateway.events import warn
from partywall.gateway.store.interface import Balance, Draw, Store, StoreError
from partywall.net.clock import next_multiple, sleep_until

_BLOCKS_PER_LIMIT = 100
_ASK_AGAIN_SECONDS = 1.0
_MOST_BLOCKS_KEPT = 2
_LOOK_AGAIN_SECONDS, _REPORT_DELAY_SECONDS, _PAUSE_SECONDS, _PATIENCE_SECONDS = 0.25, 1.1, 5.0, 120.0
_NO_CAP = 10**13


class Exhausted(Exception):
    pass


class Receipt(Struct, frozen=True):
    amount: int
    ends_at: float


class Account:
    def __init__(
        self,
        store: Store,
        name: str,
        limit: int,
        period: float,
        clock: Callable[[], float],
        changed: "dict[str, Account] | None" = None,
    ) -> None:
        """The account adds itself to `changed` whenever its credit changes."""
        self._store, self.name, self._clock = store, name, clock
        self._changed = {} if changed is None else changed
        self.reserved = 0
        """This much is held for requests' worst cases, and will most likely be refunded."""
        self.waited_until = 0.0
        """This is the time of a waiting request's latest retry. No request behind that one may start earlier."""
        self._wanting_since = self._wanted_at = 0.0
        self.limit, self.period = limit, period
        self.refuses = True
        """If this is false, a spent account only warns, and goes on granting."""
        self._warned_for = 0.0
        self._credit = 0
        self._seen = Balance()
        self.highest = Balance()
        """This is the highest balance seen in this period, which is restored if the store loses data."""
        self._drawing: asyncio.Task[StoreError | None] | None = None
        self._refused, self._dry_until = 0, 0.0

    @property
    def remaining(self) -> int:
        """The result is exact for one process. With several, credit that the others hold counts as used."""
        return max(0, self.limit - self._seen.used + self._credit) if self.seconds_left else self.limit

    @property
    def unspent(self) -> int:
        """Returns what remains, plus what is only reserved."""
        return min(self.limit, self.remaining + self.reserved)

    @property
    def unused(self) -> Balance:
        """Returns what the store counts as used, but this process has not spent."""
        return Balance(self._credit + self.reserved, self._seen.ends_at)

    def reserve(self, amount: int) -> None:
        self.reserved += amount
        self._changed[self.name] = self

    @property
    def seconds_left(self) -> float:
        left = self._seen.ends_at - self._clock()
        return left if left > 0 else 0.0

    def whole_seconds_left(self, time: float) -> int:
        """`time` is the request's arrival, so that the result does not show how long the store took."""
        left = self._seen.ends_at - time
        began_since = self.period < left < self.period + 1
        return math.ceil(self.period if began_since else max(0.0, left))

    def is_current(self, receipt: Receipt) -> bool:
        return receipt.ends_at == self._seen.ends_at and self.seconds_left > 0

    async def take(self, amount: int) -> Receipt:
        while self._clock() >= self._seen.ends_at or self._credit < amount:
            lately_refused = amount >= self._refused and self._clock() < min(self._dry_until, self._seen.ends_at)
            if self._drawing is None and lately_refused:
                raise Exhausted
            if error := await asyncio.shield(self._drawing or self._start_drawing(amount)):
                raise StoreError(str(error))
        self._credit, self._wanted_at = self._credit - amount, 0.0
        self._changed[self.name] = self
        if self._credit <= self._block // 2 and self._drawing is None and self._seen.used < self._cap:
            self._start_drawing(0)
        if not self.refuses and not self.remaining and self._warned_for != self._seen.ends_at:
            self._warned_for = self._seen.ends_at
            warn("limit_passed", account=self.name)
        return Receipt(amount, self._seen.ends_at)

    async def wait_for(self, amount: int) -> Receipt:
        """Take `amount`, but wait while running requests, in any process, have reserved what is missing.

        It retries at fixed times, and asks the store each time. So the retry that succeeds depends neither on the
        store's speed nor on whether the freed credit is in this process or in the store.
        """
        while True:
            try:
                return await self.take(amount)
            except Exhausted:
                if not await self._may_be_freed(amount):
                    raise
            self.waited_until = next_multiple(_LOOK_AGAIN_SECONDS, 0.0)
            await sleep_until(self.waited_until)
            self._dry_until = 0.0

    async def _may_be_freed(self, amount: int) -> bool:
        if self.reserved or amount > self.limit:
            return amount <= self.limit
        time = self._clock()
        if time > self._wanted_at + _PAUSE_SECONDS:
            self._wanting_since = time
        self._wanted_at, waited = time, time - self._wanting_since
        # The others' reports take a moment, and a process that has died never gives back what it held.
        if not _REPORT_DELAY_SECONDS < waited < _PATIENCE_SECONDS:
            return waited < _PATIENCE_SECONDS
        (reports,) = await self._store.credit([self.name])
        surplus = (
            report.used - _MOST_BLOCKS_KEPT * self._block for report in reports if report.ends_at == self._seen.ends_at
        )
        return self.remaining + sum(each for each in surplus if each > 0) >= amount

    def give_back_surplus(self) -> None:
        """Reservations that were settled for less leave credit here, which other processes may need."""
        if self._credit > _MOST_BLOCKS_KEPT * self._block and self._drawing is None:
            surplus, ends_at = self._credit - self._block, self._seen.ends_at
            self._credit, self._seen = self._block, Balance(self._seen.used - surplus, ends_at)
            self.highest = Balance(self.highest.used - surplus, ends_at)
            self._drawing = spawn(self._at_the_store(self._store.give_back(self.name, surplus, ends_at)))

    def refund(self, receipt: Receipt, amount: int) -> None:
        """A negative amount is a debt, which the next draw pays."""
        if receipt.ends_at == self._seen.ends_at:
            self._credit += amount
            self._changed[self.name] = self

    def set_terms(self, limit: int, period: float) -> None:
        if limit < self.limit and self.refuses:
            # Credit that was drawn under the higher limit may be more than the new one allows.
            self._credit = min(self._credit, max(0, self._credit + limit - self._seen.used))
        self.limit, self.period, self._dry_until = limit, period, 0.0

    async def close(self) -> None:
        if self._drawing:
            await self._drawing
        credit, self._credit = self._credit, 0
        self.reserve(-self.reserved)
        if credit:
            with contextlib.suppress(StoreError):
                await self._store.give_back(self.name, credit, self._seen.ends_at)

    @property
    def _cap(self) -> int:
        return self.limit if self.refuses else _NO_CAP

    @property
    def _block(self) -> int:
        return max(1, self.limit // _BLOCKS_PER_LIMIT)

    def _start_drawing(self, needed: int) -> asyncio.Task[StoreError | None]:
        self._drawing = spawn(self._at_the_store(self._draw_or_refuse(needed)))
        return self._drawing

    async def _at_the_store(self, work: Awaitable[None]) -> StoreError | None:
        try:
            await work
        except StoreError as error:
            return error
        finally:
            self._drawing = None
        return None

    async def _draw_or_refuse(self, needed: int) -> None:
        time = self._clock()
        in_hand = self._credit if time < self._seen.ends_at else 0
        wanted = 0 if needed > self._cap else max(0, needed - in_hand) + self._block
        granted, balance = await self._store.draw(Draw(self.name, wanted, self._cap, self.period, time, self._seen))
        if balance.ends_at != self._seen.ends_at:
            self._credit = 0
        # The limit may have been lowered while the store was answering.
        usable = min(granted, max(0, self._cap - (balance.used - granted)))
        if (granted < wanted or not wanted) and self._credit + usable < needed:
            # The grant is too small for this request. Holding it would deny smaller requests on other replicas.
            self._refused, self._dry_until, usable = needed, self._clock() + _ASK_AGAIN_SECONDS, 0
        self._credit += usable
        self._changed[self.name] = self
        self._seen = Balance(balance.used - granted + usable, balance.ends_at)
        self.highest = self._seen if self._seen.ends_at != self.highest.ends_at else max(self._seen, self.highest)
        if granted > usable:
            await self._store.give_back(self.name, granted - usable, balance.ends_at)
