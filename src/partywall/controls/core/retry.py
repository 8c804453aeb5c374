"""Exponential back-off: the one schedule on which anything late or failed is looked at again.

A delay that is rounded up to such a schedule has few outcomes, which is what lets it be priced.
"""


def attempt_for(delay: float, first: float, growth: float = 2) -> int:
    """Returns the first attempt that covers `delay`. Attempt n comes after `first` x `growth`^n."""
    attempt = 0
    while first * growth**attempt < delay:
        attempt += 1
    return attempt


def retry_delay(failures: int, first: float, longest: float) -> float:
    return min(longest, first * 2.0 ** min(failures - 1, 32))
