"""What a policy gives each tenant and what it costs it, in the words of `partywall check`."""

from partywall.controls.core.demand import Costs
from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.controls.pacing.core.prices import slip_bits
from partywall.controls.shares.core.table import POOL
from partywall.policy.plan import MASKED_MAX_TOKENS, BackendPlan, TenantPlan
from partywall.policy.values import format_duration
from partywall.report.check.shares import (
    added_wait,
    describe_budget,
    describe_share,
    most_it_can_learn,
    share_terms,
    share_warnings,
)
from partywall.report.check.windows import largest_request, window_cost, window_warnings

_AN_AGENTS_PROMPT = 30 * 1024
_LONG_WAIT_SECONDS = 5.0


def terms_of(tenant: TenantPlan) -> dict[str, str]:
    sizes = f"{largest_request(tenant) / 1024:,.1f} kB, {tenant.max_tokens or 'unlimited'} output tokens"
    terms = {
        "largest request": f"{sizes}, {_at_once(tenant)}",
        "worst wait": "; ".join(_waits(tenant)) or "none added",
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
    timing, largest, warnings = tenant.rules.timing, largest_request(tenant), window_warnings(tenant)
    warnings += share_warnings(tenant)
    wait = Costs(timing, min(largest, _AN_AGENTS_PROMPT)).first_token()
    if _has_deadlines(tenant) and not tenant.paced and wait > _LONG_WAIT_SECONDS:
        warnings.append(
            f"Padding holds the reply to a prompt of {min(largest, _AN_AGENTS_PROMPT) / 1024:.0f} kB for "
            f"{format_duration(round(wait, 1))}, even on a cache hit. `pad_until: reply` keeps a hit's speed."
        )
    return warnings


def _has_deadlines(tenant: TenantPlan) -> bool:
    is_on_ticks = all(backend.has_shares for backend in tenant.backends)
    return tenant.padded and tenant.rules.timing.pad_until == "deadline" and not is_on_ticks


def _at_once(tenant: TenantPlan) -> str:
    for backend in tenant.backends:
        mates, places = backend.batch_mates[tenant.turn], backend.concurrency[tenant.turn]
        if backend.turns and places < sum(mate.lanes for mate in mates):
            who = f"the {len(mates)} tenants of its turn together" if len(mates) > 1 else "it"
            return f"{tenant.lanes} lanes, but the engine runs {places} at once for {who} (the backend's `slots`)"
    return f"{tenant.lanes} at once"


def _waits(tenant: TenantPlan) -> list[str]:
    timing, largest, fixed = tenant.rules.timing, largest_request(tenant), [0.0]
    for backend in tenant.backends:
        if backend.has_shares:
            fixed.append(added_wait(backend))
        elif backend.turns:
            cycle = sum(length for _, length in backend.turns)
            fixed.append(cycle - backend.usable_seconds(tenant) + Costs(timing, largest).first_token())
    wait = max(fixed) + (timing.noise if timing.noise != "none" else 0) + timing.quantum * tenant.padded
    by_size = ""
    if tenant.padded and not all(backend.has_shares for backend in tenant.backends):
        wait += timing.first_token
    if _has_deadlines(tenant) and timing.per_prompt_kb:
        by_size = f" + {format_duration(timing.per_prompt_kb)} a kB"
    waits = [f"{format_duration(wait)}{by_size} added before the reply starts"] if wait else []
    if order := tenant.rules.scheduling.ordering_leak_mitigation:
        which = f"less than {format_duration(timing.quantum)} earlier" if order == "bursts" else "earlier"
        waits.append(f"replies keep their order, so a reply also waits for those that this tenant asked for {which}")
    return waits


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


def _queries(tenant: TenantPlan) -> str:
    metering, timing = tenant.rules.metering, tenant.rules.timing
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
    if "declared" in charges:
        queries = int(budget * 1000) // millibits(tenant.bits_per_query)
        return f"{text}; {queries:,} per {period} by budget, at an ESTIMATED {tenant.bits_per_query:g} bits each"
    slip = slip_bits(timing, tenant.max_tokens or MASKED_MAX_TOKENS)
    if tenant.follows_ticks:
        return f"{text}; {budget:,g} bits per {period} (a proved bound) pay for {describe_budget(tenant, budget)}"
    on_time = max(0, int((budget - slip) * 1000) // millibits(ON_TIME_BITS))
    replies = f"{on_time:,} replies on time, or {int(budget // slip):,} slips"
    return f"{text}; {budget:,g} bits per {period} (a proved bound) pay for {replies}"
