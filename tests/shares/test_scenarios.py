"""The same observer's traffic through the whole gateway, once with a sensitive tenant idle and once with it busy."""

import asyncio
import random
import re

import pytest

from partywall.controls.shares.control import Shares
from partywall.net.clock import now, sleep_until
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.routes import DIALECTS
from partywall.wire.words import random_text
from tests.support.backends import resolver
from tests.support.fleet import peek
from tests.support.replicas import replicas
from tests.support.shares import FOLLOWING, decisions, engine, shares_policy
from tests.support.virtual import run
from tests.support.world import CHAT, EPOCH, backend, chat, policy, tenant, world

START = 1100
UNMETERED = ["/ready", "/health", "/v1/models", "/v1/models/simulated", "/metrics", CHAT]
ROUTES = ["chat", "chat", "completions", "responses", "messages", "count_tokens"]


async def seen_at(w, time, who, body, path=CHAT, hang_up=None):
    await sleep_until(time)
    reply = await w.send(who, body, path, None, hang_up)
    text = reply.body.replace(reply.headers.get("x-request-id", "?").encode(), b"")
    writes = [(round(at, 5), len(data)) for at, data in reply.writes]
    # A client that hangs up can cut an id in half.
    return reply.status, reply.headers | {"x-request-id": ""}, writes, text[:-30] if hang_up else text


def traffic(gateways, who, count, seconds, tokens=(3, 20, 200), start=START, streams=0.7, words=(3, 40, 300, 900)):
    """Every route, with the unmetered ones and wrong requests too."""
    rng = random.Random(who)
    texts = [random_text(rng, n) for n in words]
    wrong = [chat(model="none"), chat(max_tokens=10**6), chat(logprobs=True), b"{", chat(n=2), chat(oddity=1)]
    wrong.append(chat(random_text(rng, 7000)))
    for _ in range(count):
        w, time, kind = rng.choice(gateways), start + rng.uniform(0, seconds), rng.random()
        if kind < 0.12:
            yield seen_at(w, time, who, None, rng.choice(UNMETERED))
        elif kind < 0.2:
            yield seen_at(w, time, who, rng.choice(wrong))
        else:
            dialect = DIALECTS[rng.choice(ROUTES)]
            body = dialect.simple_request(rng.choice(texts), rng.choice(tokens))
            body = body | {"stream": rng.random() < streams} if dialect.limit_field else {"messages": body["messages"]}
            if dialect.name == "chat" and rng.random() < 0.3:
                body["response_format"] = {"type": "json_object"}
            yield seen_at(w, time, who, body, dialect.path, rng.uniform(0.01, 1) if rng.random() < 0.2 else None)


async def play(gateways, observer, busy, count, seconds, during=(), **shape):
    victims = traffic(gateways, "victim", count * busy, seconds, **shape | {"tokens": (3, 60, 400)})
    assert now() < shape.get("start", START)
    others = asyncio.gather(*traffic(gateways, "mate", count // 2, seconds, **shape), *victims, *during)
    seen = await asyncio.gather(*traffic(gateways, observer, count, seconds, **shape))
    await others
    assert any(status == 200 and len(writes) > 2 for status, _, writes, _ in seen)
    return seen, [w.state(observer).events["slips"] for w in gateways]


def large(busy):
    return engine(seed=busy, cache_blocks=2048)


def stall(w, moments):
    """Each moment has a time, and how many graces late the first step of the pool's after that time finishes."""
    shares = w.engines["main"].app.shares
    step = shares.dispatcher.step

    def stalling(time):
        made = step(time)
        if moments and (end := made.end / 1e6 - EPOCH) >= START + moments[0][0] and shares.dispatcher.admitted[""]:
            shares.paused_until = end + (made.lead + moments.pop(0)[1] * (made.grace - made.lead)) / 1e6
        return made

    shares.dispatcher.step = stalling


async def pace(observer, busy):
    """Creeping stalls raise the pace, and the observer goes on while it falls again."""
    async with world(shares_policy(), main=large(busy)) as w:
        stall(w, [(1 + 2 * n, late) for n in range(4) for late in (0.9, 4)])
        long = [seen_at(w, START + 3 * n, "mate", chat(max_tokens=600, stream=True)) for n in range(3)]
        seen = await play([w], observer, busy, 60, 300, long)
        assert decisions(w)["stall"] >= 4
        return seen, decisions(w)


async def many_streams(observer, busy):
    """More streams than the chunks' spacing carries, so that chunks merge and the allowance grows."""
    document = shares_policy(ticks=FOLLOWING | {"chunk_spacing": "1ms"})
    async with world(document, main=engine(seed=busy, cache_blocks=8192, sequences=256)) as w:
        return await play([w], observer, busy, 60, 3, streams=0.95, tokens=(20, 100), words=(3, 40))


async def limits(observer, busy):
    """A rate limit, quotas, and full lanes and queues, with their headers."""
    metering = {"rate_limit": {"requests": 15, "per": "7s"}}
    metering["per_tenant_query_quota"] = {"requests": 40, "tokens": 90_000, "per": "25s"}
    scheduling = {"lanes": 2, "max_queued": 3, "ordering_leak_mitigation": True}
    async with world(shares_policy(metering=metering, scheduling=scheduling), main=large(busy)) as w:
        seen, slips = await play([w], observer, busy, 120, 30)
        assert 429 in [status for status, *_ in seen]
        return seen, slips


async def canaries(observer, busy):
    """The observer and the victim work right through a round of canaries."""
    async with world(shares_policy(main={"check_every": "2m"}), main=large(busy)) as w:
        before = len(w.engines["main"].sent)
        seen = await play([w], observer, busy, 60, 30, start=round(now()) + 115)
        assert sum(b"Canary: " in body for _, _, body in w.engines["main"].sent[before:]) > 20
        return seen


async def three_gateways(observer, busy):
    """They share a store whose latency follows the victim."""
    rng, document = random.Random(busy), shares_policy(scheduling={"lanes": 64})
    async with replicas(document, 3, lambda: 0.0005 + busy * 0.002 * rng.random(), main=large(busy)) as gateways:
        stall(gateways[0], [(101, 3), (104, 6), (107, 3)])
        long = [seen_at(gateways[0], START + 100, "mate", chat(max_tokens=1500, stream=True))]
        return await play(gateways, observer, busy, 60, 15, long, start=START + 100), list(map(decisions, gateways))


async def mixed_fleet(observer, busy):
    """Replicas with shares come and go in DNS. Of two stock ones, one dies and one fails for a while."""
    a, b, c, dying, failing = (f"10.0.0.{n}" for n in range(1, 6))
    document, names, stock = (
        shares_policy(main={"discover": "dns"}),
        {"main": {a, b}, "stock": {dying, failing}},
        SimApp(),
    )
    document["backends"].append(backend(name="stock", discover="dns", check_every="1d"))

    async def flaky(exchange):
        if exchange.method == "POST" and START + 20 < now() < START + 26:
            return exchange.outlet.respond(500, {}, b"{}")
        return await stock(exchange)

    async def operate():
        for time, addresses in {5: {a, b, c}, 15: {b, c}, 35: {c}, 42: {a, c}}.items():
            await sleep_until(START + time + 0.123)
            names["main"] = addresses
            if time == 15:
                w.engines[f"stock@{dying}"].kill()

    engines = {f"main@{address}": large(busy) for address in (a, b, c)} | {f"stock@{failing}": flaky}
    async with world(document, look_up=resolver(names), **engines) as w:
        return await play([w], observer, busy, 100, 80, [operate()])


async def windows(observer, busy):
    """`sensitive: true` and nothing else, with a cache so large that nothing is evicted."""
    tenants = [tenant("victim", sensitive=True), tenant("other", sensitive=True), tenant("prober"), tenant("mate")]
    async with world(policy(tenants=tenants), main=SimApp(SimSettings(jitter=0, cache_blocks=10**6))) as w:
        return await play([w], observer, busy, 24, 300, start=3000)


async def pauses(observer, busy):
    """The API server holds back the pool's long streams from a fixed step on, until a fixed time."""
    inner, spans = large(busy), [(START + 1 + 2 * n, 0.9 if n == 3 else 0.3 + 0.03 * n) for n in range(5)]

    class Held:
        def __init__(self, outlet):
            self.outlet, self.waiting, self.until = outlet, [], 0.0

        def flush(self):
            for name, arguments in self.waiting:
                getattr(self.outlet, name)(*arguments)
            self.waiting = []

        def __getattr__(self, name):
            def call(*arguments):
                mark = max((int(time) / 1e6 - EPOCH for time in re.findall(r'"time":(\d+)', str(arguments))), default=0)
                self.waiting.append((name, arguments))
                if len(self.waiting) == 1:
                    self.until = next((t + length for t, length in spans if t <= mark and now() < t + length), 0.0)
                    asyncio.get_running_loop().call_at(self.until, self.flush) if self.until else self.flush()

            return call

    async def app(exchange):
        held = Held(exchange.outlet)
        if b'"max_tokens":1400' in await peek(exchange):
            exchange.outlet = held
        await inner(exchange)
        await sleep_until(held.until + 1e-6)

    async with world(shares_policy(), main=app) as w:
        long = [seen_at(w, START + 4 * n, "mate", chat(max_tokens=1400, stream=True)) for n in range(3)]
        seen = await play([w], observer, busy, 60, 14, long)
        assert decisions(w)["pause"]
        return seen, decisions(w)


async def little_memory(observer, busy):
    """So few bytes in all that the pool's requests wait for each other's."""
    async with world(shares_policy(limits={"total_in_flight_mb": 0.02}), main=large(busy)) as w:
        return await play([w], observer, busy, 60, 3)


SCENARIOS = [pace, many_streams, limits, canaries, three_gateways, mixed_fleet, windows, pauses, little_memory]


def transcripts(scenario, observer, monkeypatch):
    for busy in (0, 1):
        # The canaries' own lengths and order would otherwise differ from run to run.
        for module in ("gateway.engine.canary", "controls.partition.timing"):
            monkeypatch.setattr(f"partywall.{module}.rng", random.Random(0))
        yield run(scenario(observer, busy))


@pytest.mark.parametrize("observer", ["prober", "other"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_observer_sees_the_same(scenario, observer, monkeypatch):
    idle, busy = transcripts(scenario, observer, monkeypatch)
    assert idle == busy


def test_the_leaky_twin_counts_every_shares_streams(monkeypatch):
    def everyones(self, share, time):
        return sum(each.streams_at(time) for each in list(self._spacers.values()))

    monkeypatch.setattr(Shares, "streams_seen_by", everyones)
    idle, busy = transcripts(many_streams, "prober", monkeypatch)
    assert idle != busy
