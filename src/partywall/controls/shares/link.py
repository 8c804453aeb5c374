"""Keep a backend's schedulers on the policy's table, and know which shares are in force.

Invariants:
- A sensitive share gets traffic only while it and the pool are both `in_force`.
- A state moves only by `TRANSITIONS`. A pass counts only if nothing was doubted since its canaries began.
- Only the polls, which keep to the clock, and a doubt change a state. A hang-up's time is its tenant's secret.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Literal

from partywall.controls.core.retry import retry_delay
from partywall.controls.shares.connection import ControlConnection, ControlError, share_seal
from partywall.controls.shares.core import constants
from partywall.controls.shares.core.messages import Proposal, Status, microseconds
from partywall.controls.shares.core.offset import Offset
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.levels import Levels
from partywall.gateway.background import all_of
from partywall.gateway.control import Services
from partywall.gateway.engine.engine import Engine
from partywall.gateway.events import note, warn
from partywall.net.clock import next_multiple, now, sleep_until
from partywall.policy.plan import BackendPlan

Check = Callable[[list[str]], Awaitable[None]]
"""A `Check` runs the canaries of these shares. It raises `Misbehaved` or `NoProof` if they do not pass."""
ShareState = Literal["absent", "unchecked", "in_force", "suspended"]
LinkEvent = Literal["agree", "disagree", "pass", "doubt"]
"""`agree` means that every rank answers, and has the share as this gateway does. A new scheduler is a `doubt`."""
TRANSITIONS: dict[ShareState, dict[LinkEvent, ShareState]] = {
    "absent": {"agree": "unchecked", "disagree": "absent", "pass": "suspended", "doubt": "absent"},
    "unchecked": {"agree": "unchecked", "disagree": "absent", "pass": "in_force", "doubt": "unchecked"},
    "in_force": {"agree": "in_force", "disagree": "suspended", "pass": "in_force", "doubt": "unchecked"},
    "suspended": {"agree": "in_force", "disagree": "suspended", "pass": "suspended", "doubt": "absent"},
}
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2.0, 300.0


class Misbehaved(Exception):
    """The scheduler does not do what it has agreed to."""


class NoProof(Exception):
    """The canaries could not run, as while an engine starts. That is no evidence against it."""


class ShareLink:
    def __init__(self, engine: Engine, services: Services, on_poll: Callable[[], None]) -> None:
        self._engine, self._services, self._on_poll, self._offset = engine, services, on_poll, Offset(now())
        self.seal, self.own_epoch, self.epoch = share_seal(), services.epoch, services.epoch
        """`epoch` plus the event loop's time is the scheduler's time of day."""
        self.events: Counter[str] = Counter()
        self._levels: dict[object, Levels] = {}
        self.name, self.is_closed = secrets.token_hex(4), False
        self._connections: list[ControlConnection] = []
        self._states: dict[str, ShareState] = {}
        self._proposal = Proposal(None, 0)
        self._has_hang_ups = asyncio.Event()
        self._doubts = self._failures = 0
        self._check_due = 0.0
        self._logged: object = ()
        self._is_apart = False
        self._failure: str | None = None
        self._mismatched: set[str] = set()
        """A probe has failed to give these digests."""
        self.statuses: list[Status] = []
        """This holds each rank's status, and is empty while any rank is unreachable."""
        self.schedulers: list[str] = []
        """This holds the name of each rank's scheduler, as last heard."""
        self.problem: str | None = None
        self.settled = asyncio.Event()
        """This is set once the latest table has been offered, and its canaries have run if it was taken."""
        self.plan = engine.plan
        self.propose(engine.plan)

    def levels(self, rank: int, plan: BackendPlan) -> Levels:
        if (key := (rank, plan.level_terms)) not in self._levels:
            self._levels[key] = Levels(plan, rank, self._services, self.events)
        return self._levels[key]

    def propose(self, plan: BackendPlan) -> None:
        assert plan.table
        if plan is self.plan and self._proposal.table:
            return
        since = max(self._proposal.since + 1, microseconds(self.epoch + now() + constants.TABLE_LEAD_SECONDS))
        # A change of replicas anywhere proposes the same table again, which is no reason to check it sooner.
        if plan.table != self._proposal.table:
            self._check_due = 0.0
        self.plan, self._proposal = plan, Proposal(plan.table, since)
        self.shortest_step = plan.table.shortest_step / 1e6
        # A share that the new policy lacks keeps its state until the scheduler has dropped it.
        for name in (POOL, *plan.shares):
            self._states.setdefault(name, "absent")
        self.settled.clear()

    def serves(self, share: str) -> bool:
        return (
            self._states[POOL] == self._states.get(share) == "in_force" and len(self.schedulers) == self._engine.ranks
        )

    @property
    def is_agreed(self) -> bool:
        return self._states[POOL] in ("unchecked", "in_force")

    @property
    def is_checked(self) -> bool:
        """Returns whether every reply is known to come with marks from these schedulers."""
        return self._states[POOL] in ("in_force", "suspended")

    def doubt(self, cause: str) -> None:
        """Stops sensitive traffic until the canaries pass again."""
        self._record("doubt", self._states)
        self._put_off_check(cause)
        self._report()

    def take_passes_apart(self, digest: str) -> None:
        """Keep passes apart for as long as the policy has this digest, even if the engine restarts."""
        self._mismatched.add(digest)

    def hang_up(self, rank: int, stamp_id: str, time: int) -> bool:
        """Queue a hang-up for the scheduler. Returns False if that rank is unreachable."""
        if is_linked := rank < len(self.statuses):
            self._connections[rank].hang_ups.append((stamp_id, time))
            self._has_hang_ups.set()
        return is_linked

    async def keep(self, check: Check) -> None:
        checking: asyncio.Task[None] | None = None
        self.is_closed, dialled, self._polled_at = False, None, now()
        self.epoch = self.own_epoch + self._offset.at(now())
        try:
            async with asyncio.TaskGroup() as checks:
                checks.create_task(self._pass_on_hang_ups())
                while True:
                    if dialled != (dialled := (self.plan.config.control, self._engine.ranks)):
                        self._dial(self._engine.ranks)
                    await self._poll(proposal := self._proposal)
                    if proposal is self._proposal and (not checking or checking.done()):
                        checking = checks.create_task(self._check(proposal, check))
                    await sleep_until(due := next_multiple(constants.POLL_SECONDS, -self.own_epoch))
                    self._polled_at, self.epoch = due, self.own_epoch + self._offset.at(due)
        finally:
            self.is_closed = True
            self._dial(0)
            self.settled.clear()

    def _dial(self, ranks: int) -> None:
        for connection in self._connections:
            connection.close()
        transports = (self._services.connect(self.plan, self.plan.control_address(rank)) for rank in range(ranks))
        self._connections, self.statuses = (
            [ControlConnection(each, self.seal, self.own_epoch) for each in transports],
            [],
        )
        self._record("disagree", self._states)

    def _record(self, event: LinkEvent, shares: Iterable[str]) -> None:
        self._doubts += event == "doubt"
        for share in self._states.keys() & shares:
            self._states[share] = TRANSITIONS[self._states[share]][event]

    async def _pass_on_hang_ups(self) -> None:
        while await self._has_hang_ups.wait():
            self._has_hang_ups.clear()
            try:
                await all_of(connection.send_hang_ups() for connection in self._connections)
            except ControlError:
                await asyncio.sleep(constants.RESEND_SECONDS)
                self._has_hang_ups.set()

    async def _poll(self, proposal: Proposal) -> None:
        varies = bool(proposal.table and proposal.table.probe in self._mismatched)
        plan, ranks = self.plan, range(len(self._connections))
        proposals = (replace(proposal, level=self.levels(rank, plan).stalls.zero_at) for rank in ranks)
        offers = (
            each.offer(own, plan.member_names, varies) for each, own in zip(self._connections, proposals, strict=True)
        )
        try:
            self.statuses = await all_of(offers)
        except ControlError as error:
            self.statuses, self.problem = [], str(error)
            self._record("disagree", self._states)
        else:
            self._compare(proposal, self.statuses)
        self._report()

    def _compare(self, proposal: Proposal, statuses: list[Status]) -> None:
        table = proposal.table
        assert table
        if (schedulers := [status.scheduler for status in statuses]) != self.schedulers:
            self.schedulers, self._check_due, self._failures = schedulers, 0.0, 0
            self._record("doubt", self._states)
        self.problem = next((f"the scheduler disagrees: {each.problem}" for each in statuses if each.problem), None)
        is_apart = bool(table.probe) and not all(status.is_invariant for status in statuses)
        if is_apart and not self._is_apart:
            cause = "the engine no longer passes the check for batch invariance, so its sensitive tenants are slower"
            warn("passes_apart", backend=self.plan.name, cause=cause)
        self._is_apart = is_apart
        if is_off := not self._follow_clock():
            self.problem = "the scheduler's clock is off, and `control` answers too slowly to tell by how much"
        self._on_poll()
        self._states = {name: self._states[name] for name in (POOL, *self.plan.shares)}
        for name in self._states:
            is_same = all(each.table and each.table.terms_of(name) == table.terms_of(name) for each in statuses)
            is_offered = name == POOL or name in table.shares
            self._record("agree" if is_same and is_offered and not is_off else "disagree", [name])

    def _follow_clock(self) -> bool:
        """Returns False if the offset is wrong, and cannot be measured."""
        measured, levels = self._connections[0].offset, self.levels(0, self.plan)
        if not self._offset.is_wrong(self._polled_at, *measured):
            return True
        if self.is_checked and levels.now < levels.steady_from:
            return True
        if not self._offset.correct(self._polled_at, *measured):
            return False
        self.epoch = self.own_epoch + self._offset.at(self._polled_at)
        if self.is_checked:
            levels.note_on_the_link("offset", milliseconds=round(1000 * (self.epoch - self.own_epoch)))
        return True

    async def _check(self, proposal: Proposal, check: Check) -> None:
        unchecked = sorted(name for name, state in self._states.items() if state == "unchecked")
        if unchecked and now() >= self._check_due:
            doubts = self._doubts
            await sleep_until(proposal.since / 1e6 - self.epoch)
            try:
                await check(unchecked)
            except Misbehaved as error:
                self._put_off_check(str(error))
            except NoProof as error:
                self._failure, self._check_due = str(error), now() + _RETRY_SECONDS
            else:
                self._failure = None
                self._record("pass", unchecked if doubts == self._doubts else ())
            self._report()
        if proposal is self._proposal:
            self.settled.set()

    def _put_off_check(self, failure: str) -> None:
        # A new table does not shorten the wait: checking until one passes would put a scheduler in force by luck.
        self._failure, self._failures = failure, self._failures + 1
        self._check_due = now() + retry_delay(self._failures, _RETRY_SECONDS, _LONGEST_RETRY_SECONDS)

    def _report(self) -> None:
        stopped = sorted(name for name in self.plan.shares if not self.serves(name))
        cause = self.problem or self._failure
        if (stopped, cause) == self._logged or (stopped and not cause):
            return
        self._logged = stopped, cause
        if cause:
            warn("shares_stopped", backend=self.plan.name, tenants=stopped, cause=cause)
        else:
            note("shares_in_force", backend=self.plan.name, tenants=sorted(self.plan.shares))
