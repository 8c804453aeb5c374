"""The operator's own policy with one control on, on its first backend, and with no quota in the way."""

import copy
import hashlib
from pathlib import Path

from ruamel.yaml import YAML

from partywall.errors import UserError
from partywall.policy.plan import Plan
from partywall.policy.resolve import PolicyProblems, resolve
from partywall.policy.schema import Policy
from partywall.textfile import read_text
from partywall.wire.shape import Json

BUDGET_BITS = 10**9
_ISOLATION = {"shares": "shares", "windows": "isolated_batches"}
_METERING = {
    "per_tenant_query_quota": {"requests": 10**12},
    "leakage_budget_bits": BUDGET_BITS,
    "overrun_allowance_bits": BUDGET_BITS,
}


class Variants:
    def __init__(self, path: Path, plan: Plan) -> None:
        self._document, self._folder = YAML(typ="safe", pure=True).load(read_text(path)), plan.folder
        members = plan.backends[0].members
        self.tenants = [member.name for member in members]
        self.sensitive = [member.name for member in members if member.sensitive]

    def document(self, control: str, keys: dict[str, str] | None = None, ticks: Json | None = None) -> Json:
        """`ticks` are those of a simulated engine, which is taken to have the scheduler."""
        source = copy.deepcopy(self._document)
        backend, rules = source["backends"][0], source.get("serving_isolation_policy") or {}
        backend.pop("tenants", None)
        if backend.get("ca_file"):
            backend["ca_file"] = str(self._folder / backend["ca_file"])
        if ticks:
            backend = {"name": "model", "url": "http://model", "engine": "vllm", "control": "model:1", "ticks": ticks}
        if control != "shares":
            backend = {key: value for key, value in backend.items() if key not in ("control", "ticks")}
        tenants = [tenant for tenant in source["tenants"] if str(tenant["name"]) in self.tenants]
        for section in (rules, *tenants):
            self._set_control(section, control, is_tenant=section is not rules)
        for tenant in tenants:
            key = (keys or {}).get(str(tenant["name"]), str(tenant["name"]))
            tenant["keys"] = [{"sha256": hashlib.sha256(key.encode()).hexdigest()}]
        return {"serving_isolation_policy": rules | {"metering": _METERING}, "backends": [backend], "tenants": tenants}

    def plan(self, control: str, ticks: Json | None = None) -> Plan:
        try:
            return resolve(Policy.model_validate(self.document(control, ticks=ticks)), self._folder)
        except PolicyProblems as error:
            where, cause = error.problems[0]
            raise UserError(f"this policy cannot be tried with {control}: {where[-1]}: {cause}") from None

    def _set_control(self, section: Json, control: str, is_tenant: bool) -> None:
        section.pop("metering", None)
        scheduling, timing = (section.setdefault(name, {}) for name in ("scheduling", "timing"))
        scheduling |= {"sensitive_tenants": _ISOLATION.get(control, "shared"), "max_choices": 1}
        if is_tenant and not (control == "shares" and section.get("sensitive")):
            scheduling.pop("share", None)
        timing.pop("noise", None)
        if control == "pacing":
            timing |= {"pad_to_quantum": "all_requests", "pad_until": "deadline"}
            section.get("caching", {}).pop("show_cache_counters", None)
            section.get("requests", {}).pop("logprobs", None)
        elif control not in _ISOLATION or timing.get("pad_to_quantum") == "all_requests":
            timing |= {"pad_to_quantum": "none"}
        if control != "shares":
            timing["speculative_decoding"] = "allowed"
        if control not in ("windows", "pacing"):
            # These are what masks need, and an engine without them would not have.
            for cap in ("lanes", "max_prompt_kb", "max_tokens"):
                scheduling.pop(cap, None)
