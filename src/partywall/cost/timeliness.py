"""What became of each request, and the figures that sum it up."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from partywall.cost.traces import Request

POOL = "the pool"
ENOUGH = 0.9
"""This fraction of each party's requests must be timely."""


@dataclass(frozen=True)
class LatencyGoals:
    """All three goals are in seconds."""

    first_token: float
    per_prompt_token: float
    per_token: float


class Served(NamedTuple):
    """Times are seconds from the request's arrival, and infinite if it was refused, cut short or never finished."""

    first: float = math.inf
    last: float = math.inf
    refused: bool = False
    slipped: bool = False
    bits: float = 0.0


REFUSED = Served(refused=True)


@dataclass(frozen=True)
class Figures:
    """Times are seconds, as the median, p90 and p99 of the requests that were served."""

    requests: int
    timely: float
    refused: int
    unfinished: int
    slips: int
    bits: float
    first_token: list[float]
    per_token: list[float]
    reply: list[float]


@dataclass(frozen=True)
class Run:
    load: float
    """The load is a multiple of the trace."""
    timely: float
    """This is the fraction of timely requests in the party that fares worst."""
    tokens_per_second: float
    overruns: int
    parties: dict[str, Figures]
    """Each sensitive tenant is a party, and all the others together are one."""
    tenants: dict[str, Figures]


class Replay(NamedTuple):
    served: list[Served]
    """The outcomes are in the order of the requests."""
    overruns: int = 0


def sum_up(load: float, requests: list[Request], replay: Replay, sensitive: list[str], limits: LatencyGoals) -> Run:
    by_tenant, by_party = (defaultdict[str, list[tuple[Request, Served]]](list) for _ in range(2))
    tokens, end = 0, 1e-9
    for request, served in zip(requests, replay.served, strict=True):
        by_tenant[request.tenant].append((request, served))
        by_party[request.tenant if request.tenant in sensitive else POOL].append((request, served))
        if served.last < math.inf:
            tokens, end = tokens + request.output, max(end, request.time + served.last)
    parties = {name: _figures(by_party[name], limits) for name in (*sensitive, POOL) if name in by_party}
    tenants = {name: _figures(pairs, limits) for name, pairs in sorted(by_tenant.items())}
    worst = min((figures.timely for figures in parties.values()), default=1.0)
    return Run(load, worst, tokens / end, replay.overruns, parties, tenants)


def _figures(pairs: list[tuple[Request, Served]], limits: LatencyGoals) -> Figures:
    done = [(request, served) for request, served in pairs if served.last < math.inf]
    gaps = [(served.last - served.first) / max(1, request.output - 1) for request, served in done]
    timely = sum(
        served.first <= limits.first_token + limits.per_prompt_token * request.prompt and gap <= limits.per_token
        for (request, served), gap in zip(done, gaps, strict=True)
    )
    refused = sum(served.refused for _, served in pairs)
    return Figures(
        len(pairs),
        timely / len(pairs),
        refused,
        len(pairs) - len(done) - refused,
        sum(served.slipped for _, served in pairs),
        sum(served.bits for _, served in pairs),
        quantiles([served.first for _, served in done]),
        quantiles([gap for gap, (request, _) in zip(gaps, done, strict=True) if request.output > 1]),
        quantiles([served.last for _, served in done]),
    )


def quantiles(values: list[float]) -> list[float]:
    values = sorted(values)
    return [round(values[math.ceil(part * len(values)) - 1], 5) for part in (0.5, 0.9, 0.99) if values]
