"""What each control closes, and what it costs, on one engine and one workload."""

import secrets
from dataclasses import dataclass
from pathlib import Path

import msgspec
from rich.console import Console

from partywall import throwaway
from partywall.audit.settings import Identity, Settings
from partywall.audit.verdict.findings import ChannelFinding
from partywall.cost.workload import Throughput, fields_for, run_workload
from partywall.errors import UserError
from partywall.net.address import Address
from partywall.policy.loading import load_policy
from partywall.policy.plan import MASKED_MAX_TOKENS, Plan
from partywall.report import wording
from partywall.report.html import TEMPLATES
from partywall.report.terminal import say, table, verdict_text
from partywall.wire.shape import Json

_CONTROLS = {
    "partition": ("shared", "none"),
    "noise": ("shared", "none"),
    "pacing": ("shared", "all_requests"),
    "windows": ("isolated_batches", "none"),
}
USUAL_CONTROLS = tuple(_CONTROLS)
_LANES = 4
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
class Row:
    control: str
    batching: ChannelFinding
    workload: Throughput


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3f}ms"


def _rules(plan: Plan, control: str) -> Json:
    """The policy's own times and caps, with one control on and no quota in the way."""
    rules = plan.policy.serving_isolation_policy
    scheduling, timing = (
        section.model_dump(exclude_none=True, exclude={"share", "pad_until"})
        for section in (rules.scheduling, rules.timing)
    )
    for section in (scheduling, timing):
        section |= {
            key: _milliseconds(value)
            for key, value in section.items()
            if type(value) is float and key != "max_prompt_kb"
        }
    scheduling["sensitive_tenants"], timing["pad_to_quantum"] = _CONTROLS[control]
    scheduling = {"lanes": _LANES, "max_tokens": MASKED_MAX_TOKENS} | scheduling | {"max_choices": 1}
    noise = timing["first_token"] if timing["noise"] == "none" else timing["noise"]
    timing |= {"noise": noise if control == "noise" else "none", "speculative_decoding": "allowed"}
    metering = {"per_tenant_query_quota": {"requests": 10**9}, "leakage_budget_bits": "none"}
    return {"scheduling": scheduling, "timing": timing, "metering": metering}


async def study_costs(policy: Path, settings: CostSettings, out: Path, authorized: bool) -> None:
    if not settings.controls or not set(settings.controls) <= _CONTROLS.keys():
        raise UserError(f"--controls takes any of {', '.join(_CONTROLS)}")
    plan = load_policy(policy)
    console, config, rows = Console(), plan.backends[0].config, []
    others = _beside_the_two(plan)
    say(console, f"{2 + len(others)} tenants, as in the policy, with every lane busy. For real traffic, pass --trace.")
    Address.parse(config.url).require_permission(authorized)
    backend = config.model_dump(exclude={"tenants", "timeout", "check_every"}, exclude_none=True)
    if config.ca_file:
        backend["ca_file"] = str(plan.folder / config.ca_file)
    if config.control:
        raise UserError(f"the backend {config.name} has shares, which only a trace can price; pass --trace")
    fields = fields_for(config)
    audit = Settings(
        ("batching",),
        model=fields["model"],
        resolution=settings.resolution,
        max_trials=settings.max_trials,
        prompt_tokens=settings.prompt_tokens,
        output_tokens=min(_AUDIT_OUTPUT_TOKENS, settings.output_tokens),
        surface=False,
    )
    for control in settings.controls:
        say(console, f"Measuring {control}.", "dim")
        rules = _rules(plan, control)
        async with throwaway.gateway(rules, backend, True, [throwaway.tenant(*other) for other in others]) as url:
            tenants = [*throwaway.identities(url).values(), *(Identity(url, key) for _, key, _ in others)]
            lanes = rules["scheduling"]["lanes"]
            workload = await run_workload(
                tenants, lanes, settings.seconds, settings.prompt_tokens, settings.output_tokens, fields
            )
            report = await throwaway.audit(console, url, audit, out / control)
        rows.append(Row(control, report.channels[0], workload))
    _publish(console, rows, settings, 2 + len(others), out)


def _beside_the_two(plan: Plan) -> list[tuple[str, str, bool]]:
    """The name, key and sensitivity of the tenants other than the audit's, which stand for one of each kind."""
    members = sorted(plan.backends[0].members, key=lambda member: not member.sensitive)
    return [(f"tenant-{i}", secrets.token_urlsafe(24), member.sensitive) for i, member in enumerate(members[1:-1])]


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
