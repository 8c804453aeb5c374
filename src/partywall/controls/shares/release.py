"""One reply from a share: give its parts to the playout, hand them on when they may leave, and price what went wrong.

Invariants:
- A release moves only by `TRANSITIONS`, and any other event raises.
- Only in `unheld` does a part leave when it comes.
- A reply is `unheld` only in the pool of an engine whose scheduler has not passed its canaries.
- A reply that has slipped shows nothing more until it is over, and then leaves at an attempt of its own back-off.
"""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from partywall.controls.padding.release import FIXED_ERRORS
from partywall.controls.shares.core.constants import SHORTEST_ENGINE_LIMIT_SECONDS
from partywall.controls.shares.core.jitter_buffer import slip_deadline
from partywall.controls.shares.core.messages import MARKS_HEADER, Mark, Stamp, microseconds
from partywall.controls.shares.core.prices import LATE_REQUEST_BITS, TURNED_AWAY_BITS, share_positions, share_slip_bits
from partywall.controls.shares.core.spacing import Lateness, Spacer
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.playout import Part, Playout
from partywall.controls.shares.stamped import Stamped, not_in_force, share_ended
from partywall.gateway.engine.ticket import Answer
from partywall.gateway.events import log, warn
from partywall.gateway.refusal import Refusal, engine_down
from partywall.gateway.release.interface import Ending, Recipient, Release, Schedule
from partywall.net.clock import now
from partywall.policy.plan import TenantPlan
from partywall.policy.schema import Ticks
from partywall.wire.shape import Json

ReleaseState = Literal["sent", "held", "unheld", "slipped", "failed", "over"]
ReleaseEvent = Literal["mark", "no_scheduler", "miss", "failure", "end"]
TRANSITIONS: dict[ReleaseState, dict[ReleaseEvent, ReleaseState]] = {
    # No mark has come yet.
    "sent": {"mark": "held", "no_scheduler": "unheld", "miss": "slipped", "failure": "failed", "end": "over"},
    # Each mark sends a part to the buffer.
    "held": {"mark": "held", "miss": "slipped", "failure": "failed", "end": "over"},
    "unheld": {"end": "over"},
    "slipped": {"no_scheduler": "slipped", "miss": "slipped", "failure": "failed", "end": "over"},
    # The reply's call has failed, and the playout is finding out whether the engine has.
    "failed": {"miss": "failed", "end": "over"},
    # The reply's end has a time, or a place in the buffer.
    "over": {"no_scheduler": "over", "miss": "over", "end": "over"},
}
_UNMARKED = "a tenant's reply came without this scheduler's marks; `url` may lead to more than one engine"
_STEPS_FOR_A_TOKEN = 100


@dataclass(frozen=True)
class Placement:
    """A placement is fixed when its request is admitted."""

    link: ShareLink
    playout: Playout
    tenant: TenantPlan
    ticks: Ticks
    most_tokens: int
    sender: str
    """The sender is empty unless the request may have a grammar."""
    spacer: Spacer
    lateness: Lateness
    verdict_seconds: float
    """A padded stream begins so much later, so that a request which is too long for its share still gets a 400."""


class HeldRelease(Stamped, Release):
    """Implements the playout's `HeldReply`."""

    def __init__(self, to: Recipient, place: Placement, inner: Schedule, sent: float, not_before: float) -> None:
        link, playout, ticket = place.link, place.playout, to.ticket
        slot, self.serial = playout.take_slot()
        # Until a scheduler has answered, its clock may be anywhere, and only the pool is served.
        stamped = microseconds(link.epoch + not_before) if link.schedulers else 0
        stamp = Stamp(
            ticket.heading.id, place.tenant.share, stamped, False, link.name, slot, ticket.streamed, place.sender
        )
        super().__init__(link.seal, stamp)
        self._to: Recipient | None = to
        self.tenant, self.rng, self._sent = place.tenant, to.rng, sent
        self._place, self._playout, self._timer, self._rank = place, playout, to.timer, ticket.rank or 0
        self._state: ReleaseState = "sent"
        self._parts: list[Part] = []
        """These parts have come since the last mark, or since the reply slipped."""
        self._last_mark: Mark | None = None
        self._failure: Refusal | None = None
        self._hang_up_time: int | None = None
        self._misses_before, self._attempt, self._bits = playout.misses, 0, 0.0
        self._positions = share_positions(place.most_tokens)
        self._in_buffer: list[Part] = []
        self._is_leaving = False
        """This is true once the rest of the reply has a release time of its own, whatever the buffer holds."""
        self._is_closed = False
        """This is true once the reply's end has been handed over."""
        step = link.shortest_step
        self._kept = not_before + 2 * step + sum(place.ticks.holds)
        """This is the last deadline that the reply kept, or at first the earliest that it can have."""
        self._inner = inner.start_behind_a_hold(replace(to, on_end=self._end), self._kept + place.verdict_seconds)
        self.takes_frames = self._inner.takes_frames
        self.more_silence = 0.0 if ticket.streamed else _STEPS_FOR_A_TOKEN * step * place.most_tokens
        playout.join(self)
        place.spacer.count_stream(sent, ticket.streamed)
        if not ticket.dialect.runs_model:
            self.engine_fields = None
            playout.expect_no_more(self, engine_is_done=True)

    def read_headers(self, status: int, headers: dict[str, str]) -> None:
        if status == 200 and self.engine_fields and MARKS_HEADER not in headers:
            self._go_without_scheduler()
        super().read_headers(status, headers)

    def add(self, event: Json) -> None:
        self._inner.add(event) if self._state == "unheld" else self._parts.append(event)

    def forward(self, frame: bytes) -> None:
        self._inner.forward(frame) if self._state == "unheld" else self._parts.append(frame)

    def mark(self, mark: Mark) -> None:
        if self._state == "sent":
            self._check_first(mark)
        if self._state == "unheld":
            return
        if mark.scheduler is not None:
            self._attempt = mark.attempt
            self._slip_if(mark.late, "it left the engine late")
        if mark.cutoff is not None:
            # The step is whole only once the reply's end has come too.
            self._last_mark = mark
            if mark.ending:
                self._parts, self._failure = [], share_ended(mark)
                raise self._failure
        elif self._state == "held":
            self._send_to_buffer(mark)

    def finish(self, answer: Answer) -> None:
        if self._state == "sent" and self.engine_fields:
            try:
                self._go_without_scheduler()
            except Refusal as refusal:
                self.fail(refusal)
                return
        self._parts.append(answer)
        self._conclude()

    def fail(self, refusal: Refusal) -> None:
        is_own = refusal is self._failure or (
            refusal.code == "engine_rejected" and (self._state == "sent" or self._last_mark)
        )
        if is_own or self._state == "unheld":
            self._parts = [refusal] if self._state == "sent" else [*self._parts, refusal]
            self._conclude()
        elif self._state != "over":
            # Any other cause could follow load, so it is not shown.
            never_ran = self._state == "sent" and refusal.code in ("engine_busy", "engine_unreachable")
            self._failure = engine_down() if never_ran else FIXED_ERRORS["failed"]
            self._record("failure")
            self._playout.suspect(self)

    def hang_up(self, at: float) -> bool:
        """Have the scheduler take the request out at a step that `at` fixes. Returns whether it can be told."""
        if not self.engine_fields:
            return True  # It has no tokens to make.
        link = self._place.link
        self._hang_up_time = max(microseconds(link.epoch + at + self._place.ticks.allowance), self.stamp.not_before)
        return link.hang_up(self._rank, self.stamp.id, self._hang_up_time)

    def stop(self) -> None:
        if self._to:
            self._slip_if(self._state != "unheld", "it was cut short")
            self._settle(self._timer.time)
        self._inner.stop()

    def hand_over(self, parts: list[Part]) -> None:
        if not (self._is_leaving or self._is_closed):
            del self._in_buffer[: len(parts)]
            self._kept = self._timer.time
            if self._attempt:
                # Its first part shows that it was late, and its end may be minutes away.
                self._place.lateness.note(self._attempt, self._sent, self._kept)
            self._write(parts)

    def miss(self) -> None:
        self._playout.expect_no_more(self, engine_is_done=False)
        self._slip_if(self._state != "failed", "a part of it was late")
        self._record("miss")

    def fail_alone(self) -> None:
        if self._state == "failed" and self._failure:
            self._owe(TURNED_AWAY_BITS if self._failure.did_no_work else self._slip_bits, "its call failed")
            self._in_buffer, self._parts = [], [self._failure]
            self._leave_at(slip_deadline(self._kept, now()))

    def cut(self, refusal: Refusal) -> None:
        if not self._is_closed and self._state != "unheld":
            # Its first mark would have told whether it joined late.
            self._attempt |= self._state in ("sent", "failed") and self._playout.misses != self._misses_before
            self._record("end")
            self._write([refusal])
            self._is_closed = True

    def _record(self, event: ReleaseEvent) -> None:
        self._state = TRANSITIONS[self._state][event]

    def _check_first(self, mark: Mark) -> None:
        if [mark.scheduler] == self._place.link.schedulers[self._rank :][:1] and mark.share == self.stamp.share:
            self._record("mark")
        else:
            self._go_without_scheduler()

    def _go_without_scheduler(self) -> None:
        """Serve a pool's reply that lacks its marks as if there were no shares, or raise if that is not allowed."""
        link = self._place.link
        if was_checked := link.is_checked:
            link.doubt(_UNMARKED)
        if was_checked or self.stamp.share != POOL:
            raise not_in_force()
        self._record("no_scheduler")
        self._playout.expect_no_more(self, engine_is_done=False)
        parts, self._parts = self._parts, []
        self._write(parts)

    def _send_to_buffer(self, mark: Mark) -> None:
        self._positions -= 1
        if self._positions > 0 and self._playout.arrive(self, mark, self._parts):
            self._in_buffer += self._parts
            self._parts = []
        else:
            self.miss()

    def _conclude(self) -> None:
        """Schedule the reply's end. The call is over, and `_parts` ends with its result."""
        mark, hung_up = self._last_mark, self._hang_up_time
        if mark and mark.cutoff and hung_up and not mark.ending:
            self._slip_if(hung_up <= mark.cutoff, "its hang-up was late")
        if self._state == "held":
            self._send_to_buffer(mark) if mark else self.miss()
        self._playout.expect_no_more(self, engine_is_done=mark is not None or self._state == "sent")
        if self._state == "held":
            self._record("end")
        elif self._state == "unheld":
            self._leave_at(now())
        elif self._state == "sent" and now() <= min(self._kept, self._sent + SHORTEST_ENGINE_LIMIT_SECONDS):
            self._leave_at(self._kept)
        elif self._state != "over":
            self._owe(TURNED_AWAY_BITS, "its answer was late")
            self._leave_at(slip_deadline(self._kept, now()))

    def _leave_at(self, deadline: float) -> None:
        self._record("end")
        self._playout.expect_no_more(self, engine_is_done=False)
        self._is_leaving, self._parts = True, self._in_buffer + self._parts
        self._timer.at(deadline, self._leave)

    def _leave(self) -> None:
        if not self._is_closed:
            self._write(self._parts)

    @property
    def _slip_bits(self) -> float:
        return share_slip_bits(self._place.most_tokens, bool(self._place.sender))

    def _slip_if(self, condition: bool, cause: str) -> None:
        if condition:
            self._owe(self._slip_bits, cause)

    def _owe(self, bits: float, cause: str) -> None:
        if bits > self._bits:
            warn("slip", tenant=self.tenant.name, backend=self._place.link.plan.name, cause=cause, bits=round(bits, 1))
            self._bits = bits

    def _write(self, parts: list[Part]) -> None:
        if not (to := self._to):
            return
        try:
            if len(parts) == 1 and type(frame := parts[0]) is bytes:
                self._inner.forward(frame)
                return
            # The gap between two writes would show whether another tenant has kept this core warm.
            with to.outlet.corked():
                for part in parts:
                    self._pass_on(part)
        except Exception:
            log.exception("release_crashed")
            to.outlet.abort()
            to.on_end(Ending(FIXED_ERRORS["failed"], on_time=False))

    def _pass_on(self, part: Part) -> None:
        if isinstance(part, bytes):
            self._inner.forward(part)
        elif isinstance(part, dict):
            self._inner.add(part)
        else:
            self._is_closed = True
            self._inner.finish(part) if isinstance(part, Answer) else self._inner.fail(part)

    def _settle(self, time: float) -> None:
        self._to = None
        self._playout.leave(self)
        self._place.spacer.count_stream(time, -self.stamp.streamed)
        if self._attempt:
            self._owe(LATE_REQUEST_BITS, "it reached the scheduler late")
            self._place.lateness.note(self._attempt, self._sent, time)

    def _end(self, ending: Ending) -> None:
        if to := self._to:
            self._settle(self._timer.time)
            to.on_end(Ending(ending.refusal, ending.on_time and not self._bits, self._timer.time, self._bits))
