"""Shares on real vLLM: `python -m tools.benchmarks.shares [CASE...]`."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import openai
import uvloop
from ruamel.yaml import YAML

from partywall.audit.channels.random_stream import place_in
from partywall.audit.settings import Identity
from partywall.audit.target.caller import Caller, TimedCall, connect
from partywall.net.clock import now
from partywall.wire.routes import CHAT
from partywall.wire.words import random_text
from tools.benchmarks.harness import (
    COUNTERS,
    OTHER_CORE,
    audit,
    guarded,
    key_of,
    main,
    policy_file,
    tenant,
    total,
    vllm,
)
from tools.fetch import checkpoint
from tools.servers import PARTYWALL, free_port

FLAGS = ("--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
FLAGS += ("--disable-uvicorn-access-log",)
SHARES = {"scheduling": {"sensitive_tenants": "shares", "ordering_leak_mitigation": False}}
STOCK = {"scheduling": {"ordering_leak_mitigation": False}}
UNPADDED = {"timing": {"pad_to_quantum": "none"}}
# Short canaries, so that the gateway opens sooner.
QUICK = {"canary_kb": 2}
SENSITIVE = ("agent", "rag", "chat")
POOL = tuple(f"team-{number}" for number in range(27))


def tenants(shares, pool):
    sensitive = [tenant(name, sensitive=True, scheduling={"share": share}) for name, share in shares.items()]
    return sensitive + [tenant(name) for name in pool]


@contextlib.contextmanager
def stock(names, *flags, layers=3, **backend):
    with (
        vllm(*FLAGS, *flags, layers=layers) as engine,
        guarded(engine, "vllm", STOCK, tenants=tenants({}, names), **QUICK | backend) as server,
    ):
        server.engine = engine
        yield server


@contextlib.contextmanager
def with_shares(
    shares, pool, *flags, layers=3, rules=None, calibration=(), ticks=None, model=None, env=None, **backend
):
    """`ticks` take the place of what `partywall calibrate` proposes."""
    control, rules = f"127.0.0.1:{free_port()}", SHARES | (rules or {})
    options = {"tenants": tenants(shares, pool), "control": control, **QUICK | backend}
    flags = (*FLAGS, *flags, "--scheduler-cls", "partywall.vllm.Scheduler")
    with vllm(*flags, layers=layers, model=model, env={"PARTYWALL_CONTROL": control} | (env or {})) as engine:
        with policy_file(engine, "vllm", rules, **options) as path:
            command = [*PARTYWALL, "calibrate", path, "--prose", "--force", *calibration]
            proposal = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
        measured = YAML(typ="safe").load(proposal)["backends"][0]["ticks"]
        print(f"  {json.dumps(measured)}", flush=True)
        with guarded(engine, "vllm", rules, ticks=measured | (ticks or {}), **options) as server:
            server.engine, server.ticks = engine, measured
            yield server


def slips(server):
    metrics = server.metrics()
    replies, slipped = (total(metrics, f"partywall_{name}_total") for name in ("requests", "slips"))
    return f"{slipped:.0f} of {replies:.0f} replies slipped"


async def client(server, name, rng, until, outcomes, prompt=(128, 384), reply=(32, 96)):
    identity = Identity(server.url, key_of(name))
    caller = Caller(identity, connect(identity), 600)
    await asyncio.sleep(rng.uniform(0, min(5, until - now())))
    while now() < until:
        body = CHAT.simple_request(random_text(rng, rng.randint(*prompt)), rng.randint(*reply))
        outcomes.append(await caller.call(TimedCall("chat", body | {"stream": True, "ignore_eos": True})))


def conversation(server, name):
    """Ten turns with a tool, to about 3,700 of the model's 4,096 tokens. Gives each turn's text and cached tokens."""
    api, rng = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key_of(name), max_retries=0), random.Random(3)
    schema = {"type": "object", "properties": {"page": {"enum": [1, 2, 3]}}, "required": ["page"]}
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema | {"additionalProperties": False}}}]
    messages, turns = [{"role": "user", "content": "Read the notes."}], []
    for turn in range(10):
        choice = {"type": "function", "function": {"name": "read"}} if turn % 2 == 0 else "none"
        reply = api.chat.completions.create(
            model="smollm2", messages=messages, tools=tools, tool_choice=choice, temperature=0, max_tokens=24
        )
        message, usage = reply.choices[0].message, reply.usage
        text = message.tool_calls[0].function.arguments if message.tool_calls else message.content
        turns.append((text, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens))
        messages.append({"role": "assistant", "content": text})
        messages.append({"role": "tool" if message.tool_calls else "user", "content": random_text(rng, 385)})
        messages[-1] |= {"tool_call_id": "call"} if message.tool_calls else {}
    return turns


def agent():
    """The cache holds 128 blocks, so that the pool's flood turns all of its own over every few seconds."""
    small = ("--num-gpu-blocks-override", 128)

    async def beside_a_flood(server):
        talk, rng = asyncio.create_task(asyncio.to_thread(conversation, server, "agent")), random.Random(4)
        flood = asyncio.gather(
            *(client(server, POOL[0], rng, now() + 3600, [], (2000, 3000), (1, 2)) for _ in range(8))
        )
        turns = await talk
        flood.cancel()
        await asyncio.gather(flood, return_exceptions=True)
        return turns

    names = tenants({}, ["agent", POOL[0]])
    with (
        vllm(*FLAGS, *small, layers=3) as engine,
        guarded(engine, "vllm", STOCK | COUNTERS, tenants=names, **QUICK) as s,
    ):
        alone = conversation(s, POOL[0])
        flooded = uvloop.run(beside_a_flood(s))
    with with_shares({"agent": "30%"}, POOL[:1], *small, rules=COUNTERS, calibration=("--max-seconds", 30)) as server:
        shared = uvloop.run(beside_a_flood(server))
        print(slips(server))
    for label, turns in (("stock, alone", alone), ("stock, flooded", flooded), ("a share, flooded", shared)):
        same = sum(turn[0] == first[0] for turn, first in zip(turns, alone, strict=True))
        print(f"{label}: {same} of 10 texts as alone; {turns[-1][1]} tokens; cached {[turn[2] for turn in turns]}")


def sampled_text():
    """The pool repeats one sampled request. Between its replies a sensitive tenant makes 3, 0, 17 and 8 tokens."""

    def shifts(url):
        def words(name, tokens, prompt="Hi", **fields):
            api = openai.OpenAI(base_url=f"{url}/v1", api_key=key_of(name), max_retries=0)
            body = {"ignore_eos": True, "allowed_token_ids": ids}
            reply = api.completions.create(
                model="smollm2", prompt=prompt, max_tokens=tokens, temperature=2, extra_body=body, **fields
            )
            return reply.choices[0].text.split()

        replies = []
        for tokens in (3, 0, 17, 8, 0):
            replies.append(words("pool", 36))
            if tokens:
                words("victim", tokens)
        stream = words("pool", 500, seed=0)  # Last, since it advances the common stream too.
        found = [place_in(stream, reply) for reply in replies]
        assert words("pool", 4, "word " * 3000, seed=1)  # Read in chunks.
        return [None if None in pair else pair[1] - pair[0] - 36 for pair in itertools.pairwise(found)]

    vocabulary = json.loads((checkpoint() / "vocab.json").read_text())
    ids = [number for word, number in vocabulary.items() if re.fullmatch("Ġ[a-z]{4}", word)][:200]
    with stock(["victim", "pool"], "--max-num-batched-tokens", 512) as server:
        print(f"partition alone: the pool's replies are shifted by {shifts(server.url)}", flush=True)
    with with_shares({"victim": "30%"}, ["pool"], calibration=("--max-seconds", 10)) as server:
        print(f"shares: the pool's replies are shifted by {shifts(server.url)}; {slips(server)}", flush=True)


def audit_pair(label, server, channel, victim, prober, *flags):
    keys = {"PARTYWALL_VICTIM_KEY": key_of(victim), "PARTYWALL_PROBER_KEY": key_of(prober)}
    return audit(
        f"{label}, {prober} on {victim}", server.url, channel, "--no-surface", "--max-replicas", 1, *flags, env=keys
    )


LONG = ("--routes", "completions", "--prompt-tokens", 1000, "--output-tokens", 3)
CAP = ("--max-seconds", os.environ.get("AUDIT_SECONDS", 7200))
TIGHT = ("--resolution", os.environ.get("AUDIT_RESOLUTION", 0.05), *CAP)
PAIRS = [
    ("arrival", "victim-1", "pool-1", *LONG, "--load", 1),
    ("batching", "victim-2", "sensitive-1", *LONG),
    ("ordering/batching", "victim-3", "pool-2", *LONG),
    ("grammar/schema", "victim-4", "sensitive-2", "--prompt-tokens", 200),
]


def contention():
    """Four audits side by side on one engine, each with a share for its victim. Each is load for the others."""
    sizes = {"victim-1": "20%", "victim-2": "20%", "victim-3": "23%", "victim-4": "5%"}
    sizes |= {"sensitive-1": "10%", "sensitive-2": "5%"}
    calibration = ("--max-seconds", 30, "--tick-ms", 70)
    with (
        with_shares(sizes, ["pool-1", "pool-2"], layers=1, rules=UNPADDED, calibration=calibration) as server,
        ThreadPoolExecutor(len(PAIRS)) as threads,
    ):
        masked = ("--expect-no-reuse", *TIGHT)
        audits = [threads.submit(audit_pair, "vLLM 1L, shares", server, *pair, *masked) for pair in PAIRS]
        while wait(audits, timeout=300).not_done:
            sizes = resident_megabytes(server.engine.process.pid) | resident_megabytes(server.process.pid)
            print(f"  {slips(server)}; MB: {sizes}", flush=True)
        print(f"  {slips(server)}")


def contention_twins():
    with stock([name for pair in PAIRS for name in pair[1:3]], layers=1) as server:
        for pair in PAIRS:
            audit_pair("vLLM 1L, partition", server, *pair, "--max-seconds", 300)


def eviction():
    """A cache of 20 blocks, so that a flood which fills one share would also fill the whole."""
    small = ("--num-gpu-blocks-override", 21, "--max-model-len", 1280)
    probes = ("--routes", "completions", "--prompt-tokens", 1000, "--flood-tokens", 4000)
    with stock(["victim", "pool"], *small, layers=1) as server:
        audit_pair("vLLM 1L, partition", server, "eviction", "victim", "pool", *probes, "--max-seconds", 300)
    # Beside the hold, a hit saves too little time for the audit's control to see it by the clock.
    rules, calibration = UNPADDED | COUNTERS, ("--max-seconds", 30, "--tick-ms", 70)
    with with_shares({"victim": "50%"}, ["pool"], *small, layers=1, rules=rules, calibration=calibration) as server:
        audit_pair("vLLM 1L, shares", server, "eviction", "victim", "pool", *probes, *TIGHT)
        print(f"  {slips(server)}")


def speculation():
    """The whole model, with drafts for the pool alone. No stream is padded, and the pool is the leaky twin."""
    drafts = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}
    flags, calibration = ("--speculative-config", json.dumps(drafts)), ("--max-seconds", 30, "--tick-ms", 280)
    options = {"layers": None, "rules": UNPADDED, "calibration": calibration, "speculation": "private"}
    with with_shares({"sensitive": "50%"}, ["pool"], *flags, **options) as server:
        label, short = "vLLM, ngram, shares", ("--output-tokens", 4)
        audit_pair(label, server, "speculation", "pool", "sensitive", *short, "--max-trials", 50)
        audit_pair(label, server, "speculation", "sensitive", "pool", *short, *TIGHT)
        print(f"  {slips(server)}")


def resident_megabytes(pid):
    """By name, for a process and those that it started."""
    status = dict(line.split(":\t") for line in Path(f"/proc/{pid}/status").read_text().splitlines() if ":\t" in line)
    sizes = {f"{status['Name']} {pid}": int(status["VmRSS"].split()[0]) // 1024}
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            sizes |= resident_megabytes(child)
    return sizes


if __name__ == "__main__":
    os.sched_setaffinity(0, {OTHER_CORE})
    os.environ["PARTYWALL_SECRET"] = os.urandom(16).hex()
    main([agent, sampled_text, contention_twins, contention, eviction, speculation])
