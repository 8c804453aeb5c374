"""Run callbacks at absolute deadlines, strictly in their order.

The loop's own timers count in milliseconds and may swap two that are close, which would let load show
in the order of frames. On Linux a timerfd gives the wake-up; elsewhere the loop does, a little later.
"""

import asyncio
import ctypes
import heapq
import itertools
import os
import sys
import time
from collections.abc import Callable

import uvloop

from partywall.gateway.metric import Durations
from partywall.net.clock import now

_ABSOLUTE = 1
_LATENESS_BOUNDS = (0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.05)


class DeadlineTimer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = itertools.count()
        self._timer: asyncio.Handle | None = None
        self._firing = False
        self._due = 0.0
        self.lateness = Durations(_LATENESS_BOUNDS)
        self._descriptor = -1
        if sys.platform == "linux" and type(self._loop) is uvloop.Loop:
            self._libc = ctypes.PyDLL(None)
            self._descriptor = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor >= 0:
            self._loop.add_reader(self._descriptor, self._fire)

    @property
    def time(self) -> float:
        """Returns the time. Inside a callback that is its deadline, so that its effects do not show how late it ran."""
        return self._due if self._firing else now()

    def soon(self, callback: Callable[[], None]) -> None:
        self.at(self.time, callback)

    def at(self, deadline: float, callback: Callable[[], None]) -> None:
        entry = (deadline, next(self._serial), callback)
        heapq.heappush(self._waiting, entry)
        if self._waiting[0] is entry and not self._firing:
            self._arm()

    def close(self) -> None:
        self._waiting.clear()
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1

    def _fire(self) -> None:
        # Run only what is due now: a backlog of frames must not keep the loop from its sockets.
        limit, self._firing = now() + 1e-9, True
        try:
            while self._waiting and self._waiting[0][0] <= limit:
                self._due, _, callback = heapq.heappop(self._waiting)
                callback()
        finally:
            self._firing = False
            self._arm()

    def _arm(self) -> None:
        deadline = self._waiting[0][0] if self._waiting else 0.0
        if self._descriptor >= 0:
            # Setting the timer also clears it, and zero disarms it.
            setting = (ctypes.c_long * 4)(0, 0, int(deadline), int(deadline % 1 * 1e9))
            self._libc.timerfd_settime(self._descriptor, _ABSOLUTE, setting, None)
            return
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(max(0.0, deadline - now()), self._fire) if self._waiting else None
