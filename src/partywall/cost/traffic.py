"""From traces to the requests of a policy's own tenants, at any load."""

import math
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from partywall.cost.traces import AS_FOUND, Layout, Request, read_trace
from partywall.errors import UserError

PEAK_SECONDS = 600.0

_GOLDEN = (math.sqrt(5) - 1) / 2
_NAMES_SHOWN = 8
_MOST_REQUESTS = 5_000_000


@dataclass
class Traffic:
    requests: list[Request] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was read, and what was left out."""

    def at(self, load: float, parts: Mapping[str, float] | None = None) -> list[Request]:
        """Shifted copies make more, which keeps the bursts' length. A part of a copy is a sample of conversations.

        `parts` gives, by tenant, the part of its traffic that is wanted.
        """
        loads = {name: load * (parts.get(name, 0) if parts else 1) for name in {each.tenant for each in self.requests}}
        if sum(loads[each.tenant] for each in self.requests) > _MOST_REQUESTS:
            raise UserError(f"{load:g} times the trace is over {_MOST_REQUESTS:,} requests; lower --load or --seconds")
        span, scaled = self.requests[-1].time or 1.0, []
        for copy in range(math.ceil(max(loads.values()))):
            rng, draws, shift = random.Random(copy), dict[object, float](), span * (copy * _GOLDEN % 1)
            for number, (time, tenant, prompt, output, prefix) in enumerate(self.requests):
                if draws.setdefault(_conversation(prefix) or number, rng.random()) < loads[tenant] - copy:
                    ids = tuple(hash((copy, each)) for each in prefix)
                    scaled.append(Request((time + shift) % span if copy else time, tenant, prompt, output, ids))
        return sorted(scaled)

    def peak(self, sensitive: list[str]) -> "Traffic":
        """Each party's busiest ten minutes, laid over one another, so that no party's bursts are missed."""
        if self.requests[-1].time <= 1.5 * PEAK_SECONDS:
            return self
        by_party = defaultdict[str, list[Request]](list)
        for each in self.requests:
            by_party[each.tenant if each.tenant in sensitive else ""].append(each)
        return Traffic(sorted(each for own in by_party.values() for each in _busiest(own)))


def _busiest(requests: list[Request]) -> list[Request]:
    times = [each.time for each in requests]
    tokens = [0, *accumulate(each.prompt + each.output for each in requests)]
    spans = ((first, bisect_right(times, time + PEAK_SECONDS)) for first, time in enumerate(times))
    first, end = max(spans, key=lambda span: tokens[span[1]] - tokens[span[0]])
    return [each._replace(time=each.time - times[first]) for each in requests[first:end]]


def traffic_from(
    arguments: list[str], tenants: list[str], context: int | None, seconds: float | None, layout: Layout = AS_FOUND
) -> Traffic:
    """Each argument is FILE or TENANT=FILE."""
    traffic, requests = Traffic(), list[Request]()
    for number, argument in enumerate(arguments):
        tenant, _, name = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        if name and tenant and tenant not in tenants:
            raise UserError(f"--trace {argument}: the backend that is priced has no tenant named {tenant}")
        tenant, path = (tenant, Path(name)) if name else ("", Path(argument))
        trace = read_trace(path, layout, seconds)
        traffic.notes.append(f"{path.name}: {_describe(trace.requests, tenant)}")
        if trace.later:
            traffic.notes.append(f"{path.name}: {trace.later:,} requests come after --seconds, and were left out.")
        if trace.uncounted:
            traffic.notes.append(f"{path.name}: {trace.uncounted:,} requests have no token counts, and were left out.")
        requests += [
            each._replace(tenant=tenant or each.tenant, prefix=tuple(hash((number, i)) for i in each.prefix))
            for each in trace.requests
        ]
    known = set(tenants)
    if unknown := Counter(each.tenant for each in requests if each.tenant and each.tenant not in known):
        traffic.notes.append(f"Left out, as of no tenant of this backend: {_counts(unknown)}.")
    requests = _deal([each for each in requests if each.tenant not in unknown], tenants)
    if long := Counter(each.tenant for each in requests if context and each.prompt + each.output > context):
        traffic.notes.append(f"Left out, as longer than the model's {context:,} tokens: {_counts(long)}.")
    traffic.requests = sorted(each for each in requests if not context or each.prompt + each.output <= context)
    if not traffic.requests:
        raise UserError(" ".join(["no request is left.", *traffic.notes]))
    return traffic


def _describe(requests: list[Request], tenant: str) -> str:
    """So that a wrong unit or a missed column is seen."""
    span, named = requests[-1].time, Counter(tenant or each.tenant for each in requests if tenant or each.tenant)
    size = f"{len(requests):,} requests in {span:,.0f} s, or {len(requests) / (span or 1):,.3g} a second"
    unnamed = "It names no tenant, so its requests are dealt at random; --columns tenant=NAME reads one."
    return f"{size}. {f'Tenants: {_counts(named)}.' if named else unnamed}"


def _deal(requests: list[Request], tenants: list[str]) -> list[Request]:
    """Requests with no tenant go to the tenants that have none, a conversation at a time."""
    named, rng, owners = {each.tenant for each in requests}, random.Random(0), dict[object, str]()
    if "" not in named:
        return requests
    if not (free := [name for name in tenants if name not in named]):
        raise UserError("some requests name no tenant, and every tenant already has a trace; give it as TENANT=FILE")
    return [
        each._replace(tenant=each.tenant or owners.setdefault(_conversation(each.prefix) or number, rng.choice(free)))
        for number, each in enumerate(requests)
    ]


def _conversation(prefix: tuple[int, ...]) -> tuple[int, ...] | None:
    # The first block is often a system prompt that all have.
    return prefix[:2] if len(prefix) > 1 else None


def _counts(counts: Counter[str]) -> str:
    shown = ", ".join(f"{count:,} of {name[:40]}" for name, count in counts.most_common(_NAMES_SHOWN))
    more = f", and {len(counts) - _NAMES_SHOWN} more tenants" if len(counts) > _NAMES_SHOWN else ""
    return f"{counts.total():,} requests ({shown}{more})"
