"""A gateway's start, a reload and an engine's restart look the same, whatever a sensitive tenant does meanwhile."""

import asyncio
import random

import pytest

from partywall.controls.shares import canary, link
from partywall.controls.shares.control import Shares
from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.errors import UserError
from partywall.net.clock import now, sleep_until
from partywall.wire.words import random_text
from tests.support.shares import TICKS, engine, link_of, shares_policy
from tests.support.virtual import MemoryTransport, run
from tests.support.world import chat, world

START = 1100
SAMPLING = {"samples": True}


async def probes(w, who, seconds, every=0.37, start=START):
    """What a tenant sees of sampled requests that it sends at fixed times."""

    async def one(at):
        await sleep_until(at)
        reply = await w.send(who, chat(stream=True))
        times = [round(at, 5) for at, _ in reply.writes]
        return reply.status, reply.text if reply.status == 200 else reply.body, times

    return await asyncio.gather(*(one(start + 0.013 + every * number) for number in range(int(seconds / every))))


async def queue_up(w, count, at=START - 1):
    await sleep_until(at)
    texts = [random_text(random.Random(seed), 1500) for seed in range(count)]
    await asyncio.gather(*(w.send("victim", chat(text, max_tokens=100, stream=True)) for text in texts))


async def a_start(observer, busy):
    app = engine(**SAMPLING)
    async with world(shares_policy(), main=app) as first:
        noise = asyncio.create_task(queue_up(first, 20 * busy))
        await sleep_until(START)
        async with world(shares_policy(), main=app, wait=False) as second:
            seen = await probes(second, observer, 20)
        await noise
    return seen


async def a_reload(observer, busy):
    async with world(shares_policy(ticks=TICKS | {"tick": "200ms", "hold": "300ms"}), main=engine(**SAMPLING)) as w:
        await sleep_until(START - 5)
        await w.reload(shares_policy())
        await queue_up(w, busy, START - 4)
        return await probes(w, observer, 3)


async def a_late_reload(observer, busy):
    """The control port is down while the gateway reloads, so the table comes after its time."""
    controls = {("main", 0): MemoryTransport(app := engine(**SAMPLING))}
    async with world(shares_policy(ticks=TICKS | {"tick": "200ms", "hold": "300ms"}), main=app, controls=controls) as w:
        noise = asyncio.create_task(queue_up(w, 8 * busy, START - 3))
        await sleep_until(START - 2.1)
        controls["main", 0].down = True
        await w.reload(shares_policy())
        await sleep_until(START - 0.1)
        controls["main", 0].down = False
        seen, _ = await asyncio.gather(probes(w, observer, 3, 0.11), noise)
    return seen


async def a_stalled_control_port(observer, busy):
    app = engine(**SAMPLING)

    async def stalling(exchange):
        message = await exchange.body()
        await sleep_until(START + 25 if START < now() < START + 25 else 0)
        status, answer = app.shares.answer(message)
        exchange.outlet.respond(status, {}, answer)

    async with world(shares_policy(), main=app, controls={("main", 0): MemoryTransport(stalling)}) as w:
        await sleep_until(START - 1)
        hang_ups = [w.send("victim", chat(max_tokens=500, stream=True), hang_up_after=1.05) for _ in range(busy)]
        seen, *_ = await asyncio.gather(probes(w, observer, 30), *hang_ups)
    return seen


async def a_restart(observer, busy):
    controls = {("main", 0): MemoryTransport(app := engine(**SAMPLING))}

    async def restart(w):
        await sleep_until(START + 0.01)
        ports = controls["main", 0], w.engines["main"]
        for port in ports:
            port.kill()
        successor = engine(seed=9, **SAMPLING)
        for port in ports:
            await asyncio.sleep(2)
            port.app, port.down = successor, False

    async def victim(w):
        await probes(w, "victim", 12 * busy, every=0.047, start=START - 1)

    async with world(shares_policy(), main=app, controls=controls) as w:
        seen, *_ = await asyncio.gather(probes(w, observer, 22, 0.11), restart(w), victim(w))
    return seen


@pytest.mark.parametrize("observer", ["prober", "other"])
@pytest.mark.parametrize("event", [a_start, a_reload, a_late_reload, a_stalled_control_port, a_restart])
def test_an_event_shows_nothing_of_a_sensitive_tenant(event, observer):
    alone = run(event(observer, busy=False))
    assert alone[-1][0] == 200 and (event not in (a_start, a_restart) or 503 in {status for status, *_ in alone})
    assert run(event(observer, busy=True)) == alone


def canaries_join_the_shares_queue(monkeypatch):
    send = canary._RankCheck._send
    monkeypatch.setattr(canary._RankCheck, "_send", lambda *a, looks_up=False, **k: send(*a, **k))


def tables_wait_for_a_real_step(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_idle_until", lambda self, now: self._pass_steps(now))


def the_victim_reports_an_outage(monkeypatch):
    admit = Shares.admit
    monkeypatch.setattr(
        Shares, "admit", lambda self, each: (admit(self, each), setattr(each, "is_public", each.tenant.name != "other"))
    )


def requests_draw_from_one_stream(monkeypatch):
    monkeypatch.setattr("partywall.gateway.engine.adapters.vllm.Vllm.seed", lambda *arguments: None)


@pytest.mark.parametrize(
    ("event", "observer", "twin"),
    [
        (a_start, "prober", canaries_join_the_shares_queue),
        (a_reload, "prober", tables_wait_for_a_real_step),
        (a_restart, "other", the_victim_reports_an_outage),
        (a_reload, "prober", requests_draw_from_one_stream),
    ],
)
def test_leaky_twins_are_told_apart(event, observer, twin, monkeypatch):
    twin(monkeypatch)
    assert run(event(observer, busy=True)) != run(event(observer, busy=False))


def test_a_start_takes_as_long_with_a_hundred_shares_as_with_one():
    async def seconds(count):
        sizes, app = dict.fromkeys(map(str, range(count)), "0.5%"), engine(cache_blocks=8192, sequences=256)
        async with world(shares_policy(sizes, ticks=TICKS), main=app) as w:
            assert all(map(link_of(w).serves, sizes))
            return now() - 1000

    assert run(seconds(100)) <= run(seconds(1)) + 1


async def test_sensitive_tenants_are_back_as_soon_after_the_eighth_restart_as_after_the_first():
    controls, waits = {("main", 0): MemoryTransport(app := engine())}, []
    async with world(shares_policy(), main=app, controls=controls) as w:
        for number in range(8):
            await sleep_until(START + 100 * number + 0.1)  # Not at the same instant as a poll.
            ports, successor = (controls["main", 0], w.engines["main"]), engine(seed=1 + number)
            for port in ports:
                port.kill()
            for port in ports:
                await asyncio.sleep(3)
                port.app, port.down = successor, False
            back = now()
            while (await w.send("victim", chat())).status != 200:
                await asyncio.sleep(0.5)
            waits.append(now() - back)
    assert max(waits) < min(waits) + 1 and max(waits) < 10


async def test_a_scheduler_that_fails_its_canaries_is_checked_ever_more_rarely(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_attempt", lambda self, time: (0, self.cutoff + 1))
    times, put_off = [], link.ShareLink._put_off_check
    monkeypatch.setattr(link.ShareLink, "_put_off_check", lambda *a: (times.append(now()), put_off(*a)))
    async with world(shares_policy(), main=engine()):
        await asyncio.sleep(200)
    assert 4 <= len(times) <= 8


async def test_a_reload_that_fails_moves_no_request_to_the_pool():
    def document(sensitive, pool):
        result = shares_policy(sensitive, [*pool, "mate"], TICKS)
        main = result["backends"][0]
        small = main | {"name": "small", "url": "http://small", "tenants": ["other", "mate"]}
        return result | {"backends": [main | {"tenants": ["victim", "prober"]}, small]}

    async with world(document(["victim", "other"], ["prober"]), main=(app := engine()), small=engine()) as w:
        running = asyncio.create_task(w.send("victim", chat(max_tokens=500)))
        with pytest.raises(UserError, match="KV blocks"):
            await w.reload(document({"other": "0.1%"}, ["victim", "prober"]))
        await asyncio.sleep(3)
        assert [entry.share for entry in app.shares.dispatcher.entries.values()] == ["victim"]
        assert (await running).status == 200
