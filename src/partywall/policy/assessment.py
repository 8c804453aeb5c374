"""What a policy closes, bounds and leaves open for each tenant, and at what price. It asks no engine."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from partywall.controls.shares.core.table import POOL
from partywall.policy.plan import BackendPlan, Plan, TenantPlan
from partywall.policy.terms import terms_of, warnings_for

State = Literal["closed", "bounded", "open"]
Status = tuple[State, str]
_SEVERITY = ["closed", "bounded", "open"]


@dataclass(frozen=True)
class Assessment:
    tenant: TenantPlan
    channels: dict[str, Status]
    """What others can learn about this tenant, on the worst of its backends."""
    terms: dict[str, str]
    warnings: list[str]


def assess(plan: Plan) -> list[Assessment]:
    views = {backend: _BackendView(backend) for backend in plan.backends}
    assessments = []
    for tenant in plan.tenants.values():
        seen = [views[backend].channels(tenant) for backend in tenant.backends]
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
        return self._backend.charge(observer) == "slips" and observer.rules.metering.budget is not None

    def channels(self, tenant: TenantPlan) -> dict[str, Status]:
        co_tenant = {
            "cache": self._cache(tenant),
            "batching, arrival, priority": self._batching(tenant),
            "ordering": self._batching(tenant),
            "eviction": self._eviction(tenant),
            "draft-pool": self._draft_pool(tenant),
            "grammar and media caches": self._unsalted(tenant),
        }
        if self._backend.has_shares:
            co_tenant |= self._under_shares(tenant)
        if self._backend.dedicated:
            co_tenant = dict.fromkeys(co_tenant, ("closed", f"{self._backend.name} is dedicated"))
        return co_tenant | {"speculation": self._speculation(tenant), "token-length": self._token_length(tenant)}

    def _under_shares(self, tenant: TenantPlan) -> dict[str, Status]:
        backend = self._backend
        timing: Status = "bounded", "shares: only slips show, and each co-tenant's come out of its budget (proved)"
        eviction: Status = "closed", "its share has KV blocks of its own"
        if tenant.share == POOL:
            timing = "open", f"it is in the pool of {backend.name}, whose tenants see each other"
            eviction = "open", "the pool's tenants can push out each other's entries"
        elif sum(self._unproved.values()) > (not self._proved(tenant)):
            timing = "open", "it has a share, but a co-tenant's slips come out of no budget"
        return {"batching, arrival, priority": timing, "ordering": timing, "eviction": eviction}

    def _cache(self, tenant: TenantPlan) -> Status:
        backend = self._backend
        if self._owners[tenant.cache_owner] > 1 and backend.config.prefix_cache:
            return "open", f"shares a cache with {self._owners[tenant.cache_owner] - 1} other tenants, by choice"
        if not backend.config.prefix_cache:
            return "closed", "reuse is off in the engine; canaries check it"
        return "closed", f"by {backend.abilities.partition or 'secret prefix'}; canaries check it"

    def _paced_apart(self, tenant: TenantPlan, turns: list[str]) -> bool:
        return sum(self._unproved[turn] for turn in turns) == (not self._proved(tenant))

    def _batching(self, tenant: TenantPlan) -> Status:
        backend = self._backend
        if len(backend.batch_mates[tenant.turn]) == 1:
            allowance = backend.rules.metering.overrun_allowance_bits
            return "bounded", f"windows: only overruns show, up to {allowance:,g} bits a period (proved)"
        if self._paced_apart(tenant, [tenant.turn]):
            return "bounded", "pacing: each co-tenant learns at most its budget a period (proved)"
        if backend.all_paced:
            return "open", "paced, but a co-tenant's slips come out of no budget"
        noise = "; noise only slows an observer" if tenant.rules.timing.noise != "none" else ""
        return "open", f"shares batches on {backend.name} with tenants that are not paced{noise}"

    def _eviction(self, tenant: TenantPlan) -> Status:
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

    def _draft_pool(self, tenant: TenantPlan) -> Status:
        if self._backend.config.speculation == "shared_pool":
            return "open", f"{self._backend.name} shares drafts between requests"
        return "closed", "no shared drafts, as declared"

    def _unsalted(self, tenant: TenantPlan) -> Status:
        if not self._backend.abilities.unsalted_caches:
            return "closed", "this engine shares none"
        if tenant.name in self._backend.shares:
            return "closed", "its share compiles grammars into a cache of its own; images are refused"
        if self._backend.refuses_unsalted(tenant):
            return "closed", "tools, structured output and images are refused"
        return "open", "tools, structured output and images use caches that no salt covers"

    def _speculation(self, tenant: TenantPlan) -> Status:
        if self._backend.config.speculation == "none":
            return "closed", "its backends do not speculate, as declared"
        if self._backend.has_shares and not tenant.may_get_drafts:
            return "closed", "its share gets no drafts"
        if self._backend.has_shares:
            return "open", "its share gets drafts, and a reply's duration shows how many were accepted"
        if tenant.padded and tenant.rules.timing.pad_until == "reply":
            return (
                "open",
                f"{self._backend.name} speculates, and a reply's duration shows how many drafts were accepted",
            )
        if tenant.padded:
            return "bounded", "padded: a watcher sees only the rounded length, which grows if the engine is late"
        return "open", f"{self._backend.name} speculates, and the stream is not padded"

    def _token_length(self, tenant: TenantPlan) -> Status:
        if tenant.padded and (self._backend.has_shares or tenant.rules.timing.pad_until == "reply"):
            return "bounded", "padded: a watcher sees the rounded duration, which follows its own cache hits and load"
        if tenant.padded:
            return "bounded", "padded: a watcher sees only the rounded length"
        return "open", "the stream is not padded"
