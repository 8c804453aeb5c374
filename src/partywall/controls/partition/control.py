"""Give each request its salt, and open a route only once canaries show that the engine honours it."""

from partywall.controls.partition.core.salts import rank_of, salt_of
from partywall.controls.partition.salt_check import SaltCheck
from partywall.controls.partition.slot_check import SlotCheck
from partywall.gateway.control import Admission, Control
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.inspection import facts_of
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal
from partywall.wire.fields.common import COMPILED

_UNSALTED = "would use an engine cache that no salt covers; see caching.unsalted_caches"


class Partition(Control):
    _tiers_passed_in: int | None = None
    """This is the engine's generation at the pass. The check flushes the first tier, so one route stands for all."""

    def admit(self, admission: Admission) -> None:
        engine, tenant = self.engine, admission.tenant
        if admission.features and engine.config.secret_prefix:
            problem = "could displace or show the secret prefix that keeps this backend's tenants apart"
            admission.refuse(("moves_prefix",), problem)
        if admission.features and engine.plan.refuses_unsalted(tenant, admission.flagged):
            # One replica's `/metrics` does not show whether the other replicas have the plug-in.
            is_salted = engine.facts.has_plugin and (engine.config.plugin or engine.check_size.replicas == 1)
            admission.refuse(() if is_salted else COMPILED, _UNSALTED)
            admission.refuse(() if admission.dialect.name in engine.adapter.salts_media else ("media",), _UNSALTED)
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
            if opening and finding is Finding.PASSED and isinstance(check, SaltCheck):
                finding = await self._check_tiers(check)
        except Refusal as error:
            if not sender.was_answered:
                raise
            # The model is served here, so another model's pass must not open the route for it.
            warn("canary_failed", backend=engine.name, route=route, cause=str(error))
            return Finding.UNCLEAR
        if opening and finding is Finding.PASSED:
            note("route_passed", backend=engine.name, route=route, longest_canary_words=check.words)
        return finding

    async def _check_tiers(self, check: SaltCheck) -> Finding:
        engine, generation, declared = self.engine, self.engine.generation, self.engine.config.first_tier_tokens
        # The scheduler of shares does not start with a second tier.
        if declared == 0 or engine.plan.has_shares or generation == self._tiers_passed_in:
            return Finding.PASSED
        facts = await facts_of(engine)  # vLLM shows a connector only once that has been asked for a prompt.
        if declared or facts.has_second_tier:
            if not (tokens := declared or facts.first_tier_tokens):
                return Finding.TIER_UNCHECKED
            if (finding := await check.try_second_tier(tokens)) is not Finding.PASSED:
                return finding
        self._tiers_passed_in = generation
        return Finding.PASSED
