"""Placement, balance, and replicas that come and go."""

import asyncio
import json
from collections import Counter

import msgspec
import pytest
from rich.console import Console

from partywall.gateway.process.discovery import in_dns
from partywall.gateway.process.metrics import render
from partywall.gateway.process.status import Status, status_of
from partywall.gateway.request.context import Context
from partywall.net.clock import now
from partywall.net.exchange import JSON
from partywall.net.response import ConnectError
from partywall.policy.resolve import PolicyProblems
from partywall.report.status import print_status
from partywall.sim.app import SimApp
from tests.support.shares import engine, shares_policy
from tests.support.virtual import run
from tests.support.world import backend, chat, plan_of, policy, world

NAMES = ["a", "b", "c"]
IMAGE = [{"type": "image_url", "image_url": {"url": "data:,x"}}]


def fleet(names=NAMES, **options):
    return policy(backends=[backend(name=name, url=f"http://{name}", **options) for name in names])


def mixed():
    document = shares_policy()
    document["backends"].append(backend(name="stock", url="http://stock"))
    return document


def counts(w):
    return {name: len(w.received(name)) for name in w.engines}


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
        document = shares_policy()
        document["backends"] += [document["backends"][0] | {"name": "more", "url": "http://more", "control": "more:1"}]
        async with world(document, main=engine(), more=engine()) as w:
            load = [asyncio.create_task(w.send("victim", chat(max_tokens=300))) for _ in range(victims)]
            await asyncio.sleep(0.1)
            await asyncio.gather(*(w.send("prober", chat("same", max_tokens=10 + n)) for n in range(12)), *load)
            return [body["max_tokens"] for body in w.received() if body["max_tokens"] < 300]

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


@pytest.mark.parametrize("lost", ["main", "stock"])
async def test_a_request_that_was_never_sent_goes_to_another_replica(lost):
    async with world(mixed(), main=engine()) as w:

        async def refuse(*_, **__):
            raise ConnectError("refused", refused=True)

        w.engines[lost].request = refuse
        replies = await asyncio.gather(*(w.send("prober", chat(str(n), stream=n % 2 == 0)) for n in range(16)))
        assert all(reply.status == 200 and b"error" not in reply.body for reply in replies)
        assert not w.runtime.context.ordinary_loads and not w.state("prober").in_flight


async def test_replicas_follow_their_name_and_one_that_leaves_finishes_its_reply():
    addresses = {"10.0.0.1"}

    async def look_up(host):
        if not addresses:
            raise OSError("no such name")
        return frozenset(addresses)

    document = fleet(["pool"], discover="dns")
    async with world(document, look_up=look_up) as w:
        running, began = asyncio.create_task(w.send("prober", chat(max_tokens=5000))), now()
        addresses.add("10.0.0.2")
        await asyncio.sleep(2.5)
        addresses.remove("10.0.0.1")
        await asyncio.sleep(2.5)
        assert list(w.runtime.backends.current) == ["pool@10.0.0.2"] and not running.done()
        assert (await running).status == 200 and now() > began + 5
        addresses.clear()
        await w.reload(document)
        await w.backend("pool@10.0.0.2").checked.wait()
        assert (await w.send("prober", chat())).status == 200 and counts(w)["pool@10.0.0.2"] == 1


def test_the_systems_resolver_gives_one_address_for_one_engine():
    assert asyncio.run(in_dns("localhost")) == {"127.0.0.1"}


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
        status = msgspec.json.decode(msgspec.json.encode(await status_of(w.runtime)), type=Status)
        print_status(console := Console(record=True, width=200), status, ["main", "stock", "new"])
        page = b"".join(await render(w.runtime)).decode()
    shown = console.export_text()
    assert all(
        text in shown for text in ("main: serving", "victim: 25% of the engine, 0 of 16", "lacks: new", "leakage")
    )
    assert 'partywall_tokens_total{kind="output",tenant="victim"} 7' in page
    assert 'partywall_first_token_seconds_count{tenant="victim"} 1' in page
