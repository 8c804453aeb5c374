"""The audit through the gateway, and what each control costs: `python -m tools.benchmarks.masking [CASE...]`."""

import os
import subprocess
import tempfile

import uvloop
from ruamel.yaml import YAML

from partywall.audit.settings import Identity
from partywall.cost.generated import run_workload
from tools.benchmarks.harness import (
    ENGINE_CORE,
    KEYS,
    OTHER_CORE,
    audit,
    guarded,
    main,
    policy_file,
    program,
    total,
    vllm,
)
from tools.fetch import FAST_MODEL, WHOLE_MODEL
from tools.servers import ISOLATING, NGRAM_SIMPLE, PARTYWALL, free_port, llama, running, valkey

LLAMA = "llama.cpp"
# Small requests, so that thousands of trials fit in minutes. Completion order needs a larger one to leak at all.
SMALL = ("--routes", "completions", "--prompt-tokens", 64, "--output-tokens", 2)
LARGER = ("--routes", "completions", "--prompt-tokens", 160, "--output-tokens", 4)
ORDERING = "ordering/batching"
PROBES = {"batching": SMALL, "arrival": SMALL, ORDERING: LARGER}
# Ordering is left alone, so that the audit of completion order judges the masking itself.
CAPS = {"lanes": 3, "max_prompt_kb": 2, "max_tokens": 8, "ordering_leak_mitigation": False}
FRAMES = {"quantum": "5ms", "round_frames": 1}


def paced(first_token, per_token="15ms"):
    times = {"first_token": first_token, "per_prompt_kb": "10ms", "per_token": per_token}
    return {
        "scheduling": CAPS | {"sensitive_tenants": "shared"},
        "timing": FRAMES | times | {"pad_to_quantum": "all_requests"},
    }


def windowed(window, shared_window):
    times = {"first_token": "40ms", "per_prompt_kb": "85ms", "per_token": "12ms"}
    return {
        "scheduling": CAPS | {"window": window, "shared_window": shared_window, "guard": "15ms"},
        "timing": FRAMES | times | {"pad_to_quantum": "none"},
    }


PACING = {SMALL: paced("120ms"), LARGER: paced("180ms")}
WINDOWS = {SMALL: windowed("100ms", "85ms"), LARGER: windowed("145ms", "125ms")}


def engine(slots=6, *flags, **options):
    return llama("-np", slots, *ISOLATING, *flags, core=ENGINE_CORE, context=1024 * slots, **options)


def misses(*servers):
    metrics = [server.metrics() for server in servers]
    replies, slips, overruns, late = (
        sum(total(each, f"partywall_{name}_total") for each in metrics)
        for name in ("requests", "slips", "overruns", "late_padded_replies")
    )
    print(f"  {replies:.0f} replies, {slips:.0f} slips, {overruns:.0f} overruns, {late:.0f} late", flush=True)


def masked(label, rules, channel):
    probes = PROBES[channel]
    with engine() as llama_cpp, guarded(llama_cpp, LLAMA, rules[probes]) as server:
        audit(f"llama.cpp 3L, {label}", server.url, channel, *probes, "--resolution", 0.15)
        misses(server)


def partition():
    with engine() as llama_cpp, guarded(llama_cpp, LLAMA, {}, sensitive=False) as server:
        audit("llama.cpp 3L, partition", server.url, "cache", "--prompt-tokens", 128)


def unmasked():
    rules = {"scheduling": CAPS}
    with engine() as llama_cpp, guarded(llama_cpp, LLAMA, rules, sensitive=False) as server:
        for channel, probes in PROBES.items():
            audit("llama.cpp 3L, partition only", server.url, channel, *probes)


def pacing():
    for channel in PROBES:
        masked("pacing", PACING, channel)


def windows():
    for channel in PROBES:
        masked("windows", WINDOWS, channel)


def padding():
    timing = {"speculative_decoding": "padded", "first_token": "900ms", "per_prompt_kb": "0ms", "per_token": "40ms"}
    rules = {"scheduling": {"sensitive_tenants": "shared"}, "timing": timing | {"quantum": "40ms", "round_frames": 2}}
    with (
        engine(2, *NGRAM_SIMPLE, model=WHOLE_MODEL) as llama_cpp,
        guarded(llama_cpp, LLAMA, rules, speculation="private") as server,
    ):
        for channel in ("speculation", "token-length"):
            audit("llama.cpp, ngram-simple, padded", server.url, channel, "--output-tokens", 5)
        misses(server)


def noise():
    with engine() as llama_cpp:
        for largest in ("none", "40ms", "80ms"):
            with guarded(llama_cpp, LLAMA, {"timing": {"noise": largest}}, sensitive=False) as server:
                audit(f"llama.cpp 3L, noise {largest}", server.url, "arrival", *SMALL, "--max-trials", 400)


def budget():
    """Deadlines too tight on purpose."""
    metering = {"per_tenant_query_quota": {"requests": 10**9}, "leakage_budget_bits": 500}
    rules = paced("25ms") | {"metering": metering}
    with engine() as llama_cpp, guarded(llama_cpp, LLAMA, rules) as server:
        (finding,) = audit("llama.cpp 3L, tight pacing", server.url, "arrival", *SMALL)
        gathered = max(level for _, level in finding["evidence"])
        print(f"  stopped: {finding['stopped']}; {gathered:.1f} bits gathered on a budget of 500")
        misses(server)


def replicas():
    for label, rules in (("pacing", PACING[SMALL]), ("windows", WINDOWS[SMALL])):
        with tempfile.TemporaryDirectory() as folder, valkey(folder) as store, engine() as llama_cpp:
            os.sched_setaffinity(store.process.pid, {OTHER_CORE})
            shared = {"store": f"redis://127.0.0.1:{store.port}"}
            with guarded(llama_cpp, LLAMA, rules, **shared) as a, guarded(llama_cpp, LLAMA, rules, **shared) as b:
                audit(f"llama.cpp 3L, {label}, two replicas", a.url, "batching", *SMALL, "--prober-url", b.url)
                misses(a, b)


def throughput(miss_rate="0.005"):
    """Every lane busy, with the times that `partywall calibrate` proposes."""
    caps = {"lanes": 2, "max_prompt_kb": 0.5, "max_tokens": 48, "sensitive_tenants": "shared"}
    padded = {"quantum": "10ms", "round_frames": 4, "pad_to_quantum": "all_requests"}
    with engine(4) as llama_cpp:
        with policy_file(llama_cpp, LLAMA, {"scheduling": caps, "timing": padded}) as path:
            command = ["taskset", "-c", str(OTHER_CORE), *PARTYWALL, "calibrate", path, "--prose", "--requests", "200"]
            command += ["--miss-rate", miss_rate]
            proposal = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        print(proposal, flush=True)
        proposed = YAML(typ="safe").load(proposal)["serving_isolation_policy"]
        unpadded = padded | proposed["timing"] | {"pad_to_quantum": "none"}
        controls = {
            "unmasked": {"scheduling": caps, "timing": unpadded},
            "pacing": {"scheduling": caps, "timing": padded | proposed["timing"]},
            "windows": {
                "scheduling": caps | proposed["scheduling"] | {"sensitive_tenants": "isolated_batches"},
                "timing": unpadded,
            },
        }
        for label, rules in controls.items():
            with guarded(llama_cpp, LLAMA, rules) as server:
                tenants = {name: Identity(server.url, key) for name, key in KEYS.items()}
                seconds = 180 if label == "pacing" else 45
                print(label, uvloop.run(run_workload(tenants, 2, seconds, 64, 48, {"ignore_eos": True})))
                misses(server)


def throughput_tighter():
    """Calibration's load is harsher than a steady one, so a higher miss rate may cost few slips."""
    throughput("0.05")


def vllm_gateway():
    with vllm(layers=3) as vllm_cpu:
        with guarded(vllm_cpu, "vllm", {}, sensitive=False) as server:
            audit("vLLM 3L, partition", server.url, "cache")
        rules = paced("400ms", "30ms")
        rules["timing"]["bytes_per_token"] = 8
        with guarded(vllm_cpu, "vllm", rules) as server:
            audit("vLLM 3L, pacing", server.url, "batching", "--output-tokens", 2)
            misses(server)


def ollama():
    port, command = free_port(), program("OLLAMA", "ollama")
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "OLLAMA_NUM_PARALLEL": "2"}
        with running([command, "serve"], port, "/api/version", ENGINE_CORE, env) as server:
            with open(modelfile := f"{home}/Modelfile", "w") as file:
                file.write(f"FROM {FAST_MODEL}\nPARAMETER num_thread 1\n")
            subprocess.run(
                [command, "create", "smollm2", "-f", modelfile], env=os.environ | env, check=True, capture_output=True
            )
            audit("Ollama 3L, two slots", server.url, "cache", "--prompt-tokens", 128)
            with guarded(server, "ollama", {}, sensitive=False, secret_prefix=True) as front:
                audit("Ollama 3L, secret prefix", front.url, "cache", "--prompt-tokens", 128)


if __name__ == "__main__":
    os.sched_setaffinity(0, {OTHER_CORE})
    main(
        [
            partition,
            unmasked,
            pacing,
            windows,
            padding,
            noise,
            budget,
            replicas,
            throughput,
            throughput_tighter,
            vllm_gateway,
            ollama,
        ]
    )
