"""What a partition closes, in the words of `partywall check`."""

from partywall.policy.plan import BackendPlan, Openness, TenantPlan

_LOWER_TIERS = ", but not in a second tier (LMCache, FlexKV, HiCache): audit `eviction/lower-tier` if there is one"


def cache_openness(backend: BackendPlan, sharers: int) -> Openness:
    if sharers > 1 and backend.config.prefix_cache:
        return "open", f"shares a cache with {sharers - 1} other tenants, by choice"
    if not backend.config.prefix_cache:
        return "closed", "reuse is off in the engine; canaries check it"
    tiers = _LOWER_TIERS if backend.abilities.partition == "salt" and not backend.has_shares else ""
    return "closed", f"by {backend.abilities.partition or 'secret prefix'}; canaries check it{tiers}"


def unsalted_openness(backend: BackendPlan, tenant: TenantPlan) -> Openness:
    if not backend.abilities.unsalted_caches:
        return "closed", "this engine shares none"
    if tenant.name in backend.shares:
        return "closed", "its share compiles grammars into a cache of its own; images are refused"
    if backend.refuses_unsalted(tenant):
        return "closed", "tools, structured output and images are refused"
    return "open", "tools, structured output and images use caches that no salt covers"
