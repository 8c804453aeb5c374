"""Hold a paced tenant's replies to their timetables."""

from partywall.controls.core.demand import Demand
from partywall.controls.pacing.core.prices import slip_bits
from partywall.controls.padding.control import Padded
from partywall.gateway.control import Admission, Control
from partywall.policy.plan import TenantPlan


class Pacing(Control):
    def admit(self, admission: Admission) -> None:
        plan = self.backend.plan
        if admission.features and plan.masked and not plan.dedicated:
            problem = "is refused under windows and pacing: its size does not bound its cost"
            admission.refuse(("media", "grammar", "unbounded"), problem)
        if admission.tenant.paced:
            admission.schedule = Paced(admission.tenant, admission.demand)


class Paced(Padded):
    has_deadlines = True

    def __init__(self, tenant: TenantPlan, demand: Demand) -> None:
        super().__init__(tenant)
        self.worst_bits = slip_bits(tenant.rules.timing, demand.tokens)
