"""Run a ticket on its engine, in one call or in a call a turn."""

from dataclasses import replace

from msgspec.structs import replace as replace_fields

from partywall.controls.windows.continuation import Continuation
from partywall.gateway.backend.call import Call
from partywall.gateway.backend.slots import Slot
from partywall.gateway.backend.stream import Add, Forward
from partywall.gateway.backend.ticket import Answer, Progress, Sink, Ticket
from partywall.gateway.offload import OffloadError
from partywall.gateway.refusal import Refusal, store_unavailable, unreachable
from partywall.gateway.store.interface import StoreError
from partywall.net.response import ConnectError, NetworkError, NetworkTimeout
from partywall.wire.shape import Json, encode
from partywall.wire.sse import WireError


async def fetch(ticket: Ticket, sink: Sink, progress: Progress, forward: Forward | None = None) -> Answer:
    """A streamed reply goes to `sink` as events, or in part to `forward` as frames. Every failure is a `Refusal`."""
    backend = ticket.backend
    try:
        if ticket.streamed:
            return await _stream(ticket, sink.add, forward, progress)
        if not (ticket.demand.resumable or ticket.dialect.name in backend.adapter.streams_upstream):
            return await _run_segment(ticket, None, None, progress, None)
        events: list[Json] = []
        answer = await _stream(ticket, events.append, None, progress)
        body = encode(ticket.dialect.assemble(events, ticket.heading))
        return Answer(body, answer.usage, answer.first_seconds, answer.slot_was_warm)
    except ConnectError as error:
        if ticket.is_public:
            backend.lost_contact(error)
        raise unreachable() from None
    except StoreError:
        raise replace(store_unavailable(), did_no_work=False) from None
    except NetworkTimeout:
        raise Refusal(504, "engine_timeout", "the engine did not answer in time") from None
    except (NetworkError, WireError, OffloadError):
        raise Refusal(502, "engine_failed", "the engine's reply broke off or was malformed") from None


async def _stream(ticket: Ticket, add: Add, forward: Forward | None, progress: Progress) -> Answer:
    if not ticket.demand.resumable:
        return await _run_segment(ticket, add, forward, progress, None)
    continuation = Continuation(ticket, add)
    while not continuation.finished:
        # With one seed, every segment would repeat the draws of the first.
        segment = replace_fields(ticket, seed=ticket.seed ^ continuation.done)
        try:
            answer = await _run_segment(segment, continuation.add, None, progress, continuation)
        except Refusal as refusal:
            if not continuation.done:
                raise
            if refusal.code != "engine_rejected":
                raise replace(refusal, did_no_work=False) from None
            break  # It will not go on from here, as when its context is full.
        continuation.end_segment(answer.usage)
    return Answer(b"", continuation.close())


async def _run_segment(
    ticket: Ticket, add: Add | None, forward: Forward | None, progress: Progress, continuation: Continuation | None
) -> Answer:
    if not (ticket.slots or ticket.backend.gate):
        call = Call(ticket, progress, add, forward)
        await call.run(dict(ticket.request), None, in_turn=False)
        return Answer(call.body, call.usage, call.first_seconds)
    progress.enter("waiting")
    slot = Slot(ticket)
    await slot.take(continuation.done if continuation else 0, progress.overran)
    call, warm = Call(ticket, progress, add, forward, slot.leave), slot.warm
    try:
        request = continuation.request(slot.segment.tokens) if continuation and slot.segment else dict(ticket.request)
        await call.run(request, slot.pin(), in_turn=slot.segment is not None)
        return Answer(call.body, call.usage, call.first_seconds, warm)
    finally:
        slot.leave(call)
