"""The one clock, so that everything built on it also runs in virtual time."""

import asyncio
import time
from collections.abc import Callable

# The loop's own clock will not do: uvloop caches it, and counts in whole milliseconds.
source: Callable[[], float] = time.monotonic


def now() -> float:
    return source()


async def sleep_until(deadline: float) -> None:
    while (left := deadline - now()) > 1e-9:
        await asyncio.sleep(left)


def next_multiple(period: float, origin: float) -> float:
    """Returns the first time after now that is a whole number of periods from `origin`."""
    return origin + period * ((now() - origin + 1e-6) // period + 1)
