"""The scheduler's end of the control connection: whose table is in force, and what a gateway is told.

Invariants:
- Only a holder of the secret is heard, and only for a short time after it spoke.
- A table gives way to one from a policy that was loaded later, or to any once nobody stands behind it.

It may run on a thread of its own. It changes the dispatcher only in `carry_out_orders`, on the engine's thread.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.messages import Message, Seal, table_from
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity, Table, divide

FRESH_MICROSECONDS = 30_000_000
_LAPSE_MICROSECONDS = 5_000_000
_TABLES_KEPT = 1000
_STEPS_KEPT = 20_000
_HANG_UPS_KEPT = 100_000


class Controller:
    def __init__(self, dispatcher: Dispatcher[Any], seal: Seal, tokens_in: Callable[[Capacity], int]) -> None:
        """`tokens_in` gives the longest request that so many blocks hold."""
        self._dispatcher, self._seal, self._tokens_in = dispatcher, seal, tokens_in
        self._table: Table | None = None
        self._since = self._asserted_at = 0
        self._tables: deque[Callable[[], None]] = deque()
        self._hang_ups: deque[Callable[[], None]] = deque(maxlen=_HANG_UPS_KEPT)
        self._steps: deque[tuple[int, ...]] = deque(maxlen=_STEPS_KEPT)
        self._measuring_until = 0
        self._lag = 0

    def carry_out_orders(self) -> None:
        for orders in (self._tables, self._hang_ups):
            while orders:
                orders.popleft()()

    def record(self, work: Work, time: int, began: int, ended: int) -> None:
        """The step of the tick at `time` has ended."""
        self._lag = ended - time
        if work.tokens and ended < self._measuring_until:
            self._steps.append((*work, ended - began))

    def answer(self, sealed: bytes, now: int) -> tuple[int, bytes]:
        """An HTTP status and body. Calls must not overlap."""
        try:
            message = self._seal.open("control", sealed)
        except ValueError as error:
            return 403, str(error).encode()
        if abs(message["time"] - now) > FRESH_MICROSECONDS:
            return 403, b"its clock is more than 30 s from this one"
        for stamp_id, time in message.get("hang_ups", ()):
            self._hang_ups.append(partial(self._dispatcher.hang_up, stamp_id, time))
        problem = self._consider(message, now) if "table" in message else None
        status = self._status(now) | {"nonce": message["nonce"], "problem": problem}
        if message.get("measure"):
            self._measuring_until = now + FRESH_MICROSECONDS
            status["steps"] = [self._steps.popleft() for _ in range(len(self._steps))]
        return 200, self._seal.close("status", status)

    def _consider(self, message: Message, now: int) -> str | None:
        table, since = message["table"] and table_from(message["table"]), message["since"]
        if table != self._table:
            if since <= self._since and now - self._asserted_at < _LAPSE_MICROSECONDS:
                return "it has the shares of a policy that was loaded later; reload this gateway with the same one"
            if len(self._tables) >= _TABLES_KEPT:
                return "too many tables have come since the engine's last request"
            try:
                if table:
                    divide(table, self._dispatcher.engine.whole)
            except ValueError as error:
                return str(error)
            self._table, self._since = table, since
            self._dispatcher.engine.prepare(table)
            self._tables.append(partial(self._dispatcher.set_table, table, since, message.get("to_pool", ())))
        self._since, self._asserted_at = max(self._since, since), now
        return None

    def _status(self, now: int) -> Message:
        dispatcher = self._dispatcher
        parts = divide(self._table, dispatcher.engine.whole) if self._table else {}
        shares = {
            name: {
                "requests": dispatcher.admitted[name],
                "spent_ms": dispatcher.spent.get(name, 0.0),
                "largest": self._tokens_in(part),
                "sequences": part.sequences,
            }
            for name, part in parts.items()
        }
        return {
            "time": now,
            "scheduler": dispatcher.name,
            "table": self._table,
            "whole": dispatcher.engine.whole,
            "kv_tokens": self._tokens_in(dispatcher.engine.whole),
            "block": dispatcher.engine.block,
            "shares": shares,
            "lag": max(self._lag, now - dispatcher.time) if dispatcher.entries else 0,
            "misses": dispatcher.misses,
        }
