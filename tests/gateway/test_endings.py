"""However a request ends or waits, it keeps nothing that it is done with."""

import asyncio
import gc
import json
import random

import pytest

from partywall.gateway.request.serving import Request
from partywall.net.exchange import EVENT_STREAM, JSON
from tests.support.replicas import replicas
from tests.support.scripted import Scripted, Slots, frame
from tests.support.world import PACED, WINDOWS, backend, chat, merged, policy, tenant, world

EMBEDDINGS = "/v1/embeddings"
LARGE_REPLY = json.dumps({"data": [{"embedding": "x" * 300_000}]}).encode()
MODES = pytest.mark.parametrize("rules", [None, PACED, WINDOWS], ids=["direct", "paced", "windows"])


async def failing(exchange, body):
    if body["seed"] == 200:
        exchange.outlet.start(EVENT_STREAM, frame({"choices": [{"index": 0, "delta": {"content": "half"}}]}))
        exchange.outlet.end()
    else:
        exchange.outlet.respond(body["seed"], JSON, b"{}")


@MODES
async def test_no_request_waits_for_the_garbage_collector(rules):
    async with world(policy(rules, sensitive=bool(rules)), main=Scripted(failing)) as w:
        gc.collect(1)
        gc.disable()
        try:
            for body in (chat(), chat(n=0), *(chat("scripted", seed=status) for status in (200, 400, 500))):
                await w.send("prober", body | {"stream": True})
            await w.send("prober", chat(max_tokens=10), hang_up_after=0.02)
            await asyncio.sleep(10)
            assert not [each for each in gc.get_objects(0) if isinstance(each, Request)]
        finally:
            gc.enable()


@MODES
async def test_nothing_is_held_after_hang_ups_failures_and_revocations_at_random_times(rules):
    rng, document = random.Random(0), policy(rules, sensitive=bool(rules))
    rotated = document | {"tenants": [document["tenants"][0], tenant("new") | {"name": "prober"}]}

    async def client(w):
        for _ in range(25):
            body = chat(rng.choice(["a", "a", "scripted"]), seed=rng.choice([200, 500]), stream=rng.random() < 0.5)
            await w.send("prober", body, hang_up_after=rng.choice([None, rng.uniform(0, 0.01), rng.uniform(0, 0.2)]))
            await asyncio.sleep(0.05)

    async def operator(w):
        for each in (rotated, document) * 30:
            await asyncio.sleep(rng.uniform(0, 0.1 if each is rotated else 0.02))
            await w.reload(each)

    async with replicas(document, 1, lambda: rng.uniform(0, 0.004), main=Scripted(failing)) as (w,):
        await asyncio.gather(operator(w), *(client(w) for _ in range(6)))
        await asyncio.sleep(30)
        state = w.state("prober")
        assert min(state.replies["ok"], state.replies["policy_changed"]) > 0
        assert (w.runtime.leases.taken, w.runtime.context.requests, state.line.newest) == (0, {}, None)
        assert (state.in_flight, state.request_bytes.used, state.reply_bytes.used) == (0, 0, 0)


async def test_a_paced_hang_up_costs_the_same_however_slow_the_store_is():
    async def seen(latency):
        async with replicas(policy(PACED, sensitive=True), 1, lambda: latency) as (w,):
            await asyncio.gather(w.send("prober", chat()), w.send("prober", chat(), hang_up_after=0.002))
            await asyncio.sleep(1)
            return (await w.send("prober", chat())).headers["x-ratelimit-remaining-requests"]

    assert await seen(0.0001) == await seen(0.005)


async def test_a_finished_reply_that_waits_for_memory_overruns_no_turn():
    async def embed(exchange, body):
        exchange.outlet.respond(200, JSON, LARGE_REPLY)

    async with world(policy(merged(WINDOWS, limits={"in_flight_mb": 1}), sensitive=True), main=Scripted(embed)) as w:
        unread = w.state("prober").reply_bytes
        unread.add(1 << 20)
        asyncio.get_running_loop().call_later(5, unread.give_back, 1 << 20)
        reply = await w.send("prober", {"input": "scripted"}, EMBEDDINGS)
        assert (reply.status, reply.ended - reply.sent > 4, w.gate().overruns) == (200, True, 0)


async def test_a_finished_reply_that_waits_for_an_earlier_one_does_not_keep_the_slot_from_it():
    slots = Slots(1)

    async def engine(exchange):
        if exchange.path != EMBEDDINGS:
            return await slots(exchange)
        return exchange.outlet.respond(200, JSON, LARGE_REPLY)

    # Noise lets a later request reach the slot first.
    document = policy({"timing": {"noise": "50ms"}}, tenants=[tenant("a")], backends=[backend(engine="llama.cpp")])
    async with world(document, main=engine) as w:
        replies = await asyncio.gather(*(w.send("a", {"input": "x"}, EMBEDDINGS, hang_up_after=60) for _ in range(6)))
    assert [reply.status for reply in replies] == [200] * 6
