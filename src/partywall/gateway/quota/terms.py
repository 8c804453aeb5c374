"""The accounts that a policy implies."""

from typing import NamedTuple

from partywall.controls.windows.core.boundaries import bits_for_overruns
from partywall.policy.plan import BackendPlan, TenantPlan


class Terms(NamedTuple):
    name: str
    limit: int
    """The limit is in requests, tokens, or thousandths of a bit."""
    period: float
    refuses: bool = True
    """If this is false, the account goes on counting beyond its limit."""


def tenant_accounts(tenant: TenantPlan) -> dict[str, Terms]:
    metering, name, accounts = tenant.rules.metering, tenant.name, {}
    refuses = metering.when_spent == "refuse"
    if rate := metering.rate_limit:
        accounts["rate"] = Terms(f"rate:{name}", rate.requests, rate.per)
    if quota := metering.quota:
        is_own = metering.per_tenant_query_quota != "enforced"
        accounts["requests"] = Terms(f"requests:{name}", quota.requests, quota.per, refuses or is_own)
        if quota.tokens:
            accounts["tokens"] = Terms(f"tokens:{name}", quota.tokens, quota.per)
    if metering.budget is not None:
        accounts["leakage"] = Terms(f"leakage:{name}", int(metering.budget * 1000), metering.leakage_period, refuses)
    return accounts


def overrun_account(backend: BackendPlan) -> Terms:
    metering = backend.rules.metering
    limit = int(bits_for_overruns(metering.overrun_allowance_bits) * 1000)
    return Terms(f"overruns:{backend.name}", limit, metering.leakage_period, metering.when_spent == "refuse")


def leakage_basis(tenant: TenantPlan) -> str:
    """Returns the basis of a tenant's leakage figure, so that a proved bound and an estimate are never confused."""
    charges = {backend.charge(tenant) for backend in tenant.backends}
    if tenant.sees_numerics or (tenant.rules.metering.bound is None and charges != {"free"}):
        return "unbounded"
    return "estimate" if "declared" in charges else "proved" if "slips" in charges else "uncharged"
