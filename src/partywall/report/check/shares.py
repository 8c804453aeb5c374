"""What a share gives its tenant, in the words of `partywall check`."""

from functools import lru_cache

from partywall.controls.shares.core.prices import share_slip_bits
from partywall.controls.shares.core.table import POOL
from partywall.policy.plan import BackendPlan, TenantPlan
from partywall.policy.speed import added_reading_seconds, describe_speed, slowness
from partywall.policy.values import format_duration

BYTES_PER_TOKEN = 4
_LONG_CONTEXT = 131_072


def describe_share(backend: BackendPlan, tenant: TenantPlan) -> str:
    fraction = backend.shares[tenant.name].fraction if tenant.share != POOL else None
    if fraction and backend.is_private:
        return f"{fraction / (1 - backend.pool_size):.0%} of {backend.name}, which holds only shares"
    if fraction:
        return f"{100 * fraction:g}% of {backend.name}, its own"
    return f"{1 - sum(share.fraction for share in backend.shares.values()):.0%} of {backend.name}, with the pool"


@lru_cache(maxsize=256)
def added_wait(backend: BackendPlan, share: str, size: int) -> float:
    """Returns the seconds added before an uncached reply to `size` bytes, with up to two steps to join the share."""
    if not ((ticks := backend.config.ticks) and (table := backend.table)):
        return 0.0
    fixed = ticks.allowance_for(size) + (2 * table.shortest_step + table.lead) / 1e6 + sum(ticks.holds)
    reading = added_reading_seconds(table, share, not backend.is_private, max(1, size // BYTES_PER_TOKEN))
    return fixed + max(reading, backend.verdict_seconds(size, table.context) * (share != POOL))


def longest_request(backend: BackendPlan, tenant: TenantPlan) -> int | None:
    """Returns the most tokens of a prompt and its reply together, or None if the KV cache's size is not known."""
    ticks, table = backend.config.ticks, backend.table
    if not (table and ticks and ticks.kv_tokens):
        return None
    held = int((ticks.kv_tokens + ticks.kv_overhead_tokens) * table.memory(tenant.share)) - ticks.kv_overhead_tokens
    return max(0, min(held, ticks.context_tokens or held))


def share_slip_price(tenant: TenantPlan) -> float:
    return share_slip_bits(tenant.max_tokens or _LONG_CONTEXT)


def stall_allowance(backends: list[BackendPlan]) -> float:
    """Returns the bits of one source of public events. Each scheduler is one, and each gateway process has two more."""
    sharing = (backend for backend in backends if backend.has_shares)
    return sum(backend.rules.metering.stall_allowance_bits * (backend.config.ranks or 1) for backend in sharing)


def most_it_can_learn(tenant: TenantPlan) -> str | None:
    backends = [backend for backend in tenant.backends if backend.has_shares]
    if not backends or tenant.sees_numerics or (budget := tenant.rules.metering.bound) is None:
        return None
    each = stall_allowance(backends)
    replicas = ", for each replica that DNS gives" if any(backend.config.discover for backend in backends) else ""
    return (
        f"{budget + 3 * each:,.0f} bits a period with one gateway process: its budget, and {3 * each:,.0f} for the "
        f"stalls, pauses and outages that every tenant sees{replicas}. Each further process adds {2 * each:,.0f}"
    )


def share_terms(backend: BackendPlan, tenant: TenantPlan) -> dict[str, str]:
    table, name = backend.table, tenant.share
    terms = {"speed": "not known, and the gateway will not start, until `partywall calibrate --write` has run"}
    if table:
        terms["speed"] = _speed(backend, name)
        free, interval = int(table.backoff.free), format_duration(round(table.backoff.interval / 1e6))
        terms["after trouble"] = (
            f"beyond {free:,} stalls or pauses, each one doubles the time for which every token is held. That time "
            f"halves again every {interval}. A larger `stall_allowance_bits` allows more of them, and recovers sooner"
        )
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
    """The result is cached, since each tenant of the pool asks for the same one."""
    assert backend.table
    return describe_speed(backend.table, share, has_pool=not backend.is_private)


def share_warnings(tenant: TenantPlan) -> list[str]:
    backends = tenant.backends if tenant.share != POOL else []
    found = (slowness(each.table, tenant.share, not each.is_private) for each in backends if each.table)
    return list(dict.fromkeys(filter(None, found)))
