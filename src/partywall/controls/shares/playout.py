"""Let the replies of one scheduler leave together, step by step, and end them together if the engine is lost.

Invariants:
- A step's parts leave at the time that the buffer gives. The pool's go first, in the order of their requests.
- A failed call is not shown until a probe has told whether the engine failed, or only that call.
- An outage begins on a grid of the clock, and is one event however many replies it ends. It lasts for the
  delay of its level at least, and its length is rounded up.
"""

import asyncio
import heapq
import itertools
import random
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter
from typing import Protocol

from partywall.controls.padding.release import DITHER_SECONDS
from partywall.controls.shares.core import constants
from partywall.controls.shares.core.jitter_buffer import JitterBuffer
from partywall.controls.shares.core.messages import Mark, Stamp, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink
from partywall.gateway.background import spawn
from partywall.gateway.engine.ticket import Answer
from partywall.gateway.events import note
from partywall.gateway.refusal import Refusal, engine_down
from partywall.gateway.release.timer import DeadlineTimer
from partywall.net.clock import next_multiple, now, sleep_until
from partywall.policy.plan import BackendPlan
from partywall.wire.shape import Json

Part = Json | bytes | Answer | Refusal
Probe = Callable[[], Awaitable[str | None]]
"""A probe returns the scheduler's name, "" if the engine has no such scheduler, or None if it does not answer."""
_QUARANTINE_SECONDS = 60.0


class HeldReply(Protocol):
    stamp: Stamp
    serial: int
    rng: random.Random

    def hand_over(self, parts: list[Part]) -> None: ...

    def miss(self) -> None:
        """Tell the reply that a step has left without its part."""

    def fail_alone(self) -> None:
        """Tell the reply that its call failed, and that the engine did not."""

    def cut(self, refusal: Refusal) -> None: ...


class Playout:
    def __init__(self, link: ShareLink, rank: int, timer: DeadlineTimer, probe: Probe) -> None:
        self._link, self._rank, self._timer, self._probe = link, rank, timer, probe
        self.buffer = JitterBuffer[tuple[HeldReply, list[Part]]]()
        self.is_down = False
        self.misses = 0
        self._replies: dict[HeldReply, float] = {}
        """This maps each reply to the delay of its writes, in seconds."""
        self._failed: dict[HeldReply, None] = {}
        self._by_slot: dict[int, HeldReply] = {}
        self._free_slots: list[int] = []
        self._new_slots, self._serials = itertools.count(), itertools.count()
        self._armed: int | None = None
        self._scheduler, self._stalls = "", 0
        self._heard_at = self._pool_wrote_at = self._excused_until = 0.0
        self._is_watching = False

    def follow(self, plan: BackendPlan) -> None:
        assert plan.config.ticks
        self.levels = self._link.levels(self._rank, plan)
        self.buffer.hold, self.buffer.level = microseconds(plan.config.ticks.holds[1]), self.levels.pauses

    async def resume(self) -> None:
        """An outage lasts as long as it would have, even if the engine has left the routing table and come back."""
        await self.levels.load()
        self._link.is_closed, self._scheduler = False, ""
        self._watch_while_needed()

    def take_slot(self) -> tuple[int, int]:
        """Returns a free bit for the marks' `due`, and a serial number that orders the pool's writes."""
        return heapq.heappop(self._free_slots) if self._free_slots else next(self._new_slots), next(self._serials)

    def join(self, reply: HeldReply) -> None:
        if not self._replies:
            self._heard_at = now()
        least, spread = constants.SENSITIVE_DELAY_SECONDS, constants.SENSITIVE_SPREAD_SECONDS
        self._replies[reply] = 0.0 if reply.stamp.share == POOL else least + spread * reply.rng.random()
        self._by_slot[reply.stamp.slot] = reply
        self._watch_while_needed()
        self.buffer.join(reply.stamp.slot, reply.stamp.not_before)

    def expect_no_more(self, reply: HeldReply, engine_is_done: bool) -> None:
        if self._by_slot.get(slot := reply.stamp.slot) is reply:
            del self._by_slot[slot]
            self.buffer.leave(slot)
            # Until the engine has dropped the request, steps can still name its slot.
            free_at = now() + _QUARANTINE_SECONDS * (not engine_is_done)
            self._timer.at(free_at, partial(heapq.heappush, self._free_slots, slot))

    def leave(self, reply: HeldReply) -> None:
        self.expect_no_more(reply, engine_is_done=False)
        self._replies.pop(reply, None)
        self._failed.pop(reply, None)

    def arrive(self, reply: HeldReply, mark: Mark, parts: list[Part]) -> bool:
        """Returns False if the step has left without this reply."""
        self._heard_at = time = now()
        if mark.stalls > self._stalls or mark.misses > self.misses:
            self.count(self._scheduler, mark.stalls, mark.misses)
        buffer, time_of_day = self.buffer, microseconds(self._link.epoch + time)
        first = buffer.first
        if not buffer.arrive(reply.stamp.slot, mark, (reply, parts), time_of_day):
            return False
        if buffer.first != first:
            self._arm()
        return True

    def suspect(self, failed: HeldReply) -> None:
        self._failed[failed] = None

    def count(self, scheduler: str, stalls: int, misses: int) -> None:
        """Record a scheduler's new stalls. Those from before this gateway knew it are already in the stored level."""
        if scheduler != self._scheduler:
            if self._scheduler and self._by_slot:
                self._go_down("its scheduler has started again")
            self._scheduler, self._stalls, self.misses = scheduler, stalls, misses
        for _ in range(self._stalls, stalls):
            self.levels.stalls.record(self.levels.now)
            self.levels.note("stall", self.levels.stalls)
            # The engine now waits for its clock, which has moved by up to twice the delay, or by one grace.
            grace = self._link.plan.table.grace / 1e6 if self._link.plan.table else 0.0
            delay = grace * self.levels.stalls.factor(self.levels.now)
            self._excused_until = now() + constants.LONGEST_FREEZE_SECONDS + delay
        self._stalls, self.misses = max(self._stalls, stalls), max(self.misses, misses)

    @property
    def _must_stay_down(self) -> bool:
        return self.levels.now < self.levels.down_until

    def _watch_while_needed(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            spawn(self._watch())

    async def _watch(self) -> None:
        # Replies can outlive their engine's place in the routing table.
        while self._replies or (self.is_down and not self._link.is_closed):
            await sleep_until(next_multiple(constants.WATCH_SECONDS, -self._link.own_epoch))
            is_silent = self._by_slot and now() - self._heard_at > constants.SILENCE_SECONDS
            if self._must_stay_down or not (self._failed or self.is_down or is_silent):
                continue
            began, failed, name = now(), list(self._failed), await self._probe()
            if name is None and began < self._excused_until and now() > began + constants.SILENCE_SECONDS:
                continue
            await sleep_until(next_multiple(constants.OUTAGE_GRID / 1e6, -self._link.own_epoch))
            if name is None or (name and self._scheduler and name != self._scheduler):
                self._go_down("it does not answer" if name is None else "its scheduler has started again")
                continue
            if self._must_stay_down:
                continue  # A poll has found the outage during the probe.
            if self.is_down:
                self.levels.round_the_outage_up()
                await asyncio.sleep((self.levels.down_until - self.levels.now) / 1e6)
                note("engine_back", backend=self._link.plan.name, rank=self._rank)
            self.is_down, self._heard_at = False, now()
            for reply in failed:
                self._failed.pop(reply, None)
                reply.fail_alone()
        self._is_watching = False

    def _go_down(self, cause: str) -> None:
        if not self.is_down:
            self.levels.note_on_the_link("outage", cause=cause, replies=len(self._replies))
        self.is_down, self._armed = True, None
        self.buffer.clear()
        self._watch_while_needed()
        for reply in sorted(self._replies, key=lambda reply: (reply.stamp.share != POOL, reply.serial)):
            reply.cut(engine_down())

    def _arm(self) -> None:
        time = self._armed = self.buffer.next_time(microseconds(self._link.epoch + now()))
        if time is not None:
            self._timer.at(time / 1e6 - self._link.epoch, partial(self._release, time))

    def _release(self, time: int) -> None:
        if time != self._armed:
            return
        buffer, pauses = self.buffer, self.buffer.pauses
        steps, missing = buffer.release(time, microseconds(self._link.epoch + now()))
        if buffer.pauses > pauses:
            self.levels.note("pause", buffer.level, seconds=round((time - steps[0].mark.time) / 1e6, 3))
        by_reply: dict[HeldReply, list[Part]] = {}
        for step in steps:
            for reply, parts in step.parts:
                by_reply[reply] = by_reply[reply] + parts if reply in by_reply else parts
        in_pool = []
        for reply, parts in by_reply.items():
            if delay := self._replies.get(reply):
                self._timer.at(self._timer.time + delay, partial(reply.hand_over, parts))
            elif delay is not None:
                in_pool.append(reply)
        if in_pool:
            in_pool.sort(key=attrgetter("serial"))
            due = self._timer.time + constants.POOL_DELAY_SECONDS + DITHER_SECONDS * in_pool[0].rng.random()
            self._pool_wrote_at = max(self._pool_wrote_at, due)
            self._timer.at(self._pool_wrote_at, partial(self._write, in_pool, by_reply))
        for slot in missing:
            self._by_slot[slot].miss()
        self._arm()

    def _write(self, replies: list[HeldReply], parts: dict[HeldReply, list[Part]]) -> None:
        for reply in replies:
            reply.hand_over(parts[reply])
        self._timer.lateness.observe(now() - self._timer.time)
