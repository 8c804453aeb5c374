"""When a share's requests go to the API server, and how long each is given to reach the scheduler.

Invariant: both follow only the share's own requests and slips, and the pool's streams where the policy lends.

Times are seconds.
"""

import copy
import heapq

from partywall.controls.shares.core import constants
from partywall.controls.shares.core.backoff import Adaptation
from partywall.controls.shares.core.messages import microseconds


class Spacer:
    def __init__(self) -> None:
        self._next_send = self._busy_until = 0.0
        self._streams = 0
        self._changes: list[tuple[float, int]] = []

    def count_stream(self, time: float, change: int) -> None:
        heapq.heappush(self._changes, (time, change))

    def streams_at(self, time: float) -> int:
        while self._changes and self._changes[0][0] <= time - constants.SETTLED_SECONDS:
            self._streams += heapq.heappop(self._changes)[1]
        return self._streams

    def take(self, time: float, spacing: float) -> tuple[float, float]:
        """Returns when a request is sent, and the backlog that it may meet. It takes the API server for `spacing`."""
        sent = max(time, self._next_send) if spacing else time
        backlog = min(max(0.0, self._busy_until - sent), constants.LONGEST_BACKLOG_SECONDS) if spacing else 0.0
        self._next_send, self._busy_until = sent + spacing, sent + backlog + constants.BUSY * spacing
        return sent, backlog


class Lateness:
    """Tracks the factor by which late requests have lengthened an allowance."""

    def __init__(self) -> None:
        self._level, self._earlier, self._since = Adaptation(), Adaptation(), 0.0

    def factor(self, time: float) -> float:
        level = self._level if time >= self._since else self._earlier
        return float(constants.ALLOWANCE_GROWTH ** level.at(microseconds(time)))

    def note(self, attempt: int, sent: float, time: float) -> None:
        # Requests that were in transit when the allowance last grew tell nothing about the new one.
        if attempt <= constants.SMALL_DELAY_ATTEMPTS and sent > self._since:
            self._earlier, self._since = copy.deepcopy(self._level), time + constants.SETTLED_SECONDS
            self._level.record(microseconds(self._since), constants.LATE_INTERVAL)
