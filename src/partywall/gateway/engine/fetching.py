"""Run a ticket on its engine."""

from dataclasses import replace

from partywall.gateway.engine.call import Call
from partywall.gateway.engine.slots import Slot
from partywall.gateway.engine.ticket import Add, Answer, Progress, Sink, Ticket
from partywall.gateway.offload import OffloadError
from partywall.gateway.refusal import Refusal, store_unavailable, unreachable
from partywall.gateway.store.interface import StoreError
from partywall.net.response import ConnectError, NetworkError, NetworkTimeout
from partywall.wire.shape import Json, encode
from partywall.wire.sse import WireError


async def fetch(ticket: Ticket, sink: Sink | None = None, progress: Progress | None = None) -> Answer:
    """A streamed reply goes to `sink`. Every failure is a `Refusal`."""
    engine, sink, progress = ticket.engine, sink or Sink(), progress or Progress()
    try:
        run = ticket.fetch or _call_once
        if ticket.streamed:
            return await run(ticket, sink, sink.add, progress)
        if not (ticket.demand.resumable or ticket.dialect.name in engine.adapter.streams_upstream):
            return await run(ticket, sink, None, progress)
        events: list[Json] = []
        answer = await run(ticket, sink, events.append, progress)
        body = encode(ticket.dialect.assemble(events, ticket.heading))
        return Answer(body, answer.usage, answer.first_seconds, answer.slot_was_warm)
    except ConnectError as error:
        if ticket.plan.shows_lost_contact(ticket.is_public, error.refused):
            engine.lost_contact(error)
        raise replace(unreachable(), was_sent=False) from None
    except StoreError:
        raise replace(store_unavailable(), did_no_work=False) from None
    except NetworkTimeout:
        raise Refusal(504, "engine_timeout", "the engine did not answer in time") from None
    except Refusal as refusal:
        if ticket.tenant and refusal.code == "engine_failed":
            engine.note_failure(ticket.tenant)
        raise
    except (NetworkError, WireError, OffloadError):
        raise Refusal(502, "engine_failed", "the engine's reply broke off or was malformed") from None


async def _call_once(ticket: Ticket, sink: Sink, add: Add | None, progress: Progress) -> Answer:
    if ticket.slots:
        await (slot := Slot(ticket)).take()
        return await slot.call(dict(ticket.request), sink, add, progress)
    await (call := Call(ticket, progress, sink, add)).run(dict(ticket.request), None, "running")
    return Answer(call.body, call.usage, call.first_seconds)
