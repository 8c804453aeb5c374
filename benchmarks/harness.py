"""Named cases that each start their servers, run `partywall audit` and print rows of a results table."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from devtools.fetch import TOOLS, checkpoint
from devtools.servers import PARTYWALL, free_port, running

OUT = Path(os.environ.get("BENCHMARK_OUT", Path(__file__).parent / "out"))
ENGINE_CORE, OTHER_CORE = 0, 1
KEYS = {"PARTYWALL_VICTIM_KEY": "victim-key-for-benchmarks", "PARTYWALL_PROBER_KEY": "prober-key-for-benchmarks"}


def bodies(field, victim, prober):
    return {"PARTYWALL_VICTIM_BODY": json.dumps({field: victim}), "PARTYWALL_PROBER_BODY": json.dumps({field: prober})}


def audit(label, url, channels, *flags, env=None):
    folder = OUT / label.replace(" ", "-").replace(",", "") / channels.replace("/", "-")
    command = ["taskset", "-c", OTHER_CORE, *PARTYWALL, "audit", url, "--channels", channels, "--out", folder, *flags]
    done = subprocess.run(list(map(str, command)), env=os.environ | KEYS | (env or {}), capture_output=True, text=True)
    if done.returncode == 2:
        print(f"| {label} | {channels} | could not run: {done.stderr.strip()} |", flush=True)
        return []
    findings = json.loads((folder / "report.json").read_text())["channels"]
    for finding in findings:
        name = "/".join(filter(None, (finding["channel"], finding["variant"])))
        bits = "{estimate:.2f} ({lower:.2f} to {upper:.2f})".format(**finding["bits"])
        latency = f"{1000 * (finding['median_seconds'] or 0):.0f} ms"
        cells = [label, name, finding["verdict"], bits, finding["trials"], finding["detected_at"] or "", latency]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    return findings


def first_layers(source, layers):
    """A copy of the checkpoint with only its first layers, for vLLM. It runs under vLLM's own Python."""
    target = TOOLS / f"smollm2-{layers}-layers"
    if not target.exists():
        shutil.copytree(source, target)
        config = json.loads((target / "config.json").read_text())
        (target / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        cut = (
            "import sys; from safetensors.torch import load_file, save_file; path = sys.argv[1];"
            "kept = lambda name: 'layers.' not in name or int(name.split('.')[2]) < int(sys.argv[2]);"
            "save_file({k: v.clone() for k, v in load_file(path).items() if kept(k)}, path)"
        )
        subprocess.run([program("VLLM", "python"), "-c", cut, target / "model.safetensors", str(layers)], check=True)
    return target


def program(name, executable):
    if not (home := os.environ.get(f"{name}_HOME")):
        sys.exit(f"set {name}_HOME to the environment that has bin/{executable}; see docs/benchmarks.md")
    return Path(home) / "bin" / executable


@contextlib.contextmanager
def vllm(*flags, layers=None):
    model, port = first_layers(checkpoint(), layers) if layers else checkpoint(), free_port()
    env = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": str(ENGINE_CORE),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [program("VLLM", "vllm"), "serve", model, "--served-model-name", "smollm2", "--host", "127.0.0.1"]
    command += ["--port", port, "--max-model-len", 4096, "--dtype", "float32", "--enforce-eager", *flags]
    with running(command, port, "/health", ENGINE_CORE, env, patience=400) as server:
        yield server


def main(cases):
    named = {case.__name__: case for case in cases}
    if unknown := set(sys.argv[1:]) - named.keys():
        sys.exit(f"unknown cases {sorted(unknown)}; choose from {', '.join(named)}")
    for name in sys.argv[1:] or named:
        named[name]()
