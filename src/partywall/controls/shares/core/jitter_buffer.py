"""Decide when the parts of a step may leave the gateway.

Invariants:
- A step leaves whole: at its mark's time plus the hold, if all its parts, and all earlier steps, were here by then.
- Otherwise nothing leaves until an attempt of a back-off that starts at that deadline. That is a *pause*, and one event
  however many replies it holds up. So every time is a function of the marks and of the pauses.

Times are whole microseconds of the scheduler's time of day.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from partywall.controls.core.retry import attempt_for
from partywall.controls.shares.core import constants
from partywall.controls.shares.core.backoff import Backoff, Level
from partywall.controls.shares.core.messages import Mark

P = TypeVar("P")


@dataclass(slots=True)
class HeldStep(Generic[P]):
    mark: Mark
    known_at: int
    missing: int
    """This has a bit for each slot whose part has not come."""
    parts: list[P] = field(default_factory=list)


class JitterBuffer(Generic[P]):
    def __init__(self) -> None:
        self.hold, self.level = 0, Level(Backoff())
        self.pauses = 0
        self.released = 0
        """This is the mark's time of the last step that left."""
        self._steps: dict[int, HeldStep[P]] = {}
        self._times: list[int] = []
        self._heard: dict[int, int] = {}
        """The reply in each slot has sent all that it has up to this time."""
        self._left_at = self._last_arrival = 0
        self._is_paused = self._is_behind = False

    @property
    def first(self) -> int | None:
        """Returns the mark's time of the step that is next to leave."""
        return self._times[0] if self._times else None

    def deadline(self, time: int) -> int:
        return max(self._left_at, time + self.hold_at(time))

    def hold_at(self, time: int) -> int:
        return round(self.hold * self.level.factor(time))

    def join(self, slot: int, not_before: int) -> None:
        self._heard[slot] = not_before

    def leave(self, slot: int) -> None:
        self._heard.pop(slot, None)

    def arrive(self, slot: int, mark: Mark, part: P, now: int) -> bool:
        """Returns False if a later step has left already. The reply has then slipped."""
        if (time := mark.time) <= self.released:
            return False
        if not (step := self._steps.get(time)):
            step = self._steps[time] = HeldStep(mark, now, mark.due)
            heapq.heappush(self._times, time)
        step.missing &= ~(1 << slot)
        step.parts.append(part)
        self._heard[slot], self._last_arrival = time, now
        self._is_behind = now > time + self.hold and now > self.deadline(time)
        return True

    def next_time(self, now: int) -> int | None:
        """Returns when to call `release`, or None if no step is held. The time changes with the `first` step."""
        if not self._times:
            return None
        step = self._steps[self._times[0]]
        deadline, hold = self.deadline(step.mark.time), self.hold_at(step.mark.time)
        self._is_paused |= step.known_at > deadline
        return deadline + (hold << attempt_for(now + 1 - deadline, hold)) if self._is_paused else deadline

    def release(self, time: int, now: int) -> tuple[list[HeldStep[P]], set[int]]:
        """Call this at `next_time`. Returns the steps that leave, and the slots that are no longer waited for."""
        first = self._steps[self._times[0]].mark.time
        deadline, hold = self.deadline(first), self.hold_at(first)
        times = [each for each in sorted(self._times) if self.deadline(each) <= time] if self._is_paused else [first]
        due = [self._steps[each] for each in times]
        awaited = {slot for step in due for slot in self._awaited(step)}
        is_catching_up = self._is_paused and self._is_behind and now - self._last_arrival < hold
        # A gateway that is late itself must not show by how much.
        if now > time + hold or is_catching_up or (awaited and time - deadline < constants.PAUSE_PATIENCE):
            self._is_paused = True
            return [], set()
        for step in due:
            del self._steps[heapq.heappop(self._times)]
            self.released = step.mark.time
        if self._is_paused:
            self.pauses += 1
            self.level.record(time)
        self._is_paused, self._left_at = False, time
        return due, awaited

    def clear(self) -> None:
        """Drop all steps after an outage. A pause that was under way has shown nothing that the outage does not."""
        self._steps, self._times, self._is_paused = {}, [], False

    def _awaited(self, step: HeldStep[P]) -> Iterator[int]:
        mark = step.mark
        awaited = [(step.missing, mark.time)]
        if mark.previous > self.released and mark.previous not in self._steps:
            awaited.append((mark.previous_due, mark.previous))  # Nothing has come of the step before.
        for slots, time in awaited:
            if slots:
                yield from (slot for slot, heard in self._heard.items() if slots >> slot & 1 and heard < time)


def slip_deadline(kept: float, now: float) -> float:
    """Returns a slipped reply's next attempt, in seconds, on a back-off from the last deadline that it `kept`."""
    first, growth = constants.FIRST_SLIP_SECONDS, constants.SLIP_GROWTH
    return kept + first * growth ** min(attempt_for(now - kept - 1e-9, first, growth), constants.SLIP_ATTEMPTS - 1)
