"""Whatever other shares do, a share's transcript is the same, but for priced slips and what is lent to it."""

import asyncio
import random

import pytest

from partywall.audit.verdict import stopping
from partywall.controls.core.prices import millibits
from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.prices import LATE_REQUEST_BITS
from partywall.controls.shares.core.step_cost import total
from partywall.controls.shares.playout import Playout
from partywall.net.clock import now, sleep_until
from partywall.sim.batcher import Batcher
from partywall.wire.routes import DIALECTS
from partywall.wire.words import random_text
from tests.support.auditing import audit_app, verdicts
from tests.support.shares import FOLLOWING, TICKS, decisions, engine, follows_the_batch, shares_policy
from tests.support.virtual import run
from tests.support.world import EPOCH, chat, plan_of, policy, world

START = 1100
ROUTES = ["chat", "chat", "completions", "responses", "messages", "count_tokens"]
NO_LENDING = {"scheduling": {"lending": False}}


async def traffic(w, who, seed, count, seconds=3):
    """With repeats that hit the cache, prompts that evict or do not fit, replies that preempt, and hang-ups."""
    rng = random.Random(seed)
    texts = [random_text(rng, words) for words in (3, 40, 300, 300, 900, 900, 2500, 9000)]

    async def one(at, dialect, body, hang_up):
        await sleep_until(at)
        reply = await w.send(who, body, dialect.path, hang_up_after=hang_up)
        request_id = reply.headers.pop("x-request-id", "?").encode()
        writes = [(round(at, 5), len(data)) for at, data in reply.writes]
        # Ids are random, and a hang-up can cut one short.
        body = reply.body.replace(request_id, b"")[: -len(request_id) if hang_up else None]
        return reply.status, reply.headers, writes, body, round(reply.ended, 5)

    requests = []
    for _ in range(count):
        dialect = DIALECTS[rng.choice(ROUTES)]
        body = dialect.simple_request(rng.choice(texts), rng.choice([3, 20, 200]))
        body = body | {"stream": rng.random() < 0.7} if dialect.limit_field else {"messages": body["messages"]}
        if dialect.name == "chat" and rng.random() < 0.3:
            body["response_format"] = {"type": "json_object"}
        hang_up = rng.uniform(0.01, 1) if rng.random() < 0.25 else None
        requests.append(one(START + rng.uniform(0, seconds), dialect, body, hang_up))
    return await asyncio.gather(*requests)


def transcript(observer, others, seed, document=None, during=None, **engine_settings):
    """What the observer saw, its slips and balance, and what all tenants saw."""

    async def scenario():
        app = engine(seed=len(others), **{"rounding": follows_the_batch} | engine_settings)
        async with world(document or shares_policy(), main=app) as w:
            assert now() < START
            noise = [asyncio.create_task(traffic(w, name, f"{seed} {name}", 60)) for name in others]
            noise += [asyncio.create_task(during(w))] if during else []
            seen = await traffic(w, observer, seed, 25)
            await asyncio.gather(*noise)
            await asyncio.sleep(60)
            assert not w.engines["main"].app.shares.dispatcher.entries
            return seen, w.state(observer).events["slips"], w.account(observer, "leakage").remaining, decisions(w)

    return run(scenario())


@pytest.mark.parametrize(("seed", "ticks"), [(0, FOLLOWING), (1, FOLLOWING), (2, TICKS)], ids=["0", "1", "fixed"])
@pytest.mark.parametrize(
    ("observer", "others", "rules"),
    [
        ("prober", ["victim", "other"], {}),
        ("other", ["victim"], {}),
        ("other", ["victim", "prober", "mate"], NO_LENDING),
        ("other", ["victim", "prober"], NO_LENDING | {"timing": {"pad_to_quantum": "none"}}),
    ],
)
def test_a_transcript_does_not_depend_on_other_shares(observer, others, rules, seed, ticks):
    document = shares_policy(ticks=TICKS if rules else ticks, **rules)
    alone = transcript(observer, [], seed, document)
    assert (alone[1], alone[3]) == (0, {}) and sum(status == 200 for status, *_ in alone[0]) > 8
    assert transcript(observer, others, seed, document) == alone


@pytest.mark.parametrize("ticks", [FOLLOWING, TICKS], ids=["following", "fixed"])
@pytest.mark.parametrize(("observer", "others"), [("prober", ["victim", "other"]), ("other", ["victim"])])
def test_in_joined_passes_it_does_not_either_but_only_if_the_engine_is_invariant(observer, others, ticks):
    document = shares_policy(ticks=ticks, scheduling={"batches": "together"})
    alone = transcript(observer, [], 0, document, rounding=None)
    assert (alone[1], alone[3]) == (0, {}) and transcript(observer, others, 0, document, rounding=None) == alone
    assert transcript(observer, others, 0, document)[0] != transcript(observer, [], 0, document)[0]


def test_lending_shows_the_pools_load_and_not_a_sensitive_tenants():
    beside_the_pool = transcript("other", ["prober"], 0)
    assert beside_the_pool != transcript("other", [], 0)
    assert beside_the_pool == transcript("other", ["prober", "victim"], 0)


def test_shares_that_come_go_and_change_size_move_another_only_by_the_policy():
    async def reloads(w):
        """At fixed times, as signals come. How long a reload's canaries take follows the pool's load."""
        reloading = asyncio.Future()
        for at, sizes in enumerate([{"victim": "5%"}, {"victim": "40%", "new": "10%"}, {}, {"victim": "25%"}]):
            await sleep_until(START + 0.3 + at)
            reloading.cancel()
            reloading = asyncio.create_task(w.reload(shares_policy(sizes | {"other": "25%"}, **NO_LENDING)))
        await reloading

    document = shares_policy(**NO_LENDING)
    alone = transcript("other", [], 1, document, reloads)
    assert transcript("other", ["victim", "prober"], 1, document, reloads) == alone


def test_a_shorter_hold_starts_at_the_same_time_whatever_the_shares_hold():
    async def reload(w):
        await sleep_until(START + 0.5)
        await w.reload(shares_policy(ticks=FOLLOWING | {"relay": "25ms"}))

    document = shares_policy(ticks=FOLLOWING | {"hold": "900ms", "relay": "25ms"})
    assert transcript("prober", ["victim"], 2, document, reload) == transcript("prober", [], 2, document, reload)


def test_the_pool_shrinks_at_the_same_tick_whatever_the_shares_hold():
    async def reload(w):
        await sleep_until(START + 1)
        await w.reload(shares_policy({"victim": "10%", "other": "60%"}))

    assert transcript("prober", ["victim", "other"], 2, None, reload) == transcript("prober", [], 2, None, reload)


def lend_what_any_share_leaves(monkeypatch):
    spend_on = Dispatcher._spend_on

    def generous(self, name, income, pool, table):
        self._credits[name]._balance += sum(not self.admitted[share] for share in table.shares)
        return spend_on(self, name, income, pool, table)

    monkeypatch.setattr(Dispatcher, "_spend_on", generous)


def one_queue_for_all(monkeypatch):
    add = Dispatcher._join
    monkeypatch.setattr(Dispatcher, "_join", lambda self, entry, share: add(self, entry, ""))


def release_on_arrival(monkeypatch):
    monkeypatch.setattr(Playout, "arrive", lambda self, reply, mark, parts: reply.hand_over(parts) or True)


def the_clock_follows_every_share(monkeypatch):
    spend = Dispatcher._spend

    def following_all(self, table):
        works = spend(self, table)
        self.clock.end = self.clock.began + table.length(total(works.values()))
        return works

    monkeypatch.setattr(Dispatcher, "_spend", following_all)


@pytest.mark.parametrize(
    "twin", [lend_what_any_share_leaves, one_queue_for_all, release_on_arrival, the_clock_follows_every_share]
)
def test_leaky_twins_are_told_apart(twin, monkeypatch):
    twin(monkeypatch)
    document = shares_policy(ticks=TICKS if twin is lend_what_any_share_leaves else FOLLOWING)
    if twin is one_queue_for_all:
        monkeypatch.setattr(Batcher, "look_up", lambda self, request: 0)  # Or the canaries would refuse it.
        document = shares_policy(main={"prefix_cache": False})
    assert transcript("prober", ["victim", "other"], 0, document)[0] != transcript("prober", [], 0, document)[0]


async def flood(w):
    await sleep_until(START)
    await asyncio.gather(*(w.send("victim", chat(random_text(random.Random(seed), 1500))) for seed in range(20)))


def test_an_engine_slower_than_calibrated_changes_a_transcript_only_by_stalls_that_are_charged():
    document = shares_policy({"victim": "70%"}, ticks=TICKS, scheduling={"ordering_leak_mitigation": False})
    alone, _, _, none = transcript("prober", [], 0, document, prefill=0.00015)
    beside, slips, _, stalls = transcript("prober", [], 0, document, flood, prefill=0.00015)
    assert not none and not slips
    # The hold begins to grow after the stalls that are free, and soon covers the engine's lag.
    assert beside != alone and 0 < stalls["stall"] < plan_of(document).backends[0].table.backoff.free + 4


def stalls_at(*moments):
    """The first step that ends by the clock after each moment is made to finish that much later."""

    async def force(w):
        shares, waiting = w.engines["main"].app.shares, list(moments)
        step = shares.dispatcher.step

        def stalling(time):
            made = step(time)
            if waiting and made.end >= (EPOCH + START + waiting[0][0]) * 1e6 and shares.dispatcher.admitted[""]:
                shares.paused_until = (made.end + made.lead) / 1e6 - EPOCH + waiting.pop(0)[1]
            return made

        shares.dispatcher.step = stalling

    return force


@pytest.mark.parametrize("ticks", [FOLLOWING, TICKS], ids=["following", "fixed"])
@pytest.mark.parametrize(("observer", "company"), [("prober", []), ("other", ["prober"])])
def test_with_the_same_stalls_a_transcript_is_the_same(observer, company, ticks):
    document, stalls = shares_policy(ticks=ticks), stalls_at((0.5, 0.07), (1.2, 0.9), (2.9, 0.04))
    alone = transcript(observer, company, 0, document, stalls)
    assert alone[3] == {"stall": 3} and alone[1] == 0 and alone != transcript(observer, company, 0, document)
    assert transcript(observer, [*company, "victim"], 0, document, stalls) == alone


async def test_a_late_request_joins_at_an_attempt_and_is_charged():
    ticks = TICKS | {"allowance": "0ms", "grammar_allowance": "0ms"}
    async with world(shares_policy(ticks=ticks), main=engine(compile=0.001)) as w:
        ends = set()
        for size in range(150, 220, 10):
            await sleep_until(int(now()) + 2)
            schema = {"type": "json_schema", "json_schema": {"name": "x" * (size - 60)}}
            reply = await w.send("prober", chat(response_format=schema, max_tokens=1))
            ends.add((reply.ended - reply.sent) // 0.04)
        # Compiling took from 150 to 210 ms, and the attempts near that are 7 and 15 ticks after the stamp.
        assert len(ends) <= 4 and max(ends) - min(ends) >= 3
        assert w.state("prober").events["slips"] == 7
        assert w.account("prober", "leakage").remaining == 10_000_000 - 7 * millibits(LATE_REQUEST_BITS)


@pytest.mark.parametrize("channel", ["arrival", "batching"])
async def test_the_audit_finds_the_leak_without_shares_and_none_with_them(channel):
    options = {"prompt_tokens": 3000, "max_replicas": 1}
    async with world(policy(), main=engine()) as w:
        assert verdicts(await audit_app(w.app, channel, **options)) == {channel: "leak"}
    async with world(shares_policy(), main=engine(cache_blocks=1024)) as w:
        assert verdicts(await audit_app(w.app, channel, **options)) == {channel: "none_detected"}


async def test_an_audit_that_overlaps_its_trials_with_padding_decides_to_stop_on_all_of_them(monkeypatch):
    """Otherwise the trials that were still open can lift the bound again, and turn a pass into `inconclusive`."""
    decided_at = []

    def enough(test, *arguments):
        reason = stopping.enough(test, *arguments)
        decided_at.extend([test.trials] if reason else [])
        return reason

    monkeypatch.setattr("partywall.audit.runner.enough", enough)
    async with world(shares_policy(), main=engine()) as w:
        (found,) = (await audit_app(w.app, "batching", max_replicas=1, resolution=0.5, surface=False)).channels
    assert found.verdict == "none_detected" and decided_at[0] < decided_at[-1] == found.trials


async def test_a_table_that_an_idle_engine_never_stepped_under_still_evicts():
    spent = []
    for is_stepped in (False, True):
        async with world(shares_policy(), main=engine()) as w:
            prompt = chat(random_text(random.Random(0), 1500))
            await w.send("victim", prompt)
            for size in ("5%", "25%"):
                await w.reload(shares_policy({"victim": size, "other": "25%"}))
                await asyncio.gather(asyncio.sleep(2), *[w.send("other", chat()) for _ in range(is_stepped)])
            spent.append(w.engines["main"].app.shares.dispatcher.spent["victim"])
            await w.send("victim", prompt)
            spent[-1] -= w.engines["main"].app.shares.dispatcher.spent["victim"]
    assert spent[0] == pytest.approx(spent[1]) and spent[0] < -50
