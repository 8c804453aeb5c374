"""The whole story: a bare engine leaks, a partition closes the cache, and shares or pacing close batching."""

import contextlib
import os
import secrets
import sys
from pathlib import Path

import msgspec
from rich.console import Console

from partywall import throwaway
from partywall.audit.settings import Settings
from partywall.calibrate.proposals import as_policy, calibrate_plan
from partywall.controls.shares.core.messages import SECRET_VARIABLE
from partywall.errors import UserError
from partywall.policy.keys import digest_of
from partywall.policy.resolve import resolve
from partywall.policy.schema import Policy
from partywall.report.compare import print_comparison
from partywall.report.terminal import say
from partywall.wire.shape import Json

_ISOLATING = ["-np", "2", "--cache-ram", "0", "--no-kv-unified", "--no-cache-idle-slots"]
# Coarser than the default, to keep the demo short.
_RESOLUTION = 0.45
_CAPS = {"lanes": 1, "max_prompt_kb": 1, "max_tokens": 4, "sensitive_tenants": "shared"}
_TENANTS, _SENSITIVE = 30, 3
_SHARES = {"scheduling": {"sensitive_tenants": "shares", "share": "10%"}, "timing": {"pad_to_quantum": "none"}}
_SIMULATED_TICKS = {
    "tick": "8ms",
    "hold": "30ms",
    "allowance": "10ms",
    "step": {"base_ms": 2.5, "token_ms": 0.055, "sequence_ms": 0.33},
}


def _policy(rules: Json, backend: Json, tenants: int = 2, sensitive: int = 0) -> Json:
    """The victim is the first of the sensitive tenants, and the prober is the last tenant."""
    names = ["victim", *(f"team-{n}" for n in range(tenants - 2)), "prober"]
    members = [
        {"name": name, "sensitive": n < sensitive, "keys": [{"sha256": digest_of(throwaway.key_of(name))}]}
        for n, name in enumerate(names)
    ]
    return {"serving_isolation_policy": rules, "backends": [backend], "tenants": members}


async def _measured_times(rules: Json, backend: Json) -> Json:
    plan = resolve(Policy.model_validate(_policy(rules, backend)), Path())
    proposals = await calibrate_plan(plan, requests=60, seconds=60, miss_rate=0.001, dense=False, authorized=False)
    return dict(as_policy(proposals)["serving_isolation_policy"]["timing"])


async def run_demo(out: Path, model: Path | None, llama_server: str) -> None:
    console, reports = Console(), {}
    if model and not model.is_file():
        raise UserError(f"there is no model at {model}")
    engine = (
        [llama_server, "-m", str(model), "--host", "127.0.0.1", "-c", "4096"]
        if model
        else [sys.executable, "-P", "-m", "partywall.sim"]
    )
    settings = Settings(("cache", "batching"), resolution=_RESOLUTION, prompt_tokens=160, output_tokens=2)

    async def audit(label: str, story: str, url: str, settings: Settings) -> None:
        say(console, story, "bold")
        reports[label] = await throwaway.audit(console, url, settings, out / label, simulated=not model)
        for finding in reports[label].channels:
            say(console, f"{finding.name}: {finding.summary}", indent=3)

    say(console, "Engine: llama.cpp." if model else "Engine: SIMULATED. For a real one, pass --llama-cpp MODEL.gguf.")
    async with contextlib.AsyncExitStack() as stack:
        url = await stack.enter_async_context(throwaway.server(engine, "/health"))
        await audit("bare", "1. The engine by itself.", url, settings)
        if model:
            await stack.aclose()
            url = await stack.enter_async_context(throwaway.server([*engine, *_ISOLATING], "/health"))
        backend: Json = {"name": "engine", "url": url, "engine": "llama.cpp" if model else "vllm", "canary_kb": 2}
        async with throwaway.gateway(_policy({}, backend, 2 if model else _TENANTS)) as (front, _):
            await audit("partitioned", "2. Behind the gateway, with a cache partition per tenant.", front, settings)
        batching = msgspec.structs.replace(settings, channels=("batching",))
        if model:
            timing: Json = {"pad_to_quantum": "all_requests", "quantum": "4ms", "round_frames": 1, "bytes_per_token": 5}
            rules = {"scheduling": _CAPS, "timing": timing}
            timing |= await _measured_times(rules, backend)
            async with throwaway.gateway(_policy(rules, backend, sensitive=1)) as (paced, _):
                await audit("paced", "3. With every tenant paced as well.", paced, batching)
        else:
            os.environ[SECRET_VARIABLE] = secrets.token_hex(16)
            url = await stack.enter_async_context(throwaway.server([*engine, "--shares"], "/health"))
            backend |= {"url": url, "control": url.removeprefix("http://"), "ticks": _SIMULATED_TICKS}
            story = f"3. With a share of the engine for each of {_SENSITIVE} sensitive tenants among {_TENANTS}."
            async with throwaway.gateway(_policy(_SHARES, backend, _TENANTS, _SENSITIVE)) as (shared, _):
                # On shared cores it may find a faint leak, which takes many minutes to size.
                capped = msgspec.structs.replace(batching, prompt_tokens=800, max_replicas=1, max_seconds=90)
                await audit("shares", story, shared, capped)
    console.print()
    print_comparison(console, reports)
    say(console, f"Reports: {out}/{{{','.join(reports)}}}/report.html")
