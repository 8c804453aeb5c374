"""A request of the gateway's own to a share, with the marks that came back."""

import os

from msgspec.structs import replace

from partywall.controls.shares.core.holding import Holding
from partywall.controls.shares.core.messages import Mark, Stamp, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.seal import Seal
from partywall.controls.shares.stamped import Stamped, share_ended
from partywall.gateway.backend.fetching import fetch
from partywall.gateway.backend.ticket import Answer, Ticket
from partywall.net.clock import next_multiple, now, sleep_until

_GRID_SECONDS, _SLACK_SECONDS = 0.05, 0.02


class Marks(Stamped):
    def __init__(self, seal: Seal, share: str, not_before: int, looks_up: bool = False) -> None:
        """A `not_before` of 0 asks for the first step at which the request is ready."""
        super().__init__(seal, Stamp(os.urandom(12).hex(), share, not_before, looks_up))
        self.marks: list[Mark] = []
        self.arrivals: list[float] = []

    def mark(self, mark: Mark) -> None:
        self.marks.append(mark)
        self.arrivals.append(now())
        if mark.ending and mark.ending != "looked_up":
            raise share_ended(mark)


async def fetch_on_schedule(
    link: ShareLink, ticket: Ticket, share: str = POOL, wait: float = 0.0, looks_up: bool = False
) -> tuple[Answer, Marks]:
    """A canary begins and returns on a grid of the clock, and is held as a reply is.

    So a row of canaries takes the same steps, and ends at the same time, however long the engine's steps really took.
    """
    ticks = ticket.backend.config.ticks
    assert ticks
    start = next_multiple(_GRID_SECONDS, _SLACK_SECONDS - link.epoch)
    not_before = start + wait + ticks.allowance_for(ticket.demand.costs.size + len(ticket.bulk))
    got = Marks(link.seal, share, microseconds(link.epoch + not_before), looks_up)
    try:
        return await fetch(ticket, got), got
    finally:
        holding = Holding(not_before, ticks.hold, 1)
        for mark in got.marks:
            holding.mark(min(now(), mark.time / 1e6 - link.epoch))
        await sleep_until(holding.end(now(), is_foreseen=True))
        await sleep_until(next_multiple(_GRID_SECONDS, -link.epoch))


async def fetch_canary(link: ShareLink, ticket: Ticket) -> Answer:
    """With its hits and its seconds as the scheduler counted them."""
    answer, got = await fetch_on_schedule(link, ticket)
    if not (got.marks and answer.usage):
        return answer
    usage = replace(answer.usage, cached=got.marks[0].cached)
    return replace(answer, usage=usage, first_seconds=(got.marks[0].time - got.stamp.not_before) / 1e6)
