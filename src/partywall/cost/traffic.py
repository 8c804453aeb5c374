"""Turn traces into the requests of a policy's own tenants, at any load."""

import math
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from partywall.cost.traces import AS_FOUND, PREFIX_TOKENS, Layout, Request, read_trace
from partywall.errors import UserError

PEAK_SECONDS = 600.0

_GOLDEN = (math.sqrt(5) - 1) / 2
_NAMES_SHOWN = 8
_MOST_REQUESTS = 5_000_000


@dataclass
class Traffic:
    requests: list[Request] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def at(self, load: float, parts: Mapping[str, float] | None = None) -> list[Request]:
        """Scale the traffic with shifted copies, which keep the bursts' length. A partial copy samples conversations.

        `parts` gives, by tenant, the part of its traffic that is wanted.
        """
        loads = {name: load * (parts.get(name, 0) if parts else 1) for name in {each.tenant for each in self.requests}}
        if sum(loads[each.tenant] for each in self.requests) > _MOST_REQUESTS:
            raise UserError(f"{load:g} times the trace is over {_MOST_REQUESTS:,} requests; lower --load or --seconds")
        span, scaled = self.requests[-1].time or 1.0, []
        for copy in range(math.ceil(max(loads.values()))):
            rng, draws, shift = random.Random(copy), dict[object, float](), span * (copy * _GOLDEN % 1)
            for number, each in enumerate(self.requests):
                if draws.setdefault(each.session or (number,), rng.random()) < loads[each.tenant] - copy:
                    scaled.append(_copied(each, copy, (each.time + shift) % span if copy else each.time, each.tenant))
        return sorted(scaled)

    def peak(self, sensitive: list[str]) -> "Traffic":
        """Returns each party's busiest ten minutes, laid over one another, so that no party's bursts are missed."""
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
        trace = read_trace(path, layout, seconds, tenants)
        own = [_copied(each, number, each.time, tenant or each.tenant) for each in trace.requests]
        traffic.notes += [f"{path.name}: {note}" for note in (_describe(own), *trace.notes)]
        requests += own
    known = set(tenants)
    if unknown := Counter(each.tenant for each in requests if each.tenant and each.tenant not in known):
        traffic.notes.append(f"Left out, because their tenants do not use this backend: {_counts(unknown)}.")
    requests = _deal([each for each in requests if each.tenant not in unknown], tenants)
    if long := Counter(each.tenant for each in requests if context and each.prompt + each.output > context):
        traffic.notes.append(f"Left out, as longer than the model's {context:,} tokens: {_counts(long)}.")
    traffic.requests = sorted(each for each in requests if not context or each.prompt + each.output <= context)
    if not traffic.requests:
        raise UserError(" ".join(["no request is left.", *traffic.notes]))
    return traffic


def _copied(request: Request, copy: int, time: float, tenant: str) -> Request:
    """Returns a copy that shares no text and no session with the requests of another copy."""
    prefix, session = tuple(hash((copy, each)) for each in request.prefix), request.session
    return Request(time, tenant, request.prompt, request.output, prefix, session and hash((copy, session)))


def cached_tokens(requests: list[Request]) -> Iterator[int]:
    """Yield how many tokens of each prompt a cache that never evicts would have."""
    seen = defaultdict[str, set[int]](set)
    for each in requests:
        yield min(each.prompt - 1, PREFIX_TOKENS * len(seen[each.tenant].intersection(each.prefix)))
        seen[each.tenant].update(each.prefix)


def _describe(requests: list[Request]) -> str:
    """Summarise a trace, so that the user notices a wrong unit or a missed column."""
    span, named = requests[-1].time, Counter(each.tenant for each in requests if each.tenant)
    prompts, outputs = sum(each.prompt for each in requests), sum(each.output for each in requests)
    unnamed = "It names no tenant, so its requests are dealt at random; --columns tenant=NAME reads one."
    return (
        f"{len(requests):,} requests in {span:,.0f} s, or {len(requests) / (span or 1):,.3g} a second. "
        f"{f'Tenants: {_counts(named)}.' if named else unnamed} On average {prompts / len(requests):,.0f} tokens go in "
        f"and {outputs / len(requests):,.0f} come out; {sum(cached_tokens(requests)) / prompts:.0%} can be cached."
    )


def _deal(requests: list[Request], tenants: list[str]) -> list[Request]:
    """Requests with no tenant go to the tenants that have none, a conversation at a time."""
    named, rng, owners = {each.tenant for each in requests}, random.Random(0), dict[object, str]()
    if "" not in named:
        return requests
    if not (free := [name for name in tenants if name not in named]):
        raise UserError("some requests name no tenant, and every tenant already has a trace; give it as TENANT=FILE")
    return [
        each._replace(tenant=each.tenant or owners.setdefault(each.session or (number,), rng.choice(free)))
        for number, each in enumerate(requests)
    ]


def _counts(counts: Counter[str]) -> str:
    shown = ", ".join(f"{count:,} of {name[:40]}" for name, count in counts.most_common(_NAMES_SHOWN))
    more = f", and {len(counts) - _NAMES_SHOWN} more tenants" if len(counts) > _NAMES_SHOWN else ""
    return f"{counts.total():,} requests ({shown}{more})"
