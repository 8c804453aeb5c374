"""The whole story: a bare engine leaks, a partition closes the cache, and shares or pacing close batching."""

import asyncio
import contextlib
import os
import secrets
import sys
from pathlib import Path

import msgspec
from rich.console import Console

from partywall import throwaway
from partywall.audit.settings import Settings
from partywall.audit.verdict.findings import Report
from partywall.calibrate.proposals import as_policy, calibrate_plan
from partywall.controls.core.plugin import SECRET_VARIABLE
from partywall.cost.generated import run_workload
from partywall.errors import UserError
from partywall.policy.keys import digest_of
from partywall.policy.resolve import resolve
from partywall.policy.schema import Policy
from partywall.report.compare import print_comparison
from partywall.report.terminal import say
from partywall.sim.app import MODEL
from partywall.wire.shape import Json

_ISOLATING = ["-np", "2", "--cache-ram", "0", "--no-kv-unified", "--no-cache-idle-slots"]
# Coarser than the default, to keep the demo short.
_RESOLUTION = 0.5
_CAPS = {"lanes": 1, "max_prompt_kb": 1, "max_tokens": 4, "sensitive_tenants": "shared"}
_TENANTS, _SENSITIVE = 30, 3
_PROMPT_TOKENS, _REPLY_TOKENS = 96, 128
_SHARES = {"scheduling": {"sensitive_tenants": "shares", "share": "5%"}, "timing": {"pad_to_quantum": "none"}}
_SIMULATED_TICKS = {
    "hold": "40ms",
    "relay": "20ms",
    "allowance": "15ms",
    "step": {"base_ms": 2.2, "token_ms": 0.051, "sequence_ms": 0.31},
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


async def _with_shares(engine: list[str], settings: Settings, folder: Path) -> tuple[Report, str]:
    """An audit of an engine of its own, and what the shares cost an ordinary tenant there."""

    async def reply_seconds(url: str) -> float:
        prober = throwaway.identities(url, ["prober"])
        return (await run_workload(prober, 1, 1.0, _PROMPT_TOKENS, _REPLY_TOKENS, {"model": MODEL})).end

    os.environ[SECRET_VARIABLE] = secrets.token_hex(16)
    async with throwaway.server([*engine, "--shares"], "/health") as url:
        stock = await reply_seconds(url)
        backend = {"name": "engine", "url": url, "engine": "vllm", "canary_kb": 1, "ticks": _SIMULATED_TICKS}
        policy = _policy(_SHARES, backend | {"control": url.removeprefix("http://")}, _TENANTS, _SENSITIVE)
        async with throwaway.gateway(policy) as (front, _):
            # On shared cores it may find a faint leak, which takes many minutes to size.
            capped = msgspec.structs.replace(settings, max_replicas=1, max_seconds=90, surface=False)
            report = await throwaway.audit(Console(quiet=True), front, capped, folder, simulated=True)
            shared = await reply_seconds(front)
    cost = f"An ordinary tenant's reply of {_REPLY_TOKENS} tokens took {stock:.2f} s without shares, and {shared:.2f} s"
    return report, f"{cost} with them: {shared / stock:.2f} times as long."


async def run_demo(out: Path, model: Path | None, llama_server: str) -> None:
    console, reports = Console(), {}
    if model and not model.is_file():
        raise UserError(f"there is no model at {model}")
    engine = (
        [llama_server, "-m", str(model), "--host", "127.0.0.1", "-c", "4096"]
        if model
        else [sys.executable, "-P", "-m", "partywall.sim"]
    )
    settings = Settings(("cache", "batching"), resolution=_RESOLUTION, prompt_tokens=_PROMPT_TOKENS, output_tokens=2)

    batching, cost = msgspec.structs.replace(settings, channels=("batching",)), ""

    def show(label: str, report: Report) -> None:
        reports[label] = report
        for finding in report.channels:
            say(console, f"{finding.name}: {finding.summary}", indent=3)

    async def audit(label: str, story: str, url: str, settings: Settings) -> None:
        say(console, story, "bold")
        show(label, await throwaway.audit(console, url, settings, out / label, simulated=not model))

    say(console, "Engine: llama.cpp." if model else "Engine: SIMULATED. For a real one, pass --llama-cpp MODEL.gguf.")
    async with contextlib.AsyncExitStack() as stack:
        # The last audit is the longest, and mostly waits. So it starts first.
        if shares := None if model else asyncio.create_task(_with_shares(engine, batching, out / "shares")):
            stack.callback(shares.cancel)
        url = await stack.enter_async_context(throwaway.server(engine, "/health"))
        await audit("bare", "1. The engine by itself.", url, settings)
        if model:
            await stack.aclose()
            url = await stack.enter_async_context(throwaway.server([*engine, *_ISOLATING], "/health"))
        backend: Json = {"name": "engine", "url": url, "engine": "llama.cpp" if model else "vllm", "canary_kb": 2}
        async with throwaway.gateway(_policy({}, backend, 2 if model else _TENANTS)) as (front, _):
            await audit("partitioned", "2. Behind the gateway, with a cache partition per tenant.", front, settings)

        if shares:
            say(
                console,
                f"3. With 5% of the engine for each of {_SENSITIVE} sensitive tenants among {_TENANTS}.",
                "bold",
            )
            report, cost = await shares
            show("shares", report)
        else:
            timing: Json = {"pad_to_quantum": "all_requests", "quantum": "4ms", "round_frames": 1, "bytes_per_token": 5}
            rules = {"scheduling": _CAPS, "timing": timing}
            timing |= await _measured_times(rules, backend)
            async with throwaway.gateway(_policy(rules, backend, sensitive=1)) as (paced, _):
                await audit("paced", "3. With every tenant paced as well.", paced, batching)
    console.print()
    print_comparison(console, reports)
    say(console, "An audit cannot see behind a URL. In this demo each URL leads to one engine, which both keys use.")
    say(console, f"Reports: {out}/{{{','.join(reports)}}}/report.html")
    if cost:
        say(console, cost, "bold")
