"""Decide, frame by frame, what part of a reply may leave.

Invariants, for a paced reply:
- What leaves at each frame depends only on the timetable, on what the reply says, and on `slip`.
- There is one decision: on time, or one `Slip`. After a miss no content leaves until the engine has
  finished, and that is looked for only at the rungs of a ladder.
- A failure shows only as one of three fixed errors, at such a rung.
A reply that is only padded sends what it has at each frame, and still does not end before it is due.
"""

import math
from typing import NamedTuple

from partywall.gateway.refusal import Refusal
from partywall.gateway.release.buffer import ReplyBuffer
from partywall.isolation.prices import LADDER
from partywall.isolation.timetable import Timetable

_SHORTEST_LADDER_SECONDS = 2.0
_FIXED_ERRORS = {
    "rejected": (400, "engine_rejected", "the engine rejected the request; it may be too long for the model"),
    "failed": (502, "engine_failed", "the engine failed"),
    "aborted": (504, "engine_timeout", "the engine fell too far behind its schedule"),
}


class Slip(NamedTuple):
    frame: int
    rung: int
    ending: str


class Step(NamedTuple):
    """`content` None: the reply cannot start yet. `final`: no more content follows."""

    content: bytes | None
    final: bool = False
    error: Refusal | None = None


class Pacer:
    def __init__(
        self, timetable: Timetable, buffer: ReplyBuffer, quantum: float, *, streamed: bool, strict: bool
    ) -> None:
        self._timetable, self._buffer, self._quantum = timetable, buffer, quantum
        self._streamed, self._strict = streamed, strict
        self._horizon = horizon(timetable, quantum)
        span = max(timetable.last - timetable.start, _SHORTEST_LADDER_SECONDS)
        self._rungs = [math.ceil(share * span / quantum) for share in LADDER]
        self._missed_at: int | None = None
        self.slip: Slip | None = None

    def step(self, frame: int) -> Step:
        """Call with 0, 1, 2 and so on, until a step is final."""
        if self._missed_at is None:
            if step := self._on_schedule(frame) if self._strict else self._when_ready(frame):
                return step
            self._missed_at = frame
        return self._after_miss(frame, self._missed_at)

    def _due(self, frame: int) -> int:
        return self._timetable.due_by(self._timetable.first + frame * self._quantum)

    def _on_schedule(self, frame: int) -> Step | None:
        buffer, due = self._buffer, self._due(frame)
        if not buffer.complete and frame >= self._horizon:
            return None
        if self._streamed:
            if due <= buffer.units:
                return Step(buffer.take(due))
            return Step(buffer.take(due), final=True) if buffer.complete else None
        if buffer.failure:
            return None
        if not buffer.complete or due <= min(buffer.tokens, self._timetable.tokens):
            return Step(None)
        # Only now is the reply's length, and so its deadline, known. It may have passed.
        return None if self._was_due_before(frame) else Step(b"", final=True)

    def _was_due_before(self, frame: int) -> bool:
        return frame > 0 and self._due(frame - 1) > min(self._buffer.tokens, self._timetable.tokens)

    def _when_ready(self, frame: int) -> Step:
        buffer = self._buffer
        content = buffer.take(buffer.units) if self._streamed else None
        if buffer.failure:
            return Step(content, final=True, error=buffer.failure)
        if not buffer.complete or self._due(frame) <= min(buffer.tokens, self._timetable.tokens):
            return Step(content)
        if self._was_due_before(frame):
            self.slip = Slip(frame, 0, "late")
        return Step(content or b"", final=True)

    def _after_miss(self, frame: int, missed_at: int) -> Step:
        buffer, waited = self._buffer, frame - missed_at
        if waited in self._rungs and (buffer.complete or buffer.failure or waited == self._rungs[-1]):
            ending = "late" if buffer.complete else "aborted"
            if buffer.failure:
                ending = "rejected" if buffer.failure.status < 500 else "failed"
            self.slip = Slip(missed_at, self._rungs.index(waited), ending)
            if ending == "late":
                return Step(buffer.take(buffer.units), final=True)
            return Step(b"", final=True, error=Refusal(*_FIXED_ERRORS[ending]))
        return Step(b"" if self._streamed and missed_at else None)


def horizon(timetable: Timetable, quantum: float) -> int:
    """The last frame at which a reply can miss: by then the engine must have finished."""
    return math.ceil((timetable.last - timetable.first) / quantum - 1e-6)
