"""Placement, and the balance of load over replicas."""

import asyncio
import json
import random
from collections import Counter
from itertools import accumulate
from statistics import median

import msgspec
import pytest
from rich.console import Console

from partywall.gateway.process.admin import GatewayStatus, status_of
from partywall.gateway.process.metrics import render
from partywall.gateway.request.context import Context
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import JSON
from partywall.net.response import ConnectError
from partywall.policy.resolve import PolicyProblems
from partywall.report.status import print_status
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.words import random_text
from tests.support.backends import IMAGE, NAMES, counts, fleet, mixed, two_with_shares
from tests.support.fleet import peek
from tests.support.scripted import Slots
from tests.support.shares import engine, shares_policy
from tests.support.virtual import run
from tests.support.world import backend, chat, plan_of, policy, tenant, world


async def test_conversations_are_spread_and_each_keeps_its_replica():
    async with world(fleet()) as w:
        for turns in range(3):
            later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More."}] * turns
            for number in range(30):
                await w.send("prober", chat() | {"messages": [{"role": "user", "content": f"Topic {number}"}, *later]})
        places = Counter((name, body["messages"][0]["content"]) for name in NAMES for body in w.received(name))
        assert set(places.values()) == {3} and min(counts(w).values()) >= 15


async def test_one_conversation_spills_over_when_its_replica_has_more_than_its_part():
    async with world(fleet()) as w:
        await asyncio.gather(*(w.send("prober", chat(max_tokens=50)) for _ in range(60)))
        assert 20 <= max(counts(w).values()) <= 26 and not w.runtime.context.ordinary_loads


@pytest.mark.parametrize("is_twin", [False, True], ids=["sealed", "leaky twin"])
def test_a_sensitive_tenants_load_changes_nobody_elses_route(monkeypatch, is_twin):
    if is_twin:
        monkeypatch.setattr(Context, "loads_of", lambda self, tenant: self.ordinary_loads)

    async def routes(victims):
        async with world(two_with_shares(), main=engine(), more=engine()) as w:
            load = [asyncio.create_task(w.send("victim", chat(max_tokens=300))) for _ in range(victims)]
            await asyncio.sleep(0.1)
            await asyncio.gather(*(w.send("prober", chat("same", max_tokens=10 + n)) for n in range(12)), *load)
            return {body["max_tokens"] for body in w.received() if body["max_tokens"] < 300}

    assert (run(routes(0)) == run(routes(30))) != is_twin


async def test_a_share_is_only_where_it_can_be_used_and_an_image_goes_to_the_stock_replica():
    async with world(mixed(), main=engine()) as w:
        assert not w.backend("stock").plan.shares and w.backend("stock").plan.member_names == {"prober", "mate"}
        replies = [await w.send("prober", chat([*IMAGE, {"type": "text", "text": str(n)}])) for n in range(12)]
        assert {reply.status for reply in replies} == {200} and counts(w) == {"main": 0, "stock": 12}
        assert (await w.send("victim", chat(IMAGE))).status == 400


def test_a_tenant_names_its_backends():
    document = fleet()
    document["tenants"][0]["backends"] = ["b"]
    assert [each.name for each in plan_of(document).tenants[document["tenants"][0]["name"]].backends] == ["b"]
    document["tenants"][0]["backends"] = ["z"]
    with pytest.raises(PolicyProblems, match="no backend named z"):
        plan_of(document)


async def test_a_tenant_sees_and_calls_only_its_own_models():
    document = fleet(["main"], models={"base": "simulated", "adapter": "simulated"})
    next(each for each in document["tenants"] if each["name"] == "prober")["models"] = ["base"]
    async with world(document) as w:
        statuses = [(await w.send(who, chat(model="adapter"))).status for who in ("prober", "victim")]
        listed = await w.client.request("GET", "/v1/models", {"authorization": "Bearer prober-key"}, silence=1)
        assert statuses == [404, 200] and [each["id"] for each in json.loads(await listed.body())["data"]] == ["base"]


class Coreless(SimApp):
    has_failed = False

    async def __call__(self, exchange):
        if self.has_failed and exchange.method == "POST":
            return exchange.outlet.respond(500, JSON, b"{}")
        return await super().__call__(exchange)


async def test_an_engine_that_lists_its_models_but_completes_nothing_is_left_and_then_used_again():
    apps = {"a": Coreless(), "b": Coreless()}
    async with world(fleet(["a", "b"]), **apps) as w:

        async def statuses():
            return [(await w.send("prober", chat(str(number)))).status for number in range(40)]

        apps["a"].has_failed = True
        assert (await statuses()).count(200) == 39
        apps["b"].has_failed = True
        await statuses(), await asyncio.sleep(3)
        assert w.runtime.unready and set(await statuses()) == {503}
        apps["a"].has_failed = apps["b"].has_failed = False
        await asyncio.sleep(3)
        assert set(await statuses()) == {200}


async def test_lists_of_models_that_take_turns_do_not_keep_the_canaries_busy():
    app, lists = SimApp(), 0

    async def alternating(exchange):
        nonlocal lists
        if exchange.path != "/v1/models":
            return await app(exchange)
        lists += 1
        models = [{"id": "simulated"}, {"id": "adapter"}][: 1 + lists % 2]
        return exchange.outlet.respond(200, JSON, json.dumps({"data": models}).encode())

    async with world(policy(), main=alternating) as w:
        await asyncio.sleep(40)
        before = len(w.engines["main"].sent)
        await asyncio.sleep(120)
        assert len(w.engines["main"].sent) - before < 1500


async def test_the_operator_sees_replicas_shares_and_each_tenants_times():
    async with world(mixed(), main=engine()) as w:
        await w.send("victim", chat(max_tokens=7))
        status = msgspec.json.decode(msgspec.json.encode(status_of(w.runtime)), type=GatewayStatus)
        print_status(console := Console(record=True, width=200), status, ["main", "stock", "new"])
        page = b"".join(await render(w.runtime)).decode()
    shown = console.export_text()
    expected = "main: serving", "victim: 25% of the engine, 0 of at most 16", "(pool): ", "lacks: new", "leakage"
    assert all(text in shown for text in expected)
    assert 'partywall_tokens_total{kind="output",tenant="victim"} 7' in page
    assert 'partywall_first_token_seconds_count{tenant="victim"} 1' in page


async def test_status_divides_a_private_replica_among_its_shares_alone():
    async with world(shares_policy({"victim": "30%", "other": "10%"}, pool=()), main=engine()) as w:
        print_status(console := Console(record=True, width=200), status_of(w.runtime), ["main"])
    shown = console.export_text()
    assert "victim: 75% of the engine" in shown and "other: 25% of the engine" in shown and "(pool)" not in shown


async def test_a_model_that_a_reload_takes_away_is_not_run_for_requests_that_wait():
    document = fleet(["main"], models={"base": "simulated", "adapter": "simulated"})
    document["serving_isolation_policy"] = {"scheduling": {"lanes": 1}}
    async with world(document) as w:
        replies = [asyncio.create_task(w.send("victim", chat(model="adapter", max_tokens=500))) for _ in range(2)]
        await asyncio.sleep(0.1)
        document["tenants"][0]["models"] = ["base"]
        await w.reload(document)
        assert [(await each).status for each in replies] == [200, 503]


def failing_on_a_word(app):
    async def server(exchange):
        is_bad = exchange.method == "POST" and b"BOOM" in await peek(exchange)
        return exchange.outlet.respond(500, JSON, b"{}") if is_bad else await app(exchange)

    return server


@pytest.mark.parametrize("sealed", [True, False], ids=["sealed", "leaky twin"])
async def test_a_tenants_failure_moves_nobody_elses_conversation(sealed, monkeypatch):
    if not sealed:
        monkeypatch.setattr(
            "partywall.gateway.engine.engine.Engine.is_suspect_for", lambda self, _: bool(self.failed_for)
        )
    tenants = [tenant("victim", backends=["a"]), tenant("prober")]
    rules = {"scheduling": {"sensitive_tenants": "shared"}}
    document = fleet(["a", "b"]) | {"serving_isolation_policy": rules, "tenants": tenants}
    async with world(document, a=failing_on_a_word(SimApp())) as w:
        for number in range(20):
            await w.send("prober", chat(str(number)))
        text, before = w.received("a")[0]["messages"][0]["content"], counts(w)["b"]
        await w.send("victim", chat("BOOM"))
        await w.send("prober", chat(text))
        assert (counts(w)["b"] == before) == sealed


async def test_an_engine_is_tried_in_the_slot_of_the_tenant_whose_request_failed():
    async with world(policy(backends=[backend(engine="llama.cpp")]), main=failing_on_a_word(Slots(2))) as w:
        before = len(w.engines["main"].sent)
        await w.send("victim", {"prompt": "BOOM", "max_tokens": 1}, "/v1/completions")
        await asyncio.sleep(2)
        slots = [json.loads(body)["id_slot"] for _, _, body in w.engines["main"].sent[before:] if body]
        assert len(slots) == 2 and len(set(slots)) == 1


def test_a_private_replica_costs_ordinary_tenants_that_replica_and_nothing_more():
    async def median_reply(has_shares):
        document = shares_policy(dict.fromkeys(["victim", "other", "third"], "10%"), scheduling={"lanes": 256})
        document["backends"][0]["tenants"] = ["victim", "other", "third"]
        document["backends"] += [backend(name=name) for name in NAMES]
        if not has_shares:
            document = policy({"scheduling": {"lanes": 256}}, backends=[backend(name=n) for n in NAMES])
        engines = {name: SimApp(SimSettings(max_batch=64)) for name in ("main", *NAMES)}
        async with world(document, **engines | {"main": engine()} if has_shares else engines) as w:
            rng, start = random.Random(0), now()

            async def reply_seconds(at, text, tokens):
                await sleep_until(start + at)
                reply = await w.send("prober", chat(text, max_tokens=tokens))
                return reply.ended - reply.sent

            # A request is 28 ms of work. Of a load of 50%, a tenth is the sensitive tenants'.
            rate = 4 * 0.5 / 0.028 * 0.9
            times = accumulate(rng.expovariate(rate) for _ in range(600))
            return median(
                await asyncio.gather(*(reply_seconds(at, random_text(rng, 190), rng.randint(30, 90)) for at in times))
            )

    assert run(median_reply(True)) == pytest.approx(run(median_reply(False)), rel=0.1)


@pytest.mark.parametrize("sensitive", [True, False], ids=["sealed", "leaky twin"])
async def test_a_sensitive_tenants_connection_that_times_out_closes_the_backend_for_nobody(sensitive):
    tenants = [tenant("victim", sensitive=sensitive), tenant("prober")]
    async with world(policy({"scheduling": {"sensitive_tenants": "shared"}}, tenants=tenants)) as w:
        request = w.engines["main"].request

        async def time_out(*_, **__):
            w.engines["main"].request = request
            raise ConnectError("timed out")

        await asyncio.sleep(0.3)
        w.engines["main"].request = time_out
        failing = asyncio.create_task(w.send("victim", chat()))
        await asyncio.sleep(0.1)
        assert ((await w.send("prober", chat())).status == 200) == sensitive and (await failing).status == 502


async def test_a_lane_that_passes_from_a_stock_replica_to_one_with_shares_causes_no_slip():
    async with world(mixed(scheduling={"lanes": 1}), main=engine()) as w:
        await asyncio.gather(*(w.send("prober", chat(str(n), max_tokens=100)) for n in range(30)))
        assert min(counts(w).values()) > 3 and not w.state("prober").events["slips"]


async def test_a_sensitive_tenants_failure_does_not_prolong_the_suspicion_of_anothers():
    tenants = [tenant("victim", sensitive=True), tenant("prober")]
    document = policy({"scheduling": {"sensitive_tenants": "shared"}}, tenants=tenants)
    async with world(document, main=failing_on_a_word(SimApp())) as w:
        failing = asyncio.create_task(w.send("victim", chat("BOOM")))
        await asyncio.sleep(0.2)
        await w.send("prober", chat("BOOM"))
        await asyncio.sleep(0.2)
        assert not w.backend("main").is_suspect_for(plan_of(document).tenants["prober"])
        assert (await failing).status == 502
