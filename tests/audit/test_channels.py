"""Every channel has a leaky twin that it catches and a sealed twin that it passes."""

import pytest

from partywall.audit.channels import CHANNELS
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.auditing import audit_app, audit_sim, identities, verdicts

# Enough to find a clear leak, but not to size it.
UNSIZED = {"max_trials": 50}
TRIALS = {"ordering": 300, "batching": 100, "priority": 100}
COARSE = {"resolution": 0.5}
QUEUE = {"max_batch": 2}
TWINS = {
    "cache": ({}, {"cache": "per_key"}),
    "batching": ({}, {"contention": False}),
    "arrival": ({}, {"contention": False}),
    "numerics": ({"batch_text": True}, {}),
    "priority": (QUEUE, QUEUE | {"priorities": False}),
    "ordering": ({"prefill": 0.0003}, {"contention": False, "cache": "per_key"}),
    "speculation": ({"speculation": "private"}, {}),
    "token-length": ({}, {"padded_events": True}),
    "draft-pool": ({"speculation": "shared_pool"}, {"speculation": "private"}),
    "eviction": ({"cache_blocks": 20}, {"cache_blocks": 20, "cache": "per_key"}),
    "grammar": ({}, {"grammars": "per_key"}),
}


@pytest.mark.parametrize("channel", CHANNELS)
def test_the_leaky_twin_is_caught(channel):
    report = audit_sim(channel, TWINS[channel][0], burst=6, max_trials=TRIALS.get(channel, 50))
    assert set(verdicts(report).values()) == {"leak"}


@pytest.mark.parametrize("channel", CHANNELS)
def test_the_sealed_twin_passes(channel):
    report = audit_sim(channel, TWINS[channel][1], burst=6)
    assert set(verdicts(report).values()) == {"none_detected"}
    assert all(finding.bits.upper <= 0.15 and finding.bits.advantage <= 0.35 for finding in report.channels)


async def test_two_unrelated_engines_leak_nothing():
    leaky = SimSettings(max_batch=2, cache_blocks=20, speculation="shared_pool")
    channels = ",".join(name for name, channel in CHANNELS.items() if channel.observer == "co-tenant")
    report = await audit_app(SimApp(leaky), channels, prober_app=SimApp(leaky), burst=6, max_trials=80)
    assert "leak" not in verdicts(report).values()
    assert all(finding.trials >= 70 for finding in report.channels)


def test_a_priority_field_with_no_effect_is_reported():
    notes = [audit_sim("priority", sim, burst=6, max_trials=1).channels[0].notes for sim in TWINS["priority"]]
    assert notes[0] == []
    assert "no difference" in notes[1][0]


def test_caching_off_is_inconclusive_unless_expected():
    (finding,) = audit_sim("cache", {"cache": "off"}).channels
    assert finding.verdict == "inconclusive"
    assert "--expect-no-reuse" in finding.remedy
    assert audit_sim("cache", {"cache": "off"}, expect_no_reuse=True, **COARSE).verdict == "none_detected"


def test_waiving_the_control_hides_no_leak():
    assert audit_sim("cache", expect_no_reuse=True, **UNSIZED).verdict == "leak"


def test_a_flood_that_does_not_fill_the_cache_proves_nothing():
    assert audit_sim("eviction", flood_tokens=1000).verdict == "inconclusive"


def test_too_few_trials_prove_nothing():
    assert audit_sim("cache", {"cache": "per_key"}, max_trials=100).verdict == "inconclusive"


@pytest.mark.parametrize(("sim", "tokens"), [({"block": 512}, 640), ({"context": 200}, 160)])
def test_the_canary_sizes_itself(sim, tokens):
    (finding,) = audit_sim("cache", sim, prompt_tokens=None, **UNSIZED).channels
    assert (finding.verdict, finding.prompt_tokens) == ("leak", tokens)


def test_the_clock_and_the_usage_field_are_told_apart():
    def kinds(sim):
        return {item.kind for item in audit_sim("cache", sim, **UNSIZED).channels[0].observables if item.leaks_alone}

    assert kinds({"report_cache": False}) == {"clock"}
    assert kinds({"prefill": 0}) - {"size"} == {"field"}


@pytest.mark.parametrize("stream", [True, False])
def test_every_route_and_across_routes(stream):
    routes = ("completions", "responses", "messages", "embeddings", "chat:messages", "chat:completions")
    found = verdicts(audit_sim("cache", routes=routes, stream=stream, **UNSIZED))
    # A completion has no chat template, so the prefix cannot match, and the control says so.
    assert found.pop("cache/chat:completions") == "inconclusive"
    assert list(found.values()) == ["leak"] * 5


def test_one_route_that_ignores_the_salt_is_found():
    who = identities(victim={"cache_salt": "a"}, prober={"cache_salt": "b"})
    report = audit_sim("cache", {"unsalted_routes": ("messages",)}, who=who, routes=("chat", "messages"), **COARSE)
    assert verdicts(report) == {"cache/chat": "none_detected", "cache/messages": "leak"}


@pytest.mark.parametrize(("salts", "sharing"), [("aaa", "everyone"), ("aab", "organisation"), ("abc", "user")])
def test_a_third_key_tells_the_scope_of_sharing(salts, sharing):
    who = identities(**{role: {"cache_salt": s} for role, s in zip(("victim", "peer", "prober"), salts, strict=True)})
    assert audit_sim("cache", who=who, **COARSE).sharing == sharing


@pytest.mark.parametrize("crosstalk", [True, False])
def test_the_surface_check(crosstalk):
    report = audit_sim("arrival", {"crosstalk": crosstalk}, max_trials=1)
    assert (report.canary_echoed, report.verdict) == (crosstalk, "leak" if crosstalk else "inconclusive")
    assert [route.path for route in report.open_routes] == ["/metrics"]
