"""What the admin port shows of shares."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink


def of_links(links: list[ShareLink]) -> Iterator[Metric]:
    by_rank, by_share = ["backend", "rank"], ["backend", "rank", "share"]
    in_force = GaugeMetricFamily("partywall_share_in_force", "Whether it gets traffic.", labels=["backend", "share"])
    lag = GaugeMetricFamily("partywall_engine_lag_seconds", "From a tick to the end of its step.", labels=by_rank)
    misses = CounterMetricFamily("partywall_scheduler_misses", "Late requests and hang-ups.", labels=by_rank)
    used = CounterMetricFamily("partywall_share_used_seconds", "Of the engine's time, as priced.", labels=by_share)
    size = GaugeMetricFamily("partywall_share_size", "The seconds that it may use in each second.", labels=by_share)
    requests = GaugeMetricFamily("partywall_share_requests", "Running or waiting in the engine.", labels=by_share)
    for link in links:
        name = link.plan.name
        for share in link.plan.shares:
            in_force.add_metric([name, share], link.serves(share))
        for rank, status in enumerate(link.statuses):
            lag.add_metric([name, str(rank)], status.lag / 1e6)
            misses.add_metric([name, str(rank)], status.misses)
            for share, use in status.shares.items():
                assert status.table
                labels, table = [name, str(rank), "(pool)" if share == POOL else share], status.table
                used.add_metric(labels, use.spent_ms / 1000)
                size.add_metric(labels, 1000 * table.rates(share)[0] / table.tick)
                requests.add_metric(labels, use.requests)
    yield from (in_force, lag, misses, used, size, requests)
