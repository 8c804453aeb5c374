"""What the admin port shows of shares."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from partywall.controls.shares.core.messages import microseconds
from partywall.controls.shares.core.prices import SHORTEST_OUTAGE
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.relay import Relay
from partywall.net.clock import now

_EVENTS = ("stall", "pause", "outage", "offset")
_NOTICEABLE = 1.05


def of_shares(backends: list[tuple[ShareLink, dict[int, Relay]]]) -> Iterator[Metric]:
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
    left = GaugeMetricFamily("partywall_stall_budget_remaining_bits", "Less the highest level.", labels=["backend"])
    limit = GaugeMetricFamily("partywall_stall_budget_bits", "The allowance of each source.", labels=["backend"])
    factor = GaugeMetricFamily("partywall_backoff", "Times its calibrated delay.", labels=[*by_rank, "source"])
    grace = GaugeMetricFamily("partywall_engine_grace_seconds", "How late a step may finish.", labels=by_rank)
    joined = GaugeMetricFamily("partywall_passes_joined", "Whether shares run in one forward pass.", labels=by_rank)
    for link, relays in backends:
        name = link.plan.name
        for kind in _EVENTS:
            decisions.add_metric([name, kind], sum(relay.levels.events[kind] for relay in relays.values()))
        left.add_metric([name], _bits_left(link, relays))
        limit.add_metric([name], link.plan.rules.metering.stall_allowance_bits)
        for rank, relay in relays.items():
            for source, level in relay.levels.by_source.items():
                factor.add_metric([name, str(rank), source], level.factor(relay.levels.now))
            hold.add_metric([name, str(rank)], relay.barrier.hold_at(microseconds(link.epoch + now())) / 1e6)
        for share in link.plan.shares:
            in_force.add_metric([name, share], link.serves(share))
        for rank, status in enumerate(link.statuses):
            lag.add_metric([name, str(rank)], status.lag / 1e6)
            joined.add_metric([name, str(rank)], status.is_joined)
            grace.add_metric([name, str(rank)], status.grace / 1e6)
            pace.add_metric([name, str(rank)], status.pace)
            misses.add_metric([name, str(rank)], status.misses)
            for share, use in status.shares.items():
                assert status.table
                labels, table = [name, str(rank), "(pool)" if share == POOL else share], status.table
                used.add_metric(labels, use.spent_ms / 1000)
                size.add_metric(labels, table.fraction(share))
                requests.add_metric(labels, use.requests)
    yield from (in_force, lag, misses, used, size, requests, pace, grace, hold, joined, decisions, left, limit, factor)


def status_of(link: ShareLink, relays: dict[int, Relay]) -> dict[str, object]:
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
        "stalls": sum(relay.levels.events.total() for relay in relays.values()),
        "stall_bits_left": _bits_left(link, relays),
        "most_bits": 3 * len(relays) * link.plan.rules.metering.stall_allowance_bits,
        "degraded": "; ".join(_degradations(link, relays)) or None,
        "shares": shares,
    }


def _bits_left(link: ShareLink, relays: dict[int, Relay]) -> float:
    """Of one source's allowance, after what its level stands for. Nobody is refused at 0."""
    metering = link.plan.rules.metering
    used = (
        level.at(relay.levels.now) / level.backoff.most_events(microseconds(metering.leakage_period), SHORTEST_OUTAGE)
        for relay in relays.values()
        for level in relay.levels.by_source.values()
    )
    return metering.stall_allowance_bits * max(0.0, 1 - max(used, default=0.0))


def _degradations(link: ShareLink, relays: dict[int, Relay]) -> Iterator[str]:
    """Each state in which its tenants wait longer than they would as calibrated, or are refused."""
    for status in link.statuses:
        if status.pace > 1:
            yield f"the engine is slower than calibrated, so steps are {status.pace:.2f} times as long"
        if status.table and status.grace > _NOTICEABLE * status.table.grace:
            yield f"stalls have added {(status.grace - status.table.grace) / 1000:,.0f} ms to the hold"
    for relay in relays.values():
        barrier, time = relay.barrier, relay.levels.now
        if barrier.hold_at(time) > _NOTICEABLE * barrier.hold:
            yield f"pauses have added {(barrier.hold_at(time) - barrier.hold) / 1000:,.0f} ms to the hold"
        if relay.is_down:
            yield f"an outage keeps it out of service for {max(0, relay.levels.down_until - time) / 1e6:,.0f} s more"
    if stopped := [name for name in link.plan.shares if not link.serves(name)]:
        yield f"the shares of {', '.join(stopped)} are not in force"
