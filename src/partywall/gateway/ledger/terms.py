"""The accounts that a policy implies."""

from typing import NamedTuple

from partywall.controls.windows.core.boundaries import bits_for_overruns
from partywall.policy.plan import BackendPlan, TenantPlan


class Terms(NamedTuple):
    name: str
    limit: int
    """Requests, tokens, or thousandths of a bit."""
    period: float


def tenant_accounts(tenant: TenantPlan) -> dict[str, Terms]:
    metering, limits = tenant.rules.metering, {}
    if rate := metering.rate_limit:
        limits["rate"] = rate.requests, rate.per
    if quota := metering.quota:
        limits["requests"] = quota.requests, quota.per
        if quota.tokens:
            limits["tokens"] = quota.tokens, quota.per
    if metering.budget is not None:
        limits["leakage"] = int(metering.budget * 1000), metering.leakage_period
    return {kind: Terms(f"{kind}:{tenant.name}", *limit) for kind, limit in limits.items()}


def overrun_account(backend: BackendPlan) -> Terms:
    metering = backend.rules.metering
    limit = int(bits_for_overruns(metering.overrun_allowance_bits) * 1000)
    return Terms(f"overruns:{backend.name}", limit, metering.leakage_period)


def leakage_basis(tenant: TenantPlan) -> str:
    """Whether a tenant's leakage figure is a proved bound or an estimate. They are never shown as one thing."""
    charges = {backend.charge(tenant) for backend in tenant.backends}
    return "estimate" if "declared" in charges else "proved" if "slips" in charges else "uncharged"
