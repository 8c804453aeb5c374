"""A request of the gateway's own to a share, with the marks that came back."""

import os
from dataclasses import dataclass, field

from msgspec.structs import replace

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.shares.core.holding import Holding
from partywall.controls.shares.core.messages import Mark, Seal, Stamp, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.fetching import fetch
from partywall.gateway.backend.ticket import Answer, Ticket, Unattended
from partywall.gateway.refusal import share_ended
from partywall.net.clock import next_multiple, now, sleep_until
from partywall.wire.dialect import Dialect, Heading
from partywall.wire.shape import Json, Notes

_GRID_SECONDS, _SLACK_SECONDS = 0.05, 0.02


@dataclass
class Marks(Unattended):
    marks: list[Mark] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)

    def marked(self, mark: Mark) -> None:
        self.marks.append(mark)
        self.arrivals.append(now())
        if mark.ending and mark.ending != "looked_up":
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
        Heading("", 0, ""),
        Demand(Costs(backend.plan.rules.timing, 0), 0, ""),
        salt,
        slots=None,
        streamed=streamed,
        rank=to.rank if backend.ranks > 1 else None,
        share_stamp=to.seal.write_stamp(Stamp(os.urandom(12).hex(), to.share, not_before)),
    )
    await fetch(ticket, marks, marks)


async def fetch_on_schedule(
    ticket: Ticket, got: Marks, share: str = POOL, wait: float = 0.0, looks_up: bool = False
) -> tuple[Answer, int]:
    """A canary's answer and its stamp. It begins and returns on a grid of the clock, and is held as a reply is.

    So a row of canaries takes the same steps, and ends at the same time, however long the engine's steps really took.
    """
    link, ticks = ticket.backend.shares, ticket.backend.config.ticks
    assert link and ticks
    start = next_multiple(_GRID_SECONDS, _SLACK_SECONDS - link.epoch)
    not_before = start + wait + ticks.allowance_for(ticket.demand.costs.size + len(ticket.bulk))
    stamp = Stamp(os.urandom(12).hex(), share, microseconds(link.epoch + not_before), looks_up)
    try:
        answer = await fetch(replace(ticket, share_stamp=link.seal.write_stamp(stamp)), got, got)
    finally:
        holding = Holding(not_before, ticks.hold, 1)
        for mark in got.marks:
            holding.mark(min(now(), mark.time / 1e6 - link.epoch))
        await sleep_until(holding.end(now(), is_foreseen=True))
        await sleep_until(next_multiple(_GRID_SECONDS, -link.epoch))
    return answer, stamp.not_before


async def fetch_canary(ticket: Ticket) -> Answer:
    """With its hits and its seconds as the scheduler counted them, where there is one."""
    if not (ticket.backend.shares and ticket.backend.shares.is_agreed):
        return await fetch(ticket, Unattended(), Unattended())
    answer, not_before = await fetch_on_schedule(ticket, got := Marks())
    if not (got.marks and answer.usage):
        return answer
    usage = replace(answer.usage, cached=got.marks[0].cached)
    return replace(answer, usage=usage, first_seconds=(got.marks[0].time - not_before) / 1e6)
