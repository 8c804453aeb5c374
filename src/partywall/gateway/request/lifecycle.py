"""A request's states, and the one way to abort it.

Invariants:
- A request moves only along `NEXT`, and ends in `closed` however it goes.
- An abort takes effect at once in a state that `STOPPED_BY` allows it in, and otherwise on entering the next
  such state. In `claiming` and `in_turn`, leaving the engine would hide what it still holds or does.
"""

import asyncio
from types import TracebackType
from typing import Any, Literal

from partywall.gateway.refusal import Refusal, abandoned, too_many, unavailable

State = Literal["received", "queued", "waiting", "claiming", "running", "in_turn", "releasing", "closed"]
Cause = Literal["hang_up", "reload", "memory", "overrun", "schedule_ended"]

NEXT: dict[State, set[State]] = {
    # Its body is read and rebuilt, and its worst case reserved.
    "received": {"queued"},
    # It waits for a lane.
    "queued": {"waiting"},
    # It has a lane, and waits for a slot or its turn.
    "waiting": {"claiming", "running", "in_turn", "releasing"},
    # It was sent to a slot, which is not known to be its own before the first token.
    "claiming": {"waiting", "running", "in_turn", "releasing"},
    # The engine is at work on it. If it could not be sent, it waits for another engine.
    "running": {"waiting", "releasing"},
    # The engine is at work on it within a turn, at whose end the engine must be seen to stop by itself.
    "in_turn": {"waiting", "releasing"},
    # The engine is done. The reply waits for its schedule, or for the tenant's earlier ones.
    "releasing": set(),
    "closed": set(),
}
STOPPED_BY: dict[State, set[Cause]] = {
    "received": {"hang_up", "reload", "memory"},
    "queued": {"hang_up", "reload"},
    "waiting": {"hang_up", "reload", "memory", "schedule_ended"},
    "claiming": set(),
    "running": {"hang_up", "reload", "memory", "schedule_ended"},
    "in_turn": {"overrun"},
    "releasing": {"hang_up"},
    "closed": set(),
}
_IN_THE_ENGINE = ("claiming", "running", "in_turn")


def _refusal(cause: Cause) -> Refusal:
    if cause == "hang_up":
        return abandoned()
    if cause == "reload":
        return unavailable("policy_changed", "the gateway's policy changed while this request was under way")
    if cause == "memory":
        return too_many("too_many_bytes", "this tenant has too many bytes in the gateway; see limits.in_flight_mb")
    return Refusal(504, "engine_timeout", "the engine did not answer in time")


class Lifecycle:
    """An abort interrupts the code inside `with lifecycle:`, as a `Refusal`."""

    __slots__ = ("_causes", "_interrupted_by", "_task", "reached_engine", "state")

    def __init__(self) -> None:
        self.state: State = "received"
        self.reached_engine = False
        self._causes: tuple[Cause, ...] = ()
        self._task: asyncio.Task[Any] | None = None
        self._interrupted_by: Cause | None = None

    def enter(self, state: State) -> None:
        if state not in NEXT[self.state] and state != self.state and state != "closed":
            raise RuntimeError(f"a request cannot go from {self.state} to {state}")
        if state in _IN_THE_ENGINE and self.state == "waiting":
            self.stop_if_aborted()
            self.reached_engine = True
        self.state = state
        if self._causes:
            self.stop_if_aborted()

    def abort(self, cause: Cause) -> None:
        if cause in self._causes:
            return
        self._causes += (cause,)
        task = self._task
        # The request's own task is not waiting, and will see the cause at its next step.
        if task and task is not asyncio.current_task() and cause in STOPPED_BY[self.state] and not self._interrupted_by:
            self._interrupted_by = cause
            task.cancel()

    def stop(self, cause: Cause) -> None:
        """Abort the request from its own task, raising at once if its state allows that."""
        self.abort(cause)
        self.stop_if_aborted()

    def is_aborted_by(self, cause: Cause) -> bool:
        return cause in self._causes

    def stop_if_aborted(self) -> None:
        for cause in self._causes:
            if cause in STOPPED_BY[self.state]:
                raise _refusal(cause)

    def __enter__(self) -> None:
        if self._causes:
            self.stop_if_aborted()
        self._task = asyncio.current_task()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        task, cause = self._task, self._interrupted_by
        self._task = self._interrupted_by = None
        # Another cancellation, such as the server's at the end of a drain, is passed on.
        if task and cause and not task.uncancel() and kind is asyncio.CancelledError:
            raise _refusal(cause) from None
