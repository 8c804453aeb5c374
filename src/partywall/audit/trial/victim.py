"""The victim draws each trial's secret and acts on it.

In a real audit it is a process of its own, so neither the secret nor the work that follows from it is
in the prober's process until the probes are over.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import Protocol

import msgspec

from partywall.audit.target.caller import Caller, TimedCall, Transcript


class Script(msgspec.Struct, frozen=True):
    start: float
    arms: tuple[list[TimedCall], ...]
    """The number of arms must be a power of two, since the secret is drawn as coin flips."""
    rehearsed_arm: int | None = None
    """A rehearsal, which never counts as a trial, chooses its arm here. With None the victim draws the secret."""


class Act(msgspec.Struct, frozen=True):
    secret: int
    outcomes: list[Transcript]


class Victim(Protocol):
    async def begin(self, script: Script) -> int:
        """Returns the script's number, before the secret is drawn."""

    async def reveal(self, number: int) -> Act: ...


class LocalVictim:
    def __init__(self, caller: Caller, coin: Callable[[], int]) -> None:
        self._caller, self._coin, self._numbers = caller, coin, itertools.count()
        self._acting: dict[int, asyncio.Task[Act]] = {}

    async def begin(self, script: Script) -> int:
        bodies = [[self._caller.prepare(call) for call in arm] for arm in script.arms]
        self._acting[number := next(self._numbers)] = asyncio.create_task(self._act(script, bodies))
        return number

    async def reveal(self, number: int) -> Act:
        return await self._acting.pop(number)

    async def _act(self, script: Script, bodies: list[list[bytes]]) -> Act:
        secret = script.rehearsed_arm
        if secret is None:
            secret = sum(self._coin() << bit for bit in range(len(script.arms).bit_length() - 1))
        calls = zip(script.arms[secret], bodies[secret], strict=True)
        return Act(
            secret,
            await asyncio.gather(*(self._caller.call(call, script.start, body) for call, body in calls)),
        )
