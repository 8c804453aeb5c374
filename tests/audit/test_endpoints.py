"""Servers as they are: their URLs, their demands, their limits and their outages."""

import itertools
import json
import random
import re
from collections import Counter, deque

import pytest

from partywall.audit.settings import Settings
from partywall.audit.target.caller import Caller
from partywall.audit.target.discovery import discover
from partywall.audit.target.endpoint import Target
from partywall.audit.target.identities import identities_from_environment, proxy_notes
from partywall.errors import UserError
from partywall.net.address import Address
from partywall.net.clock import now
from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from tests.audit.test_channels import UNSIZED
from tests.support.auditing import Quiet, audit_app, record_audit, verdicts
from tests.support.fleet import Fleet, peek
from tests.support.processes import partywall, serving
from tests.support.virtual import MemoryTransport
from tests.support.world import policy, tenant, world

SEALED = SimSettings(cache="per_key", contention=False)
DEFAULT = "cache,batching,arrival"
EMPTY = b'"content":""'


def refuse(exchange, status, message="no", **headers):
    exchange.outlet.respond(status, JSON | headers, json.dumps({"error": {"message": message}}).encode())


def mounted(root, lists_models=True):
    sim = SimApp()

    async def app(exchange):
        if not exchange.path.startswith(f"{root}/") or (exchange.path.endswith("/models") and not lists_models):
            return refuse(exchange, 404)
        exchange.path = "/v1" + exchange.path.removeprefix(root)
        return await sim(exchange)

    return app


@pytest.mark.parametrize(
    ("root", "given"), [("/api/paas/v4", "/api/paas/v4/"), ("", ""), ("/openai/v1", "/openai/v1/chat/completions")]
)
async def test_base_urls_of_any_shape(root, given):
    who = identities_from_environment(f"http://localhost{given}", None, [], None, False)
    prefix, server = Address.parse(who["victim"].url).prefix, mounted(root)

    async def app(exchange):
        exchange.path = prefix + exchange.path  # As the real client does.
        await server(exchange)

    callers = {role: Caller(identity, MemoryTransport(app), 60) for role, identity in who.items()}
    await discover(target := Target(callers, Settings(), random.Random(0)), "chat")
    assert (await callers["prober"].call(target.call("chat", "hello"))).served


def test_the_whole_url_of_a_route_keeps_its_query_out_of_the_report(tmp_path):
    flags = ("--model", "m", "--channels", "cache", "--prompt-tokens", 64, "--max-trials", 3, "--out", tmp_path)
    flags += ("--no-screens",)
    with serving(mounted("/deployments/m", lists_models=False)) as url:
        done = partywall("audit", f"{url}/deployments/m/chat/completions?api-version=1&sig=private-query", *flags)
    assert done.returncode == 3, done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["channels"][0]["served"] == 3
    assert "private-query" not in done.stdout + "".join(path.read_text() for path in tmp_path.iterdir())


async def test_the_query_follows_every_call(monkeypatch):
    monkeypatch.setenv("PARTYWALL_VICTIM_KEY", "victim-key")
    who, sim = identities_from_environment("http://localhost/v1?api-version=1", None, [], None, False), SimApp()

    async def app(exchange):
        exchange.path, _, query = exchange.path.partition("?")
        return await sim(exchange) if query == "api-version=1" else refuse(exchange, 404)

    assert (await audit_app(app, "cache", who=who, **UNSIZED)).verdict == "leak"


def reasoning_model(body):
    if "max_tokens" in body or "ignore_eos" in body:
        return 400
    body["max_tokens"] = body.pop("max_completion_tokens")
    return 400 if body["max_tokens"] < 16 else None


@pytest.mark.parametrize(
    ("route", "objection"),
    [
        ("chat", reasoning_model),
        ("chat", lambda body: 422 if "stream_options" in body else None),
        ("responses", lambda body: 500 if body["max_output_tokens"] < 3 else None),
    ],
)
async def test_a_server_that_wants_its_requests_written_another_way(route, objection):
    sim = SimApp()

    async def app(exchange):
        if exchange.method == "POST":
            if status := objection(body := json.loads(await exchange.body())):
                return refuse(exchange, status)
            exchange.add_body(json.dumps(body).encode())
        return await sim(exchange)

    assert (await audit_app(app, "cache", routes=(route,), **UNSIZED)).verdict == "leak"


@pytest.mark.parametrize(("cache", "verdict"), [("shared", "leak"), ("per_key", "none_detected")])
async def test_a_model_that_spends_its_tokens_on_unseen_reasoning(cache, verdict):
    sim = SimApp(SimSettings(cache=cache, report_cache=False))

    async def app(exchange):
        for name in ("write", "end"):
            send = getattr(exchange.outlet, name)
            setattr(exchange.outlet, name, lambda data=b"", send=send: send(re.sub(rb'"content":"[^"]*"', EMPTY, data)))
        await sim(exchange)

    (finding,) = (await audit_app(app, "cache", resolution=0.5)).channels
    assert finding.verdict == verdict
    assert {item.medians for item in finding.observables if item.name == "first_token"} == {(None, None)}


def limited(app, requests, seconds, by_key, **headers):
    recent = {}

    async def limiter(exchange):
        times = recent.setdefault(by_key and exchange.headers.get("authorization"), deque(maxlen=requests))
        if len(times) == requests and now() - times[0] < seconds:
            return refuse(exchange, 429, **headers)
        times.append(now())
        return await app(exchange)

    return limiter


@pytest.mark.parametrize(
    ("requests", "seconds", "by_key", "headers"),
    [(10, 1, False, {}), (10, 1, True, {"retry-after": "0"}), (90, 60, True, {})],
)
async def test_under_a_rate_limit_it_slows_down_and_concludes(requests, seconds, by_key, headers):
    app = limited(SimApp(SEALED), requests, seconds, by_key, **headers)
    report = await audit_app(app, "cache,arrival", resolution=0.5)
    assert report.verdict == "none_detected"
    assert all(finding.served > 0.95 * finding.trials for finding in report.channels)


async def test_a_rate_limit_hides_no_leak():
    assert set(verdicts(await audit_app(limited(SimApp(), 10, 1, False), DEFAULT, max_trials=80)).values()) == {"leak"}


async def test_an_allowance_by_the_minute_hides_no_replica():
    assert (await audit_app(limited(Fleet(2, "in turn"), 30, 60, True), "arrival", **UNSIZED)).verdict == "leak"


async def test_a_rate_limit_hides_no_open_route():
    report = await audit_app(limited(SimApp(), 1, 0.1, False), "cache", max_trials=1)
    assert [(route.path, route.needs_key) for route in report.open_routes] == [("/metrics", False)]


async def test_a_channel_that_a_limit_rules_out_does_not_slow_the_others():
    report = await audit_app(limited(SimApp(SEALED), 1, 0.1, False), "cache,arrival", resolution=0.5)
    assert verdicts(report) == {"cache": "none_detected", "arrival": "inconclusive"}


def at_most(app, requests):
    in_flight = Counter()

    async def limiter(exchange):
        if in_flight[key := exchange.headers.get("authorization")] >= requests:
            refuse(exchange, 429)
            return
        in_flight[key] += 1
        await app(exchange)
        in_flight[key] -= 1

    return limiter


async def test_a_limit_on_concurrency_that_hides_the_replicas_is_never_a_pass():
    with pytest.raises(UserError, match=r"16 requests at once.*--max-replicas"):
        await audit_app(at_most(Fleet(4, "in turn", cache="off"), 2), "arrival", resolution=0.5)


async def test_one_request_at_a_time_is_enough_for_one_engine():
    assert (await audit_app(at_most(SimApp(SEALED), 1), "arrival", resolution=0.5)).verdict == "none_detected"


@pytest.mark.parametrize("status", [502, 504])
async def test_a_proxy_whose_engine_is_still_starting_is_waited_for(status):
    sim, up_at = SimApp(), now() + 20

    async def app(exchange):
        return refuse(exchange, status) if now() < up_at else await sim(exchange)

    assert (await audit_app(app, "cache", max_trials=1)).channels[0].served == 1


@pytest.mark.parametrize("first", [0, 30, 200])
@pytest.mark.parametrize("outage", ["503", "restart"])
async def test_a_brief_outage_is_waited_out_whenever_it_comes(outage, first):
    sim, counter, back_at = SimApp(SEALED), itertools.count(), [0.0]

    async def app(exchange):
        if next(counter) == first + 2 * (outage == "restart"):
            back_at[0] = now() + 20
        if now() >= back_at[0]:
            await sim(exchange)
        elif outage == "503":
            refuse(exchange, 503, **{"retry-after": "1"})

    (finding,) = (await audit_app(app, "cache", resolution=0.5)).channels
    assert finding.verdict == "none_detected"
    assert finding.served >= finding.trials - 1


async def test_a_server_that_sometimes_fails_does_not_end_the_preparation():
    sim, rng = SimApp(), random.Random(0)

    async def app(exchange):
        return refuse(exchange, 500) if await peek(exchange) and rng.random() < 0.02 else await sim(exchange)

    assert set(verdicts(await audit_app(app, DEFAULT, max_trials=80)).values()) == {"leak"}


class Warnings(Quiet):
    def __init__(self):
        self.said = []

    def warned(self, warning):
        self.said.append(warning)

    def advanced(self, name, test):
        raise UserError("the first trial is over")


async def said_before_the_first_trial(app, **options):
    progress = Warnings()
    with pytest.raises(UserError, match="first trial"):
        await record_audit(app, "batching,arrival", progress=progress, **options)
    return progress.said


async def test_a_run_that_its_caps_cannot_hold_says_so_before_it_starts():
    assert await said_before_the_first_trial(SimApp()) == []
    assert "--max-trials 960" in (await said_before_the_first_trial(SimApp(), max_trials=100))[0]
    tenants = [tenant("victim", sensitive=True), tenant("prober"), *(tenant(name, sensitive=True) for name in "ab")]
    async with world(policy(tenants=tenants)) as w:
        said = await said_before_the_first_trial(w.app)
    assert [warning.split()[0] for warning in said] == ["batching"]
    assert all("--max-seconds" in warning for warning in said)


def test_a_proxy_is_said_to_be_ignored(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://user:hunter2@proxy.invalid")
    (note,) = proxy_notes("http://engine.invalid")
    assert ("HTTP_PROXY is ignored" in note, "hunter2" in note) == (True, False)
    monkeypatch.setenv("NO_PROXY", "engine.invalid")
    assert proxy_notes("http://engine.invalid") == []
