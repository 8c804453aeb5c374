"""Hold each part of a reply from a share until its tick's deadline, and then hand it to another release."""

import random
from collections import deque
from functools import partial

from msgspec.structs import replace

from partywall.controls.padding.release import DITHER_SECONDS, FIXED_ERRORS, ScheduledRelease
from partywall.controls.shares.core.holding import Holding
from partywall.controls.shares.core.messages import Mark, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.gateway.backend.ticket import Answer
from partywall.gateway.events import log
from partywall.gateway.refusal import Refusal, share_ended, shares_not_in_force
from partywall.gateway.release.direct import DirectRelease
from partywall.gateway.release.interface import Ending, Recipient, Release
from partywall.gateway.release.timer import DeadlineTimer
from partywall.net.clock import now
from partywall.policy.plan import TenantPlan
from partywall.wire.shape import Json

Part = Json | Answer | Refusal
_UNMARKED = "a tenant's reply came without this scheduler's marks; `url` may lead to more than one engine"


class TickedRelease:
    def __init__(
        self, to: Recipient, padded_as: TenantPlan | None, not_before: float, timer: DeadlineTimer, rng: random.Random
    ) -> None:
        ticket = self._ticket = to.ticket
        assert ticket.share and ticket.backend.shares
        self._to: Recipient | None = to
        self._terms, self._link, self._timer, self._rng = ticket.share, ticket.backend.shares, timer, rng
        self._not_before, self._deadline = not_before, not_before
        self._holding = Holding(not_before, ticket.share.hold, ticket.share.most_tokens)
        self._groups: deque[list[Part]] = deque()
        self._held: list[Part] = []
        """Parts that came before the first mark, or after a slip."""
        self._awaits_mark = bool(ticket.share_stamp)
        self._has_no_ticks = self._missed = False
        self._hang_up_time: int | None = None
        self._last_mark = 0
        self._ending: Refusal | None = None
        inner = replace(to, on_end=self._end)
        # Every share's tokens have the same deadlines, and one tenant's writes must not queue behind another's.
        self._phase, self._dither = rng.uniform(0, ticket.share.tick), min(DITHER_SECONDS, ticket.share.tick / 4)
        self._inner: Release = DirectRelease(inner, timer)
        if padded_as:
            first = not_before + ticket.share.tick + ticket.share.hold
            self._inner = ScheduledRelease(inner, padded_as, first, timer, rng, has_deadlines=False)
            self._phase = self._dither = 0.0

    @property
    def is_holding(self) -> bool:
        return self._holding.slipped or self._inner.is_holding

    def mark(self, mark: Mark) -> None:
        """Raises a `Refusal` if the reply ends here."""
        if self._awaits_mark and not self._has_no_ticks:
            self._check_first(mark)
        self._awaits_mark = self._has_no_ticks = False
        self._holding.mark(mark.time / 1e6 - self._link.epoch)
        self._missed |= bool(mark.late)
        self._last_mark = mark.time
        if mark.ending:
            self._ending, self._held = share_ended(mark), self._held if self._holding.slipped else []
            raise self._ending
        if self._held and not self._holding.slipped:
            early, self._held = self._held, []
            for part in early:
                self._hold(part)

    def add(self, event: Json) -> None:
        if self._awaits_mark and any(piece.channel is not None for piece in self._ticket.dialect.split(event)):
            self._go_without_marks()
        if self._has_no_ticks:
            self._inner.add(event)
        elif self._awaits_mark:
            self._held.append(event)
        else:
            self._hold(event)

    def finish(self, answer: Answer) -> None:
        try:
            if self._awaits_mark:
                self._go_without_marks()
        except Refusal as refusal:
            self.fail(refusal)
        else:
            self._note_lost_hang_up()
            self._hold_the_end(answer, is_foreseen=True)

    def fail(self, refusal: Refusal) -> None:
        if self._awaits_mark:
            self._held = []
        if refusal is not self._ending:
            self._note_lost_hang_up()
        # Any other cause could follow load, so it is not shown.
        is_foreseen = refusal.code == "engine_rejected" or refusal is self._ending
        self._hold_the_end(refusal if is_foreseen or self._has_no_ticks else FIXED_ERRORS["failed"], is_foreseen)

    def hang_up(self, at: float) -> bool:
        """Have the scheduler take the request out at a tick that `at` fixes. Returns whether it can be told."""
        if not self._ticket.share_stamp:
            return True  # It has no tokens to make.
        time = microseconds(self._link.epoch + max(at + self._terms.hang_up_allowance, self._not_before))
        self._hang_up_time = time
        return self._link.hang_up(self._ticket.rank or 0, self._ticket.heading.id, time)

    def stop(self) -> None:
        self._to = None
        self._inner.stop()

    def _note_lost_hang_up(self) -> None:
        """For a reply that ended by itself. An engine may schedule a step before it has read the last one's output."""
        if self._hang_up_time is not None:
            self._missed |= self._last_mark + microseconds(self._terms.tick) >= self._hang_up_time

    def _check_first(self, mark: Mark) -> None:
        link = self._link
        expected = link.schedulers[self._ticket.rank or 0 :][:1]
        if [mark.scheduler] != expected or mark.share != self._terms.name:
            self._allow_outside_shares()

    def _go_without_marks(self) -> None:
        """The engine has no scheduler. The pool is served as it was before there were shares."""
        self._allow_outside_shares()
        self._awaits_mark, self._has_no_ticks = False, True
        self._hand_over(self._held)
        self._held = []

    def _allow_outside_shares(self) -> None:
        was_checked = self._link.is_checked
        if was_checked:
            self._link.doubt(_UNMARKED)
        if was_checked or self._terms.name != POOL:
            raise shares_not_in_force()

    def _hold(self, part: Part) -> None:
        if (deadline := self._holding.part(now())) is None:
            self._held.append(part)
        else:
            self._release_at(deadline, [part])

    def _hold_the_end(self, end: Answer | Refusal, is_foreseen: bool) -> None:
        if self._has_no_ticks:
            self._deadline = now()
            self._hand_over([end])
            return
        deadline = self._holding.end(now(), is_foreseen)
        # How far a reply came before it failed could follow load too.
        self._release_at(deadline, [*self._held, end] if is_foreseen else [end])
        self._held = []

    def _release_at(self, deadline: float, parts: list[Part]) -> None:
        if self._groups and deadline == self._deadline:
            self._groups[-1] += parts
            return
        self._groups.append(parts)
        self._deadline = deadline
        due = deadline + self._phase + (self._rng.uniform(0, self._dither) if self._dither else 0)
        self._timer.at(due, partial(self._release_next, due))

    def _release_next(self, due: float) -> None:
        if not (to := self._to):
            return
        try:
            # The gap between two writes would show whether another tenant has kept this core warm.
            with to.outlet.corked():
                self._hand_over(self._groups.popleft())
        except Exception:
            log.exception("release_crashed")
            self.stop()
            to.outlet.abort()
            to.on_end(Ending(FIXED_ERRORS["failed"], on_time=False))
        self._timer.lateness.observe(now() - due)

    def _hand_over(self, parts: list[Part]) -> None:
        for part in parts:
            if isinstance(part, Answer):
                self._inner.finish(part)
            elif isinstance(part, Refusal):
                self._inner.fail(part)
            else:
                self._inner.add(part)

    def _end(self, ending: Ending) -> None:
        if to := self._to:
            on_time = ending.on_time and not (self._missed or self._holding.slipped)
            to.on_end(Ending(ending.refusal, on_time, self._timer.time))
