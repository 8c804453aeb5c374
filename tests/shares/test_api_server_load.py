"""A share's streams and requests get a bounded part of the API server, by rules that follow only that share."""

import asyncio
from collections import Counter

import pytest

from partywall.controls.shares.core import dispatch, marking
from partywall.controls.shares.core.spacing import Lateness, Spacer
from partywall.net.clock import sleep_until
from tests.shares.test_non_interference import transcript
from tests.support.shares import FOLLOWING, decisions, engine, shares_policy
from tests.support.virtual import run
from tests.support.world import chat, world

SLOW_CHUNKS = FOLLOWING | {"chunk_spacing": "4ms"}


async def test_many_streams_get_fewer_chunks_and_the_same_text():
    async with world(shares_policy(ticks=SLOW_CHUNKS), main=engine()) as w:
        alone = await w.send("prober", body := chat(max_tokens=60, stream=True, temperature=0))
        crowd = await asyncio.gather(*(w.send("prober", body) for _ in range(24)))
        assert len(alone.writes) >= 60 and all(len(reply.writes) < 20 for reply in crowd)
        assert {reply.text for reply in crowd} == {alone.text}
        assert not decisions(w) and not w.state("prober").events["slips"]
        # They take turns.
        assert max(Counter(at for reply in crowd for at, _ in reply.writes[2:-3]).values()) < 12


@pytest.mark.parametrize("counts_everyone", [False, True], ids=["sealed", "leaky twin"])
def test_chunks_do_not_show_another_shares_streams(monkeypatch, counts_everyone):
    def by_all_streams(outputs, table, length, works):
        length = length * sum(not entry.share for entry, _ in outputs) // max(1, len(outputs))
        marking.withhold(outputs, table, length, works)

    if counts_everyone:
        monkeypatch.setattr(dispatch, "withhold", by_all_streams)
    document = shares_policy(ticks=SLOW_CHUNKS)
    is_the_same = transcript("prober", ["victim", "other"], 0, document) == transcript("prober", [], 0, document)
    assert is_the_same != counts_everyone


def test_a_burst_is_spaced_and_its_stamps_allow_for_its_queue():
    spacer = Spacer()
    sent, queues = zip(*(spacer.take(100, 0.01) for _ in range(200)), strict=True)
    assert sent[:3] == pytest.approx((100, 100.01, 100.02)) and queues[:3] == pytest.approx((0, 0.01, 0.02))
    assert queues[-1] == pytest.approx(0.5)
    assert spacer.take(200, 0.01) == pytest.approx((200, 0))


def test_requests_that_were_late_together_lengthen_the_allowance_once():
    def allowance_after(episodes):
        lateness = Lateness()
        for episode in range(episodes):
            for _ in range(30):
                lateness.note(1, sent=100 + episode, time=100.5 + episode)
        return 0.04 * lateness.factor(100 + episodes)

    assert allowance_after(1) == pytest.approx(0.04) and 0.04 < allowance_after(2) < 0.06 < allowance_after(3) < 0.09


@pytest.mark.parametrize(("delay", "tokens"), [(0.06, 1500), (0.2, 5)], ids=["long replies", "a long delay"])
async def test_a_slower_way_to_the_scheduler_is_soon_allowed_for(delay, tokens):
    app = engine(cache_blocks=8192, sequences=256, context=4096)
    async with world(shares_policy(), main=app) as w:
        receive = app.shares._receive

        async def slowly(*arguments):
            await asyncio.sleep(delay)
            return await receive(*arguments)

        async def request(number):
            await asyncio.sleep(number / 2)
            return await w.send("prober", chat(max_tokens=tokens, stream=True))

        app.shares._receive = slowly
        replies = await asyncio.gather(*map(request, range(24)))
        assert all(reply.status == 200 for reply in replies) and 0 < w.state("prober").events["slips"] <= 6


def test_the_stores_delay_does_not_decide_which_allowance_a_request_gets():
    async def scenario(store_delay=None, at=None):
        async with world(shares_policy(), main=(app := engine())) as w:
            receive, take = app.shares._receive, w.runtime.leases.take

            async def late(*arguments):
                await asyncio.sleep(0.12)
                return await receive(*arguments)

            async def slowly(*arguments, **options):
                await asyncio.sleep(store_delay)
                return await take(*arguments, **options)

            app.shares._receive = late
            await sleep_until(1060)
            await w.send("prober", chat(max_tokens=1))
            await sleep_until(1061)
            second = asyncio.create_task(w.send("prober", chat(max_tokens=100, stream=True)))
            if not at:
                return (await second).writes[0][0]
            await sleep_until(1061.1)
            app.shares._receive, w.runtime.leases.take = receive, slowly
            await sleep_until(at)
            reply, _ = await asyncio.gather(w.send("mate", chat()), second)
            return round(reply.ended - reply.sent, 4)

    shown = run(scenario())
    before, just_before, after = (
        {run(scenario(delay, shown + offset)) for delay in (0.001, 0.005)} for offset in (-0.003, 0.047, 0.06)
    )
    assert len(before) == len(just_before) == len(after) == 1 and min(after) > max(before) + 0.01


async def test_one_tenants_slow_grammars_lengthen_only_its_own_allowance():
    schema = {"name": "slow", "schema": {"type": "object", "description": "x" * 100}}
    body = chat(max_tokens=1, response_format={"type": "json_schema", "json_schema": schema})
    async with world(shares_policy(), main=engine(compile=0.001)) as w:
        usual = await w.send("mate", chat())
        for _ in range(20):
            await w.send("prober", body)
        later = await w.send("mate", chat())
        assert 0 < w.state("prober").events["slips"] < 10
        assert later.ended - later.sent == pytest.approx(usual.ended - usual.sent, abs=0.01)
