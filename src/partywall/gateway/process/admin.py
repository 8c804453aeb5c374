"""The admin port. Its metrics show every tenant's activity, so they are served nowhere else."""

import asyncio
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from partywall.gateway.ledger.terms import leakage_basis
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.release.lateness import BOUNDS
from partywall.net.exchange import JSON, Exchange

_EVENTS = {
    "slips": ("partywall_slips", "Paced replies that missed a deadline."),
    "late": ("partywall_late_padded_replies", "Padded replies that ended later than their schedule."),
    "probing": ("partywall_probing_signals", "Runs of near-identical prompts with tiny outputs."),
}


class _GatewayCollector(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        runtime = self._runtime
        yield GaugeMetricFamily("partywall_ready", "Whether /ready answers 200.", runtime.unready is None)
        yield GaugeMetricFamily("partywall_store_up", "Whether the store is usable.", runtime.health.healthy)
        buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(runtime.lateness.counts), strict=True))
        about = "From a frame's deadline until it had been written."
        yield HistogramMetricFamily("partywall_frame_lateness_seconds", about, buckets, runtime.lateness.total)
        yield from self._tenants()
        yield from self._backends()

    def _tenants(self) -> Iterator[Metric]:
        replies = CounterMetricFamily(
            "partywall_requests", "By ok or the refusal's code.", labels=["tenant", "outcome"]
        )
        flying = GaugeMetricFamily("partywall_requests_in_flight", "Running or waiting.", labels=["tenant"])
        quota = GaugeMetricFamily("partywall_quota_remaining", "As this process last saw.", labels=["tenant", "kind"])
        budget = GaugeMetricFamily(
            "partywall_budget_remaining_bits", "As this process last saw.", labels=["tenant", "basis"]
        )
        limit = GaugeMetricFamily("partywall_budget_bits", "For a whole period.", labels=["tenant", "basis"])
        events = {key: CounterMetricFamily(*about, labels=["tenant"]) for key, about in _EVENTS.items()}
        for outcome, count in list(self._runtime.anonymous.items()):
            replies.add_metric(["", outcome], count)
        for name, tenant in self._runtime.config.tenants.items():
            for outcome, count in list(tenant.state.replies.items()):
                replies.add_metric([name, outcome], count)
            flying.add_metric([name], tenant.state.in_flight)
            for key, family in events.items():
                family.add_metric([name], tenant.state.events[key])
            for kind, account in tenant.meter.accounts.items():
                if kind == "leakage":
                    budget.add_metric([name, leakage_basis(tenant.plan)], account.remaining / 1000)
                    limit.add_metric([name, leakage_basis(tenant.plan)], account.limit / 1000)
                else:
                    quota.add_metric([name, kind], account.remaining)
        yield from (replies, flying, quota, budget, limit, *events.values())

    def _backends(self) -> Iterator[Metric]:
        routes = GaugeMetricFamily("partywall_route_open", "Whether it passed its check.", labels=["backend", "route"])
        overruns = CounterMetricFamily("partywall_overruns", "Windows that ran over.", labels=["backend"])
        left = GaugeMetricFamily("partywall_overrun_allowance_remaining_bits", "A proved bound.", labels=["backend"])
        for name, backend in self._runtime.config.backends.items():
            for route in backend.plan.routes:
                routes.add_metric([name, route], route in backend.open_routes)
            if backend.gate:
                overruns.add_metric([name], backend.gate.overruns)
                left.add_metric([name], backend.gate.allowance.remaining / 1000)
        yield from (routes, overruns, left)


class _Snapshot(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


class AdminApp:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._collector = runtime, _GatewayCollector(runtime)

    async def __call__(self, exchange: Exchange) -> None:
        if exchange.path == "/metrics":
            registry = CollectorRegistry()
            ProcessCollector(registry=registry)
            registry.register(_Snapshot(list(self._collector.collect())))
            body = await asyncio.to_thread(generate_latest, registry)
            exchange.outlet.respond(200, {"content-type": CONTENT_TYPE_LATEST}, body)
        elif not self._runtime.answer_probe(exchange):
            exchange.outlet.respond(404, JSON, b'{"error":{"message":"no such route"}}')
