"""The gateway's metrics, in Prometheus's text format."""

import asyncio
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

from prometheus_client import ProcessCollector, generate_latest

from partywall.gateway.metric import Metric, counter, gauge
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.quota.terms import leakage_basis
from partywall.gateway.request.tenant import Tenant

# Linux lets a process that has slept run at once, and makes a busy one wait its turn.
_REST_SECONDS = 0.001
_EVENTS = {
    "slips": ("partywall_slips", "Replies that missed a deadline, under pacing or shares."),
    "late": ("partywall_late_padded_replies", "Padded replies that ended later than their schedule."),
    "probing": ("partywall_probing_signals", "Runs of near-identical prompts with tiny outputs."),
}
_TIMES = {
    "partywall_first_token_seconds": "From arrival to the reply's start.",
    "partywall_reply_seconds": "From arrival to the reply's end.",
}


async def render(runtime: Runtime) -> list[bytes]:
    """Returns the page in parts. It is made a tenant or a replica at a time, so that no frame waits for the whole."""
    sources: list[Iterable[Metric]] = [ProcessCollector(registry=None).collect(), _of_process(runtime)]
    sources += [replica.report({}) for replica in runtime.fleet.current.values()]
    sections: dict[str, list[bytes]] = {}
    for source in (*sources, *map(_of_tenant, runtime.context.tenants.values())):
        for metric in source:
            about, kind, samples = generate_latest(SimpleNamespace(collect=[metric].copy)).split(b"\n", 2)
            sections.setdefault(metric.name, [b"%b\n%b\n" % (about, kind)]).append(samples)
        await asyncio.sleep(_REST_SECONDS)
    return [b"".join(section) for section in sections.values()]


def _of_process(runtime: Runtime) -> Iterator[Metric]:
    context, lateness = runtime.context, runtime.services.timer.lateness
    yield gauge("partywall_ready", "Whether /ready answers 200.", runtime.unready is None, {})
    yield gauge("partywall_store_up", "Whether the store is usable.", context.store_health.healthy, {})
    yield gauge("partywall_reload_failed", "Whether the last reload failed.", runtime.reload_failed, {})
    yield counter("partywall_reload_failures", "Reloads that failed.", runtime.failed_reloads, {})
    yield lateness.histogram("partywall_frame_lateness_seconds", "From a frame's deadline until it was written.", {})
    yield from _replies("", context.anonymous)


def _replies(tenant: str, counts: dict[str, int]) -> Iterator[Metric]:
    for outcome, count in counts.items():
        yield counter("partywall_requests", "Requests, by outcome.", count, {"tenant": tenant, "outcome": outcome})


def _of_tenant(tenant: Tenant) -> Iterator[Metric]:
    state, own = tenant.state, {"tenant": tenant.plan.name}
    seen, whole = "What remains in this period, as this process last saw it.", "The limit for one period."
    yield from _replies(tenant.plan.name, state.replies)
    yield gauge("partywall_requests_in_flight", "Requests that are running or waiting.", state.in_flight, own)
    for field, count in state.dropped.items():
        yield counter(
            "partywall_dropped_fields", "Unknown request fields that were dropped.", count, own | {"field": field}
        )
    for kind, count in state.tokens.items():
        yield counter("partywall_tokens", "Prompt and output tokens of completed replies.", count, own | {"kind": kind})
    for (name, about), durations in zip(_TIMES.items(), state.times or (), strict=False):
        yield durations.histogram(name, about, own)
    for key, (name, about) in _EVENTS.items():
        yield counter(name, about, state.events[key], own)
    for kind, account in tenant.meter.accounts.items():
        if kind == "leakage":
            labels = own | {"basis": leakage_basis(tenant.plan)}
            yield gauge("partywall_budget_remaining_bits", seen, account.remaining / 1000, labels)
            yield gauge("partywall_budget_bits", whole, account.limit / 1000, labels)
        else:
            yield gauge("partywall_quota_remaining", seen, account.remaining, own | {"kind": kind})
            yield gauge("partywall_quota_limit", whole, account.limit, own | {"kind": kind})
