"""What `check` says, against what the audit finds."""

import io

import pytest
from rich.console import Console

from partywall.audit.channels import CHANNELS as AUDITED
from partywall.report.check.assessment import assess
from partywall.report.check.channels import CHANNELS
from partywall.report.policy import print_assessment
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.auditing import audit_app, verdicts
from tests.support.shares import SECRET, engine, follows_the_batch, shares_policy
from tests.support.world import PACED, WINDOWS, backend, merged, plan_of, policy, world

EVERY_LEAK = {"samples": True, "rounding": follows_the_batch, "cache_blocks": 64, "compile": 0.00002}
ROOMY = {"scheduling": {"max_prompt_kb": 4}}
WITH_PLUGIN = [backend(plugin=True)]
LAYOUTS = {
    "a partition alone": policy(backends=WITH_PLUGIN),
    "a dedicated engine": policy(sensitive=True, backends=[*WITH_PLUGIN, backend("own", tenants=["victim"])]),
    "shares": shares_policy(),
    "windows": policy(merged(WINDOWS, **ROOMY), sensitive=True, backends=WITH_PLUGIN),
    "pacing": policy(merged(PACED, **ROOMY), sensitive=True, backends=WITH_PLUGIN),
}
# Each of these leaks nearly a bit a query, so that a few trials find it.
BRIEF = {"max_trials": 40, "max_replicas": 1, "surface": False, "expect_no_reuse": True, "flood_tokens": 1500}
CANNOT_LEAK_HERE = {"speculation", "draft-pool"}


def audits_of(names):
    return [audit for name in names if name not in CANNOT_LEAK_HERE for audit in CHANNELS[name].audits]


def test_every_channel_of_the_audit_has_a_row():
    assert AUDITED.keys() <= {audit for channel in CHANNELS.values() for audit in channel.audits}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_no_channel_that_check_calls_closed_leaks(layout, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())
    victim = assess(plan_of(LAYOUTS[layout]))[0]
    audits = audits_of(name for name, (state, _) in victim.channels.items() if state == "closed")
    apps = {
        "main": engine(**EVERY_LEAK | {"cache_blocks": 512})
        if layout == "shares"
        else SimApp(SimSettings(**EVERY_LEAK))
    }
    async with world(LAYOUTS[layout], **apps) as w:
        report = await audit_app(w.app, ",".join(audits), **BRIEF)
    assert len(audits) >= 3 and "leak" not in verdicts(report).values()
    assert {finding.name for finding in report.channels if finding.trials} >= {"grammar/schema"}


async def test_the_leaky_twin_is_the_same_engine_with_no_gateway():
    audits = audits_of(["cache", "grammar cache", "eviction", "numerics", "random stream"])
    found = verdicts(await audit_app(SimApp(SimSettings(**EVERY_LEAK)), ",".join(audits), **BRIEF))
    assert all(any(name.startswith(audit) and found[name] == "leak" for name in found) for audit in audits)


@pytest.mark.parametrize(
    ("settings", "rules", "channel"),
    [
        ({"router_follows": "prompts"}, {}, "cache"),
        ({"first_tier_tokens": 0}, {}, "cache"),
        ({"plugin": False}, {}, "grammar cache"),
        ({"plugin": False}, {}, "random stream"),
        ({"speculation": "private"}, {}, "random stream"),
        ({}, {"requests": {"add_seeds": False}}, "random stream"),
        ({"speculation": "shared_pool"}, {}, "draft-pool"),
    ],
)
def test_a_setting_that_opens_a_channel_changes_its_row(settings, rules, channel):
    changed = policy(rules, backends=[backend(**{"plugin": True} | settings)])
    states = [assess(plan_of(each))[0].channels[channel][0] for each in (LAYOUTS["a partition alone"], changed)]
    assert states == ["closed", "open"]


@pytest.mark.parametrize(("models", "state"), [(["base"], "closed"), (["base", "adapter"], "open"), (None, "open")])
def test_a_stock_engine_that_may_swap_models_is_not_called_closed(models, state):
    assert assess(plan_of(policy(backends=[backend(models=models)])))[0].channels["loaded models"][0] == state


@pytest.mark.parametrize(
    ("settings", "is_warned"), [({}, True), ({"slots": 4}, False), ({"engine": "llama.cpp"}, False)]
)
def test_the_first_line_says_if_windows_take_most_of_the_capacity(settings, is_warned):
    console = Console(file=io.StringIO(), width=500)
    print_assessment(console, plan_of(policy(sensitive=True, backends=[backend(**settings)])), None)
    first = console.file.getvalue().splitlines()[0]
    assert ("below half of its capacity" in first and "Use shares" in first) == is_warned


@pytest.mark.parametrize(("budget", "is_warned"), [("defined", False), (10_000, True)])
def test_a_budget_that_ends_before_the_quota_is_warned_of(budget, is_warned):
    metering = {"per_tenant_query_quota": {"requests": 2_000_000}, "leakage_budget_bits": budget}
    warnings = assess(plan_of(shares_policy(metering=metering)))[-1].warnings
    assert any("budget ends before its quota" in each for each in warnings) == is_warned
