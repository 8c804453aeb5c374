"""The back-off levels of one scheduler's three sources of public events. They outlive backends and processes.

Invariant: no request waits for the store on their account. A level is read once, before the scheduler is used, and
written after each event. A new process starts from the highest level that any process has stored.
"""

import asyncio
import hashlib
from collections import Counter

from partywall.controls.shares.core.backoff import Level
from partywall.controls.shares.core.messages import microseconds
from partywall.controls.shares.core.prices import SHORTEST_OUTAGE
from partywall.gateway.background import spawn
from partywall.gateway.control import Services
from partywall.gateway.events import warn
from partywall.gateway.store.interface import Balance, StoreError
from partywall.net.clock import now
from partywall.policy.plan import BackendPlan

_RETRY_SECONDS = 2.0


def levels_of(plan: BackendPlan, rank: int, services: Services) -> "Levels":
    """A new calibration, or a new allowance, starts from levels of 0."""
    assert plan.table
    terms = hashlib.sha256(repr((plan.table.cost, plan.backoffs)).encode()).hexdigest()[:16]
    name = f"level:{plan.engine_id}:{rank}:{terms}"
    levels: Levels = services.in_use.get(name) or services.in_use.setdefault(name, Levels(name, plan, rank, services))
    return levels


class Levels:
    def __init__(self, name: str, plan: BackendPlan, rank: int, services: Services) -> None:
        self._backend, self._rank, self._services = plan.name, rank, services
        delays, outages = plan.backoffs
        self.stalls = Level(delays)
        """A copy of the scheduler's own, to give it if it starts again."""
        self.pauses, self.outages = Level(delays), Level(outages)
        self.steady_from = self.down_until = 0
        """The end of the delay after the latest outage or correction; and the same, if that was an outage."""
        self.events: Counter[str] = Counter()
        self._by_name = {f"{name}:{source}": level for source, level in self.by_source.items()}
        self._is_saved, self._saving = True, False

    @property
    def by_source(self) -> dict[str, Level]:
        return {"stall": self.stalls, "pause": self.pauses, "outage": self.outages}

    @property
    def now(self) -> int:
        return microseconds(self._services.epoch + now())

    async def load(self) -> None:
        while True:
            try:
                stored = await self._services.store.credit(list(self._by_name))
            except StoreError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for level, reports in zip(self._by_name.values(), stored, strict=True):
                for report in reports:
                    level.raise_to(microseconds(report.ends_at), self.now)
            return

    def note_on_the_link(self, kind: str, **fields: object) -> None:
        self.outages.record(time := self.now)
        self.steady_from = time + round(SHORTEST_OUTAGE * self.outages.factor(time))
        self.down_until = self.steady_from if kind == "outage" else self.down_until
        self.note(kind, self.outages, **fields)

    def note(self, kind: str, level: Level, **fields: object) -> None:
        """After the event has raised `level`."""
        self.events[kind] += 1
        figures = {"source_level": round(level.at(self.now), 1), "backoff": round(level.factor(self.now), 1)}
        warn(f"engine_{kind}", backend=self._backend, rank=self._rank, **figures, **fields)
        self._is_saved = False
        if not self._saving:
            self._saving = True
            self._services.lasting[f"levels:{id(self)}"] = self, spawn(self._save())

    async def _save(self) -> None:
        """It also keeps this object through its delay, for a backend that leaves and comes back meanwhile."""
        while not self._is_saved or self.now < self.steady_from:
            raised = {name: Balance(0, each.zero_at / 1e6) for name, each in self._by_name.items() if each.at(self.now)}
            if not self._is_saved:
                self._is_saved = True
                try:
                    await self._services.store.report_credit(raised)
                except StoreError:
                    self._is_saved = False
            await asyncio.sleep(_RETRY_SECONDS)
        self._saving = False
        del self._services.lasting[f"levels:{id(self)}"]
