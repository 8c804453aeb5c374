"""Whether a reply's text shows a tenant's work, on real CPU vLLM: `python -m tools.benchmarks.text [CASE...]`.

An observer repeats some greedy requests through the gateway while a sensitive tenant is idle, decodes, or reads
prompts. The policy has the defaults and what `calibrate` writes, and it allows logprobs. The leaky twin is the same
policy with `batches: together`.
"""

import asyncio
import json
import os
import random
import secrets
import subprocess
import sys

import uvloop
from ruamel.yaml import YAML

from partywall.calibrate.driver import driving
from partywall.calibrate.numerics import NumericsCheck
from partywall.gateway.engine.engine import network
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.policy.loading import load_policy
from partywall.wire.words import random_text
from tools.benchmarks import torch_linear
from tools.benchmarks.harness import OTHER_CORE, key_of, main, policy_file, tenant, vllm
from tools.benchmarks.headline import served
from tools.benchmarks.models import experts_checkpoint, hybrid_checkpoint
from tools.servers import PARTYWALL, free_port

UNPADDED = {"requests": {"logprobs": True}, "timing": {"pad_to_quantum": "none"}}
TENANTS = [tenant("victim", sensitive=True), tenant("share", sensitive=True, **UNPADDED), tenant("pool", **UNPADDED)]
OPENINGS = [
    "The history of the lighthouse began",
    "My favourite way to cook lentils is",
    "Three reasons to learn to sail are",
    "When the snow finally melted,",
    "A compiler turns source code into",
    "The old map showed a river that",
    "To repair a bicycle chain, first",
    "Bees find their way home by",
]
# The words of each prompt, and the tokens of each reply.
ACTIVITIES = {"idle": None, "decoding": (5, 300), "reading prompts": (200, 1)}


async def complete(client, name, prompt, tokens, **fields):
    body = {"model": "smollm2", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | fields
    headers = {"authorization": f"Bearer {key_of(name)}", "content-type": "application/json"}
    response = await client.request("POST", "/v1/completions", headers, json.dumps(body).encode(), silence=900)
    try:
        reply = json.loads(await response.body())
    finally:
        response.close()
    assert response.status == 200 and "choices" in reply, reply
    return reply["choices"][0]


async def observe(url, observer, activity, replies, tokens):
    client, rng = Client(Address.parse(url)), random.Random()

    async def victim(words, length):
        while True:
            await complete(client, "victim", random_text(rng, words), length)

    busy = [asyncio.create_task(victim(*ACTIVITIES[activity])) for _ in range(2 * (activity != "idle"))]
    await asyncio.sleep(3)
    choices = [await complete(client, observer, text, tokens, logprobs=1) for text in OPENINGS[:replies]]
    assert not any(task.done() for task in busy), "the victim stopped"
    for task in busy:
        task.cancel()
    await asyncio.gather(*busy, return_exceptions=True)
    client.close()
    return [(choice["text"], choice["logprobs"]["token_logprobs"]) for choice in choices]


async def probe_regardless_of_the_flag(path):
    async def unrecorded(work):
        await work
        return []

    backend = load_policy(path).backends[0]
    async with driving(backend, network(backend, backend.address), random.Random(0), False) as driver:
        return await NumericsCheck(driver, unrecorded, driver.context, 16, 512).run()


def compare(label, *flags, replies=4, tokens=24, is_probed=False, **model):
    control, changes = f"127.0.0.1:{free_port()}", {}
    flags = ("--scheduler-cls", "partywall.vllm.Scheduler", "--enable-prompt-tokens-details", *flags)
    options = {"tenants": TENANTS, "control": control, "canary_kb": 1}

    def rules(**scheduling):
        return {"scheduling": {"sensitive_tenants": "shares", **scheduling}, "metering": {}}

    with torch_linear.environment() as env, vllm(*flags, env=env | {"PARTYWALL_CONTROL": control}, **model) as engine:
        with policy_file(engine, "vllm", rules(), **options) as path:
            if is_probed:
                print(
                    f"{label}, the probe without the flag: {uvloop.run(probe_regardless_of_the_flag(path)).finding}",
                    flush=True,
                )
            command = [*PARTYWALL, "calibrate", path, "--write", "--force", "--max-seconds", "20"]
            said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            print(*(line for line in said.splitlines() if line.startswith("#")), sep="\n", flush=True)
            ticks = YAML(typ="safe").load(path)["backends"][0]["ticks"]
        for batches, observers in {"auto": ["pool", "share"], "together": ["pool"]}.items():
            with (
                policy_file(engine, "vllm", rules(batches=batches), ticks=ticks, **options) as path,
                served(path) as server,
            ):
                for observer in observers:
                    idle, *busy = (uvloop.run(observe(server.url, observer, a, replies, tokens)) for a in ACTIVITIES)
                    for activity, seen in zip(list(ACTIVITIES)[1:], busy, strict=True):
                        counts = [sum(a[part] != b[part] for a, b in zip(idle, seen, strict=True)) for part in (0, 1)]
                        changes[batches] = changes.get(batches, 0) + sum(counts)
                        cells = [label, batches, observer, activity, *(f"{count} of {replies}" for count in counts)]
                        print("| " + " | ".join(cells) + " |", flush=True)
    if changes["auto"]:
        sys.exit("a reply changed with the default settings")
    if not changes["together"]:
        print(f"{label}: the leaky twin changed nothing, so this model shows nothing")


def bfloat16():
    """It needs a CPU with AVX-512 BF16. Without that, a prompt's token takes over 100 ms."""
    compare("SmolLM2, bfloat16", "--dtype", "bfloat16", replies=3, tokens=12)


def whole_model():
    compare("SmolLM2, float32", replies=3, tokens=12)


def float32():
    compare("3 layers, float32", layers=3, replies=8, tokens=16, is_probed=True)


def experts():
    compare("experts, float32", model=experts_checkpoint())


def hybrid():
    compare("hybrid, bfloat16", "--dtype", "bfloat16", "--enable-prefix-caching", model=hybrid_checkpoint())


if __name__ == "__main__":
    os.environ["PARTYWALL_SECRET"] = secrets.token_hex(32)
    os.sched_setaffinity(0, {OTHER_CORE})
    print("| Model | `batches` | Observer | The sensitive tenant is | Texts changed | Logprobs changed |")
    main([bfloat16, whole_model, float32, experts, hybrid])
