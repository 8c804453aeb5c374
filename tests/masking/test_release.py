import asyncio
import random
from itertools import pairwise

import pytest

from partywall.calibrate.deadlines import DeadlineCalibration
from partywall.calibrate.driver import driving
from partywall.controls.padding.buffer import ReplyBuffer
from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.dialect import Heading
from partywall.wire.routes import DIALECTS
from tests.support.scripted import Scripted, chat_events, message_events
from tests.support.virtual import MemoryTransport
from tests.support.world import PACED, WINDOWS, chat, merged, plan_of, policy, send, world


@pytest.mark.parametrize(("route", "events"), [("chat", chat_events), ("messages", message_events)])
def test_frames_never_follow_the_engines_chunks(route, events):
    def released(chunk_size):
        dialect, stamp = DIALECTS[route], Heading("id", 0, "model")
        buffer = ReplyBuffer(dialect, stamp, 3)
        for event in filter(None, (dialect.rebuild_event(event, stamp) for event in events(chunk_size))):
            buffer.add(event)
        buffer.finish(None)
        return [buffer.take(due) for due in range(1, buffer.units + 1)], buffer.take_ending()

    assert released(1) == released(5) == released(1000)


async def test_a_padded_stream_has_one_size_one_cadence_and_the_plain_reply():
    body = chat(max_tokens=20, stream=True, stream_options={"include_usage": True})
    plain = await send(MemoryTransport(SimApp()), None, body)
    async with world(policy(merged(PACED, timing={"round_frames": 8}))) as w:
        padded = await w.send("victim", body)
    assert (padded.text, padded.events[-1]["usage"]["total_tokens"]) == (
        plain.text,
        plain.events[-1]["usage"]["total_tokens"],
    )
    assert {len(data) for _, data in padded.writes} == {512}
    assert len(padded.writes) % 8 == 0
    assert padded.writes[-1][1].endswith(b"[DONE]\n\n")
    assert all(b - a == pytest.approx(0.005, abs=0.001) for (a, _), (b, _) in pairwise(padded.writes))


@pytest.mark.parametrize("stream", [True, False])
async def test_an_engine_error_leaves_on_schedule_in_fixed_words(stream):
    async def replies(delay):
        async def fail(exchange, body):
            await asyncio.sleep(delay)
            exchange.outlet.respond(400, JSON, b'{"error": "queue has %d"}' % int(delay * 100))

        async with world(policy(PACED, sensitive=True), main=Scripted(fail)) as w:
            reply = await w.send("prober", chat("scripted", stream=stream))
            assert w.state("prober").events["slips"] == 1
            return reply.status, reply.body, round(reply.ended - reply.sent, 6)

    early = await replies(0.01)
    assert early == await replies(0.08)
    assert early[0] == 400


async def test_an_engine_that_never_answers_is_aborted_at_the_last_attempt():
    async with world(policy(PACED), main=Scripted(lambda exchange, body: asyncio.sleep(1000))) as w:
        reply = await w.send("prober", chat("scripted", stream=True))
        await asyncio.sleep(0.01)
        assert (reply.status, w.runtime.leases.taken) == (504, 0)
    assert reply.ended - reply.sent == pytest.approx(8.1, abs=0.1)


async def test_a_paced_lane_is_freed_on_schedule_not_by_a_hang_up():
    async def second_reply_ends(hang_up):
        async with world(policy(merged(PACED, scheduling={"lanes": 1}))) as w:
            first = w.send("prober", chat(max_tokens=30, stream=True), hang_up_after=hang_up)
            _, second = await asyncio.gather(first, w.send("prober", chat()))
            return round(second.ended - second.sent, 6)

    assert await second_reply_ends(0.01) == await second_reply_ends(None) > 0.6


@pytest.mark.parametrize("rules", [{}, PACED])
@pytest.mark.parametrize("mitigated", [True, False])
async def test_replies_start_in_order_and_close_ones_end_in_order(rules, mitigated):
    async with world(policy(merged(rules, scheduling={"ordering_leak_mitigation": mitigated}))) as w:
        plain = await asyncio.gather(*(w.send("prober", chat(max_tokens=n)) for n in (40, 1)))
        streams = await asyncio.gather(*(w.send("prober", chat(max_tokens=n, stream=True)) for n in (40, 1)))
    assert [long.ended <= short.ended for long, short in (plain, streams)] == [mitigated] * 2
    assert streams[1].writes[0][0] < streams[0].ended


@pytest.mark.parametrize("rules", [WINDOWS, PACED], ids=["windows", "pacing"])
async def test_a_clients_large_default_is_capped_and_the_reply_says_so(rules):
    async with world(policy(rules, sensitive=True)) as w:
        reply = await w.send("prober", chat(max_tokens=32000))
        assert reply.status == 200 and len(reply.text.split()) == int(reply.headers["x-partywall-max-tokens"]) <= 64


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (chat("word " * 500), 413, "max_prompt_kb"),
        (chat(max_tokens=64, stop=["x"]), 400, "cannot be resumed"),
        (chat([{"type": "image_url", "image_url": {"url": "data:,x"}}]), 400, "does not bound its cost"),
    ],
)
async def test_a_request_built_to_be_expensive_is_refused(body, status, words):
    async with world(policy(WINDOWS, sensitive=True)) as w:
        reply = await w.send("prober", body)
        assert (reply.status, w.received()) == (status, [])
    assert words in reply.json["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("route", ["chat", "completions"])
@pytest.mark.parametrize("who", ["victim", "prober"])
async def test_a_resumed_reply_loses_and_repeats_nothing(who, route, stream):
    dialect = DIALECTS[route]
    body = dialect.simple_request("hello", 64) | {"stream": stream, "stream_options": {"include_usage": True}}
    whole = await send(MemoryTransport(SimApp()), None, body, dialect.path)
    async with world(policy(WINDOWS, sensitive=True)) as w:
        resumed = await w.send(who, body, dialect.path)
        assert len(w.received()) > 3
        assert w.state(who).events["late"] == 0
    usages = [(reply.events[-1] if stream else reply.json)["usage"] for reply in (whole, resumed)]
    assert (resumed.text, usages[1]["total_tokens"]) == (whole.text, usages[0]["total_tokens"])
    assert resumed.body.count(b'"length"') == 1


async def test_a_paced_reply_is_never_resumed_since_its_seams_would_show_load():
    async with world(policy(merged(WINDOWS, timing={"pad_to_quantum": "all_requests"}), sensitive=True)) as w:
        assert "cannot be resumed" in (await w.send("prober", chat(max_tokens=64))).json["error"]["message"]


@pytest.mark.parametrize(("scale", "slips"), [(1, False), (0.4, True)])
async def test_calibrated_times_hold_under_full_load(scale, slips):
    sim, plan, rng = SimSettings(prefill=0.0002, cache="per_key"), plan_of(policy(PACED)), random.Random(0)
    async with driving(plan.backends[0], MemoryTransport(SimApp(sim)), rng, dense=False) as driver:
        proposal = await DeadlineCalibration(driver).run(300, 600, 0.001)
    times = {
        name: f"{getattr(proposal, name) * scale * 1000:.1f}ms"
        for name in ("first_token", "per_prompt_kb", "per_token")
    }
    async with world(policy(merged(PACED, timing=times)), main=SimApp(sim)) as w:

        async def lane(who):
            for _ in range(8):
                await w.send(
                    who, chat(" ".join(str(rng.randint(1000, 9999)) for _ in range(380)), max_tokens=40, stream=True)
                )

        await asyncio.gather(*(lane(who) for who in ("victim", "prober") * 3))
        assert w.state("prober").replies["ok"] == 24
        assert (w.state("prober").events["slips"] > 0) == slips
