"""Release a reply as it comes, held back only by its tenant's own earlier replies."""

import asyncio
from collections.abc import Mapping

from partywall.gateway.engine.call import fetch
from partywall.gateway.engine.ticket import Job
from partywall.gateway.refusal import Refusal
from partywall.isolation.ordering import Place
from partywall.net.exchange import EVENT_STREAM, JSON, Outlet
from partywall.wire.shape import Json, encode


class DirectRelease:
    def __init__(self, job: Job, outlet: Outlet, headers: Mapping[str, str], place: Place) -> None:
        self._job, self._outlet, self._headers, self._place = job, outlet, headers, place
        self._held: list[bytes] = []
        self._last = job.dialect.terminator
        self._events = 0
        self._started = False

    def add(self, event: Json) -> None:
        dialect = self._job.dialect
        frame = dialect.frame(event, self._events)
        self._events += 1
        if not self._last and dialect.is_last(event):
            self._last = frame
        elif self._started:
            self._outlet.write(frame)
        else:
            self._held.append(frame)
            self._place.on_change = lambda: asyncio.get_running_loop().call_soon(self._start)
            self._start()

    async def run(self) -> Refusal | None:
        """Sends the reply or the error, and returns the error."""
        job, reply, refusal = self._job, None, None
        try:
            reply = await fetch(job, self)
        except Refusal as error:
            refusal = error
        if job.abandoned:
            return refusal
        while not self._place.may_end:
            self._changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._place.on_change = self._wake
            self._start()
            await self._changed
        self._start()
        if refusal and self._started:
            event = job.dialect.error_event(refusal.status, refusal.code, refusal.message)
            self._outlet.end(job.dialect.frame(event, self._events))
        elif refusal:
            refusal.send(self._outlet, job.dialect, self._headers)
        elif reply is not None:
            self._outlet.respond(200, {**JSON, **self._headers}, encode(reply))
        else:
            if not self._started:
                self._outlet.start({**EVENT_STREAM, **self._headers})
            self._outlet.end(self._last)
        return refusal

    def _wake(self) -> None:
        if not self._changed.done():
            self._changed.set_result(None)

    def _start(self) -> None:
        if self._held and self._place.may_start and not self._job.abandoned:
            self._outlet.start({**EVENT_STREAM, **self._headers}, b"".join(self._held))
            self._held, self._started = [], True
            self._place.start()
