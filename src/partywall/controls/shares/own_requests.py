"""A request of the gateway's own to a share, with the marks that came back."""

import asyncio
import os

from msgspec.structs import replace

from partywall.controls.shares.core.constants import CANARY_GRID_SECONDS, CANARY_SLACK_SECONDS
from partywall.controls.shares.core.jitter_buffer import slip_deadline
from partywall.controls.shares.core.messages import Mark, Stamp, microseconds
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.seal import Seal
from partywall.controls.shares.stamped import Stamped, share_ended
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.ticket import Answer, Ticket, liveness_ticket
from partywall.gateway.refusal import Refusal
from partywall.net.clock import next_multiple, now, sleep_until

_LONGEST_HOLD_SECONDS = 60.0
_PROBE_SECONDS, _PROBE_STEPS = 8.0, 4


class Marks(Stamped):
    def __init__(self, seal: Seal, share: str, not_before: int, looks_up: bool = False, streamed: bool = True) -> None:
        """A `not_before` of 0 asks for the first step at which the request is ready."""
        super().__init__(seal, Stamp(os.urandom(12).hex(), share, not_before, looks_up, streamed=streamed))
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
    ticks = ticket.plan.config.ticks
    assert ticks
    start = next_multiple(CANARY_GRID_SECONDS, CANARY_SLACK_SECONDS - link.epoch)
    not_before = start + wait + ticks.allowance_for(ticket.demand.costs.size + len(ticket.bulk))
    got = Marks(link.seal, share, microseconds(link.epoch + not_before), looks_up, ticket.streamed)
    try:
        return await fetch(ticket, got), got
    finally:
        last = got.marks[-1].time / 1e6 - link.epoch if got.marks else not_before + ticks.holds[0]
        deadline = min(last + ticks.holds[1], now() + _LONGEST_HOLD_SECONDS)
        await sleep_until(deadline if now() <= deadline else slip_deadline(deadline, now()))
        await sleep_until(next_multiple(CANARY_GRID_SECONDS, -link.epoch))


async def fetch_canary(link: ShareLink, ticket: Ticket) -> Answer:
    """Fetch a canary, with its cached tokens and its time to first token as the scheduler counted them."""
    answer, got = await fetch_on_schedule(link, ticket)
    if not (got.marks and answer.usage):
        return answer
    usage = replace(answer.usage, cached=got.marks[0].cached)
    return replace(answer, usage=usage, first_seconds=(got.marks[0].time - got.stamp.not_before) / 1e6)


async def probe_engine(engine: Engine, link: ShareLink, rank: int) -> str | None:
    """Implements the playout's `Probe`, with a look-up. That passes through a step, and no tenant can see it."""
    got = Marks(link.seal, POOL, 0, looks_up=True, streamed=False)
    ticket = liveness_ticket(engine, None, rank=rank if engine.ranks > 1 else None, is_public=False)
    table, status = link.plan.table, next(iter(link.statuses), None)
    longest_step = table.length(Work(status.whole.tokens, 1)) / 1e6 * status.pace if table and status else 0
    try:
        async with asyncio.timeout(_PROBE_SECONDS + _PROBE_STEPS * longest_step):
            await fetch(ticket, got)
    except TimeoutError:
        return None
    except Refusal as refusal:
        return "" if refusal.status < 500 else None
    return got.marks[0].scheduler or "" if got.marks else ""
