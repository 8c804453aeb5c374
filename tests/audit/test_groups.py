"""Group testing finds leaks that nobody listed, names them, and says what it did not try."""

import asyncio
import io
import json
import re

import pytest
from rich.console import Console

from partywall.audit.channels.batching import Batching
from partywall.audit.record.trials import parse_record
from partywall.audit.search import Search
from partywall.audit.shapes.shape import request_for
from partywall.audit.target.replicas import Survey
from partywall.audit.verdict.judging import judge
from partywall.errors import UserError
from partywall.net.clock import now
from partywall.net.exchange import JSON
from partywall.report.html import render_html
from partywall.report.terminal import print_report
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.support.auditing import Quiet, audit_app, audit_sim, identities, leaks, record_audit, verdicts
from tests.support.fleet import peek
from tests.support.generated import APART, Generated
from tests.support.shares import follows_the_batch
from tests.support.virtual import MemoryTransport, run

BRIEF = {"screens": True, "max_trials": 100, "max_replicas": 1, "surface": False}
DEFAULT = "cache,batching,arrival,numerics"


def only_chat(app):
    async def server(exchange):
        if exchange.method == "POST" and "chat" not in exchange.path:
            return exchange.outlet.respond(404, JSON, b"{}")
        return await app(exchange)

    return server


def only_screens(monkeypatch, wanted, most=1):
    """The audit plans as always. To save time, it then runs only the first of the screens that are wanted."""
    run_all = Search.run

    async def run_some(self):
        self._screens = [screen for screen in self._screens if wanted(screen)][:most]
        await run_all(self)

    monkeypatch.setattr(Search, "run", run_some)


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_19_of_20_generated_servers_are_found(first, monkeypatch):
    def reaches_the_leak(screen):
        calls = (request_for(shape, screen.target, "canary", 128, "question") for shape in screen.shapes)
        return any(server.keyed(call.route, call.body) for call in calls)

    async def unnamed(*arguments):
        pass

    only_screens(monkeypatch, reaches_the_leak)
    monkeypatch.setattr(Search, "_name", unnamed)
    missed = []
    for seed in range(first, first + 20):
        server = Generated(seed)
        channel = "cache" if server.kind == "cache" else "arrival"
        report = run(audit_app(server, channel, **BRIEF | {"max_trials": 60}, seed=seed))
        missed += [server] * (report.verdict != "leak")
    assert len(missed) <= 1, missed


def test_a_hit_is_bisected_and_its_name_can_be_audited_again(monkeypatch):
    only_screens(monkeypatch, lambda screen: any("messages" in shape for shape in screen.shapes))
    assert repr(Generated(1)) == "a cache for image on messages, with ['top_p']"
    record = run(record_audit(Generated(1), "cache", **BRIEF))
    report, name = judge(record), "cache/image+top_p+messages"
    assert leaks(report) == {name}
    assert "an image, `top_p`, the messages route" in report.channels[-1].summary
    assert "caches of media" in report.fixes[0].action and name.encode() in render_html(report)
    record.write_to(file := io.BytesIO())
    assert judge(parse_record(file.getvalue().decode())) == report
    again = [run(audit_app(Generated(1, sealed), name, resolution=0.5, max_replicas=1)) for sealed in (False, True)]
    assert [each.verdict for each in again] == ["leak", "none_detected"]


def test_a_sealed_server_passes_in_about_the_time_foreseen_and_the_verdict_says_what_it_covers():
    sim, foreseen, progress = only_chat(SimApp(SimSettings(**APART, context=2048))), [], Quiet()
    progress.foreseen = foreseen.append

    async def server(exchange):
        if exchange.path == "/openapi.json":
            paths = {"/v1/audio/speech": {"post": {"a": 1}}, "/v1/chat/completions": {"post": {"a": 1}}}
            return exchange.outlet.respond(200, JSON, json.dumps({"paths": paths}).encode())
        if exchange.method == "POST" and b'"image_url"' in await peek(exchange):
            return exchange.outlet.respond(400, JSON, b"{}")
        return await sim(exchange)

    async def timed():
        began = now()
        return await record_audit(server, DEFAULT, screens=True, resolution=0.3, progress=progress), now() - began

    record, seconds = run(timed())
    report = judge(record)
    assert report.verdict == "none_detected" and seconds / 2 < foreseen[0] < 2 * seconds
    assert "image" not in report.offered.features and {"audio", "top_p", "schema"} < {*report.offered.features}
    assert (
        "covers the chat route, 1 model" in report.summary and "not tried: the route /v1/audio/speech" in report.summary
    )
    names = record.run.screens + record.run.experiments
    assert sum(map(record.run.alpha_of, names)) == pytest.approx(record.run.settings.alpha)
    for part in (record.setups, record.trials, record.stops):
        del part["cache/everything"]
    assert judge(record).verdict == "inconclusive"


def test_a_bare_engine_fails_on_its_schemas_and_its_numbers_too_in_a_screenful():
    server = only_chat(SimApp(SimSettings(rounding=follows_the_batch, context=2048, compile=0.00002)))
    report = run(audit_app(server, DEFAULT, screens=True, max_trials=60, max_replicas=1))
    assert leaks(report) >= {"cache", "batching", "arrival", "numerics", "grammar/schema"}
    print_report(console := Console(file=io.StringIO(), width=120, force_terminal=True), report, has_a_page=True)
    assert len(console.file.getvalue().splitlines()) <= 36


@pytest.mark.parametrize("salted", ["cache_salt", "user"])
def test_a_field_that_tells_the_keys_apart_is_never_replaced(salted, monkeypatch):
    only_screens(monkeypatch, lambda screen: True)
    sim, seen = SimApp(SimSettings(context=2048)), set()

    async def server(exchange):
        seen.add(json.loads(await peek(exchange))[salted] if exchange.method == "POST" else "a")
        await sim(exchange)

    who = identities(victim={"cache_salt": "a", salted: "a"}, prober={"cache_salt": "b", salted: "b"})
    assert not leaks(run(audit_app(only_chat(server), "cache", who=who, **BRIEF | {"max_trials": 40})))
    assert seen == {"a", "b"}


def test_a_router_that_follows_prompts_shows_to_a_busy_prober(monkeypatch):
    only_screens(monkeypatch, lambda screen: screen.name == "cache/busy")

    def behind(follows):
        replicas = [SimApp(SimSettings(cache="per_key", decode=0.002, seed=seed, context=2048)) for seed in (0, 1)]
        homes = {}

        async def router(exchange):
            key = (
                (await peek(exchange))[:400].partition(b'"max_tokens"')[0],
                follows or exchange.headers.get("authorization"),
            )
            await homes.setdefault(key, min(replicas, key=lambda each: len(each.engine.active)))(exchange)

        return leaks(run(audit_app(only_chat(router), "cache", **BRIEF)))

    assert (behind(follows=True), behind(follows=False)) == ({"cache/busy"}, set())


@pytest.mark.parametrize("sealed", [False, True], ids=["leaky", "sealed"])
def test_requests_that_are_merged_in_flight_are_found(sealed):
    sim, running = SimApp(SimSettings(**APART)), set()

    async def server(exchange):
        key = await peek(exchange), sealed and exchange.headers.get("authorization")
        if key not in running:
            running.add(key)
            await asyncio.sleep(0.03)
            running.discard(key)
        await sim(exchange)

    report = run(audit_app(server, "cache/during", max_trials=40, max_replicas=1, expect_no_reuse=True))
    assert bool(leaks(report)) != sealed


@pytest.mark.parametrize("sealed", [False, True], ids=["leaky", "sealed"])
def test_a_word_in_any_field_of_the_reply_is_observed(sealed):
    sim = SimApp(SimSettings(**APART))
    sim._count = lambda key: ({"model": "busy" if not sealed and sim.engine.active else "idle"}, {})
    assert bool(leaks(run(audit_app(sim, "arrival", max_trials=120, max_replicas=1)))) != sealed


@pytest.mark.parametrize(
    ("sim", "teller"),
    [
        ({"rounding": follows_the_batch}, "text_logprobs_digest"),
        ({"batch_text": True, "contention": False}, "text_digest"),
    ],
)
def test_numbers_that_follow_the_batch_are_measured_in_bits(sim, teller):
    (finding,) = audit_sim("numerics", sim).channels
    assert finding.verdict == "leak" and finding.bits.estimate > 0.8
    assert teller in [item.name for item in finding.observables if item.leaks_alone]


def test_exact_numbers_pass_in_a_few_dozen_trials_and_random_ones_are_not_tried():
    (finding,) = audit_sim("numerics").channels
    assert (finding.verdict, finding.trials) == ("none_detected", 70)
    sim = SimApp(SimSettings(**APART, samples=True))

    async def never_greedy(exchange):
        exchange.add_body((await exchange.body()).replace(b'"temperature":0', b'"temperature":1'))
        await sim(exchange)

    report = run(audit_app(never_greedy, "arrival,numerics", resolution=0.5))
    assert verdicts(report) == {"arrival": "none_detected"} and "not tried: numerics" in report.summary


@pytest.mark.parametrize(("seconds", "leaky"), [(8, False), (8, True), (20, False)])
async def test_total_seconds_caps_the_run_and_a_clear_leak_still_shows(seconds, leaky):
    app, began = only_chat(SimApp(SimSettings(**APART | {"contention": leaky}))), now()
    report = await audit_app(app, DEFAULT, screens=True, total_seconds=seconds, max_replicas=1)
    assert now() - began == pytest.approx(seconds)
    assert report.verdict == ("leak" if leaky else "inconclusive")
    assert leaky or "--total-seconds" in report.channels[0].stopped


async def test_an_experiment_with_no_trials_prints_no_bits():
    report = await audit_app(SimApp(), DEFAULT, total_seconds=1.5, max_replicas=1)
    print_report(console := Console(file=io.StringIO(), width=200), report)
    assert report.channels[-1].trials == 0 and re.search(
        r"numerics +inconclusive +not measured", console.file.getvalue()
    )
    assert b"not measured" in render_html(report) and "larger `--total-seconds`" in report.channels[-1].remedy
    with pytest.raises(UserError, match="--total-seconds"):
        await audit_app(SimApp(), DEFAULT, total_seconds=0.001)


def test_however_many_copies_there_are_the_secret_adds_one_request_to_the_audits_machine(monkeypatch):
    """A few requests at once delay every other here, as on a busy host. The server itself shares nothing."""
    sim, victims = SimApp(SimSettings(**APART)), [0]

    async def noisy_survey(self, meeting):
        return 16

    async def host(exchange):
        is_victim = "victim" in exchange.headers.get("authorization", "")
        victims[0] += is_victim
        await asyncio.sleep(0.002 * max(0, victims[0] - 2))
        await sim(exchange)
        victims[0] -= is_victim

    def found():
        report = run(audit_app(host, "arrival", max_trials=60, surface=False))
        return [(each.copies, each.verdict) for each in report.channels]

    monkeypatch.setattr(Survey, "fewest_copies", noisy_survey)
    assert found() == [(16, "inconclusive")]
    monkeypatch.setattr(Batching, "victim_copies", 16)
    assert found() == [(16, "leak")]


def test_the_first_model_that_serves_is_audited_and_a_named_one_alone(monkeypatch):
    only_screens(monkeypatch, lambda screen: False)
    reports = [
        run(audit_app(Generated(0, True), "cache", **BRIEF | {"max_trials": 1}, model=m)) for m in (None, "adapter")
    ]
    assert [(each.run.model, each.offered.models) for each in reports] == [
        ("base", ["base", "adapter"]),
        ("adapter", ["adapter"]),
    ]
    assert reports[1].offered.out_of_reach == ["the model base"]


def test_a_cache_of_replies_does_not_stand_in_for_the_models_numbers():
    sim, replies = MemoryTransport(SimApp(SimSettings(rounding=follows_the_batch))), {}

    async def cache(exchange):
        key = exchange.path, exchange.headers.get("authorization"), await peek(exchange)
        if key not in replies:
            response = await sim.request(exchange.method, exchange.path, exchange.headers, key[2], silence=60)
            replies[key] = response.status, response.headers, await response.body()
        exchange.outlet.respond(*replies[key])

    assert run(audit_app(cache, "numerics", max_trials=80, max_replicas=1)).verdict == "leak"


@pytest.mark.parametrize(
    ("marker", "status", "untried"),
    [
        (b"image_url", 503, "the feature image, on which the server failed"),
        (b'"input"', 500, "the responses route of simulated, which failed"),
        (b'"input"', 429, "the responses route of simulated, which failed"),
        (b"logprobs", 403, None),
    ],
)
def test_what_the_server_fails_on_is_said_to_be_untried(marker, status, untried, monkeypatch):
    only_screens(monkeypatch, lambda screen: False)
    sim = SimApp(SimSettings(**APART, context=1024))

    async def server(exchange):
        if exchange.path == "/openapi.json":
            return exchange.outlet.respond(200, JSON, b'{"paths": 3}')
        if marker in await peek(exchange):
            return exchange.outlet.respond(status, JSON | ({"retry-after": "86400"} if status == 429 else {}), b"{}")
        return await sim(exchange)

    report = run(audit_app(server, "cache,numerics", **BRIEF | {"max_trials": 1}))
    assert untried in (report.offered.out_of_reach or [None])


def test_a_small_context_leaves_no_screen_out(monkeypatch):
    only_screens(monkeypatch, lambda screen: "during" in screen.name)
    server = only_chat(SimApp(SimSettings(**APART, context=512)))
    report = run(audit_app(server, "cache", **BRIEF | {"max_trials": 40, "prompt_tokens": None}))
    assert [each.state for each in report.shapes if "during" in each.name and each.trials] == ["screened"]
