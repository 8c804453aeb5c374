"""What a policy gives each tenant and what it costs it, in the words of `partywall check`."""

import math

from partywall.controls.core.demand import Costs
from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.controls.pacing.core.prices import slip_bits
from partywall.controls.shares.core.table import POOL
from partywall.policy.plan import MASKED_MAX_TOKENS, BackendPlan, TenantPlan
from partywall.policy.values import format_duration
from partywall.report.check.shares import (
    BYTES_PER_TOKEN,
    added_wait,
    describe_share,
    longest_request,
    most_it_can_learn,
    share_slip_price,
    share_terms,
    share_warnings,
)
from partywall.report.check.windows import largest_request, window_cost, window_warnings

_SHORT_PROMPT, _AN_AGENTS_PROMPT = 1024, 100 * 1024
_LONG_WAIT_SECONDS = 5.0


def terms_of(tenant: TenantPlan) -> dict[str, str]:
    terms = {
        "largest request": f"{_size_limit(tenant)[1]}; {tenant.max_tokens or 'unlimited'} output tokens",
        "concurrent requests": _at_once(tenant),
        "added wait": _waits(tenant),
        "share of the engine": "; ".join(_part_of(backend, tenant) for backend in tenant.backends),
        "queries allowed": _queries(tenant),
    }
    for backend in tenant.backends:
        terms |= share_terms(backend, tenant) if backend.has_shares else {}
    if most := most_it_can_learn(tenant):
        terms["the most that it can learn"] = most
    if costs := [cost for backend in tenant.backends if (cost := _cost_to_others(backend, tenant))]:
        terms["what it costs the others"] = "; ".join(costs)
    refused = {route for backend in tenant.backends for route in backend.abilities.routes}
    if refused := refused - {route for backend in tenant.backends for route in backend.routes}:
        terms["routes refused"] = f"{', '.join(sorted(refused))}: the engine cannot keep tenants apart on them"
    return terms


def warnings_for(tenant: TenantPlan) -> list[str]:
    metering, long = tenant.rules.metering, min(_size_limit(tenant)[0], _AN_AGENTS_PROMPT)
    warnings, wait = window_warnings(tenant) + share_warnings(tenant), Costs(tenant.rules.timing, long).first_token()
    has_deadlines = tenant.padded and tenant.pads_to_deadline and not all(each.has_shares for each in tenant.backends)
    if has_deadlines and not tenant.paced and wait > _LONG_WAIT_SECONDS:
        warnings.append(
            f"Padding holds the reply to a prompt of {long / 1024:.0f} kB for "
            f"{format_duration(round(wait, 1))}, even on a cache hit. `pad_until: reply` keeps a hit's speed."
        )
    if metering.bound is not None and (paid := _queries_paid_for(tenant, metering.bound)) < metering.requests_a_period:
        warnings.append(
            f"Its budget ends before its quota: it is refused after at most {paid:,.0f} requests in a period. "
            "To serve more, raise `leakage_budget_bits`."
        )
    return warnings


def _size_limit(tenant: TenantPlan) -> tuple[int, str]:
    """Returns the size limit that a request meets first, in bytes and in words."""
    size = largest_request(tenant)
    limits = [(size, f"{size / 1024:,.1f} kB")]
    for backend in tenant.backends:
        if (tokens := longest_request(backend, tenant)) is not None:
            limits.append((BYTES_PER_TOKEN * tokens, f"about {tokens:,} tokens, with its reply"))
    return min(limits)


def _at_once(tenant: TenantPlan) -> str:
    for backend in tenant.backends:
        mates, places = backend.batch_mates[tenant.turn], backend.concurrency[tenant.turn]
        if backend.turns and places < sum(mate.lanes for mate in mates):
            who = f"the {len(mates)} tenants of its turn together" if len(mates) > 1 else "it"
            return f"{tenant.lanes} lanes, but the engine runs {places} at once for {who} (the backend's `slots`)"
    return str(tenant.lanes)


def _waits(tenant: TenantPlan) -> str:
    largest, timing = _size_limit(tenant)[0], tenant.rules.timing
    sizes = sorted({min(largest, _SHORT_PROMPT), min(largest, _AN_AGENTS_PROMPT)})
    waits = {size: max(_wait(backend, tenant, size) for backend in tenant.backends) for size in sizes}
    cases = (
        f"{format_duration(round(wait, 2))} after a prompt of {size / 1024:,.0f} kB" for size, wait in waits.items()
    )
    text = f"a reply starts later by up to {', and '.join(cases)}" if any(waits.values()) else "none"
    if tenant.rules.scheduling.ordering_leak_mitigation is True:
        return f"{text}; a reply also waits for all that this tenant asked for earlier"
    if tenant.rules.scheduling.ordering_leak_mitigation:
        return f"{text}; replies to requests sent within {format_duration(timing.quantum)} keep their order"
    return text


def _wait(backend: BackendPlan, tenant: TenantPlan, size: int) -> float:
    timing = tenant.rules.timing
    wait = (timing.noise if timing.noise != "none" else 0) + timing.quantum * tenant.padded
    if backend.has_shares:
        return wait + added_wait(backend, tenant.share, size)
    deadline = Costs(timing, size).first_token()
    if backend.turns:
        # A request may come just too late for its first token to fit the turn.
        wait += sum(length for _, length in backend.turns) - backend.usable_seconds(tenant) + deadline
    return wait + deadline * (tenant.padded and tenant.pads_to_deadline)


def _part_of(backend: BackendPlan, tenant: TenantPlan) -> str:
    if backend.has_shares:
        return describe_share(backend, tenant)
    if backend.turns:
        usable, cycle = backend.usable_seconds(tenant), sum(length for _, length in backend.turns)
        with_others = ", with others" if len(backend.batch_mates[tenant.turn]) > 1 else ""
        whole = Costs(tenant.rules.timing, 1024).tokens_within(usable)
        return f"{usable / cycle:.0%} of {backend.name}{with_others} ({whole} tokens a turn after 1 kB)"
    if backend.all_paced:
        return f"{tenant.lanes} of {backend.concurrency[tenant.turn]} lanes on {backend.name}"
    return f"{'all' if backend.dedicated else 'unreserved use'} of {backend.name}"


def _cost_to_others(backend: BackendPlan, tenant: TenantPlan) -> str | None:
    if backend.has_shares and tenant.share != POOL and not backend.is_private:
        return f"{100 * tenant.rules.scheduling.share:g}% of {backend.name}, whether it is used or not"
    return window_cost(backend, tenant) if backend.turns and tenant.turn else None


def _slip_price(tenant: TenantPlan) -> float:
    if tenant.follows_ticks:
        return share_slip_price(tenant)
    return slip_bits(tenant.rules.timing, tenant.max_tokens or MASKED_MAX_TOKENS)


def _queries_paid_for(tenant: TenantPlan, budget: float) -> float:
    """Returns how many queries the budget pays for, if none of them slips."""
    charges = {backend.charge(tenant) for backend in tenant.backends}
    if "declared" in charges:
        return int(budget * 1000) // millibits(tenant.bits_per_query)
    if "slips" in charges:
        return max(0, int((budget - _slip_price(tenant)) * 1000) // millibits(ON_TIME_BITS))
    return math.inf


def _queries(tenant: TenantPlan) -> str:
    metering = tenant.rules.metering
    quota, budget, period = metering.quota, metering.budget, format_duration(metering.leakage_period)
    text = f"{quota.requests:,} per {format_duration(quota.per)} by quota" if quota else "no quota"
    charges = {backend.charge(tenant) for backend in tenant.backends}
    if charges == {"free"}:
        return f"{text}; they cost no bits"
    if budget is None:
        return f"{text}; no leakage budget"
    if metering.bound is None:
        return f"{text}; {budget:,g} bits per {period} are counted, but with `when_spent: alert` NO BOUND HOLDS"
    if tenant.sees_numerics:
        return f"{text}; {budget:,g} bits per {period} are counted, but with `batches: together` NO BOUND HOLDS"
    paid = _queries_paid_for(tenant, budget)
    if "declared" in charges:
        return f"{text}; {paid:,} per {period} by budget, at an ESTIMATED {tenant.bits_per_query:g} bits each"
    replies = f"{paid:,} replies on time, or {int(budget // _slip_price(tenant)):,} slips"
    return f"{text}; {budget:,g} bits per {period} (a proved bound) pay for {replies}"
