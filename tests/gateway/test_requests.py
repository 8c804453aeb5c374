import asyncio
import json

import pytest

from partywall.errors import UserError
from partywall.net.exchange import EVENT_STREAM, JSON
from partywall.sim.app import SimApp
from partywall.wire.routes import DIALECTS
from tests.support.scripted import Scripted, frame, use_tools
from tests.support.world import CHAT, WINDOWS, backend, chat, policy, tenant, world

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def image(url, **extra):
    return chat([{"type": "image_url", "image_url": {"url": url}, **extra}])


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, b"{", 400, "not valid JSON"),
        (CHAT, b"[]", 400, "JSON object"),
        (CHAT, b'{"messages": "\xff"}', 400, "not valid JSON"),
        (CHAT, b'{"tools": ' + b"[" * 50_000, 400, "nested deeper"),
        (CHAT, chat(logit_bias=json.loads("[" * 70 + "]" * 70)), 400, "nested deeper"),
        (CHAT, {}, 400, "`messages` is required"),
        (CHAT, chat(n_cmpl=9), 400, "`n_cmpl` would override the caps"),
        (CHAT, b'{"messages": "\\ud83d"}', 400, "surrogate"),
        ("/v1/completions", {"prompt": ["a", "b"]}, 400, "max_choices is 1"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, 400, "store: false"),
        (CHAT, chat(temperature="hot"), 400, "`temperature` must be"),
        (CHAT, chat([{"type": "hologram"}]), 400, "messages[0].content[0].type"),
        (CHAT, chat(n=2), 400, "max_choices"),
        (CHAT, chat(max_tokens=-1), 400, "`max_tokens` must be"),
        (CHAT, chat(logprobs=True), 400, "`logprobs`"),
        (CHAT, image("http://media.invalid/a.png"), 400, "inline"),
        (CHAT, chat(model="other"), 404, "no such model"),
        (CHAT, chat("word " * 9000), 400, "context length"),
        ("/v1/responses", {"input": "x", "previous_response_id": "resp_1"}, 400, "previous_response_id"),
        ("/v1/responses", {"input": [{"id": "msg_1"}]}, 400, "stored state"),
        ("/v1/responses", {"input": "x", "tools": [{"type": "web_search"}]}, 400, "function tool"),
        ("/v1/messages", chat(tools=[{"type": "bash_20250124", "name": "bash"}]), 400, "function tool"),
        ("/invocations", chat(), 404, "no such route"),
        ("/metrics", None, 404, "no such route"),
        (CHAT, None, 405, "POST"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_refusal_names_its_cause(path, body, status, words):
    async with world(policy()) as w:
        reply = await w.send("victim", body, path)
    assert reply.status == status
    assert words in reply.json["error"]["message"]


async def test_unsalted_caches_are_kept_from_sensitive_tenants_and_a_media_uuid_from_everyone():
    document = policy(
        {"scheduling": {"sensitive_tenants": "shared"}}, sensitive=True, backends=[backend(engine="sglang")]
    )
    async with world(document) as w:
        for body in (chat(tools=TOOLS), chat(response_format={"type": "json_object"}), image("data:,x", uuid="chosen")):
            assert [(await w.send(who, body)).status for who in ("victim", "prober")] == [400, 200]
        assert "chosen" not in json.dumps(w.received())


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("route", ["chat", "completions", "responses", "messages"])
@pytest.mark.parametrize("shown", [True, False])
async def test_a_hit_and_a_miss_read_the_same_unless_counters_are_shown(route, stream, shown):
    dialect = DIALECTS[route]
    body = dialect.simple_request("one two three " * 30, 2) | {"stream": stream}
    if stream and dialect.terminator:
        body["stream_options"] = {"include_usage": True}
    async with world(policy({"caching": {"show_cache_counters": shown}})) as w:
        replies = [await w.send("victim", body, dialect.path) for _ in range(2)]
    miss, hit = (reply.body.replace(reply.headers["x-request-id"].encode(), b"") for reply in replies)
    assert b"usage" in hit
    assert (miss != hit) == shown


async def test_usage_is_streamed_only_if_asked_for_and_engine_fields_never():
    async with world(policy(), main=Scripted(use_tools)) as w:
        body = (await w.send("victim", chat("scripted", stream=True))).body
    assert not any(word in body for word in (b"usage", b"timings", b"keep-alive", b'"choices":[]'))


TOKEN = frame({"choices": [{"delta": {"content": "a"}}]})


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (lambda out: out.respond(200, JSON, b"<html>"), 502),
        (lambda out: out.respond(200, JSON, b'{"choices": [7]}'), 502),
        (lambda out: out.respond(500, JSON, b'{"error": "while serving another tenant"}'), 502),
        (lambda out: out.start(EVENT_STREAM, b"data: {]\n\n"), 502),
        (lambda out: None, 504),
    ],
)
@pytest.mark.parametrize("stream", [True, False])
async def test_a_bad_engine_gives_a_clean_error_and_takes_nothing_down(script, status, stream):
    async def misbehave(exchange, body):
        script(exchange.outlet)
        await asyncio.sleep(1000 if status == 504 else 0)

    async with world(policy(), main=Scripted(misbehave)) as w:
        reply = await w.send("victim", chat("scripted", stream=stream))
        # A ping has begun a stream that waited so long, so its error is an event.
        is_event = stream and status == 504
        assert (reply.status, b"another" in reply.body) == (200 if is_event else status, False)
        assert not is_event or reply.events[-1]["error"]["code"] == "engine_timeout"
        assert (await w.send("prober", chat())).status == 200
        assert w.runtime.leases.taken == 0


async def test_a_stream_that_breaks_off_ends_in_an_error_event():
    async def break_off(exchange, body):
        exchange.outlet.start(EVENT_STREAM, TOKEN)
        exchange.outlet.end()

    async with world(policy(), main=Scripted(break_off)) as w:
        reply = await w.send("victim", chat("scripted", stream=True))
    assert (reply.text, reply.events[-1]["error"]["code"], b"[DONE]" in reply.body) == ("a", "engine_failed", False)


async def test_an_engine_error_never_hands_back_the_salt():
    async def quote(exchange, body):
        exchange.outlet.respond(400, JSON, json.dumps({"error": {"message": f"invalid: {body}"}}).encode())

    async with world(policy(), main=Scripted(quote)) as w:
        reply = await w.send("victim", chat("scripted"))
        assert reply.status == 400
        assert w.received()[0]["cache_salt"][:12].encode() not in reply.body


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("after", [0, 0.001, 0.05, 0.5])
async def test_after_a_hang_up_at_any_stage_the_engine_stops_and_counts_return_to_zero(after, stream, padded):
    engine, headers = SimApp(), {"x-partywall-sensitive": str(padded)}
    async with world(policy({"scheduling": {"lanes": 2}}), main=engine) as w:
        body = chat(max_tokens=5000, stream=stream)
        await asyncio.gather(*(w.send("victim", body, headers=headers, hang_up_after=after) for _ in range(4)))
        await asyncio.sleep(0.01)
        assert (engine.engine.active, w.runtime.leases.taken, w.state("victim").in_flight) == (set(), 0, 0)
        assert (await w.send("victim", chat())).status == 200


async def test_routing_follows_tenant_model_and_health():
    backends = [backend("a"), backend("b"), backend("c", models={"alias": "simulated"})]
    async with world(policy(backends=backends)) as w:
        for _ in range(5):
            await w.send("victim", chat())
        home, spare = sorted("ab", key=lambda name: -len(w.received(name)))
        assert (len(w.received(home)), w.received(spare)) == (5, [])
        assert (await w.send("victim", chat(model="alias"))).json["model"] == "alias"
        assert w.received("c")[0]["model"] == "simulated"
        for name, status in ((home, 200), (spare, 502)):
            w.engines[name].down = True
            await asyncio.sleep(2)
            assert (await w.send("victim", chat())).status == status
        w.engines[home].down = False
        await asyncio.sleep(3)
        assert (await w.send("victim", chat())).status == 200


async def test_a_marked_request_avoids_speculation_or_is_refused():
    marked = {"x-partywall-sensitive": "true"}
    async with world(policy(backends=[backend("fast", speculation="private"), backend()])) as w:
        assert [(await w.send(who, chat(), headers=marked)).status for who in ("victim", "prober")] == [200, 200]
        assert w.received("fast") == []
    async with world(policy(backends=[backend(speculation="private")])) as w:
        assert (await w.send("victim", chat(), headers=marked)).json["error"]["code"] == "no_private_backend"


async def test_a_reload_keeps_streams_and_salts_and_refuses_other_windows():
    async with world(policy()) as w:
        stream = asyncio.create_task(w.send("victim", chat(max_tokens=2000, stream=True)))
        await asyncio.sleep(0.1)
        await w.reload(policy(tenants=[tenant("rotated") | {"name": "victim"}, tenant("prober")]))
        assert not stream.done()
        assert [(await w.send(who, chat())).status for who in ("victim", "rotated")] == [401, 200]
        assert len((await stream).text.split()) == 2000
        assert len({request["cache_salt"] for request in w.received()}) == 1
        with pytest.raises(UserError, match="restart"):
            await w.reload(policy(WINDOWS, sensitive=True))


async def test_a_websocket_gets_the_status_on_which_its_client_falls_back():
    async with world(policy()) as w:
        headers = {"authorization": "Bearer prober-key", "upgrade": "websocket", "sec-websocket-key": "AAAA"}
        assert (await w.client.request("GET", "/v1/responses", headers, silence=1)).status == 426


@pytest.mark.parametrize(
    "tool", [{"name": "open_file", "input_schema": {"type": "object"}}, {"type": "custom", "name": "patch"}]
)
async def test_a_tool_in_another_apis_shape_is_refused_by_its_place(tool):
    async with world(policy()) as w:
        reply = await w.send("prober", chat(tools=[{"type": "function", "function": {"name": "ls"}}, tool]))
        assert (reply.status, reply.json["error"]["param"], w.received()) == (400, "tools[1]", [])
        assert tool["name"] in reply.json["error"]["message"]
