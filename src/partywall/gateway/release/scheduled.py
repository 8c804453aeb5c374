"""Release a reply on its schedule. The engine is drained by a task of its own, and never sets the pace."""

import asyncio
import random
from collections.abc import Callable, Mapping
from functools import partial

from partywall.gateway.background import spawn
from partywall.gateway.engine.call import fetch
from partywall.gateway.engine.ticket import Job
from partywall.gateway.refusal import Refusal, abandoned
from partywall.gateway.release.buffer import ReplyBuffer
from partywall.gateway.release.framer import Framer, Write
from partywall.gateway.release.timer import DeadlineTimer
from partywall.isolation.ordering import Place
from partywall.isolation.pacing import Pacer, Slip
from partywall.isolation.timetable import Timetable
from partywall.net.clock import now
from partywall.net.exchange import Outlet
from partywall.wire.shape import encode

# A core that another tenant keeps warm composes a frame tens of microseconds sooner. So a frame
# is composed ahead and held. A secret phase for each reply and a dither for each frame blur what is left.
_HOLD_SECONDS = 0.0006
_DITHER_SECONDS = 0.0008


def buffer_for(job: Job) -> ReplyBuffer:
    by_token = job.backend.adapter.one_token_per_event
    return ReplyBuffer(job.dialect, job.stamp, None if by_token else job.demand.costs.timing.bytes_per_token)


class ScheduledRelease:
    def __init__(
        self, job: Job, outlet: Outlet, headers: Mapping[str, str], place: Place, start: float, paced: bool
    ) -> None:
        self._job, self._place, self._paced = job, place, paced
        timing, gate = job.demand.costs.timing, job.backend.gate
        self._quantum = timing.quantum
        self._timetable = Timetable(job.demand, start, gate.calendar if gate else None)
        self._buffer = buffer_for(job)
        self._pacer = Pacer(self._timetable, self._buffer, timing.quantum, streamed=job.streamed, strict=paced)
        self._framer = Framer(outlet, headers, self._buffer, timing, job.streamed)
        self._frame = 0
        self._error: Refusal | None = None

    @property
    def slip(self) -> Slip | None:
        return self._pacer.slip

    async def run(self, timer: DeadlineTimer, rng: random.Random, lateness: Callable[[float], None]) -> Refusal | None:
        """Returns at the scheduled end, with the error that was sent, if any."""
        self._timer, self._rng, self._lateness = timer, rng, lateness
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
        job, buffer = self._job, self._buffer
        try:
            reply = await fetch(job, buffer)
            buffer.finish(job.usage.output if job.usage else None, b"" if reply is None else encode(reply))
        except Refusal as refusal:
            buffer.failure = refusal
        finally:
            if not (buffer.complete or buffer.failure):
                buffer.failure = Refusal(502, "engine_failed", "the engine failed")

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

        self._timer.at(self._deadline, tick)

    def _compose_frame(self) -> None:
        framer, place = self._framer, self._place
        if self._job.abandoned and (self._buffer.complete or self._buffer.failure):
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
