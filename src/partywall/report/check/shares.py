"""What a share gives its tenant, in the words of `partywall check`."""

from functools import lru_cache

from partywall.controls.core.prices import ON_TIME_BITS, millibits
from partywall.controls.shares.core.prices import share_slip_bits
from partywall.controls.shares.core.table import POOL
from partywall.policy.plan import BackendPlan, Openness, TenantPlan
from partywall.policy.speed import describe_speed, slowness
from partywall.policy.values import format_duration

_LONG_CONTEXT = 131_072


def describe_share(backend: BackendPlan, tenant: TenantPlan) -> str:
    fraction = backend.shares[tenant.name].fraction if tenant.share != POOL else None
    if fraction and backend.is_private:
        return f"{fraction / (1 - backend.pool_size):.0%} of the private replica {backend.name}, its own"
    if fraction:
        return f"{100 * fraction:g}% of {backend.name}, its own"
    return f"{1 - sum(share.fraction for share in backend.shares.values()):.0%} of {backend.name}, with the pool"


def added_wait(backend: BackendPlan) -> float:
    """For a small request on a quiet engine. It waits up to a step for a cutoff, and one more to join."""
    ticks, table = backend.config.ticks, backend.table
    return ticks.allowance + (2 * table.shortest_step + table.lead) / 1e6 + sum(ticks.holds) if ticks and table else 0.0


def describe_budget(tenant: TenantPlan, budget: float) -> str:
    slip = share_slip_bits(tenant.max_tokens or _LONG_CONTEXT)
    on_time = max(0, int((budget - slip) * 1000) // millibits(ON_TIME_BITS))
    return f"{on_time:,} replies on time or {int(budget // slip):,} slips"


def most_it_can_learn(tenant: TenantPlan) -> str | None:
    """Each scheduler is one source of public events, and each gateway process has two more for it."""
    backends = [backend for backend in tenant.backends if backend.has_shares]
    if not backends or tenant.sees_numerics or (budget := tenant.rules.metering.bound) is None:
        return None
    each = sum(backend.rules.metering.stall_allowance_bits * (backend.config.ranks or 1) for backend in backends)
    replicas = ", for each replica that DNS gives" if any(backend.config.discover for backend in backends) else ""
    return (
        f"{budget + 3 * each:,.0f} bits a period with one gateway process: its budget, and {3 * each:,.0f} for the "
        f"stalls, pauses and outages that every tenant sees{replicas}. Each further process adds {2 * each:,.0f}"
    )


def share_terms(backend: BackendPlan, tenant: TenantPlan) -> dict[str, str]:
    table, ticks, name = backend.table, backend.config.ticks, tenant.share
    terms = {"speed": "not known, and the gateway will not start, until `partywall calibrate --write` has run"}
    if table:
        terms["speed"] = _speed(backend, name)
        free, interval = int(table.backoff.free), format_duration(round(table.backoff.interval / 1e6))
        terms["after trouble"] = (
            f"the hold doubles with each stall or pause beyond {free:,}, and halves again every {interval}; twice the "
            "`stall_allowance_bits` would more than double both that number and that rate"
        )
    if table and ticks and ticks.kv_tokens:
        tokens = max(
            0, int((ticks.kv_tokens + ticks.kv_overhead_tokens) * table.memory(name)) - ticks.kv_overhead_tokens
        )
        terms["its KV blocks hold"] = f"about {tokens:,} tokens; a request that needs more is refused"
    if backend.shares and not (backend.has_a_tick or backend.is_private):
        terms["lending"] = (
            "the sensitive tenants' steps follow the pool's work, so they can see the pool's load"
            if name == POOL
            else "its steps follow the pool's work, so it sees the pool's load; nobody sees its own"
        )
    budgets = [member.rules.metering.bound for member in backend.members if member.share == POOL]
    if name != POOL and budgets and None not in budgets and not backend.joins_unchecked:
        together = sum(filter(None, budgets))
        terms["the pool as one observer"] = (
            f"{together:,g} bits a period of budgets, since its tenants see each other's slips"
        )
    return terms


@lru_cache(maxsize=64)
def _speed(backend: BackendPlan, share: str) -> str:
    """The pool's is asked for once for each of its tenants."""
    assert backend.table
    return describe_speed(backend.table, share, has_pool=not backend.is_private)


def share_warnings(tenant: TenantPlan) -> list[str]:
    backends = tenant.backends if tenant.share != POOL else []
    found = (slowness(each.table, tenant.share, not each.is_private) for each in backends if each.table)
    return list(dict.fromkeys(filter(None, found)))


def share_openness(backend: BackendPlan, tenant: TenantPlan, others_are_metered: bool) -> dict[str, Openness]:
    timing: Openness = (
        "bounded",
        "shares: only slips and stalls show, and a budget and an allowance bound them (proved)",
    )
    eviction: Openness = "closed", "its share has KV blocks of its own"
    numerics: Openness = "closed", "its rows run in forward passes of their own"
    if backend.joins_passes:
        numerics = "closed", "the engine passed the check for batch invariance, which canaries repeat (measured)"
    if tenant.share == POOL:
        timing = "open", f"it is in the pool of {backend.name}, whose tenants see each other"
        eviction = "open", "the pool's tenants can push out each other's entries"
        numerics = "open", "the pool's tenants share forward passes, and can change each other's text"
    elif backend.joins_unchecked:
        numerics = "open", "`batches: together` on an engine not shown to be invariant: its rows change others' text"
        timing = "open", "its share hides its work from the clock, but other tenants' text shows that work"
    elif not others_are_metered:
        cause = "a co-tenant has no budget, or `when_spent: alert`"
        timing = "open", f"its share hides its work, but no bound holds on what slips and stalls show: {cause}"
    return {"batching, arrival, priority": timing, "ordering": timing, "numerics": numerics, "eviction": eviction}
