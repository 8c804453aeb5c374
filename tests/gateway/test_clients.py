"""Requests as real clients write them."""

import asyncio
import gzip
import json
import logging
import zlib

import pytest
import zstandard

from partywall.gateway.process.metrics import render
from partywall.net.exchange import EVENT_STREAM, JSON
from tests.support.scripted import Scripted, frame
from tests.support.world import CHAT, PACED, WINDOWS, backend, chat, plan_of, policy, world

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object"}
NAMESPACE = {
    "type": "namespace",
    "name": "files",
    "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
}
SOUND = [{"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}}]


def ask(**fields):
    return {"input": "hello", "max_output_tokens": 4, **fields}


@pytest.mark.parametrize(
    ("path", "body", "passed", "dropped"),
    [
        (CHAT, chat(chat_template_kwargs={"enable_thinking": False}), "enable_thinking", None),
        (CHAT, chat(grammar='root ::= "a"', repeat_penalty=1.2), "root ::=", None),
        (CHAT, chat(structured_outputs={"choice": ["a"]}, modalities=["text"]), "choice", "modalities"),
        (CHAT, chat(SOUND, prediction={"type": "content", "content": "a"}), "UklG", "prediction"),
        (CHAT, chat(max_tokens=None, n_predict=3), '"max_tokens": 3', "n_predict"),
        ("/v1/completions", {"prompt": "def f(", "suffix": "):", "best_of": 1, "max_tokens": 2}, "suffix", "best_of"),
        (RESPONSES, ask(include=["reasoning.encrypted_content"], store=True), '"store": false', "include"),
        (RESPONSES, ask(tools=[NAMESPACE, {"type": "custom", "name": "edit"}]), "namespace", None),
        (
            RESPONSES,
            ask(input=[{"type": "reasoning", "encrypted_content": "a"}, {"role": "user", "content": "b"}]),
            "user",
            "reasoning",
        ),
        (
            MESSAGES,
            chat(tools=[{"name": "a", "input_schema": SCHEMA, "eager_input_streaming": True}]),
            "input_schema",
            "eager",
        ),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 1}, "cache_salt", None),
        ("/tokenize", {"prompt": "a", "cache_salt": "b"}, "prompt", "cache_salt"),
    ],
)
async def test_what_shapes_a_tenants_own_reply_is_passed(path, body, passed, dropped):
    async with world(policy()) as w:
        reply = await w.send("victim", body, path)
        received = json.dumps(w.received())
    assert (reply.status, "x-partywall-dropped" in reply.headers) == (200, False)
    assert passed in received
    assert not (dropped and dropped in received)


@pytest.mark.parametrize(
    ("document", "body", "field"),
    [
        (policy(PACED), chat(SOUND), "input_audio"),
        (policy(PACED), chat(structured_outputs={"regex": "a*"}), "regex"),
        (policy(WINDOWS, sensitive=True), chat(echo=True), "echo"),
        (
            policy(backends=[backend(engine="openai", secret_prefix=True)]),
            chat(truncate_prompt_tokens=9),
            "truncate_prompt_tokens",
        ),
        (policy(backends=[backend(engine="openai", secret_prefix=True)]), chat(echo=True), "echo"),
        (policy(), chat([{"type": "input_audio", "input_audio": {"data": "https://a.example/b.wav"}}]), "data"),
        (policy(), chat(chat_template_kwargs={"chat_template": "{{ a }}"}), "chat_template_kwargs.chat_template"),
        (policy({"requests": {"unknown_fields": "refuse"}}), chat(top_a=1), "top_a"),
        (
            policy({"requests": {"refuse_fields": ["messages[].name"]}}),
            chat() | {"messages": [{"role": "user", "name": "a"}]},
            "messages[0].name",
        ),
    ],
)
async def test_a_refusal_names_its_field_to_the_client_and_in_the_log(document, body, field, caplog):
    caplog.set_level(logging.INFO, "partywall")
    async with world(document) as w:
        reply = await w.send("prober", body)
        assert (reply.status, reply.json["error"]["param"], w.received()) == (400, field, [])
    assert [record.fields["field"] for record in caplog.records if record.msg == "field_refused"] == [field]


async def test_an_unknown_field_is_named_in_a_header_the_access_log_and_a_bounded_metric(caplog):
    caplog.set_level(logging.DEBUG, "partywall")
    async with world(policy()) as w:
        reply = await w.send("victim", chat(**{"top_a": "private", "a\r\nset-cookie: é": 1}))
        for number in range(100):
            await w.send("victim", chat(**{f"field{number}": 1}))
        metrics = b"".join(await render(w.runtime)).decode()
        assert "top_a" not in w.received()[0]
    assert reply.headers["x-partywall-dropped"] == "top_a, a__set-cookie___"
    assert next(r.fields for r in caplog.records if r.msg == "request")["dropped"] == "top_a, a__set-cookie___"
    assert metrics.count("partywall_dropped_fields_total{") == 17
    assert '{field="(other)",tenant="victim"} 86.0' in metrics


async def test_a_policy_can_pass_an_unknown_field_but_none_that_the_gateway_owns():
    async with world(policy({"requests": {"pass_fields": ["top_a"]}})) as w:
        await w.send("victim", chat(top_a=0.1))
        assert w.received()[0]["top_a"] == 0.1
    with pytest.raises(ValueError, match="the gateway owns `cache_salt`"):
        plan_of(policy({"requests": {"pass_fields": ["cache_salt"]}}))


async def test_several_prompts_count_as_choices():
    rules = {"scheduling": {"max_choices": 4}, "metering": {"per_tenant_query_quota": {"tokens": 1000}}}
    async with world(policy(rules)) as w:
        bodies = [
            {"prompt": ["a"] * prompts, "n": 2, "max_tokens": tokens} for prompts, tokens in ((2, 9), (3, 9), (2, 300))
        ]
        assert [(await w.send("victim", body, "/v1/completions")).status for body in bodies] == [200, 400, 429]


PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


@pytest.mark.parametrize("coding", PACKERS)
async def test_a_compressed_body_is_decoded_within_the_limit(coding):
    def packed(padding):
        return PACKERS[coding](b"\xef\xbb\xbf" + json.dumps(chat()).encode() + b" " * padding)

    async with world(policy({"scheduling": {"max_prompt_kb": 200}})) as w:
        bodies = [packed(0), packed(1 << 20), packed(50 << 20), b"not packed"]
        replies = [await w.send("victim", body, headers={"content-encoding": coding}) for body in bodies]
        assert (await w.send("victim", packed(0), headers={"content-encoding": "br"})).status == 415
    assert [reply.status for reply in replies] == [200, 200, 413, 400]
    assert coding in replies[-1].json["error"]["message"]


@pytest.mark.parametrize("coding", ["UTF-8", "gzip"])
async def test_plain_json_is_served_whatever_its_content_encoding_says(coding):
    async with world(policy()) as w:
        assert (await w.send("victim", chat(), headers={"content-encoding": coding})).status == 200


async def test_a_compressed_body_fits_by_itself_however_large():
    document = policy({"scheduling": {"max_prompt_kb": 2048}, "limits": {"in_flight_mb": 1}})
    bodies = [gzip.compress(json.dumps(chat(stop="x" * size)).encode()) for size in (1_500_000, 3_000_000)]
    async with world(document) as w:
        replies = [await w.send("victim", body, headers={"content-encoding": "gzip"}) for body in bodies]
    assert [reply.status for reply in replies] == [200, 413]


async def test_gzip_is_one_whole_member():
    whole = gzip.compress(json.dumps(chat()).encode())
    async with world(policy()) as w:
        for body in (gzip.compress(b"") * 1000 + whole, whole + bytes(20000), whole[:-4]):
            reply = await w.send("victim", body, headers={"content-encoding": "gzip"})
            assert reply.status == 400
            assert "gzip" in reply.json["error"]["message"]


@pytest.mark.parametrize("path", [f"{CHAT}/", "/chat/completions", f"/v1{CHAT}", f"http://gateway:1{CHAT}", f"/{CHAT}"])
async def test_a_route_is_found_however_the_base_url_was_written(path):
    async with world(policy()) as w:
        assert (await w.send("victim", chat(), path)).status == 200
        assert w.engines["main"].sent[-1][0] == CHAT


async def test_the_models_come_with_their_context_length():
    async with world(policy()) as w:
        (model,) = (await w.send("victim", None, "/models/")).json["data"]
        head = await w.client.request("HEAD", "/v1/models", {"x-api-key": "victim-key"}, silence=9)
    assert (model["max_model_len"], model["context_length"], head.status) == (8192, 8192, 200)


@pytest.mark.parametrize(
    ("cors", "allowed"), [(None, False), (["https://other.example"], False), (["https://app.example"], True)]
)
async def test_cors_is_by_opt_in(cors, allowed):
    origin = {"origin": "https://app.example"}
    async with world(policy(cors=cors and {"origins": cors})) as w:
        preflight = await w.client.request(
            "OPTIONS", CHAT, origin | {"access-control-request-headers": "authorization"}, silence=9
        )
        replies = [await w.send(who, chat(stream=True), headers=origin) for who in ("victim", "nobody")]
    assert (preflight.status, preflight.headers.get("access-control-allow-headers")) == (
        (200, "authorization") if allowed else (401, None)
    )
    assert [reply.headers.get("access-control-allow-origin") for reply in replies] == [
        origin["origin"] if allowed else None
    ] * 2


TOO_LONG = {
    "code": 400,
    "message": "it exceeds the available context size",
    "type": "exceed_context_size_error",
    "n_ctx": 99,
}


@pytest.mark.parametrize("inside_a_stream", [True, False])
async def test_what_a_client_needs_to_shorten_its_conversation_arrives(inside_a_stream):
    async def reject(exchange, body):
        if inside_a_stream:
            exchange.outlet.start(EVENT_STREAM)
            exchange.outlet.end(frame({"error": TOO_LONG}))
        else:
            exchange.outlet.respond(400, JSON, json.dumps({"error": TOO_LONG}).encode())

    async with world(policy(), main=Scripted(reject)) as w:
        openai, anthropic = [await w.send("victim", chat("scripted", stream=True), path) for path in (CHAT, MESSAGES)]
    assert (openai.status, anthropic.status) == (400, 400)
    assert {name: openai.json["error"][name] for name in ("type", "n_ctx", "code", "reason")} == {
        "type": "exceed_context_size_error",
        "n_ctx": 99,
        "code": "engine_rejected",
        "reason": "context_length_exceeded",
    }
    assert anthropic.json["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize(("order", "gap", "waits"), [(True, 0.2, True), ("bursts", 0.2, False), ("bursts", 0.01, True)])
async def test_bursts_order_only_what_is_sent_within_a_quantum(order, gap, waits):
    async with world(policy({"scheduling": {"ordering_leak_mitigation": order}})) as w:
        long = asyncio.create_task(w.send("victim", chat(max_tokens=1000)))
        await asyncio.sleep(gap)
        short = await w.send("victim", chat())
        assert (short.ended >= (await long).ended) == waits
