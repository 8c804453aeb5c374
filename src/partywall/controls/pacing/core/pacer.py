"""Decide, frame by frame, what part of a reply may leave.

Invariants, for a paced reply:
- What leaves at each frame depends only on the timetable, on what the reply says, and on `slip`.
- There is one decision: on time, or one `Slip`. After a miss no content leaves until the engine has
  finished, and that is looked for only at the attempts of a back-off.
- A failure shows only as one of three fixed errors, at such an attempt.
A reply that is only padded sends what it has at each frame, and still does not end before it is due.
"""

import math
from typing import Literal, NamedTuple, Protocol

from partywall.controls.pacing.core.prices import ATTEMPTS
from partywall.controls.pacing.core.timetable import Timetable

Failure = Literal["rejected", "failed", "aborted"]
_SHORTEST_BACKOFF_SECONDS = 2.0


class Reply(Protocol):
    units: int
    """This counts the pieces of text that have arrived. Each is released like one token."""
    complete: bool
    tokens: int
    """This is the engine's own count, once the reply is complete."""
    failure: Failure | None


class Slip(NamedTuple):
    frame: int
    attempt: int
    ending: str


class Step(NamedTuple):
    units: int | None
    """This many units, counted from the reply's start, may have left. None means that the reply cannot start yet."""
    final: bool = False
    failure: Failure | None = None


class Pacer:
    def __init__(self, timetable: Timetable, reply: Reply, quantum: float, *, streamed: bool, strict: bool) -> None:
        self._timetable, self._reply, self._quantum = timetable, reply, quantum
        self._streamed, self._strict = streamed, strict
        self._horizon = horizon(timetable, quantum)
        span = max(timetable.last - timetable.start, _SHORTEST_BACKOFF_SECONDS)
        self._attempts = [math.ceil(share * span / quantum) for share in ATTEMPTS]
        self._missed_at: int | None = None
        self.slip: Slip | None = None

    def step(self, frame: int) -> Step:
        """Decide what leaves at `frame`. Call it with 0, 1, 2 and so on, until a step is final."""
        if self._missed_at is None:
            step = self._on_schedule(frame) if self._strict else self._when_ready(frame)
            if step:
                return step
            self._missed_at = frame
        return self._after_miss(frame, self._missed_at)

    def _due(self, frame: int) -> int:
        return self._timetable.due_by(self._timetable.first + frame * self._quantum)

    def _end_is_due(self, frame: int) -> bool:
        return frame >= 0 and self._due(frame) > min(self._reply.tokens, self._timetable.tokens)

    def _on_schedule(self, frame: int) -> Step | None:
        reply, due = self._reply, self._due(frame)
        if not reply.complete and frame >= self._horizon:
            return None
        if self._streamed:
            if due <= reply.units:
                return Step(due)
            return Step(due, final=True) if reply.complete else None
        if reply.failure:
            return None
        if not (reply.complete and self._end_is_due(frame)):
            return Step(None)
        # Only now is the reply's length, and so its deadline, known. It may have passed.
        return None if self._end_is_due(frame - 1) else Step(0, final=True)

    def _when_ready(self, frame: int) -> Step:
        reply = self._reply
        units = reply.units if self._streamed else None
        if reply.failure:
            return Step(units, final=True, failure=reply.failure)
        if not (reply.complete and self._end_is_due(frame)):
            return Step(units)
        if self._end_is_due(frame - 1):
            self.slip = Slip(frame, 0, "late")
        return Step(reply.units, final=True)

    def _after_miss(self, frame: int, missed_at: int) -> Step:
        reply, waited = self._reply, frame - missed_at
        is_over = reply.complete or reply.failure or waited == self._attempts[-1]
        if waited not in self._attempts or not is_over:
            return Step(0 if self._streamed and missed_at else None)
        failure = None if reply.complete else reply.failure or "aborted"
        self.slip = Slip(missed_at, self._attempts.index(waited), failure or "late")
        return Step(0 if failure else reply.units, final=True, failure=failure)


def horizon(timetable: Timetable, quantum: float) -> int:
    """Returns the last frame at which a reply can miss. By then the engine must have finished."""
    return math.ceil((timetable.last - timetable.first) / quantum - 1e-6)


class Unpaced:
    """Stands in for a pacer where a reply has no deadlines, or where its parts were already held to them."""

    slip = None

    def __init__(self, reply: Reply, streamed: bool, patience: int) -> None:
        """A stream starts with its first text, or with the frame `patience` if that is sooner."""
        self._reply, self._streamed, self._patience = reply, streamed, patience

    def step(self, frame: int) -> Step:
        reply = self._reply
        is_over = bool(reply.complete or reply.failure)
        has_started = self._streamed and (reply.units or is_over or frame >= self._patience)
        return Step(reply.units if has_started else None, is_over, reply.failure)
