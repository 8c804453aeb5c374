"""Limit the rate of replies that no quota counts. Each is a sample of how busy the gateway is.

They are delayed and not refused, since a refusal would be one more such reply.
"""

_BURST_SECONDS = 5.0
LONGEST_DELAY = 10.0


class ReplyRate:
    __slots__ = ("busy_until",)

    def __init__(self) -> None:
        self.busy_until = 0.0

    def delay(self, time: float, per_second: float) -> float | None:
        """Returns the seconds that the next reply must wait, or None if so many are waiting that it gets no reply."""
        start = max(self.busy_until, time)
        wait = max(0.0, start - _BURST_SECONDS - time)
        if wait > LONGEST_DELAY:
            return None
        self.busy_until = start + 1 / per_second
        return wait


class AnonymousRates:
    """This keeps a reply rate for each address of the callers that have no identity."""

    def __init__(self) -> None:
        self._rates: dict[object, ReplyRate] = {}

    def of(self, caller: object, time: float) -> ReplyRate:
        rate = self._rates.pop(caller, None) or ReplyRate()
        # Each call adds at most one entry and drops up to two idle ones, oldest first, so the table stays small.
        for _ in range(2):
            oldest = next(iter(self._rates), None)
            if oldest is not None and self._rates[oldest].busy_until < time:
                del self._rates[oldest]
        self._rates[caller] = rate
        return rate
