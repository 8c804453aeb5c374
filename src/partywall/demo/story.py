"""The demo shows that a bare engine leaks, a partition closes the cache, and shares or pacing close batching."""

import asyncio
import contextlib
import os
import secrets
import statistics
import sys
from pathlib import Path

import msgspec
from rich.console import Console
from rich.text import Text

from partywall import throwaway
from partywall.audit.settings import Settings
from partywall.audit.verdict import phrases
from partywall.audit.verdict.findings import Report
from partywall.calibrate.proposals import as_policy, calibrate_plan
from partywall.controls.core.plugin import SECRET_VARIABLE
from partywall.cost.generated import run_workload
from partywall.errors import UserError
from partywall.net.clock import now
from partywall.policy.keys import digest_of
from partywall.policy.resolve import resolve
from partywall.policy.schema import Policy
from partywall.report.terminal import say, table, verdict_text
from partywall.wire.shape import Json

_ISOLATING = ["-np", "2", "--cache-ram", "0", "--no-kv-unified", "--no-cache-idle-slots"]
_PROMPT_TOKENS, _REPLY_TOKENS, _PACED_TOKENS = 96, 128, 4
# The resolution is coarser than the default, to keep the demo short.
_LOAD = Settings(
    ("batching",), resolution=0.5, prompt_tokens=_PROMPT_TOKENS, output_tokens=2, max_replicas=1, surface=False
)
_TIMER_SAMPLES, _TIMER_SECONDS, _STEADY = 40, 0.005, 1.1
_CAPS = {"lanes": 1, "max_prompt_kb": 1, "max_tokens": _PACED_TOKENS, "sensitive_tenants": "shared"}
_TENANTS, _SENSITIVE = 30, 3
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


async def _shares_audited(stack: contextlib.AsyncExitStack, engine: list[str], folder: Path) -> tuple[str, Report]:
    """Audit shares on an engine of their own, and return the gateway's URL and the report."""
    os.environ[SECRET_VARIABLE] = secrets.token_hex(16)
    url = await stack.enter_async_context(throwaway.server([*engine, "--shares"], "/health"))
    backend = {"name": "engine", "url": url, "engine": "vllm", "canary_kb": 1, "ticks": _SIMULATED_TICKS}
    policy = _policy(_SHARES, backend | {"control": url.removeprefix("http://")}, _TENANTS, _SENSITIVE)
    front, _ = await stack.enter_async_context(throwaway.gateway(policy))
    # On shared cores the audit may find a faint leak, which takes many minutes to size.
    capped = msgspec.structs.replace(_LOAD, max_seconds=90)
    return front, await throwaway.audit(Console(quiet=True), front, capped, folder, simulated=True)


async def _price(url: str, bare: str, model: str, tokens: int) -> str:
    """Say how many times as long an ordinary tenant's reply takes under a control, unless the machine is too busy."""

    async def seconds(of: str) -> float:
        prober = throwaway.identities(of, ["prober"])
        return (await run_workload(prober, 1, 0.5, _PROMPT_TOKENS, tokens, {"model": model})).end

    before, controlled, after = [await seconds(each) for each in (bare, url, bare)]
    late = []
    for _ in range(_TIMER_SAMPLES):
        began = now()
        await asyncio.sleep(_TIMER_SECONDS)
        late.append(now() - began - _TIMER_SECONDS)
    if max(before, after) > _STEADY * min(before, after) or statistics.fmean(late) > _TIMER_SECONDS / 4:
        return "the machine is too busy to measure it"
    return f"{controlled / min(before, after):.2f} times"


def _print_outcome(console: Console, bare: Report, rows: list[tuple[str, str, Report, str]]) -> None:
    """Each row has a channel, its control, the audit with that control, and its price."""
    outcome = table("leak", "bare engine", "control", "with the control", "a reply's time")
    for channel, control, report, price in rows:
        before, after = (next(each for each in one.channels if each.name == channel) for one in (bare, report))
        found = Text.assemble(verdict_text(before.verdict), f", {before.bits.estimate:.2f} bit")
        closed = Text.assemble(verdict_text(after.verdict), f", < {phrases.rounded_up(after.bits.upper)} bit")
        outcome.add_row(channel, found, control, closed, price)
    for channel, *_ in rows:
        say(console, f"The leak `{channel}` tells a co-tenant {phrases.TOPICS[channel]}.")
    console.print()
    console.print(outcome)


async def run_demo(out: Path, model: Path | None, llama_server: str) -> None:
    console = Console()
    if model and not model.is_file():
        raise UserError(f"there is no model at {model}")
    engine = (
        [llama_server, "-m", str(model), "--host", "127.0.0.1", "-c", "4096"]
        if model
        else [sys.executable, "-P", "-m", "partywall.sim"]
    )

    async def audit(label: str, story: str, url: str, settings: Settings) -> Report:
        say(console, story, "bold")
        return await throwaway.audit(console, url, settings, out / label, simulated=not model)

    say(console, "Engine: llama.cpp." if model else "Engine: SIMULATED. For a real one, pass --llama-cpp MODEL.gguf.")
    async with contextlib.AsyncExitStack() as stack:
        # The last audit is the longest, and mostly waits. So it starts first.
        if shares := None if model else asyncio.create_task(_shares_audited(stack, engine, out / "shares")):
            stack.callback(shares.cancel)
        url = await stack.enter_async_context(throwaway.server(engine, "/health"))
        both = msgspec.structs.replace(_LOAD, channels=("cache", "batching"))
        bare = await audit("bare", "1. Auditing the engine by itself.", url, both)
        if model:
            await stack.aclose()
            url = await stack.enter_async_context(throwaway.server([*engine, *_ISOLATING], "/health"))
        backend: Json = {"name": "engine", "url": url, "engine": "llama.cpp" if model else "vllm", "canary_kb": 2}
        front, _ = await stack.enter_async_context(throwaway.gateway(_policy({}, backend, 2 if model else _TENANTS)))
        story, cache = (
            "2. Auditing it with a cache for each tenant.",
            msgspec.structs.replace(_LOAD, channels=("cache",)),
        )
        partitioned = await audit("partitioned", story, front, cache)
        if shares:
            story = f"3. Auditing it with 5% of the engine for each of {_SENSITIVE} sensitive tenants among {_TENANTS}."
            say(console, story, "bold")
            control, tokens, (hiding, hidden) = "shares", _REPLY_TOKENS, await shares
        else:
            timing: Json = {"pad_to_quantum": "all_requests", "quantum": "4ms", "round_frames": 1, "bytes_per_token": 5}
            rules = {"scheduling": _CAPS, "timing": timing}
            timing |= await _measured_times(rules, backend)
            hiding, _ = await stack.enter_async_context(throwaway.gateway(_policy(rules, backend, sensitive=1)))
            control, tokens = "pacing", _PACED_TOKENS
            hidden = await audit("paced", "3. Auditing it with every tenant paced as well.", hiding, _LOAD)
        # Prices are measured last, when nothing else runs.
        prices = [await _price(each, url, bare.run.model or "", tokens) for each in (front, hiding)]
    say(console, f"The reports are in {out}. The demo is coarse: a real audit rules out more, and takes longer.")
    _print_outcome(
        console, bare, [("cache", "partition", partitioned, prices[0]), ("batching", control, hidden, prices[1])]
    )
