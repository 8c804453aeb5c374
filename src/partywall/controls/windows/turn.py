"""A request's place in its tenant's turn. The engine counts as busy until it is seen to have stopped."""

import asyncio

from msgspec.structs import replace

from partywall.controls.partition.core.salts import salt_of
from partywall.controls.windows.core.calendar import Segment
from partywall.controls.windows.gate import WindowGate
from partywall.gateway.engine.adapters.adapter import Pin
from partywall.gateway.engine.call import Call
from partywall.gateway.engine.slots import Slot
from partywall.gateway.engine.ticket import Add, Answer, Progress, Sink, Ticket, own_ticket
from partywall.gateway.refusal import Refusal
from partywall.net.response import ConnectError, NetworkError
from partywall.wire.routes import CHAT
from partywall.wire.sse import WireError

_FENCE_TOKENS, _FENCE_RETRY_SECONDS = 4, 1.0


async def call_in_turn(gate: WindowGate, ticket: Ticket, sink: Sink, add: Add | None, progress: Progress) -> Answer:
    await (slot := TurnSlot(ticket, gate)).enter(0, progress)
    return await slot.call(dict(ticket.request), sink, add, progress)


def _shares_a_cache_with_other_turns(ticket: Ticket) -> bool:
    """In a shared cache, a tenant's hits from its last turn would show how much the other turns had evicted."""
    engine, plan = ticket.engine, ticket.plan
    if not ticket.tenant or plan.rules.caching.reuse_across_turns:
        return False
    return not (engine.pins_slots and plan.has_slots_apart(ticket.demand.turn, ticket.slots, engine.total_slots))


class TurnSlot(Slot):
    running = "in_turn"

    def __init__(self, ticket: Ticket, gate: WindowGate) -> None:
        super().__init__(ticket)
        self._gate, self._salt = gate, ticket.salt if _shares_a_cache_with_other_turns(ticket) else None

    async def enter(self, tokens_done: int, progress: Progress) -> Segment:
        progress.enter("waiting")
        while True:
            turn = await self._gate.wait(self.ticket.demand, tokens_done)
            if self._salt:
                self.ticket = replace(self.ticket, salt=salt_of(self._salt.encode(), ("turn", str(turn.number))))
            await self.take()
            if (
                segment := self._gate.segment_now(self.ticket.demand, tokens_done)
            ) and segment.turn.number == turn.number:
                self._gate.enter(self, segment, progress.overran)
                return segment
            self.give_up(self.lease.previous_tag if self.lease else "")  # The turn ended while it waited for the slot.

    def give_up(self, tag: str) -> None:
        super().give_up(tag)
        self._gate.leave(self)

    async def until_idle(self) -> None:
        while not await self._engine_is_idle():
            await asyncio.sleep(_FENCE_RETRY_SECONDS)

    async def _engine_is_idle(self) -> bool:
        """An engine notices a hang-up only between steps. A fence, a tiny request behind it, ends after that."""
        own, pin = self.ticket, Pin(self.lease.index, False) if self.lease and self.engine.pins_slots else None
        dialect = own.dialect if own.dialect.runs_model else CHAT
        body = {"model": own.request["model"], **dialect.simple_request("Canary: idle?", _FENCE_TOKENS)}
        ticket = own_ticket(self.engine, dialect, body, None, demand=own.demand, rank=own.rank)
        fence = Call(ticket, Progress(), Sink(), None)
        try:
            await fence.run(dict(ticket.request), pin, "in_turn")
        except (Refusal, NetworkError) as error:
            return isinstance(error, ConnectError) and error.refused
        except WireError:
            return not fence.may_be_working
        return True
