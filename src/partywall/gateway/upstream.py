"""Run a job on its engine, and rebuild what comes back."""

import asyncio
import hashlib
import re
from collections.abc import Callable

from partywall.gateway.engines.adapter import Pin
from partywall.gateway.job import Job, Sink
from partywall.gateway.metering.store import StoreError
from partywall.gateway.refusal import Refusal, abandoned, store_unavailable
from partywall.gateway.resume import Seam
from partywall.gateway.seats import Seat
from partywall.gateway.timing.calendar import Leg
from partywall.net.clock import now
from partywall.net.response import ConnectError, NetworkError, NetworkTimeout, Response
from partywall.wire.dialect import Usage, error_text, is_error
from partywall.wire.shape import Json, decode_object, encode
from partywall.wire.sse import DONE, EventParser, WireError

# A request that we gave up on may still be on its way into its slot, and must not land after the next owner's.
_QUARANTINE_SECONDS = 5.0
_CALLERS_FAULT = (400, 404, 413, 422, 501)
_SALT_LIKE = re.compile(r"[0-9a-f]{12,}")


class _Collector:
    def __init__(self) -> None:
        self.events: list[Json] = []
        self.add = self.events.append


async def fetch(job: Job, sink: Sink) -> Json | None:
    """Returns the reply, or None if it went to `sink` as events. Every failure is a `Refusal`."""
    backend = job.backend
    as_stream = job.streamed or job.demand.resumable or job.dialect.name in backend.adapter.streams_upstream
    collector = _Collector() if as_stream and not job.streamed else None
    add = (collector or sink).add if as_stream else None
    try:
        if add and job.demand.resumable:
            await _run_legs(job, Seam(job, add))
        else:
            reply = await _run_leg(job, add, None)
        if collector:
            return job.dialect.assemble(collector.events, job.stamp)
        return None if as_stream else reply
    except ConnectError as error:
        backend.close_all(str(error), reachable=False)
        raise Refusal(502, "engine_unreachable", "the engine cannot be reached") from None
    except StoreError:
        raise store_unavailable() from None
    except NetworkTimeout:
        raise Refusal(504, "engine_timeout", "the engine did not answer in time") from None
    except (NetworkError, WireError):
        raise Refusal(502, "engine_failed", "the engine's reply broke off or was malformed") from None


async def _run_legs(job: Job, seam: Seam) -> None:
    while not seam.finished:
        try:
            await _run_leg(job, seam.add, seam)
        except Refusal as refusal:
            if not (seam.done and refusal.code == "engine_rejected"):
                raise
            break  # It will not go on from here, as when its context is full.
        seam.end_leg()
    seam.close()


async def _take_seat(job: Job, tag: str, done: int) -> tuple[Seat | None, Leg | None]:
    backend, keeper = job.backend, job.backend.keeper
    while True:
        if keeper:
            await keeper.wait(job.demand, done)
        seat = await backend.seats.take(backend.pool, job.slots, tag) if job.slots else None
        leg = keeper.leg_now(job.demand, done) if keeper else None
        if leg or not keeper:
            return seat, leg
        if seat:
            backend.seats.leave(seat, seat.previous_tag)


async def _run_leg(job: Job, add: Callable[[Json], None] | None, seam: Seam | None) -> Json | None:
    backend = job.backend
    tag = hashlib.sha256(job.salt.encode()).hexdigest()[:32] if job.salt and backend.pins_slots else ""
    seat, leg = await _take_seat(job, tag, seam.done if seam else 0) if job.slots or backend.keeper else (None, None)
    call = _Call(job, add, asyncio.current_task() if leg else None)
    try:
        if job.needs_open_route and (refusal := backend.refusal(job.dialect.name)):
            raise refusal
        request = seam.request(leg.tokens) if seam and leg else dict(job.request)
        pin = None
        if seat and backend.pins_slots and job.dialect.name in backend.plan.abilities.partitioned_routes:
            if not backend.seats.still_held(seat):
                raise store_unavailable()
            pin, job.slot_was_warm = Pin(seat.index, seat.warm or job.force_reuse), seat.warm
        backend.adapter.partition(request, job.dialect, job.salt, pin)
        # A slot is known to be ours only once it has produced a token; a turn ends only when its leg does.
        job.must_continue = bool(pin or leg)
        if not (backend.keeper and leg):
            return await call.run(request, whole=False)
        with backend.keeper.running(leg, call.abort):
            return await call.run(request, whole=True)
    finally:
        job.must_continue = False
        if seat and call.in_doubt and backend.pins_slots:
            asyncio.get_running_loop().call_later(_QUARANTINE_SECONDS, backend.seats.leave, seat)
        elif seat:
            backend.seats.leave(seat, tag if call.produced or seat.warm else "")


class _Call:
    """One HTTP request to the engine."""

    def __init__(self, job: Job, add: Callable[[Json], None] | None, task: asyncio.Task[object] | None) -> None:
        """`task` is the one that `abort` stops."""
        self._job, self._add, self._task = job, add, task
        self._aborted = self.produced = self.in_doubt = False

    def abort(self) -> None:
        if self._task and not self._aborted:
            self._aborted = True
            self._task.cancel()

    async def run(self, request: Json, whole: bool) -> Json | None:
        job, backend = self._job, self._job.backend
        if self._add:
            request["stream"] = True
            if job.dialect.terminator:
                request["stream_options"] = {"include_usage": True}
        response = None
        job.reached_engine = self.in_doubt = True
        try:
            response = await backend.transport.request(
                "POST",
                job.dialect.path,
                backend.headers,
                encode(request),
                silence=backend.config.timeout,
                pool=job.demand.turn,
            )
            if response.status != 200:
                self.in_doubt = response.status >= 502
                raise _engine_refusal(response.status, await response.body())
            if self._add:
                await self._read_stream(response, self._add, whole)
                return None
            reply = decode_object(await response.body())
            if is_error(reply):
                raise WireError("an error under status 200")
            self._note_first(response)
            job.usage = job.dialect.usage(reply)
            return job.dialect.rebuild_reply(reply, job.stamp)
        except ConnectError:
            self.in_doubt = False
            raise
        except asyncio.CancelledError:
            if self._aborted and self._task and not self._task.uncancel():
                raise NetworkTimeout("it outlasted its window") from None
            raise
        finally:
            if response:
                response.close()

    def _note_first(self, response: Response) -> None:
        self.produced, self.in_doubt, self._job.first_seconds = True, False, now() - response.sent_at

    async def _read_stream(self, response: Response, add: Callable[[Json], None], whole: bool) -> None:
        job, dialect, parser, ended = self._job, self._job.dialect, EventParser(), False
        job.usage = None
        while piece := await response.read():
            for data in parser.feed(piece[1]):
                if data[:1] != b"{" and data.strip() in (DONE, b""):
                    ended = ended or bool(data.strip() and dialect.terminator and self.produced)
                    continue
                event = decode_object(data)
                if is_error(event):
                    self.in_doubt = False
                    raise Refusal(502, "engine_failed", "the engine failed during the reply")
                if not self.produced:
                    self._note_first(response)
                    job.must_continue = whole
                if usage := dialect.usage(event):
                    job.usage = _merged(job.usage, usage)
                if (rebuilt := dialect.rebuild_event(event, job.stamp)) and _is_wanted(job, rebuilt):
                    add(rebuilt)
                    ended = ended or dialect.is_last(rebuilt)
            if job.abandoned and not job.must_continue:
                raise abandoned()
        if not ended:
            raise WireError("the stream stopped before its end")
        if job.abandoned:
            raise abandoned()


def _merged(earlier: Usage | None, later: Usage) -> Usage:
    if earlier is None:
        return later
    return Usage(
        max(earlier.prompt, later.prompt), later.output, earlier.cached if later.cached is None else later.cached
    )


def _is_wanted(job: Job, event: Json) -> bool:
    """Usage is always asked of the engine, and passed on in a stream only if the client asked too."""
    if job.wants_usage or not job.streamed or "choices" not in event:
        return True
    event.pop("usage", None)
    return bool(event["choices"])


def _engine_refusal(status: int, body: bytes) -> Refusal:
    if status in _CALLERS_FAULT:
        message = _SALT_LIKE.sub("[hidden]", error_text(body))[:1000]
        return Refusal(
            404 if status in (404, 501) else 400, "engine_rejected", f"the engine rejected the request: {message}"
        )
    return Refusal(502, "engine_failed", "the engine failed")
