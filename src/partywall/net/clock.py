"""The running loop's time, so that everything built on it also runs in virtual time."""

import asyncio
import time

import uvloop


def now() -> float:
    loop = asyncio.get_running_loop()
    # uvloop's own clock is cached, and in whole milliseconds.
    return time.monotonic() if type(loop) is uvloop.Loop else loop.time()


async def sleep_until(deadline: float) -> None:
    while (left := deadline - now()) > 1e-9:
        await asyncio.sleep(left)
