"""What every request of a process shares."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from partywall.gateway.control import Services
from partywall.gateway.identity.identifier import Identifier
from partywall.gateway.quota.store_health import StoreHealth
from partywall.gateway.refusal import Refusal, unavailable
from partywall.gateway.request.lanes import Lanes
from partywall.gateway.request.tenant import Tenant
from partywall.policy.plan import Plan


@dataclass
class Context:
    secret: bytes
    services: Services
    lanes: Lanes
    store_health: StoreHealth
    rng_for: Callable[[str], random.Random]
    """This gives the random generator for one request of the named tenant."""
    plan: Plan
    tenants: dict[str, Tenant]
    identifier: Identifier
    """The identifier comes from the latest valid policy, which may not be in force yet."""
    requests: dict[object, Callable[[], None]] = field(default_factory=dict)
    """This maps each request in flight to the function to call when the keys or the policy change."""
    ordinary_loads: Counter[str] = field(default_factory=Counter)
    """This counts, for each engine, the requests in flight of all tenants that are not sensitive."""
    anonymous: Counter[str] = field(default_factory=Counter)

    def loads_of(self, tenant: Tenant) -> Counter[str]:
        return tenant.state.loads if tenant.plan.sensitive else self.ordinary_loads

    def identify(self, headers: dict[str, str]) -> tuple[Tenant, str]:
        name, user = self.identifier.identify(headers)
        if not (isinstance(name, str) and name in self.identifier.tenants):
            raise Refusal(403, "unknown_tenant", "the credentials name no tenant of this gateway")
        if not (tenant := self.tenants.get(name)):
            raise unavailable("policy_not_in_force", "the policy that adds this tenant is not in force yet")
        if user is None and tenant.plan.rules.caching.kv_cache_scope == "per_user":
            raise Refusal(403, "unknown_user", "this tenant's cache is per user, and the credentials name none")
        return tenant, user or ""
