"""The operator's own policy with one control on, on one of its backends, and with no quota in the way."""

import copy
from pathlib import Path

from ruamel.yaml import YAML

from partywall.cost.sizing import Sizes
from partywall.errors import UserError
from partywall.policy.keys import digest_of
from partywall.policy.plan import MASKED_MAX_TOKENS, Plan
from partywall.policy.resolve import PolicyProblems, resolve
from partywall.policy.schema import Policy
from partywall.policy.values import format_duration
from partywall.textfile import read_text
from partywall.throwaway import key_of
from partywall.wire.shape import Json

BUDGET_BITS = 10**9
_LANES = 4
_ISOLATION = {"shares": "shares", "windows": "isolated_batches"}
_METERING = {
    "per_tenant_query_quota": {"requests": 10**12},
    "leakage_budget_bits": BUDGET_BITS,
    "overrun_allowance_bits": BUDGET_BITS,
    "stall_allowance_bits": BUDGET_BITS,
}


class Variants:
    def __init__(self, path: Path, plan: Plan, stand_ins: bool = False, is_fleet: bool = False) -> None:
        """With `stand_ins`, the tenants have no settings of their own, and the audit's two are among them.

        With `is_fleet`, the backend stands for all of them, and has every tenant.
        """
        protecting = (each for each in plan.backends if any(member.sensitive for member in each.members))
        self.backend = plan.backends[0] if stand_ins else next(protecting, plan.backends[0])
        self._number = plan.backends.index(self.backend)
        self._document, self._folder = YAML(typ="safe", pure=True).load(read_text(path)), plan.folder
        self._stand_ins, timing = stand_ins, plan.policy.serving_isolation_policy.timing
        self._noise = format_duration(timing.first_token if timing.noise == "none" else timing.noise)
        is_sensitive = {
            member.name: member.sensitive for member in (plan.tenants.values() if is_fleet else self.backend.members)
        }
        if stand_ins:
            # The victim and the prober stand for one tenant of each kind.
            others = sorted(is_sensitive.values(), reverse=True)[1:-1]
            is_sensitive = {"victim": True, "prober": False} | {f"tenant-{i}": each for i, each in enumerate(others)}
            rules = self._document.get("serving_isolation_policy", {})
            caps = {key: value for key, value in rules.get("scheduling", {}).items() if value is not None}
            self._document["tenants"] = [{"name": name, "sensitive": each} for name, each in is_sensitive.items()]
            self._document["serving_isolation_policy"] = {
                "scheduling": {"lanes": _LANES, "max_tokens": MASKED_MAX_TOKENS} | caps,
                "timing": rules.get("timing", {}) | {"pad_to_quantum": "none"},
            }
        self.tenants = list(is_sensitive)
        self.sensitive = [name for name in is_sensitive if is_sensitive[name]]

    def without_the_pool(self) -> "Variants":
        private = copy.copy(self)
        private.tenants = self.sensitive
        return private

    def document(self, control: str, ticks: Json | None = None, sizes: Sizes | None = None) -> Json:
        """`ticks` are those of a simulated engine, which is taken to have the scheduler."""
        source = copy.deepcopy(self._document)
        backend, rules = source["backends"][self._number], source.get("serving_isolation_policy") or {}
        backend.pop("tenants", None)
        if backend.get("ca_file"):
            backend["ca_file"] = str(self._folder / backend["ca_file"])
        if ticks:
            if digest := (backend.get("ticks") or {}).get("probe_digest"):
                ticks = ticks | {"probe_digest": digest}
            backend = {"name": "model", "url": "http://model", "engine": "vllm", "control": "model:1", "ticks": ticks}
        if control != "shares":
            backend = {key: value for key, value in backend.items() if key not in ("control", "ticks")}
        tenants = [tenant for tenant in source["tenants"] if str(tenant["name"]) in self.tenants]
        for section in (rules, *tenants):
            self._set_control(section, control, is_tenant=section is not rules)
        for tenant in tenants:
            tenant.pop("backends", None)
            tenant.pop("models", None)
            if sizes and (size := sizes.get(str(tenant["name"]))):
                tenant["scheduling"] |= size.as_policy()
            tenant["keys"] = [{"sha256": digest_of(key_of(str(tenant["name"])))}]
        return {"serving_isolation_policy": rules | {"metering": _METERING}, "backends": [backend], "tenants": tenants}

    def plan(self, control: str, ticks: Json | None = None, sizes: Sizes | None = None) -> Plan:
        try:
            return resolve(Policy.model_validate(self.document(control, ticks, sizes)), self._folder)
        except PolicyProblems as error:
            where, cause = error.problems[0]
            raise UserError(f"this policy cannot be tried with {control}: {where[-1]}: {cause}") from None

    def _set_control(self, section: Json, control: str, is_tenant: bool) -> None:
        section.pop("metering", None)
        scheduling, timing = (section.setdefault(name, {}) for name in ("scheduling", "timing"))
        scheduling |= {"sensitive_tenants": _ISOLATION.get(control, "shared"), "max_choices": 1}
        if is_tenant and not (control == "shares" and section.get("sensitive")):
            scheduling.pop("share", None)
            scheduling.pop("memory", None)
        timing["noise"] = self._noise if control == "noise" else "none"
        if control == "pacing":
            timing |= {"pad_to_quantum": "all_requests", "pad_until": "deadline"}
            section.get("caching", {}).pop("show_cache_counters", None)
            section.get("requests", {}).pop("logprobs", None)
        elif control not in _ISOLATION or timing.get("pad_to_quantum") == "all_requests":
            timing |= {"pad_to_quantum": "none"}
        if control != "shares":
            timing["speculative_decoding"] = "allowed"
        if control not in ("windows", "pacing") and not self._stand_ins:
            # Only windows and pacing need these caps, so the other controls are priced without them.
            for cap in ("lanes", "max_prompt_kb", "max_tokens"):
                scheduling.pop(cap, None)
