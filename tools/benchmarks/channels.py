"""Every channel on bare engines: `python -m tools.benchmarks.channels [CASE...]`."""

import itertools
import os
import subprocess

from tools.benchmarks.harness import ENGINE_CORE, OTHER_CORE, audit, bodies, main, sglang, vllm
from tools.fetch import WHOLE_MODEL
from tools.servers import ISOLATING, NGRAM_SIMPLE, llama, llama_replicas

PINNED = bodies("id_slot", 0, 1)
SALTED = bodies("cache_salt", "a" * 64, "b" * 64)
BRIEFLY = ("--max-trials", 60)
SHORTER = ("--prompt-tokens", 128)


def llama_defaults():
    with llama(model=WHOLE_MODEL, core=ENGINE_CORE) as engine:
        for channel in ("cache", "batching", "arrival", "token-length"):
            audit("llama.cpp, defaults", engine.url, channel, *SHORTER)


def llama_shapes():
    with llama(core=ENGINE_CORE) as engine:
        audit("llama.cpp 3L, defaults", engine.url, "batching/decoding", "--max-replicas", 1, *BRIEFLY)
        audit("llama.cpp 3L, defaults", engine.url, "cache", "--prompt-tokens", 96, is_default=True)


def llama_isolating():
    with llama("-np", 2, *ISOLATING, core=ENGINE_CORE) as engine:
        for channel in ("cache", "eviction"):
            audit("llama.cpp 3L, a slot per key", engine.url, channel, *SHORTER, env=PINNED)
        audit("llama.cpp 3L, one slot for both", engine.url, "eviction", *SHORTER, env=bodies("id_slot", 0, 0))
        audit("llama.cpp 3L, caching off", engine.url, "cache", *SHORTER, env=bodies("cache_prompt", False, False))


def llama_behind_nginx():
    for count, (routing, method) in itertools.product((2, 4), {"in turn": "", "at random": "random"}.items()):
        with llama_replicas(count, method, "-np", 2, *ISOLATING, core=ENGINE_CORE) as nginx:
            label = f"{count} llama.cpp 3L, {routing}"
            audit(f"{label}, one slot for both", nginx.url, "cache", *SHORTER, env=bodies("id_slot", 0, 0))
            audit(f"{label}, a slot per key", nginx.url, "cache", "--prompt-tokens", 48, env=PINNED)


def sglang_ranks():
    """Its ranks and their controller fill both cores, so a hit may not show in the timing. It reports hits too."""
    flags = ("--prompt-tokens", 48, "--max-seconds", 1200)
    with sglang("--dp-size", 2, "--enable-cache-report", layers=3, cores=f"{ENGINE_CORE}|{OTHER_CORE}") as engine:
        audit("SGLang 3L, two ranks", engine.url, "cache", *flags)
        audit("SGLang 3L, two ranks, a salt per key", engine.url, "cache", *flags, env=SALTED)


def vllm_grammar():
    with vllm(
        "--enable-auto-tool-choice", "--tool-call-parser", "hermes", layers=3, env={"VLLM_PLUGINS": ""}
    ) as engine:
        audit("vLLM 3L, a salt per key", engine.url, "grammar", env=SALTED)


def llama_ordering():
    with llama(core=ENGINE_CORE) as engine:
        audit("llama.cpp 3L, defaults", engine.url, "ordering", "--max-trials", 400)


def llama_speculation():
    with llama(*NGRAM_SIMPLE, model=WHOLE_MODEL, core=ENGINE_CORE) as engine:
        audit("llama.cpp, ngram-simple", engine.url, "speculation", "--output-tokens", 5, *BRIEFLY)


def llama_no_speculation():
    with llama(model=WHOLE_MODEL, core=ENGINE_CORE) as engine:
        audit("llama.cpp, no speculation", engine.url, "speculation", "--output-tokens", 5)


def llama_shared_drafts():
    with llama("-np", 2, *ISOLATING, "--spec-type", "ngram-mod", core=ENGINE_CORE) as engine:
        audit("llama.cpp 3L, a slot per key, ngram-mod", engine.url, "draft-pool", *BRIEFLY, env=PINNED)


def llama_private_drafts():
    with llama("-np", 2, *ISOLATING, *NGRAM_SIMPLE, core=ENGINE_CORE) as engine:
        audit("llama.cpp 3L, a slot per key, ngram-simple", engine.url, "draft-pool", env=PINNED)


def two_engines(label, *flags):
    with llama(core=OTHER_CORE) as victims, llama(core=ENGINE_CORE) as probers:
        # With two cores the victim's engine has to sit beside the audit; it must never delay it.
        for thread in os.listdir(f"/proc/{victims.process.pid}/task"):
            os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
        flags = ("--prober-url", probers.url, "--output-tokens", 3, *SHORTER, *flags)
        audit(label, victims.url, "cache,batching,arrival", *flags)


def unrelated_engines():
    """A spinner keeps the audit's core awake, so that the victim's engine is not what wakes it."""
    spinner = subprocess.Popen(["taskset", "-c", str(OTHER_CORE), "chrt", "-i", "0", "sh", "-c", "while :; do :; done"])
    try:
        two_engines("two llama.cpp 3L, the audit's core kept awake")
    finally:
        spinner.kill()
        spinner.wait()


def unrelated_engines_asleep():
    two_engines("two llama.cpp 3L, the audit's core left to sleep", "--max-trials", 150)


def sham():
    with llama(core=ENGINE_CORE) as engine:
        audit("llama.cpp 3L, sham", engine.url, "arrival", "--sham", "--output-tokens", 3, *SHORTER)


def vllm_cache_and_batching():
    with vllm(layers=3) as engine:
        audit("vLLM 3L, defaults", engine.url, "cache")
        for channel in ("cache", "batching"):
            audit("vLLM 3L, a salt per key", engine.url, channel, env=SALTED)


def vllm_sampled_text():
    with vllm(layers=3) as engine:
        audit("vLLM 3L, defaults", engine.url, "arrival/sampled-text", "--max-trials", 65, "--timeout", 600)


def vllm_speculation():
    ngram = '{"method":"ngram","num_speculative_tokens":5,"prompt_lookup_max":4}'
    with vllm("--speculative-config", ngram) as engine:
        audit("vLLM, ngram", engine.url, "speculation", "--output-tokens", 5, *BRIEFLY)


if __name__ == "__main__":
    llama_cases = [
        llama_defaults,
        llama_shapes,
        llama_isolating,
        llama_ordering,
        llama_speculation,
        llama_no_speculation,
    ]
    llama_cases += [llama_shared_drafts, llama_private_drafts, llama_behind_nginx]
    vllm_cases = [vllm_cache_and_batching, vllm_sampled_text, vllm_speculation, vllm_grammar]
    main([*llama_cases, unrelated_engines, unrelated_engines_asleep, sham, *vllm_cases, sglang_ranks])
