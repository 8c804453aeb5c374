"""Release a reply on its schedule. Timers make every write, so the engine never sets the pace."""

from collections.abc import Callable
from functools import partial

from partywall.controls.pacing.core.pacer import Failure, Pacer, Unpaced
from partywall.controls.padding.buffer import ReplyBuffer
from partywall.controls.padding.core import Padder
from partywall.controls.padding.framer import Framer, Write
from partywall.gateway.engine.ticket import Answer
from partywall.gateway.events import log
from partywall.gateway.refusal import Refusal
from partywall.gateway.release.interface import Ending, Recipient, Release
from partywall.net.clock import now
from partywall.policy.rules import Timing
from partywall.wire.shape import Json

# A core that another tenant keeps warm composes a frame tens of microseconds sooner. So a frame
# is composed ahead and held. A secret phase for each reply and a dither for each frame blur what is left.
_HOLD_SECONDS = 0.0006
DITHER_SECONDS = 0.0008
FIXED_ERRORS: dict[Failure, Refusal] = {
    "rejected": Refusal(
        400, "engine_rejected", "the engine rejected the request; it may be too long for the model", did_no_work=True
    ),
    "failed": Refusal(502, "engine_failed", "the engine failed"),
    "aborted": Refusal(504, "engine_timeout", "the engine fell too far behind its schedule"),
}


class PaddedRelease(Release):
    def __init__(
        self,
        recipient: Recipient,
        timing: Timing,
        first: float,
        buffer: ReplyBuffer,
        pacer: Pacer | Unpaced,
        hides_errors: bool = False,
    ) -> None:
        self._to: Recipient | None = recipient
        self._timer, self._rng, self._quantum = recipient.timer, recipient.rng, timing.quantum
        self._buffer, self._pacer, self._hides_errors = buffer, pacer, hides_errors
        padder = Padder(timing.frame_bytes, timing.round_frames)
        self._framer = Framer(recipient.outlet, recipient.headers, self._buffer, padder, recipient.ticket.streamed)
        self._refusal: Refusal | None = None
        self._frame = 0
        self._origin = first + self._rng.uniform(0, timing.quantum)
        self._schedule()

    def add(self, event: Json) -> None:
        self._buffer.add(event)

    def finish(self, answer: Answer) -> None:
        self._buffer.finish(answer.usage.output if answer.usage else None, answer.body)

    def fail(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self._buffer.failure = "rejected" if refusal.code == "engine_rejected" else "failed"

    def stop(self) -> None:
        self._to = None

    def _schedule(self) -> None:
        self._deadline = self._origin + self._frame * self._quantum
        self._timer.at(self._deadline, partial(self._run, self._compose_frame))

    def _run(self, action: Callable[[Recipient], None]) -> None:
        if not (to := self._to):
            return
        try:
            action(to)
        except Exception:
            log.exception("release_crashed")
            self.stop()
            to.outlet.abort()
            to.on_end(Ending(FIXED_ERRORS["failed"], on_time=False))

    def _compose_frame(self, to: Recipient) -> None:
        framer = self._framer
        if not framer.final:
            step = self._pacer.step(self._frame)
            error = None
            if step.failure:
                error = FIXED_ERRORS[step.failure] if self._hides_errors else self._refusal
            framer.accept(step, error)
        write = framer.compose(self._frame, to.place.may_start, to.place.may_end)
        self._frame += 1
        if write is None:
            self._schedule()
            return
        longest = self._quantum / 4
        self._deadline += min(_HOLD_SECONDS, longest) + self._rng.random() * min(DITHER_SECONDS, longest)
        self._timer.at(self._deadline, partial(self._run, partial(self._send_frame, write)))

    def _send_frame(self, write: Write, to: Recipient) -> None:
        write()
        self._timer.lateness.observe(now() - self._deadline)
        if self._framer.ended:
            self.stop()
            to.on_end(Ending(self._framer.error, self._pacer.slip is None, self._deadline))
        else:
            to.place.start()
            self._schedule()
