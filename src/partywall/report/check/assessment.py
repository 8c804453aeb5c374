"""What a policy closes, bounds and leaves open for each tenant, and at what price. It asks no engine."""

from dataclasses import dataclass

from partywall.policy.plan import Plan, TenantPlan
from partywall.report.check.channels import CHANNELS, Neighbours, Openness
from partywall.report.check.terms import terms_of, warnings_for

_SEVERITY = ["closed", "bounded", "open"]


@dataclass(frozen=True)
class Assessment:
    tenant: TenantPlan
    channels: dict[str, Openness]
    """Each channel has its state on the worst of this tenant's backends."""
    terms: dict[str, str]
    warnings: list[str]

    @property
    def states(self) -> tuple[Openness, ...]:
        return tuple(self.channels.values())


def assess(plan: Plan) -> list[Assessment]:
    neighbours = {backend: Neighbours(backend, len(plan.tenants) > 1) for backend in plan.backends}
    assessments = []
    for tenant in plan.tenants.values():
        # Of equal states the first is shown, and a shared backend's reason says more.
        places = [neighbours[each] for each in sorted(tenant.backends, key=lambda each: each.dedicated)]
        worst = {
            name: max((channel.state(on, tenant) for on in places), key=lambda state: _SEVERITY.index(state[0]))
            for name, channel in CHANNELS.items()
        }
        assessments.append(Assessment(tenant, worst, terms_of(tenant), warnings_for(tenant)))
    return assessments
