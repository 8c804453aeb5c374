"""The scheduler's end of the control connection: whose table is in force, and what a gateway is told.

Invariants:
- An order is accepted only for a short time after it was given.
- A table gives way to one from a policy that was loaded later, or to any once no gateway proposes it any more.
- A table that has a probe joins passes only while the engine is taken to be invariant. One mismatch ends that for good.

A controller may run on its own thread. It changes the dispatcher only in `carry_out_orders`, on the engine's thread.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from partywall.controls.shares.core import constants
from partywall.controls.shares.core.dispatch import Dispatcher, Step
from partywall.controls.shares.core.messages import Order, Proposal, ShareStatus, Status
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity, Table, divide

_TABLES_KEPT = 1000
_STEPS_KEPT = 20_000
_HANG_UPS_KEPT = 100_000


class Controller:
    def __init__(self, dispatcher: Dispatcher[Any], tokens_in: Callable[[Capacity], int]) -> None:
        """`tokens_in` gives the longest request that so many blocks hold."""
        self._dispatcher, self._tokens_in = dispatcher, tokens_in
        self._table: Table | None = None
        self._to_pool: tuple[str, ...] = ()
        self._is_invariant = dispatcher.engine.is_invariant
        self._since = self._asserted_at = 0
        self._tables: deque[Callable[[], None]] = deque()
        self._hang_ups: deque[Callable[[], None]] = deque(maxlen=_HANG_UPS_KEPT)
        self._steps: deque[tuple[Work, int, int]] = deque(maxlen=_STEPS_KEPT)
        self._measuring_until = 0

    def carry_out_orders(self) -> None:
        for orders in (self._tables, self._hang_ups):
            while orders:
                orders.popleft()()

    def record(self, step: Step[Any], began: int, ended: int) -> None:
        if step.work.tokens and ended < self._measuring_until:
            self._steps.append((step.work, ended - began, step.end and ended - step.end - step.lead))

    def answer(self, order: Order, clock: Callable[[], int]) -> Status:
        """Raises `ValueError` for an order that is stale."""
        now = clock()
        if abs(order.time - now) > constants.ORDER_LIFETIME:
            raise ValueError("its clock is more than 30 s from this one")
        for stamp_id, time in order.hang_ups:
            self._hang_ups.append(partial(self._dispatcher.hang_up, stamp_id, time))
        if order.varies and self._is_invariant:
            self._is_invariant = False
            if self._table and self._table.probe:
                self._start(0, clock)
        if order.measure:
            self._measuring_until = now + constants.ORDER_LIFETIME
        return self._status(order, self._consider(order.proposal, clock) if order.proposal else None, now)

    def _consider(self, proposal: Proposal, clock: Callable[[], int]) -> str | None:
        table, since, now = proposal.table, proposal.since, clock()
        if table != self._table:
            if since <= self._since and now - self._asserted_at < constants.TABLE_LAPSE:
                return "it has the shares of a policy that was loaded later; reload this gateway with the same one"
            if len(self._tables) >= _TABLES_KEPT:
                return "too many tables have come since the engine's last request"
            if table and table.on_engine(self._is_invariant).joined and self._dispatcher.engine.cannot_join:
                return self._dispatcher.engine.cannot_join
            try:
                if table:
                    divide(table, self._dispatcher.engine.whole)
            except ValueError as error:
                return str(error)
            self._table, self._to_pool, self._since = table, proposal.to_pool, since
            self._start(since, clock, proposal.level)
        self._since, self._asserted_at = max(self._since, since), now
        return None

    def _start(self, since: int, clock: Callable[[], int], level: int = 0) -> None:
        table = self._table and self._table.on_engine(self._is_invariant)
        self._dispatcher.engine.prepare(table)
        # An idle engine could start a late table in the past, and a busy one could not. So it starts ahead.
        start = since if since >= clock() else (clock() // constants.LATE_TABLE_GRID + 1) * constants.LATE_TABLE_GRID
        self._tables.append(partial(self._dispatcher.set_table, table, start, self._to_pool, level))

    def _status(self, order: Order, problem: str | None, now: int) -> Status:
        dispatcher, engine = self._dispatcher, self._dispatcher.engine
        parts = divide(self._table.on_engine(self._is_invariant), engine.whole) if self._table else {}
        shares = {
            name: ShareStatus(
                dispatcher.admitted[name], dispatcher.spent.get(name, 0.0), self._tokens_in(part), part.sequences
            )
            for name, part in parts.items()
        }
        lag = dispatcher.lag_at(now) if dispatcher.entries else 0
        steps = [self._steps.popleft() for _ in range(len(self._steps) * order.measure)]
        clock, table = dispatcher.clock, self._table
        sizes = engine.whole, self._tokens_in(engine.whole), engine.block
        state = dispatcher.name, problem, table, *sizes, self._is_invariant, shares
        timing = lag, dispatcher.misses, clock.stalls, clock.pace(now), clock.grace(table, now) if table else 0
        fields = now, order.nonce, *state, *timing, steps
        return Status(*fields)
