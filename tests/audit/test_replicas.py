"""Behind a balancer, and behind a proxy that hides hits."""

import json
from types import SimpleNamespace

import pytest

from partywall.audit.channels import CHANNELS
from partywall.audit.settings import Settings
from partywall.audit.target import replicas
from partywall.net.clock import now, sleep_until
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.audit.test_channels import COARSE, TRIALS, TWINS
from tests.support.auditing import Quiet, audit_app, identities, verdicts
from tests.support.fleet import ROUTINGS, Fleet, peek
from tests.support.virtual import MemoryTransport

SALTED = identities(victim={"cache_salt": "a"}, prober={"cache_salt": "b"})


@pytest.mark.parametrize(("routing", "count"), [*zip(ROUTINGS, (16, 8, 5, 3), strict=True), ("in turn", 2)])
async def test_a_shared_cache_is_found_however_requests_are_routed(routing, count):
    (finding,) = (await audit_app(Fleet(count, routing), "cache", prompt_tokens=64, max_trials=60)).channels
    assert finding.verdict == "leak"
    assert finding.bits.estimate > 0.6
    assert {control.state for control in finding.controls} == {"passed"}


@pytest.mark.parametrize("routing", ROUTINGS)
async def test_salted_replicas_pass(routing):
    assert (await audit_app(Fleet(3, routing), "cache", who=SALTED, **COARSE)).verdict == "none_detected"


async def test_more_replicas_than_stated_is_never_a_pass():
    (finding,) = (await audit_app(Fleet(7, "in turn"), "cache", max_replicas=2)).channels
    assert finding.verdict == "inconclusive"
    assert "--max-replicas" in finding.remedy


@pytest.mark.parametrize(("at_one_copy", "copies"), [([False, False], 2), ([False, False, False, True], 4)])
async def test_a_lucky_run_at_random_is_told_from_routing_in_turn(at_one_copy, copies):
    answers = iter(at_one_copy)

    async def meeting(count):
        return count > 1 or next(answers, False)

    async def patiently(action):
        return await action()

    survey = replicas.Survey(SimpleNamespace(settings=Settings(("cache",)), patiently=patiently))
    assert await survey.fewest_copies(meeting) == copies


@pytest.mark.parametrize("routing", ["in turn", "at random"])
async def test_a_replica_that_returns_after_the_survey_is_never_a_pass(routing):
    fleet, progress = Fleet(2, routing), Quiet()
    absent = fleet.replicas.pop()
    progress.prepared = lambda *_: fleet.replicas.append(absent)
    (finding,) = (await audit_app(fleet, "cache", who=SALTED, progress=progress, max_trials=200, **COARSE)).channels
    assert (finding.verdict, finding.copies, finding.controls[0].state) == ("inconclusive", 1, "failed")
    assert "out of service" in finding.remedy


@pytest.mark.parametrize("channel", ["cache", "arrival", "grammar/schema"])
async def test_the_leaky_twin_with_one_copy_is_stopped_by_the_control(channel, monkeypatch):
    async def one(self, meeting):
        return 1

    monkeypatch.setattr(replicas.Survey, "fewest_copies", one)
    (finding,) = (await audit_app(Fleet(2, "in turn"), channel, **COARSE)).channels
    assert (finding.verdict, finding.stopped) == ("inconclusive", "the control kept failing")


@pytest.mark.parametrize("routing", ["in turn", "by prefix"])
@pytest.mark.parametrize("channel", [name for name in TWINS if CHANNELS[name].observer == "co-tenant"][1:])
async def test_every_other_co_tenant_channel_is_found_too(channel, routing):
    app = Fleet(2, routing, **TWINS[channel][0])
    report = await audit_app(app, channel, burst=4, max_trials=TRIALS.get(channel, 50))
    assert set(verdicts(report).values()) == {"leak"}


async def test_keys_that_routing_keeps_apart_get_a_verdict_on_those_keys_only():
    report = await audit_app(Fleet(2, "by key"), "cache", **COARSE)
    assert report.verdict == "none_detected"
    assert report.channels[0].these_keys_only


async def test_replicas_that_neither_a_hit_nor_load_gave_away_are_still_reached(monkeypatch):
    async def drowned_in_noise(self, meeting):
        return None

    monkeypatch.setattr(replicas.Survey, "fewest_copies", drowned_in_noise)
    (finding,) = (await audit_app(Fleet(2, "in turn"), "arrival", max_replicas=4, max_trials=50)).channels
    assert (finding.verdict, finding.copies, len(finding.notes)) == ("leak", 4, 1)


def hiding_hits(app, seconds=0.12):
    """A proxy that answers every long prompt after the same time, with no counters."""
    upstream = MemoryTransport(app)

    async def proxy(exchange):
        due, body = now() + seconds, await peek(exchange)
        response = await upstream.request(exchange.method, exchange.path, exchange.headers, body, silence=60)
        reply = await response.body()
        if body and len(json.dumps(json.loads(body)["messages"])) > 300:
            await sleep_until(due)
        exchange.outlet.respond(response.status, response.headers, reply)

    return proxy


ONE_AT_A_TIME = {"max_batch": 1, "prefill": 0.0002, "report_cache": False}


async def test_hits_that_are_delayed_to_look_like_misses_show_to_a_bystander():
    report = await audit_app(hiding_hits(SimApp(SimSettings(**ONE_AT_A_TIME))), "cache", expect_no_reuse=True, **COARSE)
    assert verdicts(report) == {"cache": "none_detected", "cache/bystander": "leak"}


@pytest.mark.parametrize("routing", ["in turn", "by prefix"])
async def test_hidden_hits_show_behind_a_balancer_too(routing):
    app = hiding_hits(Fleet(2, routing, **ONE_AT_A_TIME), seconds=0.3)
    assert (await audit_app(app, "cache/bystander", expect_no_reuse=True, max_trials=60)).verdict == "leak"


async def test_the_sealed_twin_of_hidden_hits_passes():
    app = hiding_hits(SimApp(SimSettings(cache="per_key", **ONE_AT_A_TIME)))
    report = await audit_app(app, "cache", expect_no_reuse=True, **COARSE)
    assert verdicts(report) == {"cache": "none_detected", "cache/bystander": "none_detected"}


async def test_a_hidden_eviction_shows_to_a_bystander():
    app = hiding_hits(SimApp(SimSettings(cache_blocks=20, **ONE_AT_A_TIME)))
    report = await audit_app(app, "eviction", expect_no_reuse=True, flood_tokens=512, max_trials=60)
    assert verdicts(report)["eviction/bystander"] == "leak"


async def test_an_engine_that_keeps_no_grammars_passes_only_if_that_is_expected():
    app = SimApp(SimSettings(grammars="off"))
    assert (await audit_app(app, "grammar/schema")).verdict == "inconclusive"
    assert (await audit_app(app, "grammar/schema", expect_no_reuse=True, **COARSE)).verdict == "none_detected"
