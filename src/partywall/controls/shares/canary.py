"""Check by behaviour that shares are in force: requests wait for their stamps, move by steps, and share no block.

Invariant: no canary joins a sensitive share, so the check takes the same time whatever those shares hold.
"""

import hashlib

from partywall.controls.partition.core.salts import single_use_salt
from partywall.controls.shares.core.messages import Mark, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import Misbehaved, NoProof, ShareLink
from partywall.controls.shares.own_requests import fetch_on_schedule
from partywall.gateway.background import all_of
from partywall.gateway.engine.canary import new_canary
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.ticket import Answer, Ticket, own_ticket
from partywall.gateway.refusal import Refusal
from partywall.policy.engines import STAMPED_ROUTES
from partywall.wire.dialect import objects
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Json, encode, object_or_empty

_WORDS = 160
# A canary's stamp makes it wait far longer than an engine would take by itself to start on a request.
_WAIT_SECONDS = 0.3
_TOKENS = 8
_CLOCK_ERROR = 10_000
_NO_MARKS = (
    "a reply came without marks: `url` leads to an engine without the scheduler, or VLLM_PLUGINS leaves out partywall"
)
COMPLETIONS = DIALECTS["completions"]
PROBE_TOKENS = 96
# Policies store the digest of its reply, so any change here turns every stored digest into a mismatch.
_PROMPT = "Canary: " + " ".join(f"{number} times {number} is {number * number}." for number in range(2, 22))


def completion_ticket(engine: Engine, rank: int, prompt: str | list[int], tokens: int, **fields: object) -> Ticket:
    """Returns a ticket for a greedy reply of exactly `tokens` tokens, to a prompt that cannot be cached already."""
    body: Json = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | fields
    return own_ticket(engine, COMPLETIONS, body, single_use_salt(), rank=rank if engine.ranks > 1 else None)


def probe_ticket(engine: Engine, rank: int) -> Ticket:
    """The numerics probe is a fixed request, whose text and logprobs an invariant engine repeats to the last bit."""
    return completion_ticket(engine, rank, _PROMPT, PROBE_TOKENS, logprobs=1)


def probe_digest(answer: Answer) -> str | None:
    """Returns None if the reply lacks its logprobs, since its text alone would hide most differences."""
    choice = next(iter(objects(object_or_empty(answer.body).get("choices"))), {})
    values = (choice.get("logprobs") or {}).get("token_logprobs") or ()
    if len(values) != PROBE_TOKENS or None in values:
        return None
    return hashlib.sha256(encode([choice.get("text"), values])).hexdigest()[:32]


async def check_shares(engine: Engine, link: ShareLink, shares: list[str]) -> None:
    try:
        await all_of(_RankCheck(engine, link, rank).run(shares) for rank in range(len(link.schedulers)))
        await check_numerics(engine, link)
    except Refusal as refusal:
        raise NoProof(f"a canary failed: {refusal}") from None


async def check_numerics(engine: Engine, link: ShareLink) -> None:
    """Where passes are joined on the strength of a digest, every rank must still give that digest."""
    if not link.statuses:
        raise NoProof("the scheduler was lost during the canaries")
    assert link.plan.table
    expected = link.plan.table.probe

    async def digest_on(rank: int) -> str | None:
        try:
            return probe_digest((await fetch_on_schedule(link, probe_ticket(engine, rank)))[0])
        except Refusal as refusal:
            if refusal.code != "engine_rejected":
                raise
            return None

    ranks = [rank for rank, status in enumerate(link.statuses) if expected and status.is_invariant]
    if set(await all_of(map(digest_on, ranks))) - {expected}:
        link.take_passes_apart(expected)
        raise NoProof("the engine's numbers are not those that `calibrate` saw, so its passes are being taken apart")


class _RankCheck:
    def __init__(self, engine: Engine, link: ShareLink, rank: int) -> None:
        self._engine, self._link, self._rank = engine, link, rank
        self._scheduler, self._table = link.schedulers[rank], link.plan.table
        # All canaries have one salt, so that only the shares' own blocks keep the prompt apart.
        self._salt = single_use_salt()

    async def run(self, shares: list[str]) -> None:
        routes = STAMPED_ROUTES if POOL in shares else STAMPED_ROUTES[:2]
        served = await all_of(self._is_served(route, streamed) for route in routes for streamed in (True, False))
        if not any(served):
            raise NoProof("the engine serves no route that carries a stamp")
        route = routes[served.index(True) // 2]
        if not self._link.statuses:
            raise NoProof("the scheduler was lost during the canaries")
        text = new_canary(_WORDS + self._link.statuses[self._rank].block).text
        await self._send(route, POOL, text)
        looks = (
            self._send(route, share, text, streamed=False, looks_up=True) for share in {POOL: 0} | dict.fromkeys(shares)
        )
        in_the_pool, *elsewhere = await all_of(looks)
        if any(mark.cached for mark in elsewhere):
            raise Misbehaved("a prompt was reused across shares")
        if self._engine.config.prefix_cache and not in_the_pool.cached:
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
        engine, link, dialect = self._engine, self._link, DIALECTS[route]
        assert self._table
        body, rank = dialect.simple_request(text, _TOKENS), self._rank if engine.ranks > 1 else None
        ticket = own_ticket(engine, dialect, body, self._salt, streamed=streamed, rank=rank)
        _, got = await fetch_on_schedule(link, ticket, share, _WAIT_SECONDS, looks_up)
        if not got.marks:
            raise Misbehaved(_NO_MARKS)
        if (got.marks[0].scheduler, got.marks[0].share) != (self._scheduler, share):
            raise Misbehaved("a request ran outside its share: `url` and `control` do not lead to one engine")
        not_before, step = got.stamp.not_before, self._table.shortest_step
        for number, (mark, arrival) in enumerate(zip(got.marks, got.arrivals, strict=True)):
            earliest = not_before + number * step
            if min(mark.time, microseconds(link.epoch + arrival) + _CLOCK_ERROR) < earliest:
                raise Misbehaved("the engine does not wait for stamps and steps")
        return got.marks[0]
