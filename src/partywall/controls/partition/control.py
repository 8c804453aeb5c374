"""Give each request its salt, and open a route only once canaries show that the engine honours it."""

from partywall.controls.partition.core.salts import rank_of, salt_of
from partywall.controls.partition.salt_check import SaltCheck
from partywall.controls.partition.slot_check import SlotCheck
from partywall.gateway.control import Admission, Control
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.health import Finding
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal

_UNSALTED = ("media", "structured_output", "grammar", "tools")


class Partition(Control):
    def admit(self, admission: Admission) -> None:
        engine, tenant = self.engine, admission.tenant
        if admission.features and engine.config.secret_prefix:
            problem = "could displace or show the secret prefix that keeps this backend's tenants apart"
            admission.refuse(("moves_prefix",), problem)
        if admission.features and engine.plan.refuses_unsalted(tenant, admission.flagged):
            admission.refuse(_UNSALTED, "would use an engine cache that no salt covers; see caching.unsalted_caches")
        if scope := tenant.scope(admission.user, admission.flagged):
            admission.salt = salt_of(admission.secret, scope)
            admission.rank = rank_of(admission.salt, engine.ranks)

    async def check(self, sender: Sender, opening: bool) -> Finding:
        engine, route = self.engine, sender.dialect.name
        if not engine.plan.partitioned:
            return Finding.PASSED
        check = SlotCheck(sender, opening) if engine.pins_slots else SaltCheck(sender, opening)
        try:
            finding = await check.run()
        except Refusal as error:
            if not sender.was_answered:
                raise
            # The model is served here, so another's pass must not open the route for it.
            warn("canary_failed", backend=engine.name, route=route, cause=str(error))
            return Finding.UNCLEAR
        if opening and finding is Finding.PASSED:
            note("route_passed", backend=engine.name, route=route, longest_canary_words=check.words)
        return finding
