"""B bits admit at most 2^B transcripts."""

import asyncio
import math
import random
from collections import defaultdict

import pytest

from partywall.controls.core.prices import ENDINGS, ON_TIME_BITS
from partywall.controls.shares.core import prices
from partywall.controls.shares.core.backoff import bits_for
from partywall.controls.shares.core.jitter_buffer import slip_deadline
from partywall.controls.shares.playout import Playout
from partywall.net.clock import now, sleep_until
from tests.shares.test_trouble import api_server, slips
from tests.support.shares import decisions, engine, shares_policy
from tests.support.virtual import MemoryTransport, run
from tests.support.world import chat, world

START, TOKENS = 1030, 3


async def transcript(where, moment, seconds):
    """What two short streams show through the whole gateway, if the engine or its API server pauses once."""
    api, controls = api_server(app := engine()), {("main", 0): MemoryTransport(app)}
    async with world(shares_policy(main={"canary_kb": 1}), main=api, controls=controls) as w:
        assert now() < START
        await sleep_until(START)
        replies = asyncio.gather(*(w.send(name, chat(max_tokens=TOKENS, stream=True)) for name in ("prober", "mate")))
        await asyncio.sleep(moment)
        (app.shares if where == "core" else api).paused_until = now() + seconds
        writes = tuple(round(at, 5) for reply in await replies for at, _ in reply.writes)
        await asyncio.sleep(1)
        return writes, (*sorted(decisions(w).items()), slips(w))


def transcripts_by_events(count):
    rng, seen = random.Random(0), defaultdict(set)
    for _ in range(count):
        writes, events = run(transcript(rng.choice(["core", "api"]), rng.uniform(0.045, 0.07), rng.uniform(0, 0.2)))
        seen[events].add(writes)
    return seen


def test_every_transcript_of_a_small_case_is_that_of_its_events():
    seen = transcripts_by_events(40)
    assert len(seen.pop((0,))) == 1 and set(seen) == {(("stall", 1), 0), (("pause", 1), 0)}
    # An event is at one of the replies' steps, and these pauses reach only the first four attempts.
    assert all(1 < len(each) <= 4 * TOKENS for each in seen.values())


def test_the_leaky_twin_lets_each_part_leave_when_it_comes(monkeypatch):
    monkeypatch.setattr(Playout, "arrive", lambda self, reply, mark, parts: reply.hand_over(parts) or True)
    assert len(transcripts_by_events(10)[(0,)]) > 1


@pytest.mark.parametrize("has_grammar", [False, True])
def test_the_outcomes_of_one_request_weigh_at_most_one(has_grammar):
    tokens, endings = 100, len(ENDINGS)
    slips = prices.engine_outcomes(tokens, has_grammar) * (
        prices.share_positions(tokens) * prices.SLIP_ATTEMPTS * endings + 1
    )
    weights = [
        2**-ON_TIME_BITS,
        prices.DISPATCH_ATTEMPTS * 2**-prices.LATE_REQUEST_BITS,
        prices.SLIP_ATTEMPTS * endings * 2**-prices.TURNED_AWAY_BITS,
        slips * 2 ** -prices.share_slip_bits(tokens, has_grammar),
    ]
    assert sum(weights) <= 1 + 1e-9


@pytest.mark.parametrize(("events", "choices"), [(1, 64), (5, 64), (30, 64), (80, 10**9)])
def test_so_many_events_have_no_more_outcomes_than_their_bits(events, choices):
    assert math.log2(sum(math.comb(choices, count) for count in range(events + 1))) <= bits_for(events, choices)


def test_a_reply_that_slips_ends_at_one_of_a_few_times():
    ends = {round(slip_deadline(5.0, 5.0 + 1.05**power / 1000), 6) for power in range(400)}
    assert 30 < len(ends) <= prices.SLIP_ATTEMPTS
    assert all(slip_deadline(5.0, now) >= now - 1e-9 for now in (4.0, 5.01, 6.0, 900.0))
