"""Placement, balance, and replicas that come and go."""

import asyncio
import json
import random
from collections import Counter
from itertools import accumulate
from statistics import median

import msgspec
import pytest
from rich.console import Console

from partywall.controls.padding.release import DITHER_SECONDS
from partywall.gateway.process.discovery import in_dns
from partywall.gateway.process.metrics import render
from partywall.gateway.process.status import Status, status_of
from partywall.gateway.request.context import Context
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import JSON
from partywall.net.response import ConnectError
from partywall.policy.resolve import PolicyProblems
from partywall.report.status import print_status
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.words import random_text
from tests.support.fleet import peek
from tests.support.scripted import Slots
from tests.support.shares import engine, shares_policy
from tests.support.virtual import run
from tests.support.world import backend, chat, plan_of, policy, tenant, world

NAMES = ["a", "b", "c"]
IMAGE = [{"type": "image_url", "image_url": {"url": "data:,x"}}]


def fleet(names=NAMES, **options):
    return policy(backends=[backend(name=name, url=f"http://{name}", **options) for name in names])


def mixed(**sections):
    document = shares_policy(**sections)
    document["backends"].append(backend(name="stock", url="http://stock"))
    return document


def two_with_shares(**sections):
    document = shares_policy(**sections)
    document["backends"] += [document["backends"][0] | {"name": "more", "url": "http://more", "control": "more:1"}]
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


def resolver(names):
    async def look_up(host):
        if not names[host]:
            raise OSError("no such name")
        return frozenset(names[host])

    return look_up


async def test_on_a_replica_that_has_left_a_sensitive_tenants_hang_up_ends_nobody_elses_reply():
    async def pools_reply(hang_up_after):
        names, engines = {"main": {"10.0.0.1"}}, {f"main@10.0.0.{n}": engine() for n in (1, 2)}
        async with world(shares_policy(main={"discover": "dns"}), look_up=resolver(names), **engines) as w:
            pool = asyncio.create_task(w.send("prober", chat(max_tokens=1000, stream=True)))
            await asyncio.sleep(0.1)
            names["main"] = {"10.0.0.2"}
            await w.send("victim", chat(max_tokens=1000, stream=True), hang_up_after=hang_up_after)
            return (await pool).text

    assert await pools_reply(4) == await pools_reply(None)


@pytest.mark.parametrize("who", ["prober", "victim"])
async def test_requests_that_wait_for_a_replica_that_leaves_go_to_another(who):
    names, engines = {"main": {"10.0.0.1"}}, {f"main@10.0.0.{n}": engine() for n in (1, 2)}
    document = shares_policy(main={"discover": "dns"}, scheduling={"lanes": 1})
    async with world(document, look_up=resolver(names), **engines) as w:
        replies = [asyncio.create_task(w.send(who, chat(max_tokens=tokens))) for tokens in (4000, 4, 4)]
        await asyncio.sleep(0.1)
        names["main"] = {"10.0.0.2"}
        assert [(await each).status for each in replies] == [200] * 3 and counts(w)["main@10.0.0.2"] == 2


async def test_a_request_that_moves_obeys_the_policy_in_force():
    rules, tenants = {"scheduling": {"lanes": 1}}, [tenant("blog"), tenant("mate")]
    async with world(fleet(["a", "b"]) | {"serving_isolation_policy": rules, "tenants": tenants}) as w:
        replies = [asyncio.create_task(w.send("blog", chat(max_tokens=tokens))) for tokens in (8000, 7)]
        await asyncio.sleep(0.1)
        own, other = sorted("ab", key=counts(w).get, reverse=True)
        backends = [backend(name=own), backend(name=other, tenants=["clinic"])]
        await w.reload(policy(rules, tenants=[*tenants, tenant("clinic", sensitive=True)], backends=backends))

        async def refuse(*_, **__):
            raise ConnectError("refused", refused=True)

        w.engines[own].request = refuse
        assert (await replies[1]).status >= 500 and not w.received(other)


async def test_a_model_that_a_reload_takes_away_is_not_run_for_requests_that_wait():
    document = fleet(["main"], models={"base": "simulated", "adapter": "simulated"})
    document["serving_isolation_policy"] = {"scheduling": {"lanes": 1}}
    async with world(document) as w:
        replies = [asyncio.create_task(w.send("victim", chat(model="adapter", max_tokens=500))) for _ in range(2)]
        await asyncio.sleep(0.1)
        document["tenants"][0]["models"] = ["base"]
        await w.reload(document)
        assert [(await each).status for each in replies] == [200, 503]


async def test_an_address_that_passes_to_another_name_is_only_that_backends():
    names = {"stock": {"10.0.0.1"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", discover="dns", tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        for stock, expected in ((set(), ["stock", "own@10.0.0.1"]), ({"10.0.0.1"}, ["stock", "own"])):
            names |= {"stock": stock, "own": {"10.0.0.1"}}
            await asyncio.sleep(5)
            assert list(w.runtime.backends.current) == expected
        assert w.backend("own").config.url == "http://own.invalid"


async def test_a_replica_that_leaves_and_comes_back_keeps_its_leak():
    names = {"pool": {"10.0.0.1", "10.0.0.2"}}
    async with world(fleet(["pool"], discover="dns"), look_up=resolver(names)) as w:
        w.backend("pool@10.0.0.1").record("chat", "leak")
        for addresses in ({"10.0.0.2"}, {"10.0.0.1", "10.0.0.2"}):
            names["pool"] = addresses
            await asyncio.sleep(2.01)
        await w.backend("pool@10.0.0.1").checked.wait()
        assert "chat" not in w.backend("pool@10.0.0.1").open_routes


def failing_on_a_word(app):
    async def server(exchange):
        is_bad = exchange.method == "POST" and b"BOOM" in await peek(exchange)
        return exchange.outlet.respond(500, JSON, b"{}") if is_bad else await app(exchange)

    return server


@pytest.mark.parametrize("sensitive", [True, False], ids=["sealed", "leaky twin"])
async def test_a_sensitive_tenants_failure_moves_nobody_elses_conversation(sensitive):
    tenants = [tenant("victim", sensitive=sensitive, backends=["a"]), tenant("prober")]
    rules = {"scheduling": {"sensitive_tenants": "shared"}}
    document = fleet(["a", "b"]) | {"serving_isolation_policy": rules, "tenants": tenants}
    async with world(document, a=failing_on_a_word(SimApp())) as w:
        for number in range(20):
            await w.send("prober", chat(str(number)))
        text, before = w.received("a")[0]["messages"][0]["content"], counts(w)["b"]
        await w.send("victim", chat("BOOM"))
        await w.send("prober", chat(text))
        assert (counts(w)["b"] == before) == sensitive


async def test_an_engine_is_tried_in_the_slot_of_the_tenant_whose_request_failed():
    async with world(policy(backends=[backend(engine="llama.cpp")]), main=failing_on_a_word(Slots(2))) as w:
        before = len(w.engines["main"].sent)
        await w.send("victim", {"prompt": "BOOM", "max_tokens": 1}, "/v1/completions")
        await asyncio.sleep(2)
        slots = [json.loads(body)["id_slot"] for _, _, body in w.engines["main"].sent[before:] if body]
        assert len(slots) == 2 and len(set(slots)) == 1


async def test_a_sensitive_request_that_was_never_sent_goes_to_its_other_share():
    async with world(two_with_shares(), main=engine(), more=engine()) as w:

        async def refuse(*_, **__):
            raise ConnectError("refused", refused=True)

        w.engines["main"].request = refuse
        replies = await asyncio.gather(*(w.send("victim", chat(str(n))) for n in range(12)))
        assert {reply.status for reply in replies} == {200} and w.state("victim").events["slips"] < 12
        assert len(w.received("more")) == 12


def test_with_one_replica_of_four_holding_the_shares_ordinary_tenants_hardly_notice():
    async def median_reply(has_shares):
        document = shares_policy(dict.fromkeys(["victim", "other", "third"], "10%"), scheduling={"lanes": 256})
        document["backends"] += [backend(name=name) for name in NAMES]
        if not has_shares:
            document = policy({"scheduling": {"lanes": 256}}, backends=[backend(name=n) for n in ("main", *NAMES)])
        engines = {name: SimApp(SimSettings(max_batch=64)) for name in ("main", *NAMES)}
        async with world(document, **engines | {"main": engine()} if has_shares else engines) as w:
            rng, start = random.Random(0), now()

            async def reply_seconds(at, text, tokens):
                await sleep_until(start + at)
                reply = await w.send("prober", chat(text, max_tokens=tokens))
                return reply.ended - reply.sent

            # A request is 28 ms of work. Of a load of 50%, a tenth is the sensitive tenants'.
            rate = 4 * 0.5 / 0.028 * (0.9 if has_shares else 1)
            times = accumulate(rng.expovariate(rate) for _ in range(600))
            return median(
                await asyncio.gather(*(reply_seconds(at, random_text(rng, 190), rng.randint(30, 90)) for at in times))
            )

    assert 1 < run(median_reply(True)) / run(median_reply(False)) < 1.1


async def test_an_address_that_a_fixed_backend_leads_to_is_not_discovered_for_another():
    names = {"stock": {"10.0.0.1", "10.0.0.2"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        assert list(w.runtime.backends.current) == ["stock@10.0.0.1", "own"]


async def test_an_address_that_has_left_goes_even_if_the_new_ones_are_refused():
    names = {"stock": {"10.0.0.1"}, "own": {"10.0.0.2"}}
    backends = [backend(name=name, engine="sglang", discover="dns") for name in names]
    backends[1]["tenants"] = ["victim"]
    tenants = [tenant("victim", sensitive=True), tenant("prober"), tenant("mate")]
    async with world(policy(backends=backends, tenants=tenants), look_up=resolver(names)) as w:
        names |= {"stock": {"10.0.0.3"}, "own": {"10.0.0.1"}}
        await asyncio.sleep(2.5)
        assert list(w.runtime.backends.current) == ["stock", "own"]
        await asyncio.sleep(2)
        assert list(w.runtime.backends.current) == ["stock@10.0.0.3", "own@10.0.0.1"]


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


def test_a_request_that_moves_while_it_waits_shows_nothing_of_the_stores_delay():
    async def seconds(delay):
        names, engines = {"main": {"10.0.0.1"}}, {f"main@10.0.0.{n}": engine() for n in (1, 2)}
        document = shares_policy(main={"discover": "dns"}, scheduling={"lanes": 1})
        async with world(document, look_up=resolver(names), **engines) as w:
            take = w.runtime.leases.take

            async def slowly(*args, **options):
                lease = await take(*args, **options)
                await asyncio.sleep(delay)
                return lease

            w.runtime.leases.take = slowly
            await sleep_until(60)
            replies = [asyncio.create_task(w.send("prober", chat(max_tokens=tokens))) for tokens in (4000, 4)]
            await asyncio.sleep(0.1)
            names["main"] = {"10.0.0.2"}
            moved = await replies[1]
            assert moved.status == 200 and w.received("main@10.0.0.2") and not w.state("prober").events["slips"]
            return round(moved.ended - moved.sent, 4)

    assert run(seconds(0.001)) == run(seconds(0.009))


def test_a_request_that_moves_after_a_failed_connection_shows_only_a_rung_of_the_delay():
    async def seconds(delay):
        async with world(mixed(), main=engine()) as w:

            async def refuse(*_, **__):
                await asyncio.sleep(delay)
                raise ConnectError("refused")

            await sleep_until(60.1)
            w.engines["main"].request = refuse
            replies = await asyncio.gather(*(w.send("prober", chat(str(n))) for n in range(8)))
            assert w.state("prober").events["slips"] and {reply.status for reply in replies} == {200}
            return round(max(reply.ended - reply.sent for reply in replies), 4)

    assert run(seconds(0.051)) == run(seconds(0.059))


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


async def test_a_new_gateway_is_ready_once_each_tenant_has_a_checked_backend_or_after_a_while(monkeypatch):
    monkeypatch.setattr("partywall.gateway.process.runtime._RELOAD_CHECK_SECONDS", 20)

    document = fleet(["a", "b"])
    document["tenants"][0]["backends"] = ["b"]
    async with world(document, b=never_checked, wait=False) as w:
        await w.backend("a").checked.wait()
        assert w.runtime.unready == "the backends are being checked"
        await asyncio.sleep(20)
        assert not w.runtime.unready and not w.backend("b").checked.is_set()


@pytest.mark.parametrize("own", [{}, {"discover": "dns"}], ids=["fixed", "discovered"])
async def test_a_failed_look_up_does_not_give_a_dedicated_engine_to_others(own):
    names = {"stock": {"10.0.0.1", "10.0.0.2"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", tenants=["victim"], **own)]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        names["own"] = set()
        await asyncio.sleep(5)
        assert list(w.runtime.backends.current) == ["stock@10.0.0.1", "own"]


async def test_a_fixed_backend_that_cannot_be_looked_up_keeps_an_address_that_another_name_gains():
    names = {"stock": {"10.0.0.1"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        names |= {"stock": {"10.0.0.1", "10.0.0.2"}, "own": set()}
        await asyncio.sleep(5)
        assert list(w.runtime.backends.current) == ["stock@10.0.0.1", "own"]


def refuse_tenants(w, after, name="main"):
    """The gateway's own requests still pass, so the engine is not taken to be down."""
    request = w.engines[name].request

    async def refuse(method, path, headers, data=b"", **options):
        if b"hello" not in data:
            return await request(method, path, headers, data, **options)
        await asyncio.sleep(after)
        raise ConnectError("no port is free", local=True)

    w.engines[name].request = refuse


def test_a_move_that_is_refused_shows_only_a_rung_of_the_delay():
    async def refusals(delay):
        async with world(mixed(metering={"per_tenant_query_quota": {"requests": 8}}), main=engine()) as w:
            refuse_tenants(w, delay)
            await sleep_until(1060.1)
            replies = await asyncio.gather(*(w.send("prober", chat(f"hello {n}")) for n in range(8)))
            return [round(reply.ended - reply.sent, 4) for reply in replies if reply.status == 429]

    assert run(refusals(0.051)) == run(refusals(0.059)) != []


async def test_moves_that_cannot_be_paid_for_end_together():
    document = mixed(metering={"leakage_budget_bits": 1000}, scheduling={"lanes": 256})
    async with world(document, main=engine()) as w:
        refuse_tenants(w, 0.3)
        replies = await asyncio.gather(*(w.send("prober", chat(f"hello {n}")) for n in range(160)))
        cut = [reply for reply in replies if reply.status == 503]
        assert {reply.json["error"]["code"] for reply in cut} == {"leakage_budget_exceeded"}
        assert len(cut) == w.state("prober").events["slips"] > 20 and len({round(each.ended, 3) for each in cut}) == 1


async def never_checked(exchange):
    await asyncio.sleep(200 * (exchange.method == "POST"))
    return await SimApp()(exchange)


async def test_a_dead_backend_does_not_make_a_new_gateway_ready():
    async def dead(exchange):
        exchange.outlet.respond(503, JSON, b"{}")

    document = fleet()
    document["tenants"][0]["backends"] = ["b", "c"]
    async with world(document, b=never_checked, c=dead, wait=False) as w:
        await w.backend("a").checked.wait(), await w.backend("c").checked.wait()
        assert w.runtime.unready == "the backends are being checked"


async def test_a_new_gateway_stays_ready_when_one_tenants_replica_is_replaced():
    names, document = {"a": {"10.0.0.1"}, "b": {"10.0.0.2"}}, fleet(["a", "b"], discover="dns")
    document["tenants"][0]["backends"] = ["b"]
    async with world(document, look_up=resolver(names), **{"b@10.0.0.3": never_checked}) as w:
        assert not w.runtime.unready
        names["b"] = {"10.0.0.3"}
        await asyncio.sleep(3)
        assert not w.runtime.unready and not w.backend("b@10.0.0.3").checked.is_set()


async def test_a_probe_before_any_replica_exists_does_not_end_the_start():
    async def dead(exchange):
        exchange.outlet.respond(503, JSON, b"{}")

    names, document = {"a": set(), "b": set()}, fleet(["a", "b"], discover="dns")
    document["tenants"][0]["backends"] = ["b"]
    async with world(document, look_up=resolver(names), a=dead, b=dead, **{"b@10.0.0.2": never_checked}) as w:
        assert w.runtime.unready
        names |= {"a": {"10.0.0.1"}, "b": {"10.0.0.2"}}
        await asyncio.sleep(3), await w.backend("a@10.0.0.1").checked.wait()
        assert w.runtime.unready == "the backends are being checked"


async def test_a_renamed_host_does_not_gain_the_address_of_a_name_that_cannot_be_looked_up():
    names = {"stock": {"10.0.0.1", "10.0.0.2"}, "alias": {"10.0.0.1", "10.0.0.2"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", discover="dns", tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        names["own"], backends[0]["url"] = set(), "http://alias"
        await w.reload(policy(backends=backends))
        assert list(w.runtime.backends.current) == ["stock@10.0.0.1", "own"]


async def routed_to(w, who, name="main"):
    """A text that goes to that backend."""
    for text in (f"hello {number}" for number in range(99)):
        before = len(w.received(name))
        await w.send(who, chat(text))
        if len(w.received(name)) > before:
            return text
    raise AssertionError(f"nothing goes to {name}")


def test_a_padded_stream_that_moves_shows_only_a_rung_of_the_delay():
    async def writes(delay):
        async with world(two_with_shares(), main=engine(), more=engine()) as w:
            text = await routed_to(w, "victim")
            refuse_tenants(w, delay)
            await sleep_until(1060.1)
            reply = await w.send("victim", chat(text, stream=True))
            assert {event["id"] for event in reply.events} == {reply.headers["x-request-id"]}
            return [at for at, _ in reply.writes]

    # Looking for another backend draws a seed, which shifts this world's seeded dithers.
    assert run(writes(1.2)) == pytest.approx(run(writes(1.4)), abs=DITHER_SECONDS) != run(writes(1.6))


def test_until_its_rung_a_request_that_moves_keeps_its_lane_and_its_load():
    async def seen(delay):
        async with world(mixed(scheduling={"lanes": 1}), main=engine()) as w:
            text = await routed_to(w, "prober")
            refuse_tenants(w, delay)
            await sleep_until(1060.1)
            moving = asyncio.create_task(w.send("prober", chat(text, stream=True), hang_up_after=1.3))
            await asyncio.sleep(0.01)
            behind = asyncio.create_task(w.send("prober", chat(IMAGE)))
            await asyncio.sleep(1.35)
            loads = dict(w.runtime.context.ordinary_loads), w.backend().controls[-1].streams_seen_by("", now())
            await moving
            return loads, round((await behind).ended, 4), w.state("prober").events["slips"]

    assert run(seen(1.2)) == run(seen(1.4))


async def test_a_move_that_is_refused_makes_the_next_request_of_its_lane_no_slip():
    document = two_with_shares(scheduling={"lanes": 1}, metering={"per_tenant_query_quota": {"requests": 20}})
    async with world(document, main=engine(), more=engine()) as w:
        failing, other = await routed_to(w, "victim"), await routed_to(w, "victim", "more")
        while w.account("victim", "requests").remaining > 2:
            await w.send("victim", chat(other))
        refuse_tenants(w, 1.2)
        replies = await asyncio.gather(w.send("victim", chat(failing)), w.send("victim", chat(other)))
        assert [reply.status for reply in replies] == [429, 200] and w.state("victim").events["slips"] == 1


@pytest.mark.parametrize("leaving", [1, 2, 3])
async def test_a_request_that_moves_outlives_any_one_replica(leaving):
    names = {"main": {f"10.0.0.{n}" for n in (1, 2, 3)}}
    engines = {f"main@{address}": engine() for address in names["main"]}
    async with world(shares_policy(main={"discover": "dns"}), look_up=resolver(names), **engines) as w:
        text = await routed_to(w, "victim", "main@10.0.0.1")
        refuse_tenants(w, 12, "main@10.0.0.1")
        moving = asyncio.create_task(w.send("victim", chat(text)))
        await asyncio.sleep(12.1)
        names["main"].remove(f"10.0.0.{leaving}")
        assert (await moving).status == 200 and w.state("victim").events["slips"] == 1
