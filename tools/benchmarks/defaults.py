"""What the default settings cost, and what they leave open: `python -m tools.benchmarks.defaults [CASE...]`."""

import asyncio
import contextlib
import json
import os
import random
import secrets
import statistics
import sys

import uvloop

from partywall.leakage import measure
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from tools.benchmarks.fleet import engine
from tools.benchmarks.harness import (
    OTHER_CORE,
    audit,
    guarded,
    key_of,
    main,
    tenant,
    vllm,
)
from tools.benchmarks.load import Shape, one
from tools.servers import free_port, running
from tools.standin.launch import MODEL

LONG, SHORT, TURN = Shape(1000, 400, streamed=False), Shape(100, 8), Shape(25_000, 128)
ROUNDS, TRIALS = 5, 300
AGENT, BLOG = tenant("agent", sensitive=True), tenant("blog")


async def _times(url, who, rounds):
    """The medians of a long plain request, of a short stream beside it, and of an agent's turn, cold and cached."""
    client, rng, rows = Client(Address.parse(url)), random.Random(), []
    for _ in range(rounds):
        long = asyncio.create_task(one(client, who, MODEL, LONG, rng))
        await asyncio.sleep(0.2)
        short, long, seed = await one(client, who, MODEL, SHORT, rng), await long, rng.random()
        cold, cached = [await one(client, who, MODEL, TURN, random.Random(seed)) for _ in range(2)]
        assert not (long.error or short.error), (long, short)
        rows.append([long.whole, short.first, short.whole, cold.first, cached.first, cached.whole])
    client.close()
    times = [statistics.median(each) for each in zip(*(row[: 3 if cold.error else 6] for row in rows), strict=True)]
    return times + [cold.error] * (6 - len(times))


def layouts():
    """Each layout's obvious policy, over the stand-in device."""

    def row(label, url, who, rounds=ROUNDS):
        times = uvloop.run(_times(url, who, rounds))
        cells = [
            own if isinstance(own, str) else f"{own:.2f} s ({own / theirs:.2f})"
            for own, theirs in zip(times, stock or times, strict=True)
        ]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        return times

    print("| Layout | Long reply | Short stream: start | End | Agent's first token: cold | Cached | Its end, cached |")
    stock = None
    with engine() as first, engine() as second:
        stock, other = row("Stock", first.url, "blog"), {"name": "second", "url": second.url, "engine": "vllm"}
        for label, who, tenants, others in (
            ("A partition alone", "blog", [BLOG, tenant("shop")], []),
            ("A fleet", "blog", [BLOG, tenant("shop")], [other]),
            ("An engine of its own", "agent", [AGENT, BLOG], [other | {"tenants": ["agent"]}]),
            ("Windows", "agent", [AGENT, BLOG], []),
        ):
            others = [each | {"canary_kb": 2} for each in others]
            with guarded(first, "vllm", {"metering": {}}, tenants=tenants, others=others, canary_kb=2) as front:
                row(label, front.url, who, 1 if label == "Windows" else ROUNDS)


def grammar():
    """The audit of schemas and tools through a gateway with a partition alone, on real vLLM."""
    flags = "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-prompt-tokens-details"
    for label, env in {"with the plug-in": {}, "without it": {"VLLM_PLUGINS": ""}}.items():
        with (
            vllm(*flags, layers=3, env=env) as server,
            guarded(server, "vllm", {}, sensitive=False, canary_kb=2, plugin=not env) as front,
        ):
            audit(
                f"vLLM 3L, a partition alone, {label}",
                front.url,
                "grammar",
                "--max-replicas",
                1,
                "--no-surface",
                "--resolution",
                0.35,
            )


def gateway_process():
    """A prober times the gateway's own replies. A victim with an engine of its own uses that gateway, or its twin.

    The gateway has one core to itself. The twin only takes the other core's idle time, so it delays nothing.
    """

    def chat(turns, **fields):
        return json.dumps({"model": "simulated", "messages": turns, "max_tokens": 1} | fields).encode()

    turn = {"role": "user", "content": "ok"}
    heavy, wrong = chat([turn] * 2100), json.dumps({"messages": 5, "x": [1_000_000] * 4100}).encode()
    cases = {
        "A list of models, beside four streams": ([chat([turn], max_tokens=40, stream=True)] * 4, 0.06, b""),
        "A list of models, just after a request of 400 kB": ([chat([turn | {"content": "x" * 400_000}])], 0, b""),
        "A refusal of heavy JSON, beside heavy JSON": ([heavy], 0.002, wrong),
    }

    async def send(client, who, body):
        method, path = ("POST", "/v1/chat/completions") if body else ("GET", "/v1/models")
        return await client.request(method, path, {"authorization": f"Bearer {key_of(who)}"}, body, silence=60)

    async def trials(urls, bodies, pause, probe):
        clients, prober, seconds, coins = (
            [Client(Address.parse(url)) for url in urls],
            Client(Address.parse(urls[1])),
            [],
            [],
        )
        for number in range(-4, TRIALS):
            coin = number % 2 if number < 0 else secrets.randbits(1)
            victims = [asyncio.create_task(send(clients[coin], "victim", body)) for body in bodies]
            await asyncio.sleep(pause or 0.001)
            began = now()
            await (await send(prober, "prober", probe)).body()
            seconds.append(now() - began)
            coins.append(coin)
            for response in await asyncio.gather(*victims):
                await response.body()
            await asyncio.sleep(0.05)
        return measure({"seconds": seconds[4:]}, coins[4:])

    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-m", "partywall.sim", "--port", free_port()] for _ in range(2))
        shared, own = [stack.enter_context(running(each, each[-1], "/health")) for each in commands]
        others = [{"name": "own", "url": own.url, "engine": "vllm", "tenants": ["victim"]}]
        rules = {"timing": {"round_frames": 1}}
        twin, real = [stack.enter_context(guarded(shared, "vllm", rules, others=others, canary_kb=1)) for _ in range(2)]
        os.sched_setaffinity(real.process.pid, {1 - OTHER_CORE})
        for server in (twin, shared, own):
            os.sched_setscheduler(server.process.pid, os.SCHED_IDLE, os.sched_param(0))
        urls = [twin.url, real.url]
        for label, case in cases.items():
            result = uvloop.run(trials(urls, *case))
            bits = f"{result.bits.estimate:.2f} ({result.bits.lower:.2f} to {result.bits.upper:.2f})"
            print(f"| {label} | {bits} | {result.detected_at or 'not found'} |", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("PARTYWALL_SECRET", secrets.token_hex(16))
    os.sched_setaffinity(0, {OTHER_CORE})
    main([layouts, grammar, gateway_process])
