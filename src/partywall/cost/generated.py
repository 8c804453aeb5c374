"""`cost` without a trace: generate one that keeps every lane busy, and audit batching under each control."""

from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import msgspec
from rich.console import Console

from partywall import throwaway
from partywall.audit.settings import Identity, Settings
from partywall.audit.verdict.findings import ChannelFinding
from partywall.calibrate.driver import require_permission
from partywall.cost.replay import TEMPLATE_TOKENS, Lane, fields_for, play
from partywall.cost.timeliness import quantiles
from partywall.cost.traces import Request
from partywall.cost.variants import Variants
from partywall.errors import UserError
from partywall.policy.loading import load_policy
from partywall.report import wording
from partywall.report.html import TEMPLATES
from partywall.report.terminal import say, table, verdict_text
from partywall.wire.shape import Json

USUAL_CONTROLS = ("partition", "noise", "pacing", "windows")
_AUDIT_OUTPUT_TOKENS = 4


@dataclass(frozen=True)
class CostSettings:
    controls: tuple[str, ...]
    seconds: float
    prompt_tokens: int
    output_tokens: int
    max_trials: int
    resolution: float


@dataclass(frozen=True)
class Throughput:
    replies: int
    failed: int
    tokens_per_second: float
    first_token: float
    end: float
    first_token_p99: float
    end_p99: float


@dataclass(frozen=True)
class Row:
    control: str
    batching: ChannelFinding
    workload: Throughput


async def run_workload(
    tenants: dict[str, Identity], lanes: int, seconds: float, prompt_tokens: int, output_tokens: int, fields: Json
) -> Throughput:
    requests = [Request(0, name, prompt_tokens + TEMPLATE_TOKENS, output_tokens) for name in tenants]
    trace: list[Lane] = [repeat(request) for request in requests * lanes]
    seen = await play(tenants, trace, fields, seconds)
    if not (served := [each for lane in seen for each in lane if each.served]):
        raise UserError(f"the workload was not served: {seen[0][0].problem}")
    rate = sum(each.figures.get("output_tokens", 0) / (lane[-1].ended - lane[0].sent) for lane in seen for each in lane)
    first_token, _, first_token_p99 = quantiles([each.first_token_seconds for each in served])
    end, _, end_p99 = quantiles([each.seconds for each in served])
    return Throughput(len(served), sum(map(len, seen)) - len(served), rate, first_token, end, first_token_p99, end_p99)


async def study_costs(policy: Path, settings: CostSettings, out: Path, authorized: bool) -> None:
    if not settings.controls or not set(settings.controls) <= set(USUAL_CONTROLS):
        raise UserError(f"--controls takes any of {', '.join(USUAL_CONTROLS)}")
    plan, console, rows = load_policy(policy), Console(), []
    backend, variants = plan.backends[0], Variants(policy, plan, stand_ins=True)
    tenants, fields = len(variants.tenants), fields_for(backend)
    say(console, f"{tenants} tenants, as in the policy, with every lane busy. For real traffic, pass --trace.")
    require_permission(backend, authorized)
    if backend.has_shares:
        raise UserError(f"the backend {backend.name} has shares, which only a trace can price; pass --trace")
    audit = Settings(
        ("batching",),
        model=fields["model"],
        resolution=settings.resolution,
        max_trials=settings.max_trials,
        prompt_tokens=settings.prompt_tokens,
        output_tokens=min(_AUDIT_OUTPUT_TOKENS, settings.output_tokens),
        surface=False,
    )
    sizes = settings.seconds, settings.prompt_tokens, settings.output_tokens
    for control in settings.controls:
        say(console, f"Measuring {control}.", "dim")
        lanes = variants.plan(control).tenants["prober"].lanes
        async with throwaway.gateway(variants.document(control)) as (url, _):
            senders = throwaway.identities(url, variants.tenants)
            workload = await run_workload(senders, lanes, *sizes, fields)
            report = await throwaway.audit(console, url, audit, out / control)
        rows.append(Row(control, report.channels[0], workload))
    _publish(console, rows, settings, tenants, out)


def _publish(console: Console, rows: list[Row], settings: CostSettings, tenants: int, out: Path) -> None:
    best = max(row.workload.tokens_per_second for row in rows) or 1
    grid = table("control", "batching", "bits a query", "first token, p99", "end, p99", "tokens/s", "failed")
    for row in rows:
        load = row.workload
        pairs = (load.first_token, load.first_token_p99), (load.end, load.end_p99)
        times = [", ".join(map(wording.duration, pair)) for pair in pairs]
        rate = f"{load.tokens_per_second:.1f} ({load.tokens_per_second / best:.0%})"
        grid.add_row(
            row.control,
            verdict_text(row.batching.verdict),
            wording.bits(row.batching.bits),
            *times,
            rate,
            str(load.failed),
        )
    console.print(grid)
    page = TEMPLATES.get_template("cost.html").render(
        rows=rows, best=best, settings=settings, tenants=tenants, wording=wording
    )
    (out / "cost.html").write_text(page, encoding="utf-8")
    (out / "cost.json").write_bytes(msgspec.json.encode({"format": 1, "settings": settings, "controls": rows}))
    say(console, f"Plot: {out / 'cost.html'}")
