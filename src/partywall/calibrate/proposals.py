"""`calibrate`: measure each protected backend of a policy, and turn the results into the policy's keys."""

import contextlib
import random
import time
from pathlib import Path
from typing import Any

from partywall.calibrate.deadlines import DeadlineCalibration, Proposal
from partywall.calibrate.driver import driving, require_permission
from partywall.calibrate.shares import USUAL_SECONDS, ShareCalibration, ShareProposal
from partywall.controls.shares.connection import share_seal
from partywall.errors import UserError
from partywall.gateway.engine.engine import network
from partywall.net.clock import now
from partywall.policy.editing import editing, merge
from partywall.policy.plan import Plan
from partywall.policy.values import format_duration

_DEADLINE_SECONDS = 600.0


async def calibrate_plan(
    plan: Plan,
    requests: int,
    seconds: float | None,
    miss_rate: float,
    dense: bool,
    authorized: bool,
    tick: float | None = None,
) -> dict[str, Proposal | ShareProposal]:
    backends = [b for b in plan.backends if b.has_shares or b.masked or any(member.padded for member in b.members)]
    if not backends:
        raise UserError("this policy has no deadlines: it needs a sensitive tenant, or pad_to_quantum: all_requests")
    for backend in backends:
        require_permission(backend, authorized)
    proposals: dict[str, Proposal | ShareProposal] = {}
    for backend in backends:
        async with driving(backend, network(backend, backend.address), random.Random(), dense) as driver:
            if backend.has_shares:
                with contextlib.closing(network(backend, backend.control_address(0))) as control:
                    shares = ShareCalibration(driver, control, share_seal(), time.time() - now())
                    proposals[backend.name] = await shares.run(seconds or USUAL_SECONDS, miss_rate, tick)
            else:
                proposals[backend.name] = await DeadlineCalibration(driver).run(
                    requests, seconds or _DEADLINE_SECONDS, miss_rate
                )
    return proposals


def as_policy(proposals: dict[str, Proposal | ShareProposal]) -> dict[str, Any]:
    """Returns the keys to merge into the policy. Of several backends with deadlines, the slowest decides."""
    document: dict[str, Any] = {}
    if timed := [each for each in proposals.values() if isinstance(each, Proposal)]:

        def slowest(field: str) -> str:
            return format_duration(max(getattr(each, field) for each in timed))

        document["serving_isolation_policy"] = {
            "scheduling": {"window": slowest("window"), "shared_window": slowest("window")},
            "timing": {field: slowest(field) for field in ("first_token", "per_prompt_kb", "per_token")},
        }
    ticked = {name: each for name, each in proposals.items() if isinstance(each, ShareProposal)}
    if ticked:
        document["backends"] = [{"name": name, "ticks": each.keys} for name, each in ticked.items()]
    return document


def write_into(path: Path, keys: dict[str, Any]) -> None:
    with editing(path) as (document, _):
        merge(document, {name: values for name, values in keys.items() if name != "backends"})
        for measured in keys.get("backends", ()):
            for backend in document["backends"]:
                if str(backend["name"]) == measured["name"]:
                    _replace(backend, "ticks", measured["ticks"])


def _replace(section: dict[str, Any], key: str, value: Any) -> None:
    """A key that the new measurement lacks must go: a `tick` that stayed would keep the clock fixed."""
    if isinstance(value, dict) and isinstance(old := section.get(key), dict):
        for name in old.keys() - value.keys():
            del old[name]
        for name, each in value.items():
            _replace(old, name, each)
    else:
        section[key] = value
