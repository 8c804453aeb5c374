"""What the admin port shows of shares."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from partywall.controls.shares.core.messages import microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.funds import Funds
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.relay import Relay
from partywall.net.clock import now


def of_shares(backends: list[tuple[ShareLink, Funds, dict[int, Relay]]]) -> Iterator[Metric]:
    by_rank, by_share = ["backend", "rank"], ["backend", "rank", "share"]
    in_force = GaugeMetricFamily("partywall_share_in_force", "Whether it gets traffic.", labels=["backend", "share"])
    lag = GaugeMetricFamily(
        "partywall_engine_lag_seconds", "How long after its end by the clock a step finished.", labels=by_rank
    )
    misses = CounterMetricFamily("partywall_scheduler_misses", "Late requests and hang-ups.", labels=by_rank)
    used = CounterMetricFamily("partywall_share_used_seconds", "Of the engine's time, as priced.", labels=by_share)
    size = GaugeMetricFamily("partywall_share_size", "The seconds that it may use in each second.", labels=by_share)
    requests = GaugeMetricFamily("partywall_share_requests", "Running or waiting in the engine.", labels=by_share)
    pace = GaugeMetricFamily("partywall_engine_pace", "Times its calibrated length that a step has.", labels=by_rank)
    hold = GaugeMetricFamily("partywall_relay_hold_seconds", "From a mark to its release.", labels=by_rank)
    decisions = CounterMetricFamily("partywall_stalls", "Events that all its tenants see.", labels=["backend", "kind"])
    left = GaugeMetricFamily("partywall_stall_budget_remaining_bits", "As this process last saw.", labels=["backend"])
    limit = GaugeMetricFamily("partywall_stall_budget_bits", "For a whole period.", labels=["backend"])
    joined = GaugeMetricFamily("partywall_passes_joined", "Whether shares run in one forward pass.", labels=by_rank)
    for link, funds, relays in backends:
        name = link.plan.name
        for kind, count in funds.decisions.items():
            decisions.add_metric([name, kind], count)
        left.add_metric([name], funds.common.account.remaining / 1000)
        limit.add_metric([name], funds.common.account.limit / 1000)
        for rank, relay in relays.items():
            hold.add_metric([name, str(rank)], relay.barrier.hold_at(microseconds(link.epoch + now())) / 1e6)
        for share in link.plan.shares:
            in_force.add_metric([name, share], link.serves(share))
        for rank, status in enumerate(link.statuses):
            lag.add_metric([name, str(rank)], status.lag / 1e6)
            joined.add_metric([name, str(rank)], status.is_joined)
            pace.add_metric([name, str(rank)], status.pace)
            misses.add_metric([name, str(rank)], status.misses)
            for share, use in status.shares.items():
                assert status.table
                labels, table = [name, str(rank), "(pool)" if share == POOL else share], status.table
                used.add_metric(labels, use.spent_ms / 1000)
                size.add_metric(labels, table.fraction(share))
                requests.add_metric(labels, use.requests)
    yield from (in_force, lag, misses, used, size, requests, pace, hold, joined, decisions, left, limit)


def status_of(link: ShareLink, funds: Funds) -> dict[str, object]:
    shares = {}
    for name in (POOL, *link.plan.shares):
        uses = [status.shares[name] for status in link.statuses if name in status.shares]
        shares[name or "(pool)"] = {
            "in_force": link.serves(name),
            "size": link.plan.shares[name].fraction if name else link.plan.pool_size,
            "requests": sum(use.requests for use in uses),
            "places": sum(use.sequences for use in uses),
        }
    return {
        "pace": max((status.pace for status in link.statuses), default=1.0),
        "batches": "together" if any(status.is_joined for status in link.statuses) else "apart",
        "stalls": sum(funds.decisions.values()),
        "stall_bits_left": funds.common.account.unspent / 1000,
        "shares": shares,
    }
