"""Images, agents and clients that are newer than the gateway."""

import asyncio
import base64
import io
import json
import re
import zlib
from pathlib import Path

import pytest
from PIL import Image

from partywall.gateway.engine.errors import refusal_for
from partywall.gateway.request.balancing import conversation_of
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.media import media_in
from partywall.wire.routes import CHAT
from tests.support.shares import FOLLOWING, SECRET, engine, shares_policy
from tests.support.world import backend, chat, policy, tenant, world

CASES = Path("tests/data/requests")
SEES = FOLLOWING | {"image_megapixels": 1, "image_allowance": "30ms"}
MESSAGES, TENANTS = "/v1/messages", [tenant(name) for name in ("victim", "prober", "mate")]


def png(width, height):
    """Its header says that size, and it holds a single pixel."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = file.getvalue()
    header = data[12:16] + width.to_bytes(4) + height.to_bytes(4) + data[24:29]
    return base64.b64encode(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]).decode()


def with_part(part):
    return chat([part, {"type": "text", "text": "What is this?"}])


def picture(width, height):
    return with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(width, height)}"}})


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())


def measured(parts):
    return list(media_in(chat(parts)))


def test_an_image_is_measured_wherever_an_engine_would_find_it():
    url, source = f"data:image/png;base64,{png(2000, 1500)}", {"type": "base64", "data": png(2000, 1500)}
    parts = [{"image_url": url}, {"type": "text", "image_url": {"url": url}}, {"content": [{"source": source}]}]
    assert [each.megapixels for each in measured(parts)] == [3] * 3
    others = [{"image_url": "data:image/png;base64,AAAA"}, {"image_url": "https://a.test/b"}, {"video_url": url}]
    assert [each.megapixels for each in measured(others)] == [None] * 3
    tiny = f"data:;base64,{png(1, 1)}"
    assert [each.megapixels for each in measured([{"source": source | {"type": None, "url": tiny}}])] == [1e-6, 3]
    assert measured([{"image_url": f"data:;base64,{png(3000, 1)}"}])[0].megapixels == 3
    assert measured([{"type": "tool_use", "input": {"image_url": url}}]) == []
    gif = base64.b64encode(b"GIF89a\xff\xff\xff\xff\0\0\0!\xf9\4\x08\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;").decode()
    assert measured([{"image_url": f"data:;base64,{gif}"}])[0].megapixels is None


@pytest.mark.parametrize("who", ["victim", "prober"])
async def test_images_are_served_under_shares_up_to_the_size_that_was_timed(who):
    sound = with_part({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}})
    async with world(shares_policy(ticks=SEES), main=engine()) as w:
        replies = [await w.send(who, body) for body in (picture(1000, 1000), picture(1100, 1000), sound)]
        untyped = with_part({"source": {"data": png(1100, 1000)}})
        assert (await w.send(who, untyped, MESSAGES)).status == 413
    assert [reply.status for reply in replies] == [200, 413, 400]
    assert "1.1 megapixels" in replies[1].json["error"]["message"] and len(w.received()) == 1
    async with world(shares_policy(), main=engine()) as w:
        assert "partywall calibrate" in (await w.send(who, picture(8, 8))).json["error"]["message"]


async def test_a_small_file_with_a_huge_picture_reaches_no_engine():
    async with world(policy()) as w:
        assert [(await w.send("prober", picture(side, side))).status for side in (60_000, 4000)] == [413, 200]
    assert len(w.received()) == 1


async def test_a_tenant_is_told_its_true_context_and_gets_a_400_before_any_stream():
    async with world(shares_policy(), main=engine()) as w:
        limit = (await w.send("victim", None, "/v1/models")).json["data"][0]["max_model_len"]
        fits, too_long = [await w.send("victim", chat("a " * words, stream=True)) for words in (limit - 40, limit)]
    assert limit == 2048 and fits.status == 200 and fits.text
    assert (too_long.status, too_long.json["error"]["code"]) == (400, "context_length_exceeded")


def test_sessions_that_open_with_the_same_notes_are_told_apart_and_each_stays_itself():
    def turns(task, *later):
        opening = [{"role": "user", "content": "notes " * 2000}, {"role": "user", "content": task}]
        return conversation_of(CHAT, {"messages": [*opening, *later]})

    later = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Go on."}]
    assert turns("a") == turns("a", *later) == turns([{"type": "text", "text": "a"}], *later) != turns("b")


async def test_a_session_header_keeps_its_requests_on_one_replica():
    names = ["a", "b", "c", "d"]
    async with world(policy(backends=[backend(name) for name in names])) as w:
        for number in range(12):
            await w.send("prober", chat(f"turn {number}"), headers={"x-session-id": "one"})
        assert sorted(len(w.received(name)) for name in names) == [0, 0, 0, 12]
        for number in range(12):
            await w.send("prober", chat(f"turn {number}"))
        assert sum(bool(w.received(name)) for name in names) > 1


def test_a_mistake_that_llama_cpp_reports_with_a_500_is_told_to_its_sender():
    def refusal(message):
        return refusal_for(500, json.dumps({"error": {"code": 500, "message": message}}).encode())

    told = refusal("Failed to parse tool call arguments as JSON: [json.exception.parse_error.101] parse error")
    assert (told.status, "tool call arguments" in told.message) == (400, True)
    assert refusal("Invalid input batch.").status == 502


async def test_one_tenants_failing_requests_move_nobody_else():
    async with world(policy()) as w:
        w.backend().note_failure("prober")
        assert [w.backend().is_suspect_for(w.backend().plan.members[n]) for n in (0, 1)] == [False, True]


@pytest.mark.parametrize("is_dedicated", [True, False])
async def test_new_fields_and_types_reach_an_engine_that_is_the_tenants_own(is_dedicated):
    new = {"future": {"level": 3}, "reasoning_effort": 7}
    async with world(policy(backends=[backend("own", tenants=["victim"]), backend()], tenants=TENANTS)) as w:
        who, name = ("victim", "own") if is_dedicated else ("prober", "main")
        assert (await w.send(who, chat(**new))).status == (200 if is_dedicated else 400)
        assert (await w.send(who, with_part({"type": "hologram", "frames": 2}))).status == (
            200 if is_dedicated else 400
        )
        assert (await w.send(who, chat(tools=5))).status == 400
        assert (await w.send(who, chat(n="x", n_probs=5), MESSAGES)).status == 200
        assert not {"n", "n_probs"} & w.received(name)[-1].keys()
        assert (await w.send(who, chat(Max_Tokens=9999, cache_salt="mine"))).status == 200
        for unsafe in (chat(max_tokens="9999"), with_part({"type": "hologram", "from": "http://a.test/b"})):
            assert (await w.send(who, unsafe)).status == 400
    *newer, last = w.received(name)
    assert "Max_Tokens" not in last and last.get("cache_salt") != "mine"
    assert not is_dedicated or (
        newer[0].items() >= new.items() and newer[1]["messages"][0]["content"][0]["frames"] == 2
    )


@pytest.mark.parametrize(("path", "body"), json.loads((CASES / "pictures.json").read_text()).values())
async def test_pictures_to_embed_and_to_rerank_get_through(path, body):
    async with world(policy(tenants=[tenant("prober")])) as w:
        assert (await w.send("prober", body | {"model": "simulated"}, path)).status == 200
    assert "data:image/png" in json.dumps(w.received()[-1])


async def test_a_count_of_the_prompt_that_comes_last_is_passed_on():
    sim = SimApp(SimSettings(report_cache=False))

    async def late(exchange):
        write = exchange.outlet.write
        exchange.outlet.write = lambda data: write(re.sub(rb'("message_start".*?"input_tokens":)\d+', rb"\g<1>0", data))
        await sim(exchange)

    async with world(policy(), main=late) as w:
        events = (await w.send("prober", chat(stream=True), MESSAGES)).events
    assert next(event for event in events if event["type"] == "message_delta")["usage"]["input_tokens"] > 0


async def test_a_response_that_is_not_stored_has_the_code_that_clients_recover_by():
    body = json.loads((CASES / "continued-response.json").read_text())
    async with world(policy()) as w:
        error = (await w.send("prober", body, "/v1/responses")).json["error"]
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")


async def test_new_fields_do_not_follow_a_queued_request_to_an_engine_that_has_become_shared():
    rules = {"scheduling": {"lanes": 1}}
    async with world(policy(rules, tenants=TENANTS[:1])) as w:
        replies = asyncio.gather(w.send("victim", chat(max_tokens=200)), w.send("victim", chat(future=1)))
        await asyncio.sleep(0.05)
        await w.reload(policy(rules, tenants=TENANTS))
        assert (await replies)[1].json["error"]["code"] == "policy_changed"
    assert not any("future" in request for request in w.received())
