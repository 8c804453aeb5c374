"""What the admin port shows of shares."""

from collections.abc import Iterator

from partywall.controls.shares.core.constants import SHORTEST_OUTAGE
from partywall.controls.shares.core.messages import Status, microseconds
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.link import ShareLink
from partywall.controls.shares.playout import Playout
from partywall.gateway.metric import Labels, Metric, counter, gauge

_NOTICEABLE = 1.05


def report(link: ShareLink, playouts: dict[int, Playout], status: dict[str, object]) -> Iterator[Metric]:
    plan, own, metering = link.plan, {"backend": link.plan.name}, link.plan.rules.metering
    allowance, period, used = metering.stall_allowance_bits, microseconds(metering.leakage_period), 0.0
    for rank, playout in playouts.items():
        time, labels = playout.levels.now, own | {"rank": str(rank)}
        hold = playout.buffer.hold_at(time) / 1e6
        yield gauge("partywall_relay_hold_seconds", "How long the gateway holds each step.", hold, labels)
        for name, level in playout.levels.by_source.items():
            about = "The source's delay, as a multiple of its calibrated delay."
            yield gauge("partywall_backoff", about, level.factor(time), labels | {"source": name})
            used = max(used, level.at(time) / level.backoff.most_events(period, SHORTEST_OUTAGE))
    left = allowance * max(0.0, 1 - used)
    yield gauge("partywall_stall_budget_remaining_bits", "The least that any source has left.", left, own)
    yield gauge("partywall_stall_budget_bits", "The allowance of each source.", allowance, own)
    for kind in ("stall", "pause", "outage", "offset"):
        yield counter("partywall_stalls", "Events that all its tenants see.", link.events[kind], own | {"kind": kind})
    for name in plan.shares:
        yield gauge("partywall_share_in_force", "Whether it gets traffic.", link.serves(name), own | {"share": name})
    for rank, each in enumerate(link.statuses):
        yield from _of_scheduler(each, own | {"rank": str(rank)})
    status |= {
        "pace": max((each.pace for each in link.statuses), default=1.0),
        "batches": "together" if any(each.is_joined for each in link.statuses) else "apart",
        "is_private": plan.is_private,
        "stalls": link.events.total(),
        "stall_bits_left": left,
        "most_bits": 3 * len(playouts) * allowance,
        "degraded": "; ".join(_degradations(link, playouts)) or None,
        "shares": {name or "(pool)": _of_share(link, name) for name in (POOL, *plan.shares)},
    }


def _of_scheduler(status: Status, own: Labels) -> Iterator[Metric]:
    yield gauge("partywall_engine_lag_seconds", "How long after its end a step finished.", status.lag / 1e6, own)
    yield gauge("partywall_passes_joined", "Whether shares run in one forward pass.", status.is_joined, own)
    yield gauge("partywall_engine_grace_seconds", "How late a step may finish.", status.grace / 1e6, own)
    yield gauge("partywall_engine_pace", "A step's length over its calibrated length.", status.pace, own)
    yield counter("partywall_scheduler_misses", "Late requests and hang-ups.", status.misses, own)
    for name, use in status.shares.items():
        labels, size = own | {"share": name or "(pool)"}, status.table.fraction(name) if status.table else 0.0
        yield counter("partywall_share_used_seconds", "Engine time used, as priced.", use.spent_ms / 1000, labels)
        yield gauge("partywall_share_size", "The seconds that it may use in each second.", size, labels)
        yield gauge("partywall_share_requests", "Its requests in the engine.", use.requests, labels)


def _of_share(link: ShareLink, name: str) -> dict[str, object]:
    uses = [status.shares[name] for status in link.statuses if name in status.shares]
    size = link.plan.shares[name].fraction if name else link.plan.pool_size
    requests, places = sum(use.requests for use in uses), sum(use.sequences for use in uses)
    return {"in_force": link.serves(name), "size": size, "requests": requests, "places": places}


def _degradations(link: ShareLink, playouts: dict[int, Playout]) -> Iterator[str]:
    """Describe each state in which the backend's tenants wait longer than calibrated, or are refused."""
    for status in link.statuses:
        if status.pace > 1:
            yield f"the engine is slower than calibrated, so steps are {status.pace:.2f} times as long"
        if status.table and status.grace > _NOTICEABLE * status.table.grace:
            yield f"stalls have added {(status.grace - status.table.grace) / 1000:,.0f} ms to the hold"
    for playout in playouts.values():
        buffer, time = playout.buffer, playout.levels.now
        if buffer.hold_at(time) > _NOTICEABLE * buffer.hold:
            yield f"pauses have added {(buffer.hold_at(time) - buffer.hold) / 1000:,.0f} ms to the hold"
        if playout.is_down:
            yield f"an outage keeps it out of service for {max(0, playout.levels.down_until - time) / 1e6:,.0f} s more"
    if stopped := [name for name in link.plan.shares if not link.serves(name)]:
        yield f"the shares of {', '.join(stopped)} are not in force"
