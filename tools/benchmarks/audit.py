"""The default audit, as a user runs it: `python -m tools.benchmarks.audit [CASE...]`."""

import json
import os
import secrets
import subprocess

from partywall.net.clock import now
from tools.benchmarks import torch_linear
from tools.benchmarks.fleet import calibrated, engine
from tools.benchmarks.harness import OUT, audit, key_of, main, policy_file, tenant, vllm
from tools.benchmarks.headline import POOL, SENSITIVE, served, ticks_in
from tools.benchmarks.shares import SHARES, with_shares
from tools.benchmarks.text import UNPADDED
from tools.servers import PARTYWALL, free_port


def by_default(label, url, prober=POOL[0]):
    keys = {"PARTYWALL_VICTIM_KEY": key_of(SENSITIVE[0]), "PARTYWALL_PROBER_KEY": key_of(prober)}
    folder, began = OUT / label.replace(" ", "-"), now()
    command = [*PARTYWALL, "audit", url, "--out", folder]
    printed = subprocess.run(command, env=os.environ | keys, stdout=subprocess.PIPE, text=True).stdout
    verdict = json.loads((folder / "report.json").read_text())["verdict"]
    print(f"{printed}\n| {label} | {verdict} | {now() - began:.0f} s | {len(printed.splitlines())} lines |", flush=True)


def bare():
    with engine() as server:
        by_default("bare stand-in", server.url)


def shares():
    control = f"127.0.0.1:{free_port()}"
    with engine(control) as server, calibrated(server, control) as path, served(path) as front:
        by_default("stand-in with shares", front.url)


def private():
    """The three sensitive tenants have the engine to themselves, and one of them is the prober."""
    control, tenants = f"127.0.0.1:{free_port()}", [tenant(name, sensitive=True) for name in SENSITIVE]
    with engine(control) as server:
        with calibrated(server, control) as path:
            options = {"control": control, "canary_kb": 2, "ticks": ticks_in(path), "tenants": tenants}
        rules = {"scheduling": {"sensitive_tenants": "shares"}, "metering": {}}
        with policy_file(server, "vllm", rules, **options) as path, served(path) as front:
            by_default("stand-in as a private replica", front.url, prober=SENSITIVE[1])


def bare_vllm():
    with vllm(layers=1) as server:
        by_default("bare vLLM", server.url)


def numerics():
    """On real vLLM, with the victim in a share and the prober in the pool. The prober may ask for logprobs."""
    flags = ("--max-replicas", 1, "--no-surface")
    with torch_linear.environment() as env:
        with vllm(layers=3, env=env) as server:
            audit("bare vLLM", server.url, "numerics", *flags)
        for batches in ("together", "auto"):
            rules = {"scheduling": SHARES["scheduling"] | {"batches": batches}} | UNPADDED
            options = {"rules": rules, "calibration": ("--max-seconds", 10), "canary_kb": 1, "env": env}
            with with_shares({"victim": "25%"}, ["prober"], **options) as front:
                audit(f"vLLM with shares, batches {batches}", front.url, "numerics", *flags)


if __name__ == "__main__":
    os.environ.setdefault("PARTYWALL_SECRET", secrets.token_hex(16))
    main([bare, shares, private, bare_vllm, numerics])
