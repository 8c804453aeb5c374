"""Run an engine's steps by ticks: let each request in and out at its own time, and give each share its grant.

Invariants:
- Each tick has one step while any request is here. A step is never skipped, and never starts before its tick.
- A request joins its share at the first tick from its stamp, and a hang-up takes it out likewise.
- Whatever comes too late for that waits for a rung of a ladder that starts at the stamp, so it has few outcomes.

Times are whole microseconds of the time of day.
"""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from partywall.controls.shares.core.credit import NO_LOAN, Credit, Grant, Loan, Want
from partywall.controls.shares.core.messages import Mark, Removal, Stamp
from partywall.controls.shares.core.step_cost import Work, total
from partywall.controls.shares.core.table import POOL, Capacity, Table, divide

R = TypeVar("R")
Taken = TypeVar("Taken", contravariant=True)
_TICK_WITHOUT_A_TABLE = 1000
_EARLY_HANG_UPS_KEPT = 4096
# Within a step: the table, then arrivals, then departures.
_ADMIT, _END = range(2)


class Queue(Protocol[Taken]):
    """One share's own scheduler."""

    largest: int
    """The most tokens that one request can grow to."""
    least: int
    """The fewest tokens that a request can be sure to move with."""

    def is_ready(self, request: Taken) -> bool: ...
    def size(self, request: Taken) -> int: ...
    def add(self, request: Taken) -> None: ...

    def remove(self, request: Taken) -> None:
        """It may never have been added."""

    def withdraw(self, request: Taken) -> None:
        """Take it out unfinished, for another share to go on with."""

    def look_up(self, request: Taken) -> int:
        """How many of its tokens are cached. It changes nothing."""

    def wants(self) -> Iterable[Want]: ...
    def schedule(self, grant: Grant) -> Work: ...


class Engine(Protocol[Taken]):
    whole: Capacity
    block: int
    """The most tokens that a prompt needs to be cached at all."""

    def queue(self, share: str) -> Queue[Taken]: ...

    def prepare(self, table: Table | None) -> None:
        """Do ahead, and on another thread, what `resize` would take long over."""

    def resize(self, table: Table | None, parts: dict[str, Capacity]) -> None:
        """Takes effect at once, by preempting if need be. A share that is left out has no requests."""


@dataclass(eq=False)
class Entry(Generic[R]):
    id: str
    request: R
    stamp: Stamp | None
    share: str
    not_before: int
    admitted: int | None = None
    late: bool = False
    has_mark: bool = False


class Dispatcher(Generic[R]):
    def __init__(self, engine: Engine[R], name: str) -> None:
        """`name` tells this scheduler from any other, and from its own successor."""
        self.engine, self.name = engine, name
        self.table: Table | None = None
        self.time = 0
        """Of the latest step. While nothing is here, steps are taken as done."""
        self.entries: dict[str, Entry[R]] = {}
        self.admitted: Counter[str] = Counter()
        self.spent: dict[str, float] = {}
        """Milliseconds, by share."""
        self.misses = 0
        self._by_stamp: dict[str, Entry[R]] = {}
        self._early_hang_ups: dict[str, None] = {}
        self._agenda: list[tuple[int, int, int, str, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._next_tables: deque[tuple[Table | None, int, frozenset[str]]] = deque()
        self._to_pool = frozenset[str]()
        self._credits: dict[str, Credit] = {}
        self._ended: list[tuple[Entry[R], Mark]] = []

    @property
    def has_work(self) -> bool:
        return bool(self.entries or self._ended)

    def set_table(self, table: Table | None, since: int, to_pool: Iterable[str] = ()) -> None:
        """The requests of the shares `to_pool` go on in the pool. Those of any other share that is gone are ended."""
        self._next_tables.append((table, since, frozenset(to_pool)))

    def add(self, request_id: str, request: R, stamp: Stamp | None, now: int) -> None:
        if not self.entries:
            self._idle_until(now)
        share, not_before = (stamp.share, stamp.not_before) if stamp else (POOL, 0)
        if self._next_tables and stamp and not (self.table and (share == POOL or share in self.table.shares)):
            not_before = max(not_before, self._next_tables[-1][1])
        self.entries[request_id] = entry = Entry(request_id, request, stamp, share, not_before)
        if stamp:
            self._by_stamp[stamp.id] = entry
        self._await_admission(entry)

    def hang_up(self, stamp_id: str, time: int) -> None:
        late = time <= self.time
        self._plan(self._rung(time), _END, time, stamp_id, lambda: self._end_hung_up(stamp_id, late))

    def abort(self, request_id: str) -> None:
        """For a connection that closed, which happened at no stated time."""
        if entry := self.entries.get(request_id):
            time = self._rung(entry.not_before) if entry.not_before else 0
            self._plan(time, _END, entry.not_before, request_id, lambda: self.end(entry, "hung_up", late=True))

    def forget(self, request_id: str) -> None:
        """Its share has finished it."""
        entry = self.entries.pop(request_id)
        if entry.stamp:
            self._by_stamp.pop(entry.stamp.id, None)
        if entry.admitted is not None:
            self.admitted[entry.share] -= 1
        if not self.entries:
            # What is planned for requests that are gone must not keep them in memory.
            self._agenda = [item for item in self._agenda if item[1] == _END and item[0] < self.time + 60_000_000]
            heapq.heapify(self._agenda)

    def next_time(self, now: int) -> int:
        if not self.table:
            return max(now, self.time + 1)
        return (self.time // self.table.tick + 1) * self.table.tick

    def step(self, time: int) -> tuple[Work, list[tuple[Entry[R], Mark]]]:
        """Schedule the step of `next_time`. Also gives the requests that it ended, each with its last mark."""
        self.time = time
        while self._next_tables and self._next_tables[0][1] <= time:
            self._adopt_next()
        while self._agenda and self._agenda[0][0] <= time:
            heapq.heappop(self._agenda)[-1]()
        work = self._spend(self.table) if self.table else self._run_freely()
        ended, self._ended = self._ended, []
        return work, ended

    def mark(self, entry: Entry[R], time: int, cached: int | None = None) -> Mark:
        """For an output of the step at `time`."""
        if entry.has_mark:
            return Mark(time)
        entry.has_mark = True
        name = self.name if self.table and entry.stamp else ""
        return Mark(time, name, entry.stamp.share if entry.stamp else POOL, entry.admitted, cached, entry.late)

    def _idle_until(self, now: int) -> None:
        """Tables start at the steps at which they would have, had anyone caused those steps."""
        while self._next_tables:
            self.time = max(self.time, min(now, self._next_tables[0][1] - 1))
            if (time := self.next_time(self.time)) > now:
                break
            self.time = time
            while self._next_tables and self._next_tables[0][1] <= time:
                self._adopt_next()
        self.time = max(self.time, now)

    def _spend(self, table: Table) -> Work:
        works = [self._spend_on(POOL, NO_LOAN, table)]
        unused = NO_LOAN
        if table.lending and table.shares:
            unused = self._credits[POOL].unused(self.time, works[0]).part(1 / (1 - table.fraction(POOL)))
        for name, share in table.shares.items():
            if self.admitted[name]:
                works.append(self._spend_on(name, unused.part(share.fraction), table))
        return total(works)

    def _spend_on(self, name: str, loan: Loan, table: Table) -> Work:
        # An idle share is left alone: the steps that others cause must not touch its credit.
        if not self.admitted[name]:
            return Work()
        queue, credit = self.engine.queue(name), self._credits[name]
        work = queue.schedule(credit.grant(self.time, queue.wants(), loan, queue.least))
        credit.spend(self.time, work, loan)
        cost = table.cost.token * work.tokens + table.cost.beside_weights(work)
        self.spent[name] = self.spent.get(name, 0.0) + cost
        return work

    def _run_freely(self) -> Work:
        whole = self.engine.whole
        return self.engine.queue(POOL).schedule(Grant(whole.tokens, whole.sequences))

    def _adopt_next(self) -> None:
        table, _, self._to_pool = self._next_tables.popleft()
        self.table = table
        parts = divide(table, self.engine.whole) if table else {POOL: self.engine.whole}
        # In the order of their stamps, since that in which they reached the engine follows its load.
        for entry in sorted((e for e in self.entries.values() if e.admitted is not None), key=lambda e: e.not_before):
            if entry.share in self._to_pool:
                self.engine.queue(entry.share).withdraw(entry.request)
                self.admitted[entry.share] -= 1
                self._join(entry, POOL)
            elif entry.share not in parts:
                self.end(entry, "no_share")
        self.engine.resize(table, parts)
        self.admitted = +self.admitted
        self.spent = {name: spent for name, spent in self.spent.items() if name in parts}
        self._credits = {name: self._credits.get(name) or Credit() for name in parts}
        for name, credit in self._credits.items() if table else ():
            assert table
            credit.set_terms(table, name, parts[name])
        for entry in [entry for entry in self.entries.values() if entry.admitted is not None]:
            if self._is_too_large(entry):
                self.end(entry, "too_large")

    def _await_admission(self, entry: Entry[R]) -> None:
        time = self.time + 1
        if entry.not_before:
            time = self._rung(entry.not_before)
            self.misses += time > entry.not_before and not entry.late
            entry.late = time > entry.not_before
        order = entry.stamp.id if entry.stamp else ""
        self._plan(time, _ADMIT, entry.not_before, order, lambda: self._admit(entry))

    def _admit(self, entry: Entry[R]) -> None:
        if self.entries.get(entry.id) is not entry:
            return
        entry.share = POOL if entry.share in self._to_pool else entry.share
        if entry.share != POOL and not (self.table and entry.share in self.table.shares):
            self.end(entry, "no_share")
        elif entry.stamp and entry.stamp.looks_up:
            self.end(entry, "looked_up")
        elif entry.stamp and entry.stamp.id in self._early_hang_ups:
            self.end(entry, "hung_up", late=True)
        elif self._is_too_large(entry):
            self.end(entry, "too_large")
        elif not self.engine.queue(entry.share).is_ready(entry.request):
            self._await_admission(entry)
        else:
            entry.admitted = self.time
            self._join(entry, entry.share)

    def _join(self, entry: Entry[R], share: str) -> None:
        entry.share = share
        self.admitted[share] += 1
        self.engine.queue(share).add(entry.request)

    def _is_too_large(self, entry: Entry[R]) -> bool:
        queue = self.engine.queue(entry.share)
        return queue.size(entry.request) >= queue.largest

    def _end_hung_up(self, stamp_id: str, late: bool) -> None:
        if entry := self._by_stamp.get(stamp_id):
            self.end(entry, "hung_up", late)
            return
        self._early_hang_ups[stamp_id] = None
        if len(self._early_hang_ups) > _EARLY_HANG_UPS_KEPT:
            del self._early_hang_ups[next(iter(self._early_hang_ups))]

    def end(self, entry: Entry[R], ending: Removal, late: bool = False) -> None:
        if self.entries.get(entry.id) is not entry:
            return
        has_queue = entry.admitted is not None or entry.share in self._credits
        queue = self.engine.queue(entry.share if has_queue else POOL)
        cached = queue.look_up(entry.request) if ending == "looked_up" else None
        queue.remove(entry.request)
        self.forget(entry.id)
        self.misses += late and entry.stamp is not None
        entry.has_mark = False
        limit = queue.largest if ending == "too_large" else None
        mark = replace(self.mark(entry, self.time, cached), late=late or entry.late, ending=ending, limit=limit)
        self._ended.append((entry, mark))

    def _rung(self, time: int) -> int:
        """The first that no step has passed: `time` itself, or 1, 3, 7 and so on ticks after it."""
        tick = self.table.tick if self.table else _TICK_WITHOUT_A_TABLE
        ticks_behind = max(0, (self.time - time) // tick + 1)
        return time + tick * ((1 << ticks_behind.bit_length()) - 1)

    def _plan(self, time: int, kind: int, stamped: int, order: str, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (time, kind, stamped, order, next(self._serial), action))
