"""Hold each part of a reply from a share until its mark's deadline, and then hand it to another release.

Invariants:
- A release moves only by `TRANSITIONS`. Only in `unheld` does a part leave when it comes.
- A reply is `unheld` only in the pool of an engine whose scheduler has not passed its canaries.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Literal

from msgspec.structs import replace

from partywall.controls.padding.release import DITHER_SECONDS, FIXED_ERRORS
from partywall.controls.shares.core.holding import Holding
from partywall.controls.shares.core.messages import Mark, Stamp, microseconds
from partywall.controls.shares.core.prices import share_slip_bits
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.stamped import Stamped, not_in_force, share_ended
from partywall.gateway.backend.ticket import Answer
from partywall.gateway.events import log
from partywall.gateway.refusal import Refusal
from partywall.gateway.release.interface import Ending, Recipient, Release, Schedule
from partywall.net.clock import now
from partywall.policy.schema import Ticks
from partywall.wire.shape import Json

Part = Json | Answer | Refusal
ReleaseState = Literal["awaiting_mark", "held", "unheld"]
TRANSITIONS: dict[ReleaseState, dict[Literal["mark", "text"], ReleaseState]] = {
    "awaiting_mark": {"mark": "held", "text": "unheld"},
    "held": {"mark": "held", "text": "held"},
    "unheld": {"mark": "held", "text": "unheld"},
}
_UNMARKED = "a tenant's reply came without this scheduler's marks; `url` may lead to more than one engine"


@dataclass
class InShare(Schedule):
    link: ShareLink
    share: str
    ticks: Ticks
    most_tokens: int
    has_grammar: bool
    inner: Schedule
    has_deadlines = True

    def __post_init__(self) -> None:
        self.worst_bits = share_slip_bits(self.most_tokens, self.has_grammar)

    def start(self, to: Recipient, time: float) -> Release:
        if self.share != POOL and not self.link.serves(self.share):
            raise not_in_force()  # It stopped while this request waited for a lane.
        return TickedRelease(to, self, time + self.ticks.allowance_for(to.ticket.demand.costs.size, self.has_grammar))


class TickedRelease(Stamped, Release):
    def __init__(self, to: Recipient, terms: InShare, not_before: float) -> None:
        link, ticks = terms.link, terms.ticks
        super().__init__(link.seal, Stamp(to.ticket.heading.id, terms.share, microseconds(link.epoch + not_before)))
        self._to: Recipient | None = to
        self._ticket, self._ticks, self._link, self._timer, self._rng = to.ticket, ticks, link, to.timer, to.rng
        self._state: ReleaseState = "awaiting_mark"
        if not to.ticket.dialect.runs_model:
            self._state, self.engine_fields = "held", None
        self._deadline = not_before
        self._holding = Holding(not_before, ticks.hold, terms.most_tokens)
        self._groups: deque[list[Part]] = deque()
        self._held: list[Part] = []
        """Parts that came before the first mark, or after a slip."""
        self._missed = False
        self._hang_up_time: int | None = None
        self._last_mark = 0
        self._ending: Refusal | None = None
        # Every share's tokens have the same deadlines, and one tenant's writes must not queue behind another's.
        self._phase, self._dither = to.rng.uniform(0, ticks.tick), min(DITHER_SECONDS, ticks.tick / 4)
        self._inner = terms.inner.start_behind_a_hold(
            replace(to, on_end=self._end), not_before + ticks.tick + ticks.hold
        )
        if not self._inner.takes_frames:
            self._phase = self._dither = 0.0

    @property
    def is_holding(self) -> bool:
        return self._holding.slipped or self._inner.is_holding

    def mark(self, mark: Mark) -> None:
        if self._state == "awaiting_mark":
            self._check_first(mark)
        self._state = TRANSITIONS[self._state]["mark"]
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
        if self._state == "awaiting_mark" and any(p.channel is not None for p in self._ticket.dialect.split(event)):
            self._go_without_marks()
        if self._state == "unheld":
            self._inner.add(event)
        elif self._state == "awaiting_mark":
            self._held.append(event)
        else:
            self._hold(event)

    def finish(self, answer: Answer) -> None:
        try:
            if self._state == "awaiting_mark":
                self._go_without_marks()
        except Refusal as refusal:
            self.fail(refusal)
        else:
            self._note_lost_hang_up()
            self._hold_the_end(answer, is_foreseen=True)

    def fail(self, refusal: Refusal) -> None:
        if self._state == "awaiting_mark":
            self._held = []
        if refusal is not self._ending:
            self._note_lost_hang_up()
        # Any other cause could follow load, so it is not shown.
        is_foreseen = refusal.code == "engine_rejected" or refusal is self._ending
        self._hold_the_end(refusal if is_foreseen or self._state == "unheld" else FIXED_ERRORS["failed"], is_foreseen)

    def hang_up(self, at: float) -> bool:
        """Have the scheduler take the request out at a tick that `at` fixes. Returns whether it can be told."""
        if not self.engine_fields:
            return True  # It has no tokens to make.
        time = max(microseconds(self._link.epoch + at + self._ticks.allowance_for(0)), self.stamp.not_before)
        self._hang_up_time = time
        return self._link.hang_up(self._ticket.rank or 0, self._ticket.heading.id, time)

    def stop(self) -> None:
        self._to = None
        self._inner.stop()

    def _note_lost_hang_up(self) -> None:
        """For a reply that ended by itself. An engine may schedule a step before it has read the last one's output."""
        if self._hang_up_time is not None:
            self._missed |= self._last_mark + microseconds(self._ticks.tick) >= self._hang_up_time

    def _check_first(self, mark: Mark) -> None:
        link = self._link
        expected = link.schedulers[self._ticket.rank or 0 :][:1]
        if [mark.scheduler] != expected or mark.share != self.stamp.share:
            self._allow_outside_shares()

    def _go_without_marks(self) -> None:
        """The engine has no scheduler. The pool is served as it was before there were shares."""
        self._allow_outside_shares()
        self._state = TRANSITIONS[self._state]["text"]
        self._hand_over(self._held)
        self._held = []

    def _allow_outside_shares(self) -> None:
        was_checked = self._link.is_checked
        if was_checked:
            self._link.doubt(_UNMARKED)
        if was_checked or self.stamp.share != POOL:
            raise not_in_force()

    def _hold(self, part: Part) -> None:
        if (deadline := self._holding.part(now())) is None:
            self._held.append(part)
        else:
            self._release_at(deadline, [part])

    def _hold_the_end(self, end: Answer | Refusal, is_foreseen: bool) -> None:
        if self._state == "unheld":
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
