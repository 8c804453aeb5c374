"""Run an engine's steps by the clock: let each request in and out at its own time, and give each share its grant.

Invariants:
- A step never starts before the last one has ended by the clock, and none is skipped while any request is here.
- A step's *cutoff* is the start of the step before it. An engine has read its input by then, however it is loaded.
- A request joins its share in the first step whose cutoff has reached its stamp, and a hang-up takes it out likewise.
- Whatever comes too late for that waits for an attempt of a back-off from the stamp, so it has few outcomes.
- A tenant's requests with a grammar join one in each step, and only so many run at once. The rest wait in their order.

Times are whole microseconds of the time of day.
"""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from partywall.controls.core.retry import attempt_for
from partywall.controls.shares.core import constants
from partywall.controls.shares.core.clock import Clock, Income
from partywall.controls.shares.core.credit import NOTHING, Credit, Grant, Tariff, Wants
from partywall.controls.shares.core.marking import Entry, Marker, withhold
from partywall.controls.shares.core.messages import Mark, Removal, Stamp
from partywall.controls.shares.core.phases import Phases
from partywall.controls.shares.core.step_cost import Work, total
from partywall.controls.shares.core.table import POOL, Capacity, Table, divide

R = TypeVar("R")
Taken = TypeVar("Taken", contravariant=True)
_EARLY_HANG_UPS_KEPT = 4096
# Within a step, a new table comes first, then arrivals, then departures.
_ADMIT, _END = range(2)


class Queue(Protocol[Taken]):
    """A queue is one share's own scheduler."""

    largest: int
    """One request can grow to at most this many tokens."""

    def is_ready(self, request: Taken) -> bool: ...
    def size(self, request: Taken) -> int: ...
    def add(self, request: Taken) -> None: ...

    def remove(self, request: Taken) -> None:
        """Remove the request, which may never have been added."""

    def withdraw(self, request: Taken) -> None:
        """Take the request out unfinished, so that another share can continue it."""

    def look_up(self, request: Taken) -> int:
        """Returns how many of the request's tokens are cached, and changes nothing."""

    def wants(self) -> Wants: ...
    def schedule(self, grant: Grant) -> Work: ...


class Schedulers(Protocol[Taken]):
    whole: Capacity
    block: int
    """A prompt of this many tokens is surely long enough to be cached."""
    is_invariant: bool
    """This is true if the engine's settings promise that a request's numbers do not depend on its batch."""

    cannot_join: str | None
    """This says why the shares' rows cannot be put into one forward pass, or is None if they can."""

    def queue(self, share: str) -> Queue[Taken]: ...

    def prepare(self, table: Table | None) -> None:
        """Do ahead, and on another thread, what `resize` would take long over."""

    def resize(self, table: Table | None, parts: dict[str, Capacity]) -> None:
        """Resize the shares at once, by preempting if need be. A share that `parts` leaves out has no requests."""


@dataclass(eq=False)
class Step(Generic[R]):
    end: int
    works: dict[str, Work]
    """This holds each share's work, with the pool's first."""
    ended: list[tuple[Entry[R], Removal, int | None]]
    """These requests were taken out for this step. One that was too large comes with its share's limit."""
    table: Table | None
    length: int
    grace: int = 0
    lead: int = 0
    """The lead is the part of the grace that is for the shares' own work."""

    @cached_property
    def work(self) -> Work:
        return total(self.works.values())

    @property
    def is_joined(self) -> bool:
        return bool(self.table and self.table.joined)


class Dispatcher(Generic[R]):
    def __init__(self, engine: Schedulers[R], name: str, overlaps: bool = False) -> None:
        """`name` identifies this scheduler. If it `overlaps`, it schedules a step before the last has finished."""
        self.engine, self.name, self._overlaps = engine, name, overlaps
        self.table: Table | None = None
        self.clock = Clock()
        self.cutoff = 0
        self.entries: dict[str, Entry[R]] = {}
        self.admitted: Counter[str] = Counter()
        self.spent: dict[str, float] = {}
        """This holds the milliseconds that each share has spent."""
        self.misses = self.lag = 0
        self._running: deque[Step[R]] = deque()
        self._marker = Marker()
        self._by_stamp: dict[str, Entry[R]] = {}
        self._early_hang_ups: dict[str, None] = {}
        self._grammars: defaultdict[tuple[str, str], dict[Entry[R], None]] = defaultdict(dict)
        """Each share and sender has a line of requests with a grammar: first those that run, then those that wait."""
        self._agenda: list[tuple[int, int, int, str, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._next_tables: deque[tuple[Table | None, int, frozenset[str], int]] = deque()
        self._to_pool = frozenset[str]()
        self._parts = {POOL: engine.whole}
        self._credits: dict[str, Credit] = {}
        self._ended: list[tuple[Entry[R], Removal, int | None]] = []

    @property
    def has_work(self) -> bool:
        return bool(self.entries or self._ended)

    def set_table(self, table: Table | None, since: int, to_pool: Iterable[str] = (), level: int = 0) -> None:
        """The requests of the shares `to_pool` go on in the pool. Those of any other share that is gone are ended.

        `level` is the time at which the level of this engine's earlier stalls will have fallen to 0.
        """
        self._next_tables.append((table, since, frozenset(to_pool), level))

    def add(self, request_id: str, request: R, stamp: Stamp | None, now: int, has_grammar: bool = False) -> None:
        if not (self.has_work or self._running):
            self._idle_until(now)
        share, not_before = (stamp.share, stamp.not_before) if stamp else (POOL, 0)
        if self._next_tables and stamp and not (self.table and (share == POOL or share in self.table.shares)):
            not_before = max(not_before, self._next_tables[-1][1])
        sender = (stamp.sender if stamp else "") if has_grammar else None
        self.entries[request_id] = entry = Entry(request_id, request, stamp, share, not_before, self.cutoff, sender)
        if stamp:
            self._by_stamp[stamp.id] = entry
        self._await_admission(entry)

    def hang_up(self, stamp_id: str, time: int) -> None:
        late = time <= self.cutoff
        self._plan(self._attempt(time)[1], _END, time, stamp_id, lambda: self._end_hung_up(stamp_id, late))

    def abort(self, request_id: str) -> None:
        """End a request whose connection has closed. Unlike a hang-up, that comes with no stated time."""
        if entry := self.entries.get(request_id):
            time, entry.is_closed = self._attempt(entry.not_before)[1] if entry.not_before else 0, True
            self._plan(time, _END, entry.not_before, request_id, lambda: self.end(entry, "hung_up", late=True))

    def forget(self, request_id: str) -> None:
        """Drop a request that its share has finished."""
        entry = self.entries.pop(request_id)
        if entry.stamp:
            self._by_stamp.pop(entry.stamp.id, None)
        if entry.admitted is not None:
            self.admitted[entry.share] -= 1
        for line in self._grammars.values() if entry.sender is not None else ():
            line.pop(entry, None)
        if not self.entries:
            # What is planned for requests that are gone must not keep them in memory.
            self._agenda = [item for item in self._agenda if item[1] == _END and item[0] < self.cutoff + 60_000_000]
            heapq.heapify(self._agenda)

    def next_time(self, now: int) -> int:
        return self.clock.end if self.table else max(now, self.cutoff + 1)

    def step(self, time: int) -> Step[R]:
        """Schedule the step of `next_time`. Steps must be finished in their order."""
        if not self.table:
            self._idle_until(time - 1)
        while self._next_tables and self._next_tables[0][1] <= self.next_time(time):
            self._adopt_next()
        self.cutoff = max(self.cutoff, self.clock.began if self.table else time)
        while self._agenda and self._agenda[0][0] <= self.cutoff:
            heapq.heappop(self._agenda)[-1]()
        for line in self._grammars.values():
            for entry in [each for each in itertools.islice(line, constants.GRAMMARS_AT_ONCE) if each.admitted is None][
                :1
            ]:
                self._admit(entry, is_its_turn=True)
        clock, table = self.clock, self.table
        works = self._spend(table) if table else {POOL: self._run_pool()}
        end, grace = (clock.end, clock.latest_grace(table)) if table else (0, 0)
        step = Step(end, works, self._ended, table, end - clock.began, grace, clock.lead_at(end))
        self._running.append(step)
        self._ended = []
        return step

    def finish(self, now: int, outputs: list[tuple[Entry[R], bool]]) -> list[Mark | None]:
        """Finish the oldest step. `outputs` has each request that got an output, and whether that was its last.

        Returns the mark of each output, and then of each request that the step `ended`.
        """
        step = self._running.popleft()
        time = now
        if table := step.table:
            if step.work.tokens or step.ended:
                self._keep_time(table, step, now)
            time = step.end + self._grace(table, step)
        withhold(outputs, table, step.length, step.works)
        for entry, is_last in outputs:
            if is_last:
                self.forget(entry.id)
        name = self.name if self.table else ""
        return self._marker.marks(Mark(time, self.clock.stalls, self.misses), name, self.cutoff, outputs, step.ended)

    def lag_at(self, now: int) -> int:
        """Returns the lag of the last step, or of a running step that is further behind."""
        return max(0, self.lag, now - self._running[0].end if self._running and self._running[0].end else 0)

    def _grace(self, table: Table, step: Step[R]) -> int:
        """Returns the step's grace, which a stall may have lengthened since the step was scheduled."""
        return max(step.grace, step.lead + self.clock.grace(table, step.end))

    def _keep_time(self, table: Table, step: Step[R], now: int) -> None:
        grace, earlier_lag = self._grace(table, step), self.lag
        self.lag = now - step.end
        if self.lag <= grace:
            return
        if self._overlaps and not self._running:
            # Had anyone had work, the next step would be under way already.
            self._idle_until(self.clock.end)
        moved = self.clock.stall(table, step.end, now, is_creeping=earlier_lag > (step.lead + grace) / 2)
        self.lag = 0
        for each in (step, *self._running):
            each.end += moved

    def _idle_until(self, now: int) -> None:
        """Take on paper the steps that start by then. Tables start at the steps at which they would have."""
        while self._next_tables and (since := self._next_tables[0][1]) <= now:
            self._pass_steps(since - 1)
            if self.table and self.clock.end > now:
                break
            self._adopt_next()
        self._pass_steps(now)

    def _pass_steps(self, time: int) -> None:
        if self.table and self.clock.end <= time:
            self.cutoff = max(self.cutoff, self.clock.idle_until(self.table, time))

    def _spend(self, table: Table) -> dict[str, Work]:
        works = {} if table.tick else {POOL: self._run_pool()}
        pool = works.get(POOL, Work())
        self.spent[POOL] = self.spent.get(POOL, 0.0) + Tariff(table.cost).price(pool)
        income = self.clock.income(table, pool)
        self.clock.advance(table, pool)
        # An idle share is left alone: the steps that others cause must not touch its credit.
        for name in filter(self.admitted.get, self._credits):
            works[name] = self._spend_on(name, income, pool, table)
        return works

    def _spend_on(self, name: str, income: Income, pool: Work, table: Table) -> Work:
        queue, credit, own = self.engine.queue(name), self._credits[name], self._parts[name]
        tariff = Tariff.of(table, name, pool)
        left_by_the_pool = self._parts[POOL].tokens - pool.tokens if table.joined and not table.tick else 0
        most = Grant(own.tokens + int(tariff.part * left_by_the_pool), own.sequences)
        if (grant := credit.grant(income, tariff, queue.wants(), most)) == NOTHING:
            return Work()
        work = queue.schedule(grant)
        credit.spend(income, price := tariff.price(work))
        self.spent[name] = self.spent.get(name, 0.0) + price
        return work

    def _run_pool(self) -> Work:
        """Schedule the pool as stock vLLM would, within the pool's own part of the engine."""
        part = self._parts[POOL]
        grant = Grant(part.tokens, part.sequences, images=part.tokens)
        return self.engine.queue(POOL).schedule(grant) if self.admitted[POOL] else Work()

    def _adopt_next(self) -> None:
        table, since, self._to_pool, level = self._next_tables.popleft()
        if table and not self.table:
            self.clock.began = self.clock.end = since
        if self.table:
            self.clock.keep_grace(self.table)
        if table and not (self.table and (table.cost, table.backoff) == (self.table.cost, self.table.backoff)):
            self.clock.reset(table.backoff)
            self.clock.level.raise_to(level, since)
            self.clock.keep_grace(table)
        self.table = table
        parts = self._parts = divide(table, self.engine.whole) if table else {POOL: self.engine.whole}
        # Requests move in the order of their stamps, since their order of arrival depends on the engine's load.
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
        self.clock.lead = table.lead if table else 0
        self._credits = self._credits_under(Phases(table)) if table else {}
        for entry in [entry for entry in self.entries.values() if entry.admitted is not None]:
            if self._is_too_large(entry):
                self.end(entry, "too_large")

    def _credits_under(self, phases: Phases) -> dict[str, Credit]:
        """A share keeps its balance through a change of table."""
        credits = {name: self._credits.get(name) or Credit(name, phases) for name in phases.parts}
        for credit in credits.values():
            credit.phases = phases
        return credits

    def _await_admission(self, entry: Entry[R]) -> None:
        time = self.cutoff + 1
        if entry.not_before:
            attempt, time = self._attempt(entry.not_before)
            self.misses += bool(attempt) and not entry.attempt
            entry.attempt = attempt
        order = entry.stamp.id if entry.stamp else ""
        self._plan(time, _ADMIT, entry.not_before, order, lambda: self._admit(entry))

    def _admit(self, entry: Entry[R], is_its_turn: bool = False) -> None:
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
        elif entry.sender is not None and not is_its_turn:
            self._grammars[entry.share, entry.sender][entry] = None
        else:
            entry.admitted = self.clock.end if self.table else self.cutoff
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
        queue = self.engine.queue(entry.share if entry.share in self._parts or entry.admitted is not None else POOL)
        if ending == "looked_up":
            entry.cached = queue.look_up(entry.request)
        queue.remove(entry.request)
        self.forget(entry.id)
        self.misses += late and entry.stamp is not None
        entry.late = late
        self._ended.append((entry, ending, queue.largest if ending == "too_large" else None))

    def _attempt(self, time: int) -> tuple[int, int]:
        """Returns the first attempt after the cutoff, and its time: `time`, or 1, 3, 7 and so on steps after it."""
        unit = self.table.shortest_step if self.table else constants.STEP_WITHOUT_A_TABLE
        attempt = attempt_for(self.cutoff + 1 - time + unit, unit)
        return attempt, time + unit * ((1 << attempt) - 1)

    def _plan(self, time: int, kind: int, stamped: int, order: str, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (time, kind, stamped, order, next(self._serial), action))
