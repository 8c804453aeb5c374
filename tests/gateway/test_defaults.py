"""What default settings close, each beside the setting that opens it again."""

import asyncio
import json
import os
import random
import socket
import zlib

import pytest

from partywall.calibrate.starter import write_starter
from partywall.errors import UserError
from partywall.gateway.engine import canary
from partywall.gateway.offload import ChildProcesses
from partywall.gateway.process.discovery import in_dns
from partywall.gateway.request.memory import Claim
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.response import ConnectError
from partywall.policy.loading import load_policy
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.sim.replies import render
from partywall.wire.routes import BY_PATH
from partywall.wire.words import random_text
from tests.support.backends import IMAGE, resolver
from tests.support.fleet import Fleet, peek
from tests.support.processes import serving
from tests.support.scripted import Slots
from tests.support.virtual import MemoryTransport, run
from tests.support.world import backend, chat, plan_of, policy, tenant, world

SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"title": "t" * 5000}}}}
UNMASKED = {"scheduling": {"sensitive_tenants": "shared"}}
OWN_ENGINE = [backend(), backend("own", tenants=["victim"])]
MB = 1 << 20


def seconds(reply):
    assert reply.status == 200
    return round(reply.ended - reply.sent, 4)


@pytest.mark.parametrize("reuse_across_turns", [False, True], ids=["default", "leaky twin"])
def test_a_tenant_cannot_weigh_another_turns_prompts_by_what_it_has_lost(reuse_across_turns):
    async def probe(victims_words):
        rng, rules = random.Random(0), {"caching": {"reuse_across_turns": reuse_across_turns}}
        texts = [random_text(rng, 1920) for _ in range(4)]
        async with world(policy(rules, sensitive=True), main=SimApp(SimSettings(cache_blocks=484, jitter=0))) as w:
            for text in texts:
                await w.send("prober", chat(text, max_tokens=1))
            await w.send("victim", chat(random_text(rng, victims_words), max_tokens=1))
            await w.send("prober", chat(max_tokens=1))
            return [seconds(await w.send("prober", chat(texts[0], max_tokens=1))) for _ in range(2)]

    small, large = run(probe(8)), run(probe(1500))
    assert (small != large) == reuse_across_turns
    assert large[1] < large[0] / 2


@pytest.mark.parametrize(("slots", "keeps_its_cache"), [(2, True), (1, False)])
async def test_slots_that_no_other_turn_uses_keep_their_cache(slots, keeps_its_cache):
    engine, body = Slots(slots), {"prompt": "the same", "max_tokens": 1, "seed": 1}
    async with world(policy(sensitive=True, backends=[backend(engine="llama.cpp")]), main=engine) as w:
        for _ in range(2):
            assert (await w.send("prober", body, "/v1/completions")).status == 200
            await asyncio.sleep(20)
    assert ((1, 1) in engine.reuses) == keeps_its_cache


@pytest.mark.parametrize("plugin", [True, False], ids=["plug-in", "leaky twin"])
def test_a_schema_is_compiled_anew_for_each_tenant(plugin):
    async def probe(was_sent):
        async with world(policy(), main=SimApp(SimSettings(plugin=plugin, jitter=0))) as w:
            await w.send("victim", chat(**SCHEMA if was_sent else {}))
            return seconds(await w.send("prober", chat(**SCHEMA)))

    assert (run(probe(True)) == run(probe(False))) == plugin


@pytest.mark.parametrize(
    ("plugin", "declared", "status"), [(True, False, 200), (False, False, 400), (False, True, 503)]
)
async def test_a_sensitive_tenant_may_send_a_schema_once_the_engine_salts_it(plugin, declared, status):
    document = policy(UNMASKED, sensitive=True, backends=[backend(plugin=declared)])
    async with world(document, main=SimApp(SimSettings(plugin=plugin))) as w:
        assert (await w.send("victim", chat(**SCHEMA))).status == status


@pytest.mark.parametrize("size", [1, MB], ids=["light", "heavy"])
async def test_an_image_has_another_key_for_each_tenant(size):
    def picture(data, **more):
        return chat([{"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": data}, **more}])

    rules, data = UNMASKED | {"requests": {"remote_media": True}}, "data:," + "x" * size
    async with world(policy(rules, sensitive=True), main=SimApp(SimSettings(context=1 << 22))) as w:
        sent = [("victim", data), ("victim", data), ("victim", data + "y"), ("prober", data)]
        for who, url in [*sent, *[("prober", "https://example.com/a.png")] * 2]:
            assert (await w.send(who, picture(url, uuid="chosen"))).status == 200
        texts, images = zip(*(body["messages"][0]["content"] for body in w.received()), strict=True)
        names = [image["uuid"] for image in images]
        assert names[0] == names[1] and len({*names, "chosen"}) == 6 and "uuid" not in texts[0]
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "eA=="}}
        assert (await w.send("victim", chat([block]), "/v1/messages")).status == 400


async def test_an_engine_that_takes_no_key_for_an_image_gets_no_sensitive_tenants_image():
    async with world(policy(UNMASKED, sensitive=True, backends=[backend(engine="sglang")])) as w:
        assert [(await w.send(who, chat(IMAGE))).status for who in ("victim", "prober")] == [400, 200]


def test_init_takes_an_unknown_kind_of_drafts_as_shared(tmp_path):
    def init(name, sensitive=(), **options):
        starter = asyncio.run(write_starter([url], tmp_path / name, ["a", "b"], sensitive, False, False, **options))
        return load_policy(tmp_path / name).backends[0].config, " ".join(starter.advice)

    with serving(SimApp(SimSettings(speculation="shared_pool"))) as url:
        config, advice = init("plain")
        assert (config.speculation, config.plugin, "--speculation private" in advice) == ("shared_pool", True, True)
        with pytest.raises(UserError, match="no sensitive tenant can use"):
            init("refused", ["c"])
        assert init("declared", ["c"], speculation="private")[0].speculation == "private"
    with serving(SimApp(SimSettings(plugin=False))) as url:
        config, advice = init("stock")
        assert (config.speculation, config.plugin, "`plugin: true`" in advice) == ("none", False, True)


def process_id(data):
    return os.getpid(), data


def test_a_sensitive_tenant_has_a_child_process_of_its_own(monkeypatch, pytestconfig):
    async def scenario():
        children.keep_apart(["victim", "other"])
        return [
            (await children.run(who, process_id, b""))[0] for who in ("victim", "other", "prober", "mate", "victim")
        ]

    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    children = ChildProcesses()
    victim, other, prober, mate, again = asyncio.run(scenario())
    children.close()
    assert (victim, prober) == (again, mate) and len({victim, other, prober}) == 3


@pytest.mark.parametrize("sensitive", [True, False], ids=["default", "leaky twin"])
async def test_no_request_waits_for_a_sensitive_tenants_bytes(sensitive):
    tenants = [tenant("victim", sensitive=sensitive), *(tenant(f"t{number}") for number in range(29))]
    async with world(policy(tenants=tenants, backends=OWN_ENGINE)) as w:
        for who, size in (("t0", 64), ("t1", 56), ("victim", 20)):
            await Claim(w.state(who).request_bytes).wait_for(size * MB)
        assert w.state("t2").request_bytes.fits(12 * MB) == sensitive


async def test_a_preflight_counts_against_nobody():
    async with world(policy(cors={"origins": ["*"]})) as w:
        headers = {"origin": "https://a.example", "access-control-request-method": "POST"}
        for _ in range(200):
            (await w.client.request("OPTIONS", "/v1/models", headers, silence=60)).close()
        reply = await w.send(None, None, "/v1/models")
        assert (reply.status, reply.ended) == (401, reply.sent)


class CacheAware(Fleet):
    """It sends a prompt where most of that prompt has been, and any other to the replica that has had least."""

    def __init__(self, **sim):
        super().__init__(2, None, **sim)
        self._seen = [[""], [""]]

    async def _choose(self, exchange):
        prompt = render(BY_PATH[exchange.path].name, json.loads(await peek(exchange)))
        known = [any(text.startswith(prompt[: len(prompt) // 2]) for text in seen) for seen in self._seen]
        index = known.index(True) if any(known) else zlib.crc32(prompt.encode()) % 2
        self._seen[index].append(prompt)
        return index


@pytest.mark.parametrize(
    ("settings", "counts", "status"),
    [
        ({"replicas": 2}, True, 503),
        ({"replicas": 2}, False, 503),
        ({"canary_kb": 8}, True, 503),
        ({"replicas": 2, "router_follows": "prompts"}, True, 200),
    ],
)
async def test_a_router_that_follows_prompts_gets_no_traffic(settings, counts, status, caplog, monkeypatch):
    monkeypatch.setattr(canary, "rng", random.Random(0))
    async with world(policy(backends=[backend(**settings)]), main=CacheAware(report_cache=counts)) as w:
        assert (await w.send("prober", chat())).status == status
    assert ("keeps each prompt on one replica" in str([vars(each) for each in caplog.records])) == (status == 503)


async def test_a_router_that_lists_its_workers_need_not_be_declared_and_is_checked_again_when_it_has_a_second():
    router, workers = Fleet(2, "by prefix"), [{}]

    async def listing(exchange):
        if exchange.path == "/workers":
            return exchange.outlet.respond(200, {}, json.dumps({"workers": workers}).encode())
        return await router(exchange)

    async with world(policy(backends=[backend(check_every="30s")]), main=listing) as w:
        assert (await w.send("prober", chat())).status == 200
        workers.append({})
        await asyncio.sleep(40)
        assert (await w.send("prober", chat())).status == 503


@pytest.mark.parametrize(
    ("is_sealed", "settings", "status"), [(False, {}, 503), (True, {}, 200), (False, {"first_tier_tokens": 0}, 200)]
)
async def test_a_route_waits_for_the_check_of_a_second_tier(is_sealed, settings, status):
    app = SimApp(SimSettings(tier="evicted", sealed=is_sealed))

    async def keyed_by_salt(exchange):
        if exchange.method == "POST":
            exchange.headers["authorization"] = json.loads(await peek(exchange)).get("cache_salt", "")
        await app(exchange)

    document = policy(backends=[backend(**settings)])
    document["serving_isolation_policy"] = {"scheduling": {"max_prompt_kb": 0.4}}
    async with world(document, main=keyed_by_salt) as w:
        assert (await w.send("prober", chat())).status == status


async def test_a_route_closes_once_its_checks_have_long_proved_nothing():
    is_hiding, app = False, SimApp()

    async def engine(exchange):
        if is_hiding and exchange.method == "POST" and b"Canary" in await peek(exchange):
            return exchange.outlet.respond(503, {}, b"{}")
        return await app(exchange)

    async with world(policy(backends=[backend(check_every="30s")]), main=engine) as w:
        statuses = []
        for is_hiding, wait in ((True, 70), (True, 40), (False, 40)):  # noqa: B007
            await asyncio.sleep(wait)
            statuses.append((await w.send("prober", chat())).status)
    assert statuses == [200, 503, 200]


async def test_a_new_model_that_proves_nothing_does_not_close_the_others():
    app, models = SimApp(), ["simulated"]

    async def engine(exchange):
        if exchange.path == "/v1/models":
            return exchange.outlet.respond(200, {}, json.dumps({"data": [{"id": name} for name in models]}).encode())
        if exchange.method == "POST" and b'"broken"' in await peek(exchange):
            return exchange.outlet.respond(500, {}, b"{}")
        return await app(exchange)

    async with world(policy(backends=[backend(check_every="30s")]), main=engine) as w:
        models.append("broken")
        await asyncio.sleep(200)
        assert [(await w.send("prober", chat(model=name))).status for name in models] == [200, 404]


@pytest.mark.parametrize("error", [socket.EAI_NONAME, socket.EAI_AGAIN])
def test_no_such_name_means_no_address_and_a_backend_with_none_is_never_looked_up(error, monkeypatch):
    def getaddrinfo(host, *_, **__):
        asked.append(host)
        raise socket.gaierror(error, "no")

    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    if error == socket.EAI_NONAME:
        assert asyncio.run(in_dns("gone")) == frozenset()
    else:
        with pytest.raises(socket.gaierror):
            asyncio.run(in_dns("gone"))
    with pytest.raises(ConnectError, match="no address"):
        asyncio.run(Client(Address.parse("http://main.invalid")).request("GET", "/", {}, silence=1))
    assert asked == ["gone"]


async def test_while_dns_is_silent_an_address_whose_engine_has_gone_gets_no_prompt():
    names = {"main": {"10.0.0.1"}}
    async with world(policy(backends=[backend(discover="dns")]), look_up=resolver(names)) as w:
        (engine,), names["main"], statuses = w.engines.values(), set(), []
        w.engines["main"] = MemoryTransport(SimApp())
        w.engines["main"].down = True  # What a backend with no address has.
        for engine.down in (False, True, False):
            await asyncio.sleep(20)
            statuses.append((await w.send("prober", chat())).status)
        names["main"] = {"10.0.0.1"}
        await asyncio.sleep(20)
        assert [*statuses, (await w.send("prober", chat())).status] == [200, 502, 502, 200]


async def test_a_long_plain_request_does_not_hold_up_a_later_stream():
    async with world(policy()) as w:
        long = asyncio.create_task(w.send("prober", chat(max_tokens=2000)))
        await asyncio.sleep(0.1)
        assert seconds(await w.send("prober", chat(stream=True))) < 0.1 < seconds(await long)


async def test_an_agent_on_its_own_engine_waits_for_no_deadline_and_still_gets_an_engines_status():
    async with world(policy(sensitive=True, backends=OWN_ENGINE)) as w:
        body = chat(random_text(random.Random(0), 6000), stream=True)
        cold, cached = [await w.send("victim", body) for _ in range(2)]
        assert cold.writes[0][0] - cold.sent < 0.4 and cached.writes[0][0] - cached.sent < 0.11
        assert {len(data) for _, data in cold.writes + cached.writes} == {512}
        assert (await w.send("victim", body | {"max_tokens": 8000})).status == 400


@pytest.mark.parametrize(("requests", "bits"), [(100, 10_000), (100_000, 10_000), (2_000_000, 200_000)])
def test_the_default_budget_covers_the_quota(requests, bits):
    plan = plan_of(policy({"metering": {"per_tenant_query_quota": {"requests": requests}}}))
    assert plan.tenants["prober"].rules.metering.budget == bits
