"""Trouble slows the service, costs about one decision, and locks nobody out."""

import asyncio

import pytest

from partywall.controls.shares.core.backoff import Backoff, Level
from partywall.controls.shares.core.constants import OUTAGE_GROWTH
from partywall.controls.shares.core.jitter_buffer import JitterBuffer
from partywall.controls.shares.core.messages import Mark
from partywall.controls.shares.core.prices import share_slip_bits
from partywall.net.clock import now, sleep_until
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.sim.shares import SchedulerSettings
from tests.support.shares import FOLLOWING, SECRET, TICKS, decisions, engine, shares_policy
from tests.support.virtual import MemoryTransport
from tests.support.world import EPOCH, chat, world

NAMES = ("victim", "other", "prober", "mate")


async def busy(w, seconds, names=NAMES, streams=2, **fields):
    """Gives every reply. A client that is refused tries again after a second."""
    until, replies = now() + seconds, []

    async def client(name):
        while now() < until:
            replies.append(await w.send(name, chat(**{"max_tokens": 40, "stream": True} | fields)))
            await asyncio.sleep(replies[-1].status != 200)

    await asyncio.gather(*map(client, names * streams))
    return replies


def failed(replies):
    return [reply for reply in replies if reply.status != 200 or b'"error"' in reply.body]


def slips(w):
    return sum(w.state(name).events["slips"] for name in NAMES)


def api_server(app):
    """An application whose writes can be held up, as when the API server's process is."""

    async def pausable(exchange):
        outlet, writes = exchange.outlet, asyncio.Queue()

        class Held:
            def __getattr__(self, name):
                return lambda *arguments: writes.put_nowait((name, arguments))

        await sleep_until(pausable.paused_until)
        exchange.outlet = Held()
        running = asyncio.create_task(app(exchange))
        name = None
        while name not in ("end", "respond"):
            name, arguments = await writes.get()
            await sleep_until(pausable.paused_until)
            getattr(outlet, name)(*arguments)
        await running

    pausable.paused_until = 0.0
    return pausable


@pytest.mark.parametrize("ticks", [FOLLOWING, TICKS], ids=["following", "fixed"])
async def test_each_pause_of_the_engine_is_one_decision_and_a_line_in_the_log(ticks, caplog):
    async def pauses():
        for _ in range(5):
            await asyncio.sleep(8)
            app.shares.paused_until = now() + 3

    async with world(shares_policy(ticks=ticks), main=(app := engine())) as w:
        replies, _ = await asyncio.gather(busy(w, 45), pauses())
        assert not failed(replies) and not slips(w) and decisions(w) == {"stall": 5}
        assert [record.getMessage() for record in caplog.records].count("engine_stall") == 5


@pytest.mark.parametrize("slowdown", [1.6, 3])
async def test_a_slower_engine_is_followed_and_then_left_again(slowdown):
    async with world(shares_policy({"victim": "5%", "other": "5%"}), main=(app := engine())) as w:

        async def seconds():
            reply = await w.send("prober", chat(max_tokens=100))
            return reply.ended - reply.sent

        usual, app.shares.slowdown = await seconds(), slowdown
        assert not failed(await busy(w, 120, ("prober", "mate"), 1, max_tokens=200))
        assert await seconds() < 1.5 * slowdown * usual and not slips(w) and 0 < decisions(w)["stall"] < 14
        app.shares.slowdown = 1
        await asyncio.sleep(1800)
        assert await seconds() == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize("is_twin", [False, True])
async def test_a_pause_after_the_scheduler_is_one_decision(is_twin, monkeypatch):
    if is_twin:
        arrive = JitterBuffer.arrive
        monkeypatch.setattr(
            JitterBuffer,
            "arrive",
            lambda self, slot, mark, part, now: now <= self.deadline(mark.time) and arrive(self, slot, mark, part, now),
        )
    api, controls = api_server(app := engine()), {("main", 0): MemoryTransport(app)}
    async with world(shares_policy(), main=api, controls=controls) as w:
        load = asyncio.create_task(busy(w, 4, streams=8, max_tokens=150))
        await asyncio.sleep(0.5)
        api.paused_until = now() + 3
        assert not failed(await load)
        assert slips(w) == 32 if is_twin else (slips(w), decisions(w)) == (0, {"pause": 1})


async def test_short_pauses_that_keep_coming_lengthen_the_hold_until_they_fit_it():
    async def pauses():
        while True:
            await asyncio.sleep(1.01)
            api.paused_until = now() + 0.15

    api, controls = api_server(app := engine()), {("main", 0): MemoryTransport(app)}
    async with world(shares_policy(), main=api, controls=controls) as w:
        pausing = asyncio.create_task(pauses())
        assert not failed(await busy(w, 60, ("prober",), 1, max_tokens=2000))
        pausing.cancel()
        assert 0 < decisions(w)["pause"] - w.backend().plan.table.backoff.free < 5


@pytest.mark.parametrize("when_spent", ["refuse", "alert"])
async def test_a_tenant_whose_slips_cannot_be_paid_for_is_refused_unless_it_only_alerts(when_spent, caplog):
    document = shares_policy(metering={"leakage_budget_bits": 1000, "when_spent": when_spent})
    async with world(document, main=engine(mask=1)) as w:
        long = asyncio.create_task(w.send("prober", chat(max_tokens=5000, stream=True)))
        slow = [await w.send("prober", chat(structured_outputs={"regex": "a"})) for _ in range(45)]
        assert (await w.send("mate", chat())).status == 200
        if when_spent == "alert":
            assert {reply.status for reply in slow} == {400} and not failed([await long])
            assert "limit_passed" in [record.getMessage() for record in caplog.records]
        else:
            assert slow[-1].json["error"]["code"] == "leakage_budget_exceeded"
            assert 10 < sum(reply.status == 400 for reply in slow) <= 1000 // share_slip_bits(4, True)
            await long


@pytest.mark.parametrize("status", [429, 503])
async def test_an_engine_that_turns_everyone_away_is_one_outage(status):
    async def turning_away(exchange):
        await (app(exchange) if exchange.method == "GET" else asyncio.sleep(0))
        if exchange.method == "POST":
            exchange.outlet.respond(status, {}, b"{}")

    async with world(shares_policy(), main=(app := engine())) as w:
        w.engines["main"].app = turning_away
        refused = await busy(w, 120, ("prober",), 4, stream=False)
        assert {(reply.status, reply.headers["retry-after"]) for reply in refused} == {(503, "2")}
        assert (slips(w), decisions(w)) == (0, {"outage": 1})
        w.engines["main"].app = app
        await asyncio.sleep(3 + 120 * OUTAGE_GROWTH)
        assert not failed(await busy(w, 1))


@pytest.mark.parametrize("how", ["killed", "stopped"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_an_engine_that_is_lost_under_load_is_one_outage_and_an_error_in_seconds(how, streamed):
    controls = {("main", 0): MemoryTransport(app := engine())}
    async with world(shares_policy(), main=app, controls=controls) as w:
        body = chat(max_tokens=1000, stream=streamed)
        running = asyncio.gather(*(w.send(name, body) for name in ("victim", *["prober"] * 127)))
        await asyncio.sleep(2)
        lost, app.shares.paused_until = now(), now() + 1000
        for port in (controls["main", 0], w.engines["main"]) if how == "killed" else ():
            port.kill()
        replies = await running
        assert len(failed(replies)) == 128 and all(b"engine_unavailable" in reply.body for reply in replies)
        assert all(reply.status == 200 or "retry-after" in reply.headers for reply in replies)
        assert max(reply.ended for reply in replies) < lost + (3 if how == "killed" else 15)
        assert (slips(w), decisions(w)) == (0, {"outage": 1})
        assert w.account("prober", "leakage").unspent > 9_800_000


async def peek(exchange):
    body = await exchange.body()
    exchange.body = lambda *_: asyncio.sleep(0, body)
    return body


async def test_a_call_that_fails_alone_is_its_own_tenants_slip():
    async def choosy(exchange):
        if b"fail" in await peek(exchange):
            exchange.outlet.respond(500, {}, b"{}")
        else:
            await app(exchange)

    async with world(shares_policy(), main=(app := engine())) as w:
        w.engines["main"].app = choosy
        bad, good = await asyncio.gather(w.send("prober", chat("fail")), w.send("mate", chat(max_tokens=800)))
        assert (bad.status, good.status, decisions(w)) == (502, 200, {})
        assert [w.state(name).events["slips"] for name in ("prober", "mate")] == [1, 0]


async def test_one_stuck_reply_holds_the_others_up_only_for_a_while():
    async def choosy(exchange):
        await (stuck if b"stuck" in await peek(exchange) else app)(exchange)

    stuck = api_server(app := engine())
    async with world(shares_policy(), main=app) as w:
        w.engines["main"].app = choosy
        both = [
            asyncio.create_task(w.send(name, chat(text, max_tokens=300, stream=True)))
            for name, text in (("prober", "stuck"), ("mate", "free"))
        ]
        await asyncio.sleep(0.5)
        stuck.paused_until = now() + 20
        late, free = await asyncio.gather(*both)
        assert not failed([late, free]) and len(late.text.split()) == 300 and free.ended < late.ended - 15
        assert [w.state(name).events["slips"] for name in ("prober", "mate")] == [1, 0] and decisions(w) == {"pause": 1}


@pytest.mark.parametrize(
    "fields", [{}, {"tools": [{"type": "function", "function": {"name": "f"}}]}], ids=["", "tools"]
)
async def test_every_lane_can_run_at_once_with_no_cap_on_tokens(fields):
    document = shares_policy(ticks=FOLLOWING | {"grammar_allowance": "50ms"})
    async with world(document, main=engine(context=131_072, sequences=1024)) as w:
        body = {name: value for name, value in chat(**fields).items() if name != "max_tokens"}
        assert not failed(await asyncio.gather(*(w.send("prober", body) for _ in range(256)))) and not slips(w)


@pytest.mark.parametrize("offset", [0.05, -0.05, 7, -7])
async def test_an_engine_whose_clock_is_off_is_served_as_any_other(offset):
    async with world(shares_policy(), main=(app := engine(epoch=EPOCH + offset))) as w:
        await asyncio.sleep(1)
        replies = await busy(w, 3)
        assert not failed(replies) and (slips(w), decisions(w)) == (0, {})
        assert max(reply.ended - reply.sent for reply in replies) < 1.5
        app.shares._epoch += 0.02
        await asyncio.sleep(1)
        assert not failed(await busy(w, 3)) and (slips(w), decisions(w)) == (0, {"offset": 1})


async def test_a_plain_reply_may_take_longer_than_the_timeout():
    async with world(shares_policy(ticks=TICKS | {"tick": "237ms", "hold": "500ms"}), main=engine()) as w:
        reply = await w.send("prober", chat(max_tokens=1500))
        assert (reply.status, reply.ended - reply.sent > 300, slips(w)) == (200, True, 0)


@pytest.mark.parametrize(("spacing", "is_late"), [("0ms", True), ("8ms", False)])
async def test_a_burst_is_sent_at_a_rate_that_the_api_server_can_keep(spacing, is_late):
    app = SimApp(SimSettings(cache_blocks=512), SchedulerSettings(SECRET, EPOCH, per_request=0.004))
    async with world(shares_policy(ticks=FOLLOWING | {"spacing": spacing}), main=app) as w:
        assert not failed(await asyncio.gather(*(w.send("prober", chat()) for _ in range(100))))
        assert bool(slips(w)) == is_late


def test_a_step_of_only_a_dropped_stream_holds_nobody_up():
    barrier = JitterBuffer()
    barrier.hold = 10
    for slot in (0, 1):
        barrier.join(slot, 0)
    barrier.arrive(0, Mark(200, due=0b001, previous=100, previous_due=0b100), "part", 190)
    steps, missing = barrier.release(barrier.next_time(190), 210)
    assert (len(steps), missing, barrier.pauses) == (1, set(), 0)
    barrier.arrive(0, Mark(400, due=0b001, previous=300, previous_due=0b010), "part", 390)
    assert barrier.release(barrier.next_time(390), 410) == ([], set())


def test_the_hold_after_a_pause_does_not_follow_the_steps_that_it_held():
    def hold_after_pauses(other_steps):
        barrier = JitterBuffer()
        barrier.hold, barrier.level = 10_000, Level(Backoff(free=1))
        for first in (1_000_000, 2_000_000, 3_000_000):
            for time in (first, *(first + later for later in other_steps)):
                barrier.arrive(0, Mark(time, due=1), "part", first + 26_000)
            while barrier.first:
                barrier.release(time := barrier.next_time(max(first + 26_000, time)), time)
        return barrier.pauses, barrier.hold_at(10_000_000)

    assert hold_after_pauses([]) == hold_after_pauses([4000]) and hold_after_pauses([])[1] > 10_000
