"""Shares on real vLLM for each family of models, with random weights: `python -m tools.benchmarks.models [FAMILY...]`.

A sensitive tenant and one in the pool each repeat a prompt, first alone, and then after and during a flood in the pool.
The sensitive tenant must get the same text and cache hit. The tenant in the pool is the leaky twin: it loses its hit.
"""

import json
import os
import random
import secrets
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai

from partywall.wire.words import random_text
from tools import vllm_wheels
from tools.benchmarks.harness import COUNTERS, guarded, key_of, main, tenant, total, vllm
from tools.fetch import TOOLS, checkpoint
from tools.servers import free_port

_BUILD = """
import json, sys, torch, transformers
torch.manual_seed(0)
config = transformers.AutoConfig.for_model(**json.loads(sys.argv[2]))
transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(sys.argv[1])
"""
SMALL = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "max_position_embeddings": 4096}
SMALL |= {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 128}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# Generous, and not calibrated: no speed is measured here.
TICKS = {"tick": "100ms", "hold": "600ms", "allowance": "200ms", "step": {"base_ms": 20, "token_ms": 0.15}}
BACKEND = {"ticks": TICKS, "canary_kb": 4}
RULES = COUNTERS | {"scheduling": {"sensitive_tenants": "shares", "lending": False, "ordering_leak_mitigation": False}}
RULES |= {"timing": {"pad_to_quantum": "none"}}
WORDS, TOKENS, FLOOD = 600, 12, 16


class Reply(NamedTuple):
    text: str
    cached: int
    seconds: float


def random_checkpoint(**config):
    """With SmolLM2's tokenizer."""
    target = TOOLS / f"random-{config['model_type']}"
    if not (target / "tokenizer.json").exists():
        subprocess.run([vllm_wheels.PYTHON, "-c", _BUILD, target, json.dumps(SMALL | config)], check=True)
        for name in ("tokenizer_config.json", "special_tokens_map.json", "tokenizer.json"):
            shutil.copy(checkpoint() / name, target)
    return target


def ask(server, name, seed, tokens=TOKENS):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key_of(name), max_retries=0) as client:
        text, began = random_text(random.Random(seed), WORDS), time.monotonic()
        reply = client.completions.create(model="smollm2", prompt=text, max_tokens=tokens, temperature=0)
    return Reply(reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens, time.monotonic() - began)


def alone_and_beside_a_flood(server, names):
    with ThreadPoolExecutor(FLOOD) as threads:

        def each_asks():
            return list(threads.map(lambda name: ask(server, name, 0), names))

        cold, alone = each_asks(), each_asks()
        assert not any(reply.cached for reply in cold)
        list(threads.map(lambda seed: ask(server, "flood", seed, 1), range(1, 1 + FLOOD)))
        busy = [threads.submit(ask, server, "flood", -seed - FLOOD - 1, 30) for seed in range(4)]
        beside = each_asks()
        for each in busy:
            each.result()
    return zip(alone, beside, strict=True)


def compare(model, blocks, *flags):
    control = f"127.0.0.1:{free_port()}"
    flags = ("--scheduler-cls", "partywall.vllm.Scheduler", "--enable-prompt-tokens-details", *flags)
    flags += ("--enable-prefix-caching", "--num-gpu-blocks-override", blocks, "--max-model-len", 2048)
    tenants = [tenant("clinic", sensitive=True, scheduling={"share": "40%"}), tenant("blog"), tenant("flood")]
    with (
        vllm(*flags, model=model, env={"PARTYWALL_CONTROL": control}) as engine,
        guarded(engine, "vllm", RULES, tenants=tenants, control=control, **BACKEND) as server,
    ):
        in_a_share, in_the_pool = alone_and_beside_a_flood(server, ["clinic", "blog"])
        slips = total(server.metrics(), "partywall_slips_total")
    for who, (alone, beside) in {"share": in_a_share, "pool": in_the_pool}.items():
        cells = [model.name, who, "same text" if alone.text == beside.text else "other text"]
        cells += [f"{alone.cached} and {beside.cached} cached", f"{alone.seconds:.1f} and {beside.seconds:.1f} s"]
        print("| " + " | ".join(cells) + f" | {slips:.0f} slips in all |", flush=True)
    if in_a_share[0][:2] != in_a_share[1][:2] or not in_a_share[0].cached:
        sys.exit("the share's reply changed beside the flood, or it had no cache hit")
    if in_the_pool[1].cached >= in_the_pool[0].cached:
        sys.exit("the flood evicted nothing in the pool, so this run shows nothing")


def experts_checkpoint():
    return random_checkpoint(model_type="qwen3_moe", **EXPERTS)


def hybrid_checkpoint():
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    linear |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 128}
    return random_checkpoint(model_type="qwen3_next", **EXPERTS, **linear)


def hybrid():
    compare(hybrid_checkpoint(), 100, "--dtype", "bfloat16")


def sliding_window():
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    compare(random_checkpoint(model_type="gemma3_text", sliding_window=128, layer_types=kinds), 100)


def experts():
    compare(experts_checkpoint(), 60, "--dtype", "bfloat16", "--enable-expert-parallel")


if __name__ == "__main__":
    os.environ["PARTYWALL_SECRET"] = secrets.token_hex(32)
    main([hybrid, sliding_window, experts])
