"""Keep a backend's schedulers on the policy's table, and know which shares are in force.

Invariant: a sensitive share gets traffic only while every rank answers, has that share as this gateway does, and
has passed its canaries since it started or was last doubted.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from partywall.controls.shares.connection import ConnectControl, Connection, ControlError
from partywall.controls.shares.core.messages import Message, Seal, microseconds
from partywall.controls.shares.core.table import POOL, Table
from partywall.gateway.events import note, warn
from partywall.net.clock import next_multiple, now, sleep_until
from partywall.policy.plan import BackendPlan

Check = Callable[[list[str]], Awaitable[None]]
"""Runs the canaries of these shares. Raises `Misbehaved` or `NoProof`."""
_POLL_SECONDS = 0.25
# A new table starts at a stated time, so that its tick does not follow the engine's lag.
_LEAD_SECONDS = 2 * _POLL_SECONDS
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 300.0


class Misbehaved(Exception):
    """The scheduler does not do what it has agreed to."""


class NoProof(Exception):
    """The canaries could not run, as while an engine starts. That is no evidence against it."""


class ShareLink:
    def __init__(self, plan: BackendPlan, connect: ConnectControl, seal: Seal, epoch: float) -> None:
        self.seal, self.epoch, self._connect = seal, epoch, connect
        self._controls: list[Connection] = []
        self._hang_ups: dict[int, list[tuple[str, int]]] = {}
        self._wake = asyncio.Event()
        self._known: set[str] = set()
        """Shares that a scheduler was seen to have."""
        self._agreed: set[str] = set()
        self._passed: set[str] = set()
        self._doubts = self._failures = self._since = 0
        self._check_due = 0.0
        self._logged: object = ()
        self._failure: str | None = None
        self.statuses: list[Message] = []
        """By rank. Empty while any is lost."""
        self.schedulers: list[str] = []
        """By rank, as last heard."""
        self.problem: str | None = None
        self.settled = asyncio.Event()
        """The latest table has been offered, and its canaries run if it was taken."""
        self.propose(plan)

    def propose(self, plan: BackendPlan) -> None:
        assert plan.table
        self.plan, self._table = plan, plan.table
        self._since = max(self._since + 1, microseconds(self.epoch + now() + _LEAD_SECONDS))
        self._passed &= {POOL, *plan.shares}
        self._check_due = 0.0
        self.settled.clear()

    def serves(self, share: str) -> bool:
        return share in self._agreed and {POOL, share} <= self._passed

    @property
    def is_agreed(self) -> bool:
        return POOL in self._agreed

    @property
    def is_checked(self) -> bool:
        """Whether every reply is known to come with marks from these schedulers."""
        return POOL in self._passed

    def doubt(self, cause: str) -> None:
        """Stops sensitive traffic until the canaries pass again."""
        self._passed, self._failure = set(), cause
        self._doubts += 1
        self._put_off_check()
        self._report()

    def hang_up(self, rank: int, stamp_id: str, time: int) -> bool:
        """Returns whether it can be passed on."""
        if self.statuses:
            self._hang_ups.setdefault(rank, []).append((stamp_id, time))
            self._wake.set()
        return bool(self.statuses)

    async def keep(self, ranks: Callable[[], int], check: Check) -> None:
        checking: asyncio.Task[None] | None = None
        try:
            async with asyncio.TaskGroup() as checks:
                while True:
                    table = self._table
                    await self._ask_all(table, ranks())
                    # Hang-ups must get through while canaries run.
                    if table is self._table and (not checking or checking.done()):
                        checking = checks.create_task(self._check(table, check))
                    await self._pass_on_hang_ups(until=next_multiple(_POLL_SECONDS, -self.epoch))
        finally:
            self._agreed, self.statuses = set(), []
            self.settled.set()
            for control in self._controls:
                control.close()

    async def _pass_on_hang_ups(self, until: float) -> None:
        """Only the polls, which keep to the clock, change what is known: a hang-up's time is its tenant's secret."""
        while now() < until - 1e-9:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(until - now()):
                    await self._wake.wait()
            self._wake.clear()
            asked = [self._ask(rank, {}) for rank, waiting in self._hang_ups.items() if waiting]
            await asyncio.gather(*asked, return_exceptions=True)

    async def _ask(self, rank: int, message: Message) -> Message:
        """Hang-ups are kept until the scheduler has acknowledged them."""
        waiting = self._hang_ups.setdefault(rank, [])
        sent = list(waiting)
        status = await self._controls[rank].ask(message | {"hang_ups": sent})
        del waiting[: len(sent)]
        return status

    async def _offer(self, rank: int, table: Table) -> Message:
        if not self.statuses:
            self._known.update((await self._ask(rank, {}))["shares"])
        to_pool = sorted(self._known.difference(table.shares) & self.plan.member_names)
        status = await self._ask(rank, {"table": table, "since": self._since, "to_pool": to_pool})
        self._known.update(status["shares"])
        return status

    async def _ask_all(self, table: Table, ranks: int) -> None:
        while len(self._controls) < ranks:
            self._controls.append(Connection(self._connect(self.plan, len(self._controls)), self.seal, self.epoch))
        asked = [self._offer(rank, table) for rank in range(len(self._controls))]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        statuses = [answer for answer in answers if isinstance(answer, dict)]
        self.statuses, self._agreed = [], set()
        if errors := [answer for answer in answers if isinstance(answer, BaseException)]:
            if not isinstance(errors[0], ControlError):
                raise errors[0]
            self.problem = str(errors[0])
        else:
            self._take(table, statuses)
        self._report()

    def _take(self, table: Table, statuses: list[Message]) -> None:
        self.statuses = statuses
        if (schedulers := [status["scheduler"] for status in statuses]) != self.schedulers:
            self.schedulers, self._passed, self._check_due = schedulers, set(), 0.0
            self._doubts, self._failures = self._doubts + 1, 0
        self.problem = next((f"the scheduler disagrees: {s['problem']}" for s in statuses if s["problem"]), None)
        if (skew := max(control.skew for control in self._controls)) > table.tick / 1e6:
            self.problem = f"the scheduler's clock is {skew * 1000:.0f} ms from this one; keep them within a tick"
            return
        for name in (POOL, *table.shares):
            if all(status["table"] and status["table"].terms_of(name) == table.terms_of(name) for status in statuses):
                self._agreed.add(name)

    async def _check(self, table: Table, check: Check) -> None:
        if (unchecked := sorted(self._agreed - self._passed)) and now() >= self._check_due:
            doubts = self._doubts
            await sleep_until(self._since / 1e6 - self.epoch)
            try:
                await check(unchecked)
            except Misbehaved as error:
                self._failure = str(error)
                self._put_off_check()
            except NoProof as error:
                self._failure, self._check_due = str(error), now() + _RETRY_SECONDS
            else:
                self._failure = None
                if doubts == self._doubts:
                    self._passed.update(name for name in unchecked if name == POOL or name in self._table.shares)
            self._report()
        if table is self._table:
            self.settled.set()

    def _put_off_check(self) -> None:
        # Never shorter again for one scheduler: checking until one passes would put it in force by luck.
        self._check_due = now() + min(_LONGEST_RETRY_SECONDS, _RETRY_SECONDS * 2 ** min(self._failures, 10))
        self._failures += 1

    def _report(self) -> None:
        stopped = sorted(name for name in self._table.shares if not self.serves(name))
        cause = self.problem or self._failure
        if (stopped, cause) == self._logged or (stopped and not cause):
            return
        self._logged = stopped, cause
        if cause:
            warn("shares_stopped", backend=self.plan.name, tenants=stopped, cause=cause)
        else:
            note("shares_in_force", backend=self.plan.name, tenants=sorted(self._table.shares))
