"""Release a reply on its schedule. The engine is drained by a task of its own, and never sets the pace."""

import asyncio
import random
from collections.abc import Callable, Mapping
from functools import partial

from partywall.gateway.background import spawn
from partywall.gateway.job import Job
from partywall.gateway.refusal import Refusal, abandoned
from partywall.gateway.timing.framer import Framer, Write
from partywall.gateway.timing.metronome import Metronome
from partywall.gateway.timing.order import Place
from partywall.gateway.timing.pacer import Pacer, Slip
from partywall.gateway.timing.reel import Reel
from partywall.gateway.timing.timetable import Timetable
from partywall.gateway.upstream import fetch
from partywall.net.clock import now
from partywall.net.exchange import Outlet
from partywall.wire.shape import encode

# A core that another tenant keeps warm composes a frame tens of microseconds sooner. So a frame
# is composed ahead and held. A secret phase for each reply and a dither for each frame blur what is left.
_HOLD_SECONDS = 0.0006
_DITHER_SECONDS = 0.0008


def reel_for(job: Job) -> Reel:
    by_token = job.backend.adapter.one_token_per_event
    return Reel(job.dialect, job.stamp, None if by_token else job.demand.costs.timing.bytes_per_token)


class ScheduledRelease:
    def __init__(
        self, job: Job, outlet: Outlet, headers: Mapping[str, str], place: Place, start: float, paced: bool
    ) -> None:
        self._job, self._place, self._paced = job, place, paced
        timing, keeper = job.demand.costs.timing, job.backend.keeper
        self._quantum = timing.quantum
        self._timetable = Timetable(job.demand, start, keeper.calendar if keeper else None)
        self._reel = reel_for(job)
        self._pacer = Pacer(self._timetable, self._reel, timing.quantum, streamed=job.streamed, strict=paced)
        self._framer = Framer(outlet, headers, self._reel, timing, job.streamed)
        self._frame = 0
        self._error: Refusal | None = None

    @property
    def slip(self) -> Slip | None:
        return self._pacer.slip

    async def run(self, metronome: Metronome, rng: random.Random, lateness: Callable[[float], None]) -> Refusal | None:
        """Returns at the scheduled end, with the error that was sent, if any."""
        self._metronome, self._rng, self._lateness = metronome, rng, lateness
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._origin = self._timetable.first + rng.uniform(0, self._quantum)
        self._job.task = draining = spawn(self._drain())
        if not self._paced:
            draining.add_done_callback(lambda _: self._end() if self._job.abandoned else None)
        self._schedule()
        try:
            await self._ended
        finally:
            if not draining.done():
                self._job.abandon()
        return self._error or (None if self._framer.ended else abandoned())

    async def _drain(self) -> None:
        job, reel = self._job, self._reel
        try:
            reply = await fetch(job, reel)
            reel.finish(job.usage.output if job.usage else None, b"" if reply is None else encode(reply))
        except Refusal as refusal:
            reel.failure = refusal
        finally:
            if not (reel.complete or reel.failure):
                reel.failure = Refusal(502, "engine_failed", "the engine failed")

    def _schedule(self) -> None:
        self._deadline = self._origin + self._frame * self._quantum
        self._at_deadline(self._compose_frame)

    def _at_deadline(self, action: Callable[[], None]) -> None:
        def tick() -> None:
            if self._ended.done():
                return
            try:
                action()
            except Exception as error:
                self._ended.set_exception(error)

        self._metronome.at(self._deadline, tick)

    def _compose_frame(self) -> None:
        framer, place = self._framer, self._place
        if self._job.abandoned and (self._reel.complete or self._reel.failure):
            self._end()
            return
        if not framer.final:
            framer.accept(step := self._pacer.step(self._frame))
            self._error = step.error
        write = framer.compose(self._frame, place.may_start, place.may_end)
        self._frame += 1
        if write is None:
            self._schedule()
            return
        longest = self._quantum / 4
        self._deadline += min(_HOLD_SECONDS, longest) + self._rng.random() * min(_DITHER_SECONDS, longest)
        self._at_deadline(partial(self._send_frame, write))

    def _send_frame(self, write: Write) -> None:
        write()
        self._lateness(now() - self._deadline)
        if self._framer.ended:
            self._place.leave()
            self._end()
            return
        if self._framer.frames_sent == 1:
            self._place.start()
        self._schedule()

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
