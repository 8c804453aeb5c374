"""A request of the gateway's own to a share, with the marks that came back."""

import os
from dataclasses import dataclass, field

from partywall.gateway.engine.backend import Backend
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.ticket import Ticket, Unattended
from partywall.gateway.refusal import share_ended
from partywall.isolation.calendar import Demand
from partywall.isolation.control import Mark, Seal, ShareStamp
from partywall.isolation.costs import Costs
from partywall.net.clock import now
from partywall.wire.dialect import Dialect, Stamp
from partywall.wire.shape import Json, Notes


@dataclass
class Marks(Unattended):
    marks: list[Mark] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)

    def marked(self, mark: Mark) -> None:
        self.marks.append(mark)
        self.arrivals.append(now())
        if mark.ending:
            raise share_ended(mark)


@dataclass(frozen=True)
class Addressee:
    backend: Backend
    seal: Seal
    share: str
    rank: int = 0


async def send_marked(
    to: Addressee, dialect: Dialect, body: Json, salt: str, not_before: int, marks: Marks, streamed: bool = True
) -> None:
    """A `not_before` of 0 asks for the first tick at which it is ready."""
    backend = to.backend
    ticket = Ticket(
        backend,
        dialect,
        dialect.rebuild_request(body, dialect.request_shape, Notes()),
        Stamp("", 0, ""),
        Demand(Costs(backend.plan.rules.timing, 0), 0, ""),
        salt,
        slots=None,
        streamed=streamed,
        rank=to.rank if backend.ranks > 1 else None,
        share_stamp=to.seal.write_stamp(ShareStamp(os.urandom(12).hex(), to.share, not_before)),
    )
    await fetch(ticket, marks, marks)
