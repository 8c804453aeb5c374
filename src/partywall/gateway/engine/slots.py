"""A request's place in its engine.

Invariant: the place is given up only once nothing that the request started can touch the next holder.
"""

import asyncio

from partywall.controls.partition.core.salts import QUARANTINE_SECONDS, may_reuse, tag_after, tag_of
from partywall.gateway.background import spawn
from partywall.gateway.engine.adapters.adapter import Pin
from partywall.gateway.engine.call import Call
from partywall.gateway.engine.ticket import Add, Answer, CallState, Progress, Sink, Ticket
from partywall.gateway.refusal import store_unavailable
from partywall.gateway.store.leases import Lease
from partywall.wire.shape import Json


class Slot:
    running: CallState = "running"

    def __init__(self, ticket: Ticket) -> None:
        self.ticket, self.engine = ticket, ticket.engine
        self._tag = ""
        self._leases = ticket.reservation or self.engine.leases
        self.lease: Lease | None = None

    async def take(self) -> None:
        self._tag = tag_of(self.ticket.salt) if self.engine.pins_slots else ""
        if slots := self.ticket.slots:
            self.lease = await self._leases.take(self.engine.pool, slots, self._tag, verified=self.engine.pins_slots)

    async def call(self, request: Json, sink: Sink, add: Add | None, progress: Progress) -> Answer:
        """Call this straight after `take`, since the lease is only known to be held at that moment."""
        ticket, lease, pin = self.ticket, self.lease, None
        call = Call(ticket, progress, sink, add, self._leave)
        is_warm = lease is not None and may_reuse(self._tag, lease.previous_tag)
        try:
            if lease and self.engine.pins_slots and ticket.dialect.name in ticket.plan.abilities.partitioned_routes:
                if not self._leases.still_held(lease):
                    raise store_unavailable()
                pin = Pin(lease.index, is_warm or ticket.force_reuse)
            await call.run(request, pin, self.running)
            return Answer(call.body, call.usage, call.first_seconds, is_warm)
        finally:
            self._leave(call)

    def give_up(self, tag: str) -> None:
        if self.lease:
            self._leases.leave(self.lease, tag)
        self.lease = None

    async def until_idle(self) -> None:
        """Returns when a call that was broken off can no longer disturb the next holder."""

    def _leave(self, call: Call) -> None:
        """Give up the slot, now or after a quarantine. It is safe to call again once the engine has finished."""
        may_yet_land = call.may_be_working and not call.produced and self.engine.pins_slots
        if may_yet_land or (call.may_be_working and self.running == "in_turn"):
            spawn(self._leave_later(QUARANTINE_SECONDS * may_yet_land))
        else:
            self.give_up(tag_after(self._tag, self.lease.previous_tag, call.produced) if self.lease else "")

    async def _leave_later(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self.until_idle()
        self.give_up("")
