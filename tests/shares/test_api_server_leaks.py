"""What the API server's errors, time limits and pages could show of a share."""

import asyncio
import json

import pytest

from partywall.controls.shares import release
from partywall.controls.shares.levels import Levels
from partywall.controls.shares.seal import Seal
from partywall.gateway.engine import prober
from partywall.net.clock import now, sleep_until
from partywall.wire.routes import BY_PATH
from tests.support.fleet import peek
from tests.support.shares import FOLLOWING, SECRET, engine, shares_policy
from tests.support.virtual import run
from tests.support.world import CHAT, chat, world


async def test_a_stamp_that_an_error_quotes_says_nothing():
    inner, stamps = engine(), []

    async def quoting(exchange):
        if exchange.path == CHAT and (body := json.loads(await peek(exchange))).get("top_p") == 2:
            stamps.append(body["vllm_xargs"]["partywall"])
            return exchange.outlet.respond(
                400, {}, json.dumps({"error": {"message": str(body["vllm_xargs"])}}).encode()
            )
        return await inner(exchange)

    async with world(shares_policy(), main=quoting) as w:
        said = []
        for busy in (0, 12):
            others = asyncio.gather(*(w.send("victim", chat()) for _ in range(busy)))
            await asyncio.sleep(0.03)
            said.append((await w.send("prober", chat(top_p=2))).json["error"]["message"])
            await others
    assert said[0] == said[1] and len(stamps[0]) == len(stamps[1])
    assert [Seal(SECRET).read_stamp(each).slot for each in stamps] == [0, 12]


@pytest.mark.parametrize(("limit", "is_charged"), [(1.0, True), (60.0, False)], ids=["default", "leaky twin"])
async def test_a_refusal_that_a_time_limit_may_have_decided_is_charged(limit, is_charged, monkeypatch):
    monkeypatch.setattr(release, "SHORTEST_ENGINE_LIMIT_SECONDS", limit)
    inner = engine()

    async def timing_out(exchange):
        if exchange.path == CHAT and b"slow" in await peek(exchange):
            await asyncio.sleep(5)
            return exchange.outlet.respond(400, {}, b'{"error":{"message":"Regex compilation timed out"}}')
        return await inner(exchange)

    async with world(shares_policy(ticks=FOLLOWING | {"grammar_allowance": "6s"}), main=timing_out) as w:
        await w.send("prober", chat())
        before = w.account("prober", "leakage").remaining
        assert (await w.send("prober", chat(structured_outputs={"regex": "slow"}))).status == 400
        assert (before - w.account("prober", "leakage").remaining > 1000) == is_charged


@pytest.mark.parametrize("is_on_the_clock", [True, False], ids=["default", "leaky twin"])
def test_a_slow_page_does_not_move_the_canaries(is_on_the_clock, monkeypatch):
    async def writes(delay):
        inner = engine(cache_blocks=2048)

        async def app(exchange):
            await asyncio.sleep(delay * (exchange.path in ("/metrics", "/v1/models") and now() > 100))
            await inner(exchange)

        async with world(shares_policy(main={"check_every": "2m"}), main=app) as w:
            await sleep_until(start := round(now()) + 118)
            reply = await w.send("prober", chat(max_tokens=1000, stream=True))
            return [round(time - start, 6) for time, _ in reply.writes]

    async def unless_in_a_check(deadline):
        if "_check_all" not in repr(asyncio.current_task()):
            await sleep_until(deadline)

    if not is_on_the_clock:
        monkeypatch.setattr(prober, "sleep_until", unless_in_a_check)
    assert (run(writes(0)) == run(writes(0.06))) == is_on_the_clock


@pytest.mark.parametrize("is_rounded", [True, False], ids=["default", "leaky twin"])
def test_the_end_of_an_outage_has_few_outcomes_and_comes_soon(is_rounded, monkeypatch):
    async def back_after(seconds):
        inner, broken_until = engine(), 0.0

        async def app(exchange):
            if exchange.path in BY_PATH and now() < broken_until:
                return exchange.outlet.respond(503, {}, b"{}")
            return await inner(exchange)

        async with world(shares_policy(), main=app) as w:
            await sleep_until(start := round(now()) + 2)
            broken_until = start + seconds
            while (await w.send("prober", chat())).status != 200:
                await sleep_until(int(now()) + 1)
            return round(now() - start)

    if not is_rounded:
        monkeypatch.setattr(Levels, "round_the_outage_up", lambda self: None)
    ends = [run(back_after(seconds)) for seconds in (90, 93, 96, 99)]
    assert (len(set(ends)) <= 2) == is_rounded and max(ends) < 1.3 * 99
