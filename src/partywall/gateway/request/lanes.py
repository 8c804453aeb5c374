"""A tenant's lanes: how many of its requests may run at once.

Invariant: a request with deadlines starts at its arrival or at the scheduled end of its lane's last holder,
whichever is later. The time that the store or the event loop took to hand the lane over comes out of its deadline.
"""

from partywall.gateway.store.leases import Lease, Leases
from partywall.net.clock import now
from partywall.policy.plan import TenantPlan


class Lanes:
    def __init__(self, leases: Leases, epoch: float) -> None:
        """`epoch` + the loop's time is the time of day, which replicas share."""
        self._leases, self._epoch = leases, epoch

    async def take(self, tenant: TenantPlan, arrived: float, has_deadlines: bool) -> tuple[Lease, float]:
        """Returns the lane, and the time at which the request's schedule starts."""
        lane = await self._leases.take(f"lanes:{tenant.name}", range(tenant.lanes))
        if not has_deadlines:
            return lane, now()
        freed = float(lane.previous_tag) - self._epoch if lane.previous_tag else arrived
        return lane, max(arrived, freed)

    def leave(self, lane: Lease, scheduled_end: float | None) -> None:
        self._leases.leave(lane, "" if scheduled_end is None else repr(self._epoch + scheduled_end))
