"""The gateway's metrics, in Prometheus's text format."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from partywall.controls.registry import CONTROLS
from partywall.gateway.ledger.terms import leakage_basis
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.process.slices import in_slices
from partywall.gateway.request.tenant import Tenant

# Linux lets a process that has slept run at once, and makes a busy one wait its turn.
_REST_SECONDS = 0.001
_EVENTS = {
    "slips": ("partywall_slips", "Replies that missed a deadline, under pacing or shares."),
    "late": ("partywall_late_padded_replies", "Padded replies that ended later than their schedule."),
    "probing": ("partywall_probing_signals", "Runs of near-identical prompts with tiny outputs."),
}


class _Families(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _text(families: list[Metric]) -> bytes:
    return generate_latest(_Families(families))


async def render(runtime: Runtime) -> list[bytes]:
    """The page, in parts. Each family's lines must stand together, so those of each slice of tenants are sorted out."""
    replies, *others = _of_tenants([])
    assert isinstance(replies, CounterMetricFamily)
    for outcome, count in runtime.context.anonymous.items():
        replies.add_metric(["", outcome], count)
    sections = [[_text([family])] for family in (replies, *others)]
    async for tenants in in_slices(list(runtime.context.tenants.values()), _REST_SECONDS):
        for section, family in zip(sections, _of_tenants(tenants), strict=True):
            _help, _type, samples = _text([family]).split(b"\n", 2)
            section.append(samples)
    general = [*ProcessCollector(registry=None).collect(), *_of_process(runtime), *_of_backends(runtime)]
    controls = [control for backend in runtime.backends.current.values() for control in backend.controls]
    for kind in CONTROLS:
        general += kind.metrics([control for control in controls if type(control) is kind])
    return [_text(general), *(b"".join(section) for section in sections)]


def _of_process(runtime: Runtime) -> Iterator[Metric]:
    context, lateness = runtime.context, runtime.context.timer.lateness
    yield GaugeMetricFamily("partywall_ready", "Whether /ready answers 200.", runtime.unready is None)
    yield GaugeMetricFamily("partywall_store_up", "Whether the store is usable.", context.store_health.healthy)
    yield GaugeMetricFamily("partywall_reload_failed", "Whether the last reload failed.", runtime.reload_failed)
    yield CounterMetricFamily("partywall_reload_failures", "Reloads that failed.", runtime.failed_reloads)
    about = "From a frame's deadline until it had been written."
    yield HistogramMetricFamily("partywall_frame_lateness_seconds", about, lateness.buckets(), lateness.total)


def _of_tenants(tenants: list[Tenant]) -> list[Metric]:
    replies = CounterMetricFamily("partywall_requests", "By ok or the refusal's code.", labels=["tenant", "outcome"])
    flying = GaugeMetricFamily("partywall_requests_in_flight", "Running or waiting.", labels=["tenant"])
    quota = GaugeMetricFamily("partywall_quota_remaining", "As this process last saw.", labels=["tenant", "kind"])
    quota_limit = GaugeMetricFamily("partywall_quota_limit", "For a whole period.", labels=["tenant", "kind"])
    budget = GaugeMetricFamily(
        "partywall_budget_remaining_bits", "As this process last saw.", labels=["tenant", "basis"]
    )
    limit = GaugeMetricFamily("partywall_budget_bits", "For a whole period.", labels=["tenant", "basis"])
    dropped = CounterMetricFamily("partywall_dropped_fields", "Unknown fields.", labels=["tenant", "field"])
    events = {key: CounterMetricFamily(*about, labels=["tenant"]) for key, about in _EVENTS.items()}
    tokens = CounterMetricFamily("partywall_tokens", "Of whole replies.", labels=["tenant", "kind"])
    times = (
        HistogramMetricFamily("partywall_first_token_seconds", "From arrival to the reply's start.", labels=["tenant"]),
        HistogramMetricFamily("partywall_reply_seconds", "From arrival to the reply's end.", labels=["tenant"]),
    )
    for tenant in tenants:
        name = tenant.plan.name
        for outcome, count in tenant.state.replies.items():
            replies.add_metric([name, outcome], count)
        for field, count in tenant.state.dropped.items():
            dropped.add_metric([name, field], count)
        for kind, count in tenant.state.tokens.items():
            tokens.add_metric([name, kind], count)
        for histogram, seen in zip(times, tenant.state.times or (), strict=False):
            histogram.add_metric([name], seen.buckets(), seen.total)
        flying.add_metric([name], tenant.state.in_flight)
        for key, family in events.items():
            family.add_metric([name], tenant.state.events[key])
        for kind, account in tenant.meter.accounts.items():
            if kind == "leakage":
                basis = leakage_basis(tenant.plan)
                budget.add_metric([name, basis], account.remaining / 1000)
                limit.add_metric([name, basis], account.limit / 1000)
            else:
                quota.add_metric([name, kind], account.remaining)
                quota_limit.add_metric([name, kind], account.limit)
    return [replies, flying, quota, quota_limit, budget, limit, dropped, tokens, *times, *events.values()]


def _of_backends(runtime: Runtime) -> Iterator[Metric]:
    routes = GaugeMetricFamily("partywall_route_open", "Whether it passed its check.", labels=["backend", "route"])
    passed = GaugeMetricFamily(
        "partywall_route_passed_timestamp_seconds", "When an open route last passed.", labels=["backend", "route"]
    )
    for name, backend in runtime.backends.current.items():
        for route in backend.plan.routes:
            routes.add_metric([name, route], route in backend.open_routes)
        for route in backend.open_routes & backend.passed_at.keys():
            passed.add_metric([name, route], runtime.context.epoch + backend.passed_at[route])
    yield from (routes, passed)
