"""What a policy closes, bounds and leaves open for each tenant, and at what price. It asks no engine."""

from collections import Counter
from dataclasses import dataclass

from partywall.policy.plan import BackendPlan, Openness, Plan, TenantPlan
from partywall.report.check.padding import length_openness, speculation_openness
from partywall.report.check.partition import cache_openness, unsalted_openness
from partywall.report.check.shares import share_openness
from partywall.report.check.terms import terms_of, warnings_for

_SEVERITY = ["closed", "bounded", "open"]


@dataclass(frozen=True)
class Assessment:
    tenant: TenantPlan
    channels: dict[str, Openness]
    """What others can learn about this tenant, on the worst of its backends."""
    terms: dict[str, str]
    warnings: list[str]


def assess(plan: Plan) -> list[Assessment]:
    views = {backend: _BackendView(backend) for backend in plan.backends}
    assessments = []
    for tenant in plan.tenants.values():
        # Of equal states the first is shown, and a shared backend's reason says more.
        seen = [views[each].channels(tenant) for each in sorted(tenant.backends, key=lambda each: each.dedicated)]
        worst = {name: max((each[name] for each in seen), key=lambda s: _SEVERITY.index(s[0])) for name in seen[0]}
        assessments.append(Assessment(tenant, worst, terms_of(tenant), warnings_for(tenant)))
    return assessments


class _BackendView:
    def __init__(self, backend: BackendPlan) -> None:
        self._backend = backend
        self._owners = Counter(member.cache_owner for member in backend.members)
        self._unproved = Counter(member.turn for member in backend.members if not self._proved(member))
        self._slots = backend.allot_slots(backend.config.slots) if backend.config.slots else {}
        self._slot_users = Counter(self._slots.values())

    def _proved(self, observer: TenantPlan) -> bool:
        return self._backend.charge(observer) == "slips" and observer.rules.metering.bound is not None

    def channels(self, tenant: TenantPlan) -> dict[str, Openness]:
        co_tenant = {
            "cache": cache_openness(self._backend, self._owners[tenant.cache_owner]),
            "batching, arrival, priority": self._batching(tenant),
            "ordering": self._batching(tenant),
            "numerics": self._numerics(tenant),
            "eviction": self._eviction(tenant),
            "draft-pool": self._draft_pool(tenant),
            "grammar and media caches": unsalted_openness(self._backend, tenant),
        }
        if self._backend.has_shares:
            co_tenant |= share_openness(self._backend, tenant, self._paced_apart(tenant, list(self._unproved)))
        if self._backend.dedicated:
            co_tenant = dict.fromkeys(co_tenant, ("closed", f"no other tenant uses {self._backend.name}"))
        return co_tenant | {
            "speculation": speculation_openness(self._backend, tenant),
            "token-length": length_openness(self._backend, tenant),
        }

    def _paced_apart(self, tenant: TenantPlan, turns: list[str]) -> bool:
        return sum(self._unproved[turn] for turn in turns) == (not self._proved(tenant))

    def _batching(self, tenant: TenantPlan) -> Openness:
        backend = self._backend
        if len(backend.batch_mates[tenant.turn]) == 1 and backend.rules.metering.when_spent == "alert":
            return "open", "windows: only overruns show, but with `when_spent: alert` no bound holds"
        if len(backend.batch_mates[tenant.turn]) == 1:
            allowance = backend.rules.metering.overrun_allowance_bits
            return "bounded", f"windows: only overruns show, up to {allowance:,g} bits a period (proved)"
        if self._paced_apart(tenant, [tenant.turn]):
            return "bounded", "pacing: timing tells each co-tenant at most its budget a period (proved)"
        if backend.all_paced:
            return "open", "paced, but a co-tenant's slips come out of no budget"
        noise = "; noise only slows an observer" if tenant.rules.timing.noise != "none" else ""
        return "open", f"shares batches on {backend.name} with tenants that are not paced{noise}"

    def _numerics(self, tenant: TenantPlan) -> Openness:
        if len(self._backend.batch_mates[tenant.turn]) == 1:
            return "closed", "no other tenant's rows run in its window"
        return "open", "its rows share forward passes with other tenants' rows, and can change their text"

    def _eviction(self, tenant: TenantPlan) -> Openness:
        backend = self._backend
        if not backend.expects_reuse:
            return "closed", "nothing is reused"
        if backend.abilities.partition == "slot":
            if not self._slots:
                return "open", "closed if each tenant has a slot of its own; declare `slots` to have that checked"
            if self._slot_users[self._slots[tenant.name]] == 1:
                return "closed", "it has slots of its own"
        if self._paced_apart(tenant, list(backend.batch_mates)):
            return "bounded", "pacing hides hits and misses alike"
        return "open", "it can push other tenants' entries out of the cache, which they can time"

    def _draft_pool(self, tenant: TenantPlan) -> Openness:
        if self._backend.config.speculation == "shared_pool":
            return "open", f"{self._backend.name} shares drafts between requests"
        return "closed", "no shared drafts, as declared"
