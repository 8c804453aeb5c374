"""Serving with shares: what tenants get, and what stops sensitive traffic."""

import asyncio
import json
import random

import pytest

from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.messages import CONTROL_PATH, Order, Proposal, Stamp
from partywall.controls.shares.seal import Seal
from partywall.errors import UserError
from partywall.gateway.process.metrics import render
from partywall.net.clock import now
from partywall.policy.resolve import PolicyProblems
from partywall.sim.app import SimApp
from partywall.sim.batcher import Batchers
from partywall.wire.routes import DIALECTS
from partywall.wire.words import random_text
from tests.support.shares import SECRET, TICKS, engine, shares_policy
from tests.support.virtual import MemoryTransport
from tests.support.world import EPOCH, chat, plan_of, policy, send, world

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def words(count, seed=0):
    return random_text(random.Random(seed), count)


def causes(caplog):
    return " ".join(str(vars(record)) for record in caplog.records if "shares_stopped" in record.getMessage())


async def statuses(w, *names):
    return [(await w.send(name, chat(stream=streamed))).status for name in names for streamed in (False, True)]


@pytest.mark.parametrize("who", ["victim", "prober"])
@pytest.mark.parametrize("route", ["chat", "completions", "responses", "messages"])
async def test_a_reply_says_what_it_would_without_shares(route, who):
    dialect, texts = DIALECTS[route], []
    for document in (policy(), shares_policy()):
        async with world(document, main=engine()) as w:
            body = dialect.simple_request(words(1500), 300)
            plain, streamed = [await w.send(who, body | {"stream": s}, dialect.path) for s in (False, True)]
            pieces = [piece.text for event in streamed.events for piece in dialect.split(event)]
            texts += [dialect.reply_text(plain.json), "".join(pieces)]
            assert b"partywall" not in plain.body + streamed.body and "x-partywall-marks" not in plain.headers
            assert not w.state(who).events["slips"]
    assert len(set(texts)) == 1 and len(texts[0].split()) == 300


async def test_a_share_keeps_its_cache_hits_and_their_speed_while_the_pool_floods():
    document = shares_policy(ticks=TICKS, scheduling={"lending": False}, timing={"round_frames": 1})
    async with world(document, main=engine()) as w:
        cold = await w.send("victim", chat(words(1500), tools=TOOLS))
        await asyncio.gather(*(w.send("prober", chat(words(2000, seed))) for seed in range(1, 20)))
        warm = await w.send("victim", chat(words(1500), tools=TOOLS))
        assert cold.status == warm.status == 200 and warm.ended - warm.sent < (cold.ended - cold.sent) / 2


async def test_a_watcher_sees_frames_of_one_size_from_a_time_that_no_cache_hit_moves():
    async with world(shares_policy(), main=engine()) as w:
        replies = [await w.send("victim", chat(words(1500), stream=True, max_tokens=30)) for _ in range(2)]
        assert {len(data) for reply in replies for _, data in reply.writes} == {512}
        assert [len(reply.writes) % 8 for reply in replies] == [0, 0]
        cold, warm = (reply.writes[0][0] - reply.sent for reply in replies)
        assert abs(cold - warm) <= 0.052


async def test_a_request_is_as_large_as_its_share_holds_and_the_error_is_one_that_clients_act_on():
    async with world(shares_policy(), main=engine()) as w:
        for streamed in (False, True):
            reply = await w.send("victim", chat(words(2100), stream=streamed))
            assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")
            assert "2048 tokens" in reply.json["error"]["message"]
        assert (await w.send("victim", chat(words(1900), max_tokens=5000))).json["usage"]["total_tokens"] == 2048
        assert (await w.send("prober", chat(words(2100)))).status == 200
        assert (await w.send("prober", chat(words(9000)))).status == 400
        assert not w.state("victim").events["slips"] + w.state("prober").events["slips"]


async def test_what_cannot_be_kept_to_a_share_is_refused_and_no_client_chooses_one():
    async with world(shares_policy(), main=engine()) as w:
        reply = await w.send("prober", {"input": "x"}, "/v1/embeddings")
        assert reply.status == 400 and "share" in reply.json["error"]["message"]
        assert (await w.send("prober", chat(bad_words=["x"]))).status == 400
        await w.send("victim", chat())
        await w.send("prober", chat(vllm_xargs=w.received()[-1]["vllm_xargs"]))
        assert Seal(SECRET).read_stamp(w.received()[-1]["vllm_xargs"]["partywall"]).share == ""


async def test_a_hang_up_frees_the_share_at_no_charge():
    async with world(shares_policy(), main=(app := engine())) as w:
        for streamed in (False, True):
            await w.send("victim", chat(max_tokens=2000, stream=streamed), hang_up_after=0.5)
            await asyncio.sleep(0.2)
            assert not app.shares.dispatcher.entries
        await asyncio.sleep(1)
        assert not w.state("victim").in_flight and not w.state("victim").events["slips"]


async def test_a_hang_up_that_comes_too_late_to_matter_is_still_charged():
    app = engine()

    async def slow(exchange):
        message = await exchange.body()
        await asyncio.sleep(0.5 * (b'"hang_ups":[[' in message))
        status, answer = app.shares.answer(message)
        exchange.outlet.respond(status, {}, answer)

    async with world(shares_policy(ticks=TICKS), main=app, controls={("main", 0): MemoryTransport(slow)}) as w:
        await w.send("prober", chat(max_tokens=20, stream=True), hang_up_after=0.2)
        await asyncio.sleep(2)
        assert w.state("prober").events["slips"] == 1


@pytest.mark.parametrize(
    ("app", "cause"),
    [
        (SimApp, "not a scheduler"),
        (lambda: engine(secret=b"another secret, as long"), "PARTYWALL_SECRET is not the same"),
        (lambda: engine(epoch=EPOCH - 100), "clock is more than 30 s"),
        (lambda: engine(cache_blocks=7, block=1024), "would have 1 of the engine's 7 KV blocks"),
    ],
)
async def test_without_a_scheduler_that_agrees_only_the_pool_is_served(app, cause, caplog):
    async with world(shares_policy(main={"prefix_cache": True}), main=app()) as w:
        assert await statuses(w, "victim") == [503, 503] and cause in causes(caplog)
        if "30 s" not in cause:
            assert await statuses(w, "prober") == [200, 200]
        assert "victim" not in {Seal(SECRET).read_stamp(body["vllm_xargs"]["partywall"]).share for body in w.received()}


def ignores_stamps(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_attempt", lambda self, time: (0, self.cutoff + 1))


def has_one_cache(monkeypatch):
    monkeypatch.setattr(Batchers, "queue", lambda self, share: self.shares[""])


@pytest.mark.parametrize(("fault", "cause"), [(ignores_stamps, "does not wait"), (has_one_cache, "reused across")])
async def test_canaries_catch_a_scheduler_that_agrees_and_does_otherwise(fault, cause, monkeypatch, caplog):
    fault(monkeypatch)
    async with world(shares_policy(), main=engine()) as w:
        assert await statuses(w, "victim") == [503, 503] and cause in causes(caplog)


@pytest.mark.parametrize(("other", "cause"), [(SimApp, "without marks"), (lambda: engine(seed=5), "one engine")])
async def test_a_control_port_of_another_engine_is_caught(other, cause, caplog):
    async with world(shares_policy(), main=other(), controls={("main", 0): MemoryTransport(engine())}) as w:
        assert await statuses(w, "victim", "prober") == [503, 503, 200, 200] and cause in causes(caplog)


@pytest.mark.parametrize("streamed", [False, True])
async def test_one_reply_without_marks_stops_sensitive_traffic(streamed, caplog):
    async with world(shares_policy(), main=engine()) as w:
        w.engines["main"].app = SimApp()
        assert (await w.send("prober", chat(stream=streamed))).status == 502
        assert await statuses(w, "victim", "prober") == [503, 503, 200, 200] and "marks" in causes(caplog)


async def test_a_lost_scheduler_stops_sensitive_traffic_until_it_or_its_successor_passes(caplog):
    controls = {("main", 0): MemoryTransport(app := engine())}
    async with world(shares_policy(), main=app, controls=controls) as w:
        controls["main", 0].down = True
        await asyncio.sleep(0.3)
        assert await statuses(w, "victim", "prober") == [503, 503, 200, 200] and "no scheduler" in causes(caplog)
        controls["main", 0].down = False
        controls["main", 0].app = w.engines["main"].app = engine(seed=9)
        await asyncio.sleep(0.3)
        assert await statuses(w, "victim") == [503, 503]
        await asyncio.sleep(5)
        assert await statuses(w, "victim", "prober") == [200] * 4


async def test_sensitive_tenants_come_go_and_change_size_on_a_reload():
    async with world(shares_policy(["victim"]), main=(app := engine())) as w:
        running = asyncio.gather(*(w.send(name, chat(words(1000), max_tokens=200)) for name in ("victim", "prober")))
        await asyncio.sleep(1)
        await w.reload(shares_policy({"victim": "40%", "mate": "10%"}, ["prober"]))
        assert await statuses(w, "victim", "mate", "prober") == [200] * 6
        assert {name: each.largest for name, each in app.shares.batchers.shares.items()} == {
            "": 4112,
            "mate": 816,
            "victim": 3264,
        }
        assert [reply.status for reply in await running] == [200, 200]
        with pytest.raises(UserError, match="KV blocks"):
            await w.reload(shares_policy({"victim": "0.1%"}))
        await asyncio.sleep(3)
        assert await statuses(w, "victim", "mate") == [200] * 4
        await w.reload(shares_policy([], ["victim", "prober"]))
        await asyncio.sleep(0.5)
        assert await statuses(w, "victim") == [200] * 2 and list(app.shares.batchers.shares) == [""]


async def test_replicas_share_a_scheduler_and_the_later_policy_wins(caplog):
    app = engine()
    async with world(shares_policy(), main=app) as a, world(shares_policy(), main=app) as b:
        assert await statuses(a, "victim") + await statuses(b, "victim") == [200] * 4
        await b.reload(changed := shares_policy({"victim": "30%", "other": "25%"}))
        await asyncio.sleep(10)
        assert await statuses(a, "victim", "other") + await statuses(b, "victim") == [503, 503] + [200] * 4
        assert "loaded later" in causes(caplog)
        await a.reload(changed)
        assert await statuses(a, "victim") == [200, 200]


async def test_every_rank_has_a_scheduler_and_a_tenant_stays_on_one():
    ranks = [engine(seed=rank) for rank in range(2)]

    async def server(exchange):
        await ranks[int(exchange.headers.get("x-data-parallel-rank", 0))](exchange)

    controls = {("main", rank): MemoryTransport(app) for rank, app in enumerate(ranks)}
    document = shares_policy(main={"ranks": 2}, caching={"kv_cache_scope": "none"})
    async with world(document, main=server, controls=controls) as w:
        assert await statuses(w, "victim", "victim") == [200] * 4
        sent = [headers for _, headers, body in w.engines["main"].sent if b"hello there" in body]
        assert len({headers["x-data-parallel-rank"] for headers in sent}) == 1
        controls["main", 1].down = True
        await asyncio.sleep(0.3)
        assert await statuses(w, "victim", "other") == [503] * 4


async def test_the_control_port_hears_only_fresh_messages_of_its_version_with_the_secret():
    control, message = MemoryTransport(engine()), Order(int((EPOCH + now()) * 1e6), "n")
    good = Seal(SECRET).close(message)
    bad = [
        b"",
        good.split(b" ", 2)[2],
        b"1" + good[1:],
        good + b" ",
        Seal(SECRET).write_stamp(Stamp("n", "", 0)).encode(),
    ]
    assert [(await send(control, None, body, CONTROL_PATH)).status for body in [good, *bad]] == [200] + [403] * 5
    await asyncio.sleep(31)
    assert (await send(control, None, good, CONTROL_PATH)).status == 403


async def test_metrics_show_each_shares_use_and_the_lag():
    async with world(shares_policy(ticks=TICKS), main=(app := engine())) as w:

        async def metrics():
            await asyncio.sleep(0.3)
            lines = b"".join(await render(w.runtime)).decode().splitlines()
            return {line.split()[0]: float(line.split()[1]) for line in lines if not line.startswith("#")}

        before, used = await metrics(), 'partywall_share_used_seconds_total{backend="main",rank="0",share="victim"}'
        reply = asyncio.create_task(w.send("victim", chat(words(1000), max_tokens=100)))
        await reply
        # It pays for a hundred passes of its own.
        assert (await metrics())[used] - before[used] == pytest.approx(0.09 + 100 * 0.0026, abs=0.03)
        reply = asyncio.create_task(w.send("victim", chat(max_tokens=200)))
        await metrics()
        app.shares.paused_until = now() + 1
        await asyncio.sleep(0.3)
        assert 0.3 < (await metrics())['partywall_engine_lag_seconds{backend="main",rank="0"}'] < 0.6
        await reply
        assert (await metrics())['partywall_stalls_total{backend="main",kind="stall"}'] == 1
        assert before['partywall_share_in_force{backend="main",share="victim"}'] == 1


async def test_the_gateway_names_what_it_needs_before_it_serves(monkeypatch):
    with pytest.raises(UserError, match="calibrate POLICY --write"):
        await world(shares_policy(ticks=None), main=engine()).__aenter__()
    monkeypatch.delenv("PARTYWALL_SECRET")
    with pytest.raises(UserError, match="PARTYWALL_SECRET is not set"):
        await world(shares_policy(), main=engine()).__aenter__()


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (shares_policy(ticks=None, main={"control": None}), "`control` on the backend"),
        (shares_policy(scheduling={"sensitive_tenants": "shared"}), "must be shares"),
        (shares_policy({"a": "60%", "b": "40%"}), "add up to 100%"),
        (shares_policy(main={"engine": "sglang"}), "only vLLM"),
        (shares_policy(main={"replicas": 2}), "a backend with a `control` of its own"),
        (shares_policy(main={"speculation": "shared_pool"}), "no eligible backend"),
        (shares_policy(timing={"pad_to_quantum": "all_requests"}), "not for a backend with shares"),
        (shares_policy(ticks=TICKS | {"tick": "2ms"}), "empty step"),
        (shares_policy(scheduling={"max_choices": 2}), "must be 1"),
    ],
)
def test_a_policy_that_shares_cannot_keep_is_refused(document, cause):
    with pytest.raises(PolicyProblems, match=cause):
        plan_of(document)


@pytest.mark.parametrize(("rule", "drafts"), [("off_for_sensitive", False), ("padded", False), ("allowed", True)])
def test_one_speculating_backend_serves_everyone(rule, drafts):
    plan = plan_of(shares_policy(main={"speculation": "private"}, timing={"speculative_decoding": rule}))
    assert plan.backends[0].table.shares["victim"].speculates is drafts


async def test_a_scheduler_that_loses_its_table_during_the_canaries_is_checked_again():
    app = engine()

    async def forgetful():
        await asyncio.sleep(0.4)
        time = int((EPOCH + now()) * 1e6)
        app.shares.answer(Seal(SECRET).close(Order(time, proposal=Proposal(None, time + 10**6))))

    forgetting = asyncio.create_task(forgetful())
    async with world(shares_policy(), main=app) as w:
        await forgetting
        await asyncio.sleep(20)
        assert await statuses(w, "victim") == [200, 200]


async def test_a_late_admission_is_charged_even_if_the_reply_is_an_error():
    async with world(shares_policy(), main=(app := engine())) as w:

        async def rejecting(exchange):
            mark = {
                "time": int((EPOCH + now() + 0.1) * 1e6),
                "scheduler": app.shares.dispatcher.name,
                "share": "",
                "attempt": 3,
                "cutoff": 1,
            }
            exchange.outlet.respond(400, {"x-partywall-marks": json.dumps([mark])}, b"{}")

        w.engines["main"].app = rejecting
        assert (await w.send("prober", chat())).status == 400 and w.state("prober").events["slips"] == 1


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_reply_that_waited_for_an_earlier_one_frees_its_lane_when_it_left(streamed):
    async with world(shares_policy(scheduling={"lanes": 2, "ordering_leak_mitigation": True}), main=engine()) as w:
        bodies = [chat(max_tokens=tokens, stream=streamed) for tokens in (100, 2, 2, 2)]
        replies = await asyncio.gather(*(w.send("prober", body) for body in bodies))
        assert [reply.status for reply in replies] == [200] * 4 and not w.state("prober").events["slips"]


async def test_a_hang_up_is_sent_again_until_the_scheduler_has_it():
    app, lost = engine(), []

    async def lossy(exchange):
        message = await exchange.body()
        if b'"hang_ups":[[' in message and not lost:
            lost.append(message)
            exchange.outlet.respond(500, {}, b"")
        else:
            status, answer = app.shares.answer(message)
            exchange.outlet.respond(status, {}, answer)

    async with world(shares_policy(), main=app, controls={("main", 0): MemoryTransport(lossy)}) as w:
        await w.send("victim", chat(max_tokens=2000, stream=True), hang_up_after=0.5)
        await asyncio.sleep(2)
        assert lost and not app.shares.dispatcher.entries


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_replies_of_a_tenant_that_is_no_longer_sensitive_finish(streamed):
    async with world(shares_policy(), main=(app := engine())) as w:
        body = chat(words(500), max_tokens=200, stream=streamed)
        whole = await w.send("victim", body)
        running = asyncio.gather(*(w.send("victim", body) for _ in range(5)))
        await asyncio.sleep(1)
        await w.reload(shares_policy(["other"], ["victim", "prober"]))
        await asyncio.sleep(0.6)
        assert "victim" not in app.shares.batchers.shares
        assert [(reply.status, reply.text) for reply in await running] == [(200, whole.text)] * 5
        assert not w.state("victim").events["slips"]


async def test_a_grammar_that_is_too_slow_ends_its_own_request_and_its_sender_pays():
    async with world(shares_policy(), main=engine(mask=0.455)) as w:
        bodies = {"prober": chat(max_tokens=50, structured_outputs={"regex": "a+"}), "victim": chat(max_tokens=50)}
        slow, beside = await asyncio.gather(*(w.send(name, body) for name, body in bodies.items()))
        assert slow.status == 400 and "grammar" in slow.json["error"]["message"] and beside.status == 200
        assert [w.state(name).events["slips"] for name in bodies] == [1, 0]
