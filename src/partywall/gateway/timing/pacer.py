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
from partywall.gateway.timing.reel import Reel
from partywall.gateway.timing.timetable import Timetable
from partywall.policy.prices import LADDER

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
    def __init__(self, timetable: Timetable, reel: Reel, quantum: float, *, streamed: bool, strict: bool) -> None:
        self._timetable, self._reel, self._quantum = timetable, reel, quantum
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
        reel, due = self._reel, self._due(frame)
        if not reel.complete and frame >= self._horizon:
            return None
        if self._streamed:
            if due <= reel.units:
                return Step(reel.take(due))
            return Step(reel.take(due), final=True) if reel.complete else None
        if reel.failure:
            return None
        if not reel.complete or due <= min(reel.tokens, self._timetable.tokens):
            return Step(None)
        # Only now is the reply's length, and so its deadline, known. It may have passed.
        return None if self._was_due_before(frame) else Step(b"", final=True)

    def _was_due_before(self, frame: int) -> bool:
        return frame > 0 and self._due(frame - 1) > min(self._reel.tokens, self._timetable.tokens)

    def _when_ready(self, frame: int) -> Step:
        reel = self._reel
        content = reel.take(reel.units) if self._streamed else None
        if reel.failure:
            return Step(content, final=True, error=reel.failure)
        if not reel.complete or self._due(frame) <= min(reel.tokens, self._timetable.tokens):
            return Step(content)
        if self._was_due_before(frame):
            self.slip = Slip(frame, 0, "late")
        return Step(content or b"", final=True)

    def _after_miss(self, frame: int, missed_at: int) -> Step:
        reel, waited = self._reel, frame - missed_at
        if waited in self._rungs and (reel.complete or reel.failure or waited == self._rungs[-1]):
            ending = "late" if reel.complete else "aborted"
            if reel.failure:
                ending = "rejected" if reel.failure.status < 500 else "failed"
            self.slip = Slip(missed_at, self._rungs.index(waited), ending)
            if ending == "late":
                return Step(reel.take(reel.units), final=True)
            return Step(b"", final=True, error=Refusal(*_FIXED_ERRORS[ending]))
        return Step(b"" if self._streamed and missed_at else None)


def horizon(timetable: Timetable, quantum: float) -> int:
    """The last frame at which a reply can miss: by then the engine must have finished."""
    return math.ceil((timetable.last - timetable.first) / quantum - 1e-6)
