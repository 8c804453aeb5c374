"""Stay under a server's rate limit. It only ever delays the start of a trial, never a request within one."""

from collections import deque

from partywall.audit.target.caller import Transcript
from partywall.net.clock import now, sleep_until

# One refusal slows the audit by as much as 80 clean rounds speed it up, so about 1% are refused.
_SLOW_DOWN = 1.5
_SPEED_UP = 0.995
_SHORTEST_INTERVAL = 0.01
_RECENT_REQUESTS = 64


class Throttle:
    def __init__(self) -> None:
        self.interval = 0.0
        """The interval is in seconds per request, and is zero until the server first answers 429."""
        self.free_at = 0.0
        self._sent: deque[float] = deque(maxlen=_RECENT_REQUESTS)

    async def wait(self) -> None:
        await sleep_until(self.free_at)

    def note(self, outcomes: list[Transcript], requests: int) -> None:
        """Adjust the pace after one round, which could have sent up to `requests` requests."""
        self._sent.extend(outcome.sent for outcome in outcomes)
        if any(outcome.status == 429 for outcome in outcomes):
            lately = (now() - min(self._sent)) / len(self._sent)
            self.interval = _SLOW_DOWN * max(self.interval, lately, _SHORTEST_INTERVAL)
        else:
            self.interval *= _SPEED_UP
        paced = min(outcome.sent for outcome in outcomes) + self.interval * requests
        self.free_at = max(paced, now() + max(outcome.retry_after for outcome in outcomes))
