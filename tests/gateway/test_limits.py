"""No tenant can take the gateway's memory, or sample it without limit."""

import asyncio
import json

import pytest

from partywall.gateway.offload import ChildProcess, OffloadError
from partywall.gateway.refusal import Refusal
from partywall.gateway.request.lifecycle import NEXT, STOPPED_BY
from partywall.gateway.request.parsing import rebuilt_in_bulk
from partywall.net.exchange import EVENT_STREAM, JSON
from partywall.wire.overrides import FieldRules
from partywall.wire.routes import CHAT
from tests.support.scripted import Scripted, chat_reply, frame
from tests.support.world import PACED, backend, chat, merged, policy, tenant, world

MB = 1 << 20
LIMITS = {"limits": {"in_flight_mb": 3, "total_in_flight_mb": 8}}
FOUR = [tenant(name) for name in "abcd"]


def holding(seconds):
    """Keeps each large request for a while, and records the most that it had at once."""

    async def hold(exchange, body):
        app.now += 1
        app.most = max(app.most, app.now)
        await asyncio.sleep(seconds)
        app.now -= 1
        exchange.outlet.respond(200, JSON, json.dumps(chat_reply()).encode())

    app = Scripted(hold)
    app.now = app.most = 0
    return app


def large():
    return chat("scripted" + "x" * (MB - 1000))


def nothing_is_held(w):
    states = [each.state for each in w.runtime.context.tenants.values()]
    return not any(state.request_bytes.used or state.reply_bytes.used for state in states)


async def test_a_tenants_large_requests_wait_for_its_own_bytes():
    async with world(policy(LIMITS), main=(engine := holding(1))) as w:
        replies = await asyncio.gather(*(w.send("victim", large()) for _ in range(10)))
        assert ([reply.status for reply in replies], engine.most, nothing_is_held(w)) == ([200] * 10, 3, True)


async def test_all_tenants_together_are_bounded_and_a_small_request_never_waits_for_them():
    async with world(policy(LIMITS, tenants=FOUR), main=(engine := holding(25))) as w:
        flood = asyncio.gather(*(w.send(who, large()) for who in "abc" for _ in range(10)))
        await asyncio.sleep(1)
        small = await w.send("d", chat())
        statuses = [reply.status for reply in await flood]
        assert (small.status, small.ended - small.sent < 0.1, nothing_is_held(w)) == (200, True, True)
    assert (engine.most, statuses.count(200), statuses.count(429)) == (7, 21, 9)


async def test_a_hang_up_while_waiting_for_bytes_gives_them_back():
    async with world(policy(LIMITS), main=holding(1)) as w:
        await asyncio.gather(*(w.send("victim", large(), hang_up_after=0.25 * i) for i in range(1, 11)))
        await asyncio.sleep(0.01)
        assert nothing_is_held(w)


async def test_a_masked_tenant_never_waits_for_anothers_bytes():
    backends = [backend(tenants=["a", "b", "c"]), backend("paced", tenants=["d"])]
    rules = merged(PACED, scheduling={"max_prompt_kb": 1024}, timing={"per_prompt_kb": "0ms"})

    async def ends(others):
        document = policy(LIMITS, backends=backends, tenants=[*FOUR[:3], tenant("d", **rules)])
        async with world(document, main=holding(25), paced=holding(0.01)) as w:
            flood = asyncio.gather(*(w.send(who, large()) for who in others for _ in range(3)))
            await asyncio.sleep(1)
            replies = await asyncio.gather(*(w.send("d", large()) for _ in range(3)))
            await flood
        return [round(reply.ended - reply.sent, 5) for reply in replies]

    assert await ends("") == await ends("abc")


async def test_large_replies_that_finish_out_of_order_all_get_through():
    async def embed(exchange, body):
        await asyncio.sleep(body["dimensions"] / 10)
        exchange.outlet.respond(200, JSON, json.dumps({"data": [{"embedding": "x" * 2 * MB}]}).encode())

    async with world(policy(LIMITS), main=Scripted(embed)) as w:
        bodies = [{"input": "scripted", "dimensions": delay} for delay in (3, 2, 1)]
        replies = await asyncio.gather(*(w.send("victim", body, "/v1/embeddings") for body in bodies))
        assert nothing_is_held(w)
    assert [(reply.status, len(reply.body) > 2 * MB, reply.ended - reply.sent < 1) for reply in replies] == [
        (200, True, True)
    ] * 3


@pytest.mark.parametrize("marked", ["true", "false"])
async def test_a_stream_that_the_gateway_has_to_keep_is_cut_at_the_limit(marked):
    async def endless(exchange, body):
        exchange.outlet.start(EVENT_STREAM)
        for _ in range(100):
            exchange.outlet.write(frame({"choices": [{"delta": {"content": "x" * (MB // 100)}}]}))
            await asyncio.sleep(0.0001)
        exchange.outlet.end(b"data: [DONE]\n\n")

    rules = {"limits": {"in_flight_mb": 0.2}, "timing": {"frame_bytes": 65536, "bytes_per_token": 16}}
    async with world(policy(rules), main=Scripted(endless)) as w:
        reply = await w.send("victim", chat("scripted", stream=True), headers={"x-partywall-sensitive": marked})
        assert (b"too_many_bytes" in reply.body, nothing_is_held(w)) == (marked == "true", True)


@pytest.mark.parametrize("settings", [{}, {"engine": "ollama", "secret_prefix": True}])
async def test_a_heavy_request_reaches_the_engine_as_a_light_one_would(settings):
    async with world(policy(backends=[backend(**settings)]), main=holding(0)) as w:
        for text in ("scripted", "scripted" + "x" * MB):
            assert (await w.send("victim", chat(text, cache_salt="mine", stop=["a" * 5000]))).status == 200
        light, heavy = w.received()
    heavy["messages"][-1]["content"] = heavy["messages"][-1]["content"].rstrip("x")
    assert heavy | {"seed": 0} == light | {"seed": 0}
    assert "mine" not in light.values()


def test_the_child_process_gives_results_and_refusals_and_survives_its_own_death():
    async def scenario(child):
        body = json.dumps(chat("x" * MB)).encode()
        assert (await child.run("a", rebuilt_in_bulk, body, "", 0, CHAT, FieldRules()))[1].startswith(b',"messages"')
        with pytest.raises(Refusal, match="`temperature` must be"):
            await child.run("a", rebuilt_in_bulk, b'{"temperature": "hot"}', "", 0, CHAT, FieldRules())
        with pytest.raises(OffloadError):
            await child.run(
                "a", rebuilt_in_bulk, b'{"messages": [%b{}]}' % (b"{}," * 3 * MB), "", 0, CHAT, FieldRules()
            )
        assert (await child.run("b", rebuilt_in_bulk, body, "", 0, CHAT, FieldRules()))[0].size > MB
        child.close()

    asyncio.run(scenario(ChildProcess(most_bytes=128 * MB)))


@pytest.mark.parametrize(
    ("who", "body", "path"),
    [(None, None, "/health"), (None, chat(), "/v1/x"), ("victim", None, "/v1/models"), ("victim", {}, CHAT.path)],
)
async def test_replies_that_no_quota_counts_are_limited_in_rate(who, body, path):
    async with world(policy()) as w:
        flood = asyncio.gather(*(w.send(who, body, path) for _ in range(400)))
        await asyncio.sleep(0.1)
        other = await w.send("prober", None, "/v1/models")
        times = [reply.ended - reply.sent for reply in await flood if reply.status]
    assert (other.status, other.ended) == (200, other.sent)
    assert [sum(time <= seconds + 0.01 for time in times) for seconds in (0, 5, 100)] == pytest.approx(
        [101, 201, 301], abs=1
    )


async def test_users_who_share_no_cache_cannot_read_each_others_use_from_headers():
    rules = {"metering": {"per_tenant_query_quota": {"tokens": 5000}, "rate_limit": {"requests": 10**6}}}
    shown = []
    for scope in ("per_tenant", "per_user"):
        async with world(policy(rules | {"caching": {"kv_cache_scope": scope}})) as w:
            headers = (await w.send("victim", chat())).headers
            shown.append(sorted({name.split("-")[2] for name in headers if name.startswith("x-ratelimit")}))
    assert shown == [["limit", "remaining", "reset"], ["limit"]]


def test_every_state_is_reached_and_every_abort_can_take_effect():
    assert set().union(*NEXT.values()) | {"received", "closed"} == NEXT.keys() == STOPPED_BY.keys()
    assert set().union(*STOPPED_BY.values()) == {"hang_up", "reload", "memory", "overrun", "schedule_ended"}
