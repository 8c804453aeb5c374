"""Run a ticket on its engine."""

from collections.abc import Callable
from dataclasses import replace

from partywall.gateway.backend.call import Call
from partywall.gateway.backend.slots import Slot
from partywall.gateway.backend.ticket import Add, Answer, Progress, Sink, Ticket
from partywall.gateway.offload import OffloadError
from partywall.gateway.refusal import Refusal, store_unavailable, unreachable
from partywall.gateway.store.interface import StoreError
from partywall.net.response import ConnectError, NetworkError, NetworkTimeout
from partywall.wire.shape import Json, encode
from partywall.wire.sse import WireError


async def fetch(ticket: Ticket, sink: Sink | None = None, progress: Progress | None = None) -> Answer:
    """A streamed reply goes to `sink`. Every failure is a `Refusal`."""
    backend, sink, progress = ticket.backend, sink or Sink(), progress or Progress()
    try:
        if not (ticket.streamed or ticket.resume or ticket.dialect.name in backend.adapter.streams_upstream):
            return await call_once(ticket, sink, None, progress)
        events: list[Json] = []
        add = sink.add if ticket.streamed else events.append
        answer = await (
            ticket.resume(ticket, add, progress) if ticket.resume else call_once(ticket, sink, add, progress)
        )
        if ticket.streamed:
            return answer
        body = encode(ticket.dialect.assemble(events, ticket.heading))
        return Answer(body, answer.usage, answer.first_seconds, answer.slot_was_warm)
    except ConnectError as error:
        # A refusal means that the process is gone, whoever asked. Under shares no other failure may show its time.
        if (ticket.is_public and error.refused) if backend.plan.has_shares else (ticket.is_public or error.refused):
            backend.lost_contact(error)
        raise replace(unreachable(), was_sent=False) from None
    except StoreError:
        raise replace(store_unavailable(), did_no_work=False) from None
    except NetworkTimeout:
        raise Refusal(504, "engine_timeout", "the engine did not answer in time") from None
    except Refusal as refusal:
        if ticket.tenant and refusal.code == "engine_failed":
            backend.note_failure(ticket.tenant)
        raise
    except (NetworkError, WireError, OffloadError):
        raise Refusal(502, "engine_failed", "the engine's reply broke off or was malformed") from None


async def call_once(
    ticket: Ticket,
    sink: Sink,
    add: Add | None,
    progress: Progress,
    done: int = 0,
    part: Callable[[int], Json] | None = None,
) -> Answer:
    """For a reply in several calls: `done` tokens have come, and `part` gives the request for so many more."""
    if not (ticket.slots or ticket.backend.gate):
        call = Call(ticket, progress, sink, add)
        await call.run(dict(ticket.request), None, in_turn=False)
        return Answer(call.body, call.usage, call.first_seconds)
    progress.enter("waiting")
    slot = Slot(ticket)
    await slot.take(done, progress.overran)
    call, warm = Call(ticket, progress, sink, add, slot.leave), slot.warm
    try:
        request = part(slot.segment.tokens) if part and slot.segment else dict(ticket.request)
        await call.run(request, slot.pin(), in_turn=slot.segment is not None)
        return Answer(call.body, call.usage, call.first_seconds, warm)
    finally:
        slot.leave(call)
