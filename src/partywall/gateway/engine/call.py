"""Run a job on its engine, and rebuild what comes back."""

import asyncio
import hashlib
import re
from collections.abc import Callable

from partywall.gateway.engine.adapters.adapter import Pin
from partywall.gateway.engine.continuation import Continuation
from partywall.gateway.engine.ticket import Job, Sink
from partywall.gateway.refusal import Refusal, abandoned, store_unavailable
from partywall.gateway.store.interface import StoreError
from partywall.gateway.store.leases import Lease
from partywall.isolation.calendar import Segment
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
            await _run_segments(job, Continuation(job, add))
        else:
            reply = await _run_segment(job, add, None)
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


async def _run_segments(job: Job, continuation: Continuation) -> None:
    while not continuation.finished:
        try:
            await _run_segment(job, continuation.add, continuation)
        except Refusal as refusal:
            if not (continuation.done and refusal.code == "engine_rejected"):
                raise
            break  # It will not go on from here, as when its context is full.
        continuation.end_segment()
    continuation.close()


async def _take_slot(job: Job, tag: str, done: int) -> tuple[Lease | None, Segment | None]:
    backend, gate = job.backend, job.backend.gate
    while True:
        if gate:
            await gate.wait(job.demand, done)
        lease = await backend.leases.take(backend.pool, job.slots, tag) if job.slots else None
        segment = gate.segment_now(job.demand, done) if gate else None
        if segment or not gate:
            return lease, segment
        if lease:
            backend.leases.leave(lease, lease.previous_tag)


async def _run_segment(job: Job, add: Callable[[Json], None] | None, continuation: Continuation | None) -> Json | None:
    backend = job.backend
    tag = hashlib.sha256(job.salt.encode()).hexdigest()[:32] if job.salt and backend.pins_slots else ""
    lease, segment = (
        await _take_slot(job, tag, continuation.done if continuation else 0)
        if job.slots or backend.gate
        else (None, None)
    )
    call = _Call(job, add, asyncio.current_task() if segment else None)
    try:
        if job.needs_open_route and (refusal := backend.refusal(job.dialect.name)):
            raise refusal
        request = continuation.request(segment.tokens) if continuation and segment else dict(job.request)
        pin = None
        if lease and backend.pins_slots and job.dialect.name in backend.plan.abilities.partitioned_routes:
            if not backend.leases.still_held(lease):
                raise store_unavailable()
            pin, job.slot_was_warm = Pin(lease.index, lease.warm or job.force_reuse), lease.warm
        backend.adapter.partition(request, job.dialect, job.salt, pin)
        # A slot is known to be ours only once it has produced a token; a turn ends only when its segment does.
        job.must_continue = bool(pin or segment)
        if not (backend.gate and segment):
            return await call.run(request, whole=False)
        with backend.gate.running(segment, call.abort):
            return await call.run(request, whole=True)
    finally:
        job.must_continue = False
        if lease and call.in_doubt and backend.pins_slots:
            asyncio.get_running_loop().call_later(_QUARANTINE_SECONDS, backend.leases.leave, lease)
        elif lease:
            backend.leases.leave(lease, tag if call.produced or lease.warm else "")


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
