"""Whose rows share a forward pass, what a reply's text then shows, and the check for invariance."""

import asyncio
import json
import random

import pytest

from partywall.calibrate.driver import driving
from partywall.calibrate.shares import ShareCalibration
from partywall.controls.shares.core.step_cost import Work, work_of
from partywall.controls.shares.core.table import POOL, Share, Table
from partywall.controls.shares.seal import Seal
from partywall.gateway.quota.terms import leakage_basis
from partywall.net.clock import now, sleep_until
from partywall.policy.speed import CONTEXT, prompt_tokens_a_second, token_ms
from partywall.report.check.assessment import assess
from partywall.wire.words import random_text
from tests.support.dispatching import COST, add, dispatcher_with, step
from tests.support.shares import FOLLOWING, SECRET, engine, follows_the_batch, link_of, shares_policy
from tests.support.virtual import MemoryTransport, run
from tests.support.world import EPOCH, chat, plan_of, world

START = 1100
CHECKED = FOLLOWING | {"probe_digest": "0" * 32}
LOGPROBS = {"requests": {"logprobs": True}, "timing": {"pad_to_quantum": "none"}}


def batches(mode, **options):
    return shares_policy(scheduling={"batches": mode}, **LOGPROBS, **options)


def at_one_size(size):
    """The rounding of an engine that is invariant, except beside a chunk of just so many tokens."""
    return lambda work: work.chunks == 1 < work.sequences and work.tokens - work.sequences + 1 == size


async def replies_of(w, observer, activity):
    """Greedy text and logprobs, while the victim is idle, decodes or reads prompts."""
    rng = random.Random(0)

    async def victim():
        while activity != "idle":
            words, tokens = (5, 200) if activity == "decoding" else (rng.randint(100, 900), 1)
            assert (await w.send("victim", chat(random_text(rng, words), max_tokens=tokens))).status == 200

    await sleep_until(START)
    busy, replies = asyncio.create_task(victim()), []
    for number in range(4):
        await sleep_until(START + 1 + 5 * number)
        body = {"prompt": f"Question {number}", "max_tokens": 40, "temperature": 0, "logprobs": 1}
        choice = json.loads((await w.send(observer, body, "/v1/completions")).body)["choices"][0]
        replies.append((choice["text"], choice["logprobs"]["token_logprobs"]))
    busy.cancel()
    return replies


def seen(mode, observer, activity):
    async def scenario():
        async with world(batches(mode), main=engine(rounding=follows_the_batch)) as w:
            return await replies_of(w, observer, activity)

    return run(scenario())


@pytest.mark.parametrize("observer", ["prober", "other"])
@pytest.mark.parametrize("activity", ["decoding", "reading"])
def test_text_and_logprobs_do_not_follow_a_share_unless_it_is_in_the_same_pass(observer, activity):
    for mode in ("auto", "apart"):
        assert seen(mode, observer, activity) == seen(mode, observer, "idle")
    pairs = zip(seen("together", observer, activity), seen("together", observer, "idle"), strict=True)
    assert all(busy[0] != idle[0] and busy[1] != idle[1] for busy, idle in pairs)


async def calibrated(app, mode="auto"):
    plan = plan_of(batches(mode, ticks=None)).backends[0]
    async with driving(plan, MemoryTransport(app), random.Random(0), dense=False) as driver:
        return await ShareCalibration(driver, MemoryTransport(app), Seal(SECRET), EPOCH).run(5, 0.005, None)


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ({"is_invariant": False}, "not in a batch-invariant mode"),
        ({"rounding": follows_the_batch}, "logprobs changed"),
        ({"rounding": at_one_size(10)}, "changed beside a chunk"),
        ({"rounding": at_one_size(377)}, "changed beside a chunk"),
        ({"rounding": lambda work: work.tokens > 1000}, "changed beside long prompts"),
        ({"rounding": lambda work: work.sequences > 40}, "changed beside other replies"),
    ],
)
async def test_an_engine_whose_numbers_vary_anywhere_fails_the_check(settings, finding):
    proposal = await calibrated(engine(**{"is_invariant": True} | settings))
    assert finding in proposal.numerics.finding and "probe_digest" not in proposal.keys
    assert not plan_of(batches("auto", ticks=proposal.keys)).backends[0].table.joined


async def test_an_invariant_engine_passes_and_its_shares_then_join_the_pools_pass():
    app = engine(is_invariant=True)
    proposal = await calibrated(app)
    assert proposal.forecast.is_joined and "probe_digest" not in (await calibrated(app, "apart")).keys
    async with world(batches("auto", ticks=proposal.keys, main={"check_every": "1m"}), main=app) as w:
        await asyncio.sleep(200)
        assert (await w.send("victim", chat())).status == 200 and app.shares.dispatcher.table.joined


@pytest.mark.parametrize("mode", ["auto", "together"])
@pytest.mark.parametrize("is_invariant", [True, False], ids=["other numbers", "no flag"])
async def test_an_engine_that_is_not_the_one_calibrated_never_serves_a_share_joined(mode, is_invariant):
    app, joined = engine(is_invariant=is_invariant), []
    async with world(batches(mode, ticks=CHECKED), main=app) as w:
        while (await w.send("victim", chat())).status != 200:
            await asyncio.sleep(0.01)
        joined.append(app.shares.dispatcher.table.joined)
        assert joined == [False] and not link_of(w).statuses[0].is_joined


async def test_a_mismatch_under_traffic_takes_the_passes_apart_for_good_and_ends_no_reply():
    is_broken = False
    settings = {"is_invariant": True, "rounding": lambda work: is_broken and work.sequences > 1}
    app = engine(**settings)
    document = batches("auto", ticks=(await calibrated(app)).keys, main={"check_every": "1m"})
    async with world(document, main=app) as w:
        is_broken, until = True, now() + 150
        await w.send("victim", chat())
        assert app.shares.dispatcher.table.joined
        while now() < until:
            assert (await w.send("victim", chat(max_tokens=1000))).status == 200
        assert not app.shares.dispatcher.table.joined and link_of(w).serves("victim")
        is_broken = False
        await asyncio.sleep(200)
        await w.send("victim", chat())
        assert not app.shares.dispatcher.table.joined


@pytest.mark.parametrize(
    ("mode", "ticks", "is_open"),
    [
        ("auto", FOLLOWING, False),
        ("auto", CHECKED, False),
        ("apart", CHECKED, False),
        ("together", CHECKED, False),
        ("together", FOLLOWING, True),
        ("together", None, True),
    ],
)
def test_check_calls_nothing_proved_where_passes_are_joined_unchecked(mode, ticks, is_open):
    plan = plan_of(shares_policy(scheduling={"batches": mode}, ticks=ticks))
    victim, *_ = assessments = assess(plan)
    assert victim.channels["numerics"][0] == ("open" if is_open else "closed")
    assert ("proved" in repr([(each.channels, each.terms) for each in assessments])) != is_open
    assert {leakage_basis(tenant) for tenant in plan.tenants.values()} == {"unbounded" if is_open else "proved"}


@pytest.mark.parametrize(("size", "is_slow"), [("5%", True), ("25%", False)])
def test_check_warns_of_a_share_that_is_too_slow_to_use(size, is_slow):
    victim, _, prober, _ = assess(plan_of(shares_policy({"victim": size, "other": size})))
    assert any("too slow" in each and "invariant" in each for each in victim.warnings) == is_slow
    assert not prober.warnings


def test_a_private_replica_divides_all_of_itself_by_weight():
    (backend,) = plan_of(shares_policy({"victim": "90%", "other": "30%"}, pool=())).backends
    assert backend.table.parts == pytest.approx({"victim": 0.75, "other": 0.25})
    assert backend.table.memory("victim") == pytest.approx(0.75 * 0.95)


async def test_a_private_replica_is_ready_within_two_minutes():
    began, document = now(), shares_policy(["victim", "other", "third"], pool=())
    async with world(document, main=engine(cache_blocks=28_000)) as w:
        assert (await w.send("victim", chat())).status == 200 and now() - began < 120


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "together"])
@pytest.mark.parametrize("streams", [0, 16])
@pytest.mark.parametrize("count", [3, 8])
def test_the_rates_that_check_prints_are_the_schedulers(joined, streams, count):
    table = Table(0, COST._replace(chunk_floor=15), {str(n): Share(0.05) for n in range(count)}, joined=joined)

    def seconds_for(requests, prompt, output):
        dispatcher = dispatcher_with(table=table)
        for number in range(streams):
            add(dispatcher, f"pool {number}", POOL, CONTEXT // 2, 10**4)
        for _ in range(5):
            step(dispatcher)
        began = dispatcher.clock.end
        for number in range(requests):
            add(dispatcher, str(number), "0", prompt, output, dispatcher.cutoff + 1)
        while len(dispatcher.entries) > streams:
            step(dispatcher)
        return (dispatcher.clock.end - began) / 1e6

    pool = work_of([(1, CONTEXT)] * streams) if streams else Work()
    replying = seconds_for(1, CONTEXT, 201) - seconds_for(1, CONTEXT, 1)
    assert 5 * replying == pytest.approx(token_ms(table, "0", pool), rel=0.15)
    assert 4 * CONTEXT / seconds_for(4, CONTEXT, 1) == pytest.approx(prompt_tokens_a_second(table, "0", pool), rel=0.3)
