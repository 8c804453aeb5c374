"""The back-off levels of one scheduler's three sources of public events. They outlive a process.

Invariant: no request waits for the store on their account. A level is read once, before the scheduler is used, and
written after each event. A new process starts from the highest level that any process has stored.
"""

import asyncio
import contextlib
import hashlib
from collections import Counter

from partywall.controls.shares.core.backoff import Level
from partywall.controls.shares.core.constants import LONGEST_OUTAGE_STEP, OUTAGE_GROWTH, SHORTEST_OUTAGE
from partywall.controls.shares.core.messages import microseconds
from partywall.gateway.background import spawn
from partywall.gateway.control import Services
from partywall.gateway.events import warn
from partywall.gateway.store.interface import Balance, StoreError
from partywall.net.clock import now
from partywall.policy.plan import BackendPlan

_RETRY_SECONDS = 2.0


class Levels:
    def __init__(self, plan: BackendPlan, rank: int, services: Services, events: Counter[str]) -> None:
        """A new calibration, or a new allowance, has levels of its own. `events` counts the events by their kind."""
        self._labels, self._services, self._events = {"backend": plan.name, "rank": rank}, services, events
        terms = hashlib.sha256(repr(plan.level_terms).encode()).hexdigest()[:16]
        name, (delays, outages) = f"level:{plan.engine_id}:{rank}:{terms}", plan.backoffs
        self.stalls = Level(delays)
        """This copies the scheduler's own level, so that a scheduler that restarts can be given it."""
        self.pauses, self.outages = Level(delays), Level(outages)
        self.steady_from = self.down_since = self.down_until = 0
        """`steady_from` ends the delay of the latest outage or correction. The other two span the latest outage's."""
        self.by_source = {"stall": self.stalls, "pause": self.pauses, "outage": self.outages}
        self._by_name = {f"{name}:{source}": level for source, level in self.by_source.items()}
        self._saving: asyncio.Task[None] | None = None

    @property
    def now(self) -> int:
        return microseconds(self._services.epoch + now())

    async def load(self) -> None:
        while True:
            with contextlib.suppress(StoreError):
                stored = await self._services.store.credit(list(self._by_name))
                break
            await asyncio.sleep(_RETRY_SECONDS)
        for level, reports in zip(self._by_name.values(), stored, strict=True):
            for report in reports:
                level.raise_to(microseconds(report.ends_at), self.now)

    def note_on_the_link(self, kind: str, **fields: object) -> None:
        self.outages.record(time := self.now)
        self.steady_from = time + round(SHORTEST_OUTAGE * self.outages.factor(time))
        if kind == "outage":
            self.down_since, self.down_until = time, self.steady_from
        self.note(kind, self.outages, **fields)

    def round_the_outage_up(self) -> None:
        """Extend the outage to the next of its few possible ends. A reload with new terms forgets when it began."""
        while self.down_since and self.down_until < self.now:
            self.down_until += min(LONGEST_OUTAGE_STEP, round(OUTAGE_GROWTH * (self.down_until - self.down_since)))

    def note(self, kind: str, level: Level, **fields: object) -> None:
        """Count, log and store an event that has already raised `level`."""
        self._events[kind] += 1
        figures = {"source_level": round(level.at(self.now), 1), "backoff": round(level.factor(self.now), 1)}
        warn(f"engine_{kind}", **self._labels, **figures, **fields)
        if self._saving:
            self._saving.cancel()
        self._saving = spawn(self._save())

    async def _save(self) -> None:
        raised = {name: Balance(0, each.zero_at / 1e6) for name, each in self._by_name.items() if each.at(self.now)}
        while True:
            with contextlib.suppress(StoreError):
                return await self._services.store.report_credit(raised)
            await asyncio.sleep(_RETRY_SECONDS)
