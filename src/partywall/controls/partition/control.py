"""Give each request its salt, and open a route only once canaries show that the engine honours it."""

from partywall.controls.partition.core.salts import rank_of, salt_of
from partywall.controls.partition.salt_check import SaltCheck
from partywall.controls.partition.slot_check import SlotCheck
from partywall.gateway.backend.canary import Sender
from partywall.gateway.backend.health import Finding
from partywall.gateway.control import Admission, Control
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal

_UNSALTED = ("media", "structured_output", "grammar", "tools")


class Partition(Control):
    def admit(self, admission: Admission) -> None:
        backend, tenant = self.backend, admission.tenant
        if admission.features and backend.config.secret_prefix:
            problem = "could displace or show the secret prefix that keeps this backend's tenants apart"
            admission.refuse(("moves_prefix",), problem)
        if admission.features and backend.plan.refuses_unsalted(tenant, admission.flagged):
            admission.refuse(_UNSALTED, "would use an engine cache that no salt covers; see caching.unsalted_caches")
        if scope := tenant.scope(admission.user, admission.flagged):
            admission.salt = salt_of(admission.secret, scope)
            admission.rank = rank_of(admission.salt, backend.ranks)

    async def check(self, sender: Sender, opening: bool) -> Finding:
        backend, route = self.backend, sender.dialect.name
        if not backend.plan.partitioned:
            return Finding.PASSED
        check = SlotCheck(sender, opening) if backend.pins_slots else SaltCheck(sender, opening)
        try:
            finding = await check.run()
        except Refusal as error:
            if not sender.was_answered:
                raise
            # The model is served here, so another's pass must not open the route for it.
            warn("canary_failed", backend=backend.name, route=route, cause=str(error))
            return Finding.UNCLEAR
        if opening and finding is Finding.PASSED:
            note("route_passed", backend=backend.name, route=route, longest_canary_words=check.words)
        return finding
