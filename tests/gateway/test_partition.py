import asyncio
import json
import random

import pytest

from partywall.controls.partition.core.salts import salt_of
from partywall.errors import UserError
from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.overrides import reason_not_to_pass
from partywall.wire.routes import DIALECTS
from tests.support.auditing import audit_app, verdicts
from tests.support.replicas import replicas
from tests.support.scripted import Slots
from tests.support.world import backend, chat, policy, tenant, world

COMPLETIONS = "/v1/completions"
SENSITIVE = {"x-partywall-sensitive": "true"}
STEERING = """cache_salt extra_key id_slot cache_prompt n_cache_reuse priority prompt_cache_key user rid request_id
session_id kv_transfer_params vllm_xargs lora_path chat_template previous_response_id n_predict uuid
Cache_Salt data_parallel_rank extra_body routed_dp_rank""".split()
LLAMA = [backend(engine="llama.cpp")]


async def salts(document, *requests):
    async with world(document) as w:
        for who, headers in requests:
            assert (await w.send(who, chat(), headers=headers)).status == 200
        return [request["cache_salt"] for request in w.received()]


async def test_the_audit_finds_every_route_closed_and_own_hits_kept():
    routes = ("chat", "responses", "messages", "embeddings", "chat:messages")
    async with world(policy()) as w:
        report = await audit_app(w.app, "cache", routes=routes, resolution=0.5)
    assert set(verdicts(report).values()) == {"none_detected"}
    assert report.open_routes == []


async def test_the_leaky_twin_a_shared_scope_is_caught():
    async with world(policy({"caching": {"kv_cache_scope": "shared"}})) as w:
        assert (await audit_app(w.app, "cache")).verdict == "leak"


async def test_nothing_that_a_client_writes_changes_its_partition():
    rng, served = random.Random(0), 0
    # The policy tries to pass what it may of them, too.
    passed = [name for name in STEERING if not reason_not_to_pass(name) and name not in ("user", "uuid")]
    rules = {"limits": {"unmetered_replies_per_second": 1000}, "requests": {"pass_fields": passed}}
    async with world(policy(rules)) as w:
        own, other = (salt_of(w.runtime.context.secret, ("tenant", name)) for name in ("prober", "victim"))
        for _ in range(600):
            dialect = DIALECTS[rng.choice(["chat", "completions", "responses", "messages", "embeddings"])]
            body = dialect.simple_request('", "cache_salt": "x', 2)
            places = [body, body, body, *body.get("messages", ())]
            for name in rng.sample(STEERING, rng.randint(1, 3)):
                rng.choice(places)[name] = rng.choice([other, "", None, 0, -1, True, [other], {"cache_salt": other}])
            text = json.dumps(body).replace("cache_salt", rng.choice(["cache_salt", "cache\\u005fsalt"]))
            headers = {"x-vllm-priority": "-9", "x-partywall-tenant": "victim", "x-request-id": other}
            headers["x-data-parallel-rank"] = "1"
            reply = await w.send("prober", text.encode(), dialect.path, headers)
            assert reply.status in (200, 400)
            served += reply.status == 200
            if reply.status == 200:
                _, sent_headers, sent = w.engines["main"].sent[-1]
                assert (sent_headers, other.encode() in sent) == ({}, False)
        assert served == len(w.received()) > 150
        assert all(request.get("vllm_xargs", {}).keys() <= {"partywall_seed"} for request in w.received())
        assert all(request.keys() & set(STEERING) - {"vllm_xargs"} == {"cache_salt"} for request in w.received())
        assert {request["cache_salt"] for request in w.received()} == {own}


def test_a_salt_depends_on_the_secret_and_on_where_names_split():
    found = {salt_of(b"1", ("ab", "c")), salt_of(b"1", ("a", "bc")), salt_of(b"2", ("ab", "c"))}
    assert [len(salt) for salt in found] == [64] * 3


async def test_share_groups_never_hold_a_sensitive_request():
    tenants = [tenant("a", share_group="g"), tenant("b", share_group="g"), tenant("c")]
    a, b, c, marked = await salts(policy(tenants=tenants), ("a", {}), ("b", {}), ("c", {}), ("a", SENSITIVE))
    assert a == b
    assert len({a, c, marked}) == 3


async def test_a_sensitive_tenant_stays_out_of_the_shared_scope_whatever_it_sends():
    document = policy({"caching": {"kv_cache_scope": "shared"}}, sensitive=True)
    victim, prober = await salts(document, ("victim", {"x-partywall-sensitive": "false"}), ("prober", {}))
    assert victim != prober


async def test_per_user_and_none():
    keys = [tenant(key)["keys"][0] | {"user": user} for key, user in (("old", "ann"), ("new", "ann"), ("third", "bo"))]
    document = policy({"caching": {"kv_cache_scope": "per_user"}}, tenants=[{"name": "org", "keys": keys}])
    old, new, third = await salts(document, ("old", {}), ("new", {}), ("third", {}))
    assert old == new != third
    assert len(set(await salts(policy({"caching": {"kv_cache_scope": "none"}}), *[("victim", {})] * 2))) == 2


@pytest.mark.parametrize("counters", [True, False])
async def test_a_route_that_ignores_the_salt_gets_no_traffic(counters):
    engine = SimApp(SimSettings(unsalted_routes=("messages",), report_cache=counters))
    async with world(policy(), main=engine) as w:
        assert (await w.send("victim", chat(), "/v1/messages")).status == 503
        assert w.received() == []
        assert (await w.send("victim", chat())).status == 200


async def test_the_scheduled_check_closes_an_engine_that_turns_leaky_and_reopens_it_slowly():
    engine = SimApp()
    async with world(policy(backends=[backend(check_every="30s")]), main=engine) as w:
        statuses = []
        for unsalted, wait in (((), 0), (tuple(DIALECTS), 32), ((), 8), ((), 90)):
            engine.settings = SimSettings(unsalted_routes=unsalted)
            await asyncio.sleep(wait)
            statuses.append(((await w.send("victim", chat())).status, (await w.send(None, None, "/ready")).status))
    assert statuses == [(200, 200), (503, 503), (503, 503), (200, 200)]


@pytest.mark.parametrize(
    ("settings", "sim", "status"),
    [
        ({}, {"cache": "off"}, 503),
        ({"prefix_cache": False}, {"cache": "off"}, 200),
        ({"engine": "openai", "prefix_cache": False}, {}, 503),
        ({"engine": "ollama", "secret_prefix": True}, {}, 200),
        ({}, {"speculation": "private"}, 503),
        ({"speculation": "private"}, {"speculation": "private"}, 200),
    ],
)
async def test_what_a_backend_declares_is_checked(settings, sim, status):
    async with world(policy(backends=[backend(**settings)]), main=SimApp(SimSettings(**sim))) as w:
        assert (await w.send("victim", chat())).status == status


async def test_a_secret_prefix_closes_the_cache_of_an_engine_with_no_partition():
    async with world(policy(backends=[backend(engine="ollama", secret_prefix=True)])) as w:
        assert (await audit_app(w.app, "cache", resolution=0.5)).verdict == "none_detected"
        assert "top_k" in (await w.send("victim", chat(top_k=1))).json["error"]["message"]


async def test_a_route_that_the_engine_cannot_partition_is_refused_unless_dedicated():
    backends = [backend("own", "sglang", tenants=["victim"]), backend(engine="sglang")]
    async with world(policy(backends=backends, tenants=[tenant(name) for name in ("victim", "a", "b")])) as w:
        refused = await w.send("a", chat(), "/v1/messages")
        assert (refused.status, refused.json["type"]) == (400, "error")
        assert "cannot keep tenants' caches apart" in refused.json["error"]["message"]
        assert (await w.send("victim", chat(), "/v1/messages")).status == 200


@pytest.mark.parametrize("flaw", [{"honours_pins": False}, {"host_cache": True}, {"speculation": "ngram-mod"}])
async def test_llama_without_the_isolating_flags_gets_no_traffic(flaw):
    async with world(policy(backends=[backend(engine="llama.cpp", speculation="private")]), main=Slots(2, **flaw)) as w:
        assert (await w.send("victim", {"prompt": "x", "max_tokens": 1}, COMPLETIONS)).status == 503


@pytest.mark.parametrize("slots", [1, 2, 5])
async def test_slots_change_hands_safely_through_hang_ups_and_rejections(slots):
    rng, engine = random.Random(slots), Slots(slots)

    async def client(w, number):
        for _ in range(120):
            body = {"prompt": "the same", "max_tokens": 3, "seed": number, "id_slot": 0, "cache_prompt": True}
            body |= {"temperature": rng.choice([0, 0, 0.05]), "top_k": rng.choice([1, 1, 1, 400]), "stream": True}
            await w.send(f"t{number}", body, COMPLETIONS, hang_up_after=rng.choice([None, None, rng.uniform(0, 0.1)]))
            await asyncio.sleep(rng.choice([0, 0, 0.5]))

    async with world(policy(backends=LLAMA, tenants=[tenant(f"t{i}") for i in range(4)]), main=engine) as w:
        await asyncio.gather(*(client(w, number) for number in range(4)))
        await asyncio.sleep(1)
        assert w.runtime.leases.taken == 0
    assert len(engine.reuses) > 20
    assert all(finder == owner for finder, owner in engine.reuses)


async def test_a_request_that_was_given_up_on_cannot_land_after_the_next_owners():
    engine, body = Slots(1), {"prompt": "the same", "max_tokens": 1}
    async with world(policy(backends=[backend(engine="llama.cpp", timeout="1s")]), main=engine) as w:
        assert (await w.send("victim", body | {"seed": 1, "temperature": 3}, COMPLETIONS)).status == 504
        for _ in range(2):
            assert (await w.send("prober", body | {"seed": 2}, COMPLETIONS)).status == 200
            await asyncio.sleep(4)
    assert [reuse for reuse in engine.reuses if reuse[0] != "canary"] == [(2, 2)]


async def test_a_slot_whose_lease_may_have_lapsed_gets_no_request():
    async with replicas(policy(backends=LLAMA), 1, main=Slots(1)) as (w,):
        w.runtime.leases.leases_hold = False
        reply = await w.send("victim", {"prompt": "x", "max_tokens": 1}, COMPLETIONS)
        assert (reply.status, w.received()) == (503, [])


async def test_every_model_is_checked_before_it_is_offered():
    sound, leaky, models = SimApp(), SimApp(SimSettings(unsalted_routes=tuple(DIALECTS))), ["simulated"]

    async def router(exchange):
        if exchange.path == "/v1/models":
            return exchange.outlet.respond(200, JSON, json.dumps({"data": [{"id": name} for name in models]}).encode())
        exchange.add_body(body := await exchange.body())
        return await (leaky if b'"leaky"' in body else sound)(exchange)

    async with world(policy(), main=router) as w:
        models.append("leaky")
        for _ in range(200):
            await asyncio.sleep(0.05)
            assert (await w.send("victim", chat(model="leaky"))).status in (404, 503)


async def test_a_cache_that_needs_long_prompts_is_not_taken_for_none():
    engine = SimApp(SimSettings(block=1024, report_cache=False))
    async with world(policy(backends=[backend(engine="openai", prefix_cache=False)]), main=engine) as w:
        assert (await w.send("victim", chat())).status == 503


async def test_waiting_requests_do_not_reach_a_route_that_has_closed():
    async with world(policy({"scheduling": {"lanes": 1}})) as w:
        replies = asyncio.gather(*(w.send("victim", chat(max_tokens=50)) for _ in range(3)))
        await asyncio.sleep(0.01)
        w.backend().close_all("a test")
        assert [reply.status for reply in await replies] == [200, 503, 503]


async def test_a_reload_does_not_dedicate_an_engine_that_holds_anothers_prompts():
    async with world(policy(backends=LLAMA), main=Slots(2)) as w:
        with pytest.raises(UserError, match="former tenant"):
            await w.reload(policy(backends=LLAMA, tenants=[tenant("prober")]))
