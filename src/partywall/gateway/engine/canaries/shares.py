"""Check by behaviour that shares are in force: requests wait for their stamps, move by ticks, and share no block."""

import asyncio

from partywall.gateway.engine.backend import Backend
from partywall.gateway.engine.canaries.sender import new_canary
from partywall.gateway.engine.marked import Addressee, Marks, send_marked
from partywall.gateway.engine.share_link import ShareLink
from partywall.gateway.refusal import Refusal
from partywall.isolation.control import Mark, microseconds
from partywall.isolation.partition import single_use_salt
from partywall.isolation.shares import POOL
from partywall.net.clock import now
from partywall.policy.engines import STAMPED_ROUTES
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Json

# Longer than a block, and far longer than an engine would take by itself to start on it.
_WORDS = 160
_WAIT_SECONDS = 0.3
_TOKENS = 3
_A_GRAMMAR: Json = {"structured_outputs": {"choice": ["yes", "no"]}}
_NO_MARKS = (
    "a reply came without marks: `url` leads to an engine without the scheduler, or VLLM_PLUGINS leaves out partywall"
)


class _Failed(Exception):
    pass


async def check_shares(backend: Backend, link: ShareLink, shares: list[str]) -> str | None:
    """What is wrong, if anything."""
    try:
        for rank in range(len(link.schedulers)):
            await _RankCheck(backend, link, rank).run(shares)
    except _Failed as failure:
        return str(failure)
    except Refusal as refusal:
        return f"a canary failed: {refusal}"
    return None


class _RankCheck:
    def __init__(self, backend: Backend, link: ShareLink, rank: int) -> None:
        self._backend, self._link, self._rank = backend, link, rank
        self._scheduler, self._table = link.schedulers[rank], link.plan.table
        self._salt = single_use_salt()

    async def run(self, shares: list[str]) -> None:
        routes = STAMPED_ROUTES if POOL in shares else STAMPED_ROUTES[:2]
        tries = [self._is_served(route, streamed) for route in routes for streamed in (True, False)]
        served = await asyncio.gather(*tries, return_exceptions=True)
        if failure := next((each for each in served if isinstance(each, BaseException)), None):
            raise failure
        if not any(served):
            raise _Failed("the engine serves no route that carries a stamp")
        route = routes[served.index(True) // 2]
        # One salt for all, so that only the shares' own blocks keep the prompt apart.
        statuses = self._link.statuses
        if not (statuses and (sizes := statuses[self._rank]["shares"].values())):
            raise _Failed("the scheduler was lost, or lost its table, during the canaries")
        smallest = min(share["largest"] for share in sizes)
        text = new_canary(max(1, min(_WORDS, smallest // 2))).text
        await self._send(route, POOL, text)
        for share in shares:
            # A share's first grammar builds its compiler, which holds up everyone's requests. Let that be now.
            first = await self._send(route, share, text, fields=_A_GRAMMAR if route in STAMPED_ROUTES[:2] else {})
            if share != POOL and first.cached:
                raise _Failed("a prompt was reused across shares")

    async def _is_served(self, route: str, streamed: bool) -> bool:
        try:
            await self._send(route, POOL, new_canary(4).text, streamed)
        except Refusal as refusal:
            if refusal.code != "engine_rejected":
                raise
            return False
        return True

    async def _send(self, route: str, share: str, text: str, streamed: bool = True, fields: Json | None = None) -> Mark:
        link, dialect, got = self._link, DIALECTS[route], Marks()
        assert self._table
        tick, not_before = self._table.tick, microseconds(link.epoch + now() + _WAIT_SECONDS)
        body = {"model": self._backend.first_model, **dialect.simple_request(text, _TOKENS), **(fields or {})}
        to = Addressee(self._backend, link.seal, share, self._rank)
        await send_marked(to, dialect, body, self._salt, not_before, got, streamed)
        if not got.marks:
            raise _Failed(_NO_MARKS)
        if (got.marks[0].scheduler, got.marks[0].share) != (self._scheduler, share):
            raise _Failed("a request ran outside its share: `url` and `control` do not lead to one engine")
        for mark, arrival in zip(got.marks, got.arrivals, strict=True):
            # The clocks may differ by a tick.
            if mark.time < not_before or mark.time % tick or microseconds(link.epoch + arrival) < mark.time - tick:
                raise _Failed("the engine does not wait for stamps and ticks")
        return got.marks[0]
