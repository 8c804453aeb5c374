"""Check by behaviour that shares are in force: requests wait for their stamps, move by ticks, and share no block.

Invariant: no canary joins a sensitive share, so the check takes the same time whatever those shares hold.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.partition.core.salts import single_use_salt
from partywall.controls.shares.core.messages import Mark, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import Misbehaved, NoProof, ShareLink
from partywall.controls.shares.own_requests import Marks, fetch_on_schedule
from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.canary import new_canary
from partywall.gateway.backend.ticket import Ticket
from partywall.gateway.refusal import Refusal
from partywall.policy.engines import STAMPED_ROUTES
from partywall.wire.dialect import Heading
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Notes

T = TypeVar("T")
_WORDS = 160
# Far longer than an engine would take by itself to start on a request.
_WAIT_SECONDS = 0.3
_TOKENS = 3
_NO_MARKS = (
    "a reply came without marks: `url` leads to an engine without the scheduler, or VLLM_PLUGINS leaves out partywall"
)


async def check_shares(backend: Backend, link: ShareLink, shares: list[str]) -> None:
    try:
        await _all_of(_RankCheck(backend, link, rank).run(shares) for rank in range(len(link.schedulers)))
    except Refusal as refusal:
        raise NoProof(f"a canary failed: {refusal}") from None


async def _all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Waits for all, and then raises the first failure."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]


class _RankCheck:
    def __init__(self, backend: Backend, link: ShareLink, rank: int) -> None:
        self._backend, self._link, self._rank = backend, link, rank
        self._scheduler, self._table = link.schedulers[rank], link.plan.table
        # One salt for all, so that only the shares' own blocks keep the prompt apart.
        self._salt = single_use_salt()

    async def run(self, shares: list[str]) -> None:
        routes = STAMPED_ROUTES if POOL in shares else STAMPED_ROUTES[:2]
        served = await _all_of(self._is_served(route, streamed) for route in routes for streamed in (True, False))
        if not any(served):
            raise NoProof("the engine serves no route that carries a stamp")
        route = routes[served.index(True) // 2]
        if not self._link.statuses:
            raise NoProof("the scheduler was lost during the canaries")
        text = new_canary(_WORDS + self._link.statuses[self._rank]["block"]).text
        await self._send(route, POOL, text)
        looks = (
            self._send(route, share, text, streamed=False, looks_up=True) for share in {POOL: 0} | dict.fromkeys(shares)
        )
        in_the_pool, *elsewhere = await _all_of(looks)
        if any(mark.cached for mark in elsewhere):
            raise Misbehaved("a prompt was reused across shares")
        if self._backend.config.prefix_cache and not in_the_pool.cached:
            raise NoProof("the pool did not keep a canary; set `prefix_cache: false` if the engine reuses nothing")

    async def _is_served(self, route: str, streamed: bool) -> bool:
        try:
            await self._send(route, POOL, new_canary(4).text, streamed)
        except Refusal as refusal:
            if refusal.code != "engine_rejected":
                raise
            return False
        return True

    async def _send(self, route: str, share: str, text: str, streamed: bool = True, looks_up: bool = False) -> Mark:
        backend, link, dialect, got = self._backend, self._link, DIALECTS[route], Marks()
        assert self._table
        body = {"model": backend.first_model, **dialect.simple_request(text, _TOKENS)}
        ticket = Ticket(
            backend,
            dialect,
            dialect.rebuild_request(body, dialect.request_shape, Notes()),
            Heading("", 0, ""),
            Demand(Costs(backend.plan.rules.timing, len(text)), 0, ""),
            self._salt,
            slots=None,
            streamed=streamed,
            rank=self._rank if backend.ranks > 1 else None,
        )
        _, not_before = await fetch_on_schedule(ticket, got, share, _WAIT_SECONDS, looks_up)
        if not got.marks:
            raise Misbehaved(_NO_MARKS)
        if (got.marks[0].scheduler, got.marks[0].share) != (self._scheduler, share):
            raise Misbehaved("a request ran outside its share: `url` and `control` do not lead to one engine")
        tick = self._table.tick
        for mark, arrival in zip(got.marks, got.arrivals, strict=True):
            # The clocks may differ by a tick.
            if mark.time < not_before or mark.time % tick or microseconds(link.epoch + arrival) < mark.time - tick:
                raise Misbehaved("the engine does not wait for stamps and ticks")
        return got.marks[0]
