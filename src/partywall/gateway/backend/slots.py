"""A request's place in its engine: a slot, and under windows a turn.

Invariant: the place is given up only once nothing that the request started can touch the next holder.
"""

import asyncio
from collections.abc import Callable

from partywall.controls.partition.core.salts import QUARANTINE_SECONDS, may_reuse, tag_after, tag_of
from partywall.controls.windows.core.calendar import Segment
from partywall.gateway.backend.adapters.adapter import Pin
from partywall.gateway.backend.call import Call
from partywall.gateway.backend.ticket import Progress, Sink, Ticket, own_ticket
from partywall.gateway.background import spawn
from partywall.gateway.refusal import Refusal, store_unavailable
from partywall.gateway.store.leases import Lease
from partywall.net.response import ConnectError, NetworkError
from partywall.wire.routes import CHAT
from partywall.wire.sse import WireError

_FENCE_TOKENS = 4
_FENCE_RETRY_SECONDS = 1.0


class Slot:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._backend = ticket, ticket.backend
        self._tag = tag_of(ticket.salt) if self._backend.pins_slots else ""
        self._leases = ticket.reservation or self._backend.leases
        self._lease: Lease | None = None
        self.segment: Segment | None = None

    async def take(self, tokens_done: int, on_overrun: Callable[[], None]) -> None:
        ticket, backend, gate = self._ticket, self._backend, self._backend.gate
        while True:
            if gate:
                await gate.wait(ticket.demand, tokens_done)
            if ticket.slots:
                self._lease = await self._leases.take(
                    backend.pool, ticket.slots, self._tag, verified=backend.pins_slots
                )
            if not gate:
                return
            if segment := gate.segment_now(ticket.demand, tokens_done):
                self.segment = segment
                gate.enter(self, segment, on_overrun)
                return
            # The turn ended while it waited for the slot.
            self._give_up(self._lease.previous_tag if self._lease else "")

    @property
    def warm(self) -> bool:
        return self._lease is not None and may_reuse(self._tag, self._lease.previous_tag)

    def pin(self) -> Pin | None:
        """To be sent at once: the lease is known to hold only for now."""
        backend, ticket = self._backend, self._ticket
        if not (
            self._lease and backend.pins_slots and ticket.dialect.name in backend.plan.abilities.partitioned_routes
        ):
            return None
        if not self._leases.still_held(self._lease):
            raise store_unavailable()
        return Pin(self._lease.index, self.warm or ticket.force_reuse)

    def leave(self, call: Call) -> None:
        """Safe to call again once the engine has finished."""
        may_yet_land = call.may_be_working and not call.produced and self._backend.pins_slots
        if may_yet_land or (call.may_be_working and self.segment):
            spawn(self._leave_when_clear(may_yet_land))
        elif self._lease:
            self._give_up(tag_after(self._tag, self._lease.previous_tag, call.produced))
        else:
            self._give_up("")

    def _give_up(self, tag: str) -> None:
        if self._lease:
            self._leases.leave(self._lease, tag)
        if self._backend.gate:
            self._backend.gate.leave(self)
        self._lease = None

    async def _leave_when_clear(self, may_yet_land: bool) -> None:
        if may_yet_land:
            await asyncio.sleep(QUARANTINE_SECONDS)
        while self.segment and not await self._engine_is_idle():
            await asyncio.sleep(_FENCE_RETRY_SECONDS)
        self._give_up("")

    async def _engine_is_idle(self) -> bool:
        """An engine notices a hang-up only between steps. A fence, a tiny request behind it, ends after that."""
        backend, own = self._backend, self._ticket
        dialect = own.dialect if own.dialect.runs_model else CHAT
        body = {"model": own.request["model"], **dialect.simple_request("Canary: idle?", _FENCE_TOKENS)}
        ticket = own_ticket(backend, dialect, body, None, demand=own.demand, rank=own.rank)
        fence, request = Call(ticket, Progress(), Sink(), None), dict(ticket.request)
        try:
            await fence.run(
                request, Pin(self._lease.index, False) if self._lease and backend.pins_slots else None, True
            )
        except ConnectError as error:
            return error.refused
        except (Refusal, NetworkError):
            return False
        except WireError:
            return not fence.may_be_working
        return True
