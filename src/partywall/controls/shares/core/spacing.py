"""When a share's requests go to the API server, and how long each is given to reach the scheduler.

Invariant: both follow only the share's own requests and slips, and the pool's streams where the policy lends.

Times are seconds.
"""

import copy
import heapq

from partywall.controls.shares.core.backoff import Notches
from partywall.controls.shares.core.messages import microseconds

BUSY = 2.0
"""How many times longer an API server takes over a request while it streams."""
_LONGEST_BACKLOG = 0.5
# A stream's start or end, or a slip, counts once it is surely past, however late the gateway has carried it out.
_SETTLED_SECONDS = 0.05
# About half a second of a GPU's steps. A longer delay is a pause, which no allowance should cover.
_SMALL_RUNG = 6
_NOTCH, _LATE_INTERVAL = 1.5, 600_000_000


class Spacer:
    def __init__(self) -> None:
        self._next_send = self._busy_until = 0.0
        self._streams = 0
        self._changes: list[tuple[float, int]] = []

    def count_stream(self, time: float, change: int) -> None:
        heapq.heappush(self._changes, (time, change))

    def streams_at(self, time: float) -> int:
        while self._changes and self._changes[0][0] <= time - _SETTLED_SECONDS:
            self._streams += heapq.heappop(self._changes)[1]
        return self._streams

    def take(self, time: float, spacing: float) -> tuple[float, float]:
        """When a request is sent, and the queue that it may meet. It keeps the API server for `spacing`."""
        sent = max(time, self._next_send) if spacing else time
        backlog = min(max(0.0, self._busy_until - sent), _LONGEST_BACKLOG) if spacing else 0.0
        self._next_send, self._busy_until = sent + spacing, sent + backlog + BUSY * spacing
        return sent, backlog


class Lateness:
    """How many times its calibrated length an allowance is, after requests were late."""

    def __init__(self) -> None:
        self._notches, self._earlier, self._since = Notches(), Notches(), 0.0

    def factor(self, time: float) -> float:
        notches = self._notches if time >= self._since else self._earlier
        return float(_NOTCH ** notches.at(microseconds(time)))

    def note(self, rung: int, sent: float, time: float) -> None:
        # Those that were on their way when the allowance last grew tell nothing about the new one.
        if rung <= _SMALL_RUNG and sent > self._since:
            self._earlier, self._since = copy.deepcopy(self._notches), time + _SETTLED_SECONDS
            self._notches.record(microseconds(self._since), _LATE_INTERVAL)
