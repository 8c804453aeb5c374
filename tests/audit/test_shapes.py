"""A leak is found in whatever shape it has, and each leaky switch has a sealed twin."""

import asyncio
import json
import random
import zlib

import msgspec
import numpy as np
import pytest

from partywall.audit.record.recordings import open_recording
from partywall.audit.verdict.judging import judge
from partywall.leakage import LevelsTest, SequentialTest
from partywall.leakage.thresholds import best_accuracy
from partywall.net.clock import now
from partywall.net.exchange import JSON
from partywall.report.html import render_html
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.words import WORDS
from tests.support.auditing import Quiet, audit_app, audit_sim, leaks, record_audit, verdicts
from tests.support.fleet import peek
from tests.support.generated import APART
from tests.support.virtual import run
from tests.support.world import plan_of, policy

BRIEF = {"screens": False, "max_trials": 40, "max_replicas": 1, "surface": False}
SAMPLED = BRIEF | {"screens": True, "total_seconds": 30}


def states(report):
    return {each.name: each.state for each in report.shapes}


@pytest.mark.parametrize(
    ("tier", "screen"),
    [
        ("system", "cache/system"),
        ("tools", "cache/tools"),
        ("earlier_turn", "cache/earlier-turn"),
        ("middle", "cache/middle"),
        ("paraphrase", "cache/paraphrase"),
        ("second_use", "cache/repeated"),
        ("late", "cache/aged"),
        ("long", "cache/long"),
        ("evicted", "eviction/lower-tier"),
    ],
)
@pytest.mark.parametrize("sealed", [False, True], ids=["leaky", "sealed"])
def test_a_tier_that_only_one_shape_reaches_is_found(tier, screen, sealed):
    sim = APART | {"tier": tier, "sealed": sealed, "context": 2048}
    report = audit_sim(screen, sim, **BRIEF, flood_tokens=2500)
    assert leaks(report) == (set() if sealed else {screen})


@pytest.mark.parametrize("counter", ["id", "hex_id", "header", "usage"])
@pytest.mark.parametrize("sealed", [False, True], ids=["leaky", "sealed"])
def test_a_shared_counter_is_found_wherever_it_stands(counter, sealed):
    report = audit_sim(
        "arrival", APART | {"counter": counter, "sealed": sealed}, **BRIEF | {"screens": False, "max_trials": 120}
    )
    assert leaks(report) == (set() if sealed else {"arrival"})


@pytest.mark.parametrize(
    ("screen", "leaky", "sealed"),
    [
        ("batching/decoding", {"contention": True, "prefill": 0}, {}),
        ("priority/full-server", {"contention": True, "max_batch": 6, "decode": 0, "prefill": 0}, {"max_batch": 6}),
    ],
    ids=["slower", "one place"],
)
def test_load_is_found_in_other_shapes(screen, leaky, sealed):
    assert leaks(audit_sim(screen, APART | leaky, **BRIEF, burst=2)) == {screen}
    assert not leaks(audit_sim(screen, APART | sealed, **BRIEF, burst=2))


def test_a_shared_random_stream_is_found_and_seeds_close_it():
    assert leaks(audit_sim("arrival", APART | {"samples": True}, **SAMPLED)) == {"arrival/sampled-text"}
    app, seeds = SimApp(SimSettings(**APART, samples=True)), random.Random(1)

    async def seeding(exchange):
        if exchange.method == "POST":
            body = json.dumps({"seed": seeds.getrandbits(40)} | json.loads(await exchange.body())).encode()

            async def seeded():
                return body

            exchange.body = seeded
        await app(exchange)

    report = judge(run(record_audit(seeding, "arrival", **SAMPLED)))
    assert not leaks(report) and states(report)["arrival/sampled-text"] == "not_tried"


def test_a_leak_is_sized_with_many_levels_and_a_policy_takes_the_larger_figure(tmp_path):
    report = audit_sim("cache,batching", sizing=True, max_replicas=1, surface=False)
    plain, sized, *_ = report.channels
    assert list(verdicts(report)) == ["cache", "cache/levels", "batching", "batching/levels"]
    assert plain.bits.estimate <= 1 and 3.2 < sized.bits.lower < sized.bits.estimate <= 4
    assert sized.exposure.bits_per_query == sized.bits.estimate and b"16 prepared cases" in render_html(report)
    (path := tmp_path / "report.json").write_bytes(
        msgspec.json.encode(msgspec.structs.replace(report, simulated=False))
    )
    tenant = plan_of(policy({"metering": {"bits_per_query": {"report": str(path)}}})).tenants["prober"]
    assert tenant.bits_per_query == pytest.approx(sized.bits.estimate + max(1, report.channels[3].bits.estimate))


def test_after_its_rehearsals_a_perfect_leak_is_found_in_14_trials():
    assert audit_sim("cache", max_trials=20, max_replicas=1, surface=False).channels[0].detected_at <= 14
    test = SequentialTest(["x"])
    test.add({"x": 1}, 1)
    with pytest.raises(ValueError, match="before the first trial"):
        test.rehearse({"x": 1}, 1)


@pytest.mark.parametrize(("noise", "bits"), [(0.01, 4.0), (0.5, 3.02), (1e6, 0.0)])
def test_the_levels_estimate_is_near_the_truth_and_its_bound_below_it(noise, bits):
    rng, test = random.Random(0), LevelsTest(["x", "absent"], 16)
    for _ in range(300):
        test.add({"x": 7 - 3 * rng.gauss(level := rng.randrange(16), noise)}, level)
    assert test.bits().lower <= bits and test.bits().estimate == pytest.approx(bits, abs=0.25)
    assert bool(test.detected_at) == bool(bits)


def test_the_bound_on_a_thresholds_accuracy_covers_the_truth():
    rng, bounds = np.random.default_rng(0), []
    for _ in range(200):
        secrets = rng.integers(2, size=40).astype(float)
        bounds.append(best_accuracy([np.where(rng.random(40) < 0.8, secrets, 1 - secrets)], secrets))
    assert sum(bound < 0.8 for bound in bounds) <= 10 and np.median(bounds) < 0.92


@pytest.mark.parametrize("way", ["differences", "next-trial", None])
def test_a_recording_is_also_judged_by_differences_and_by_the_next_row(tmp_path, way):
    rng, rows, last = random.Random(0), [], 0
    for _ in range(200):
        secret, noise = rng.getrandbits(1), rng.gauss(0, 1000)
        rows.append(f"{secret},{noise + secret * (way == 'differences')},{noise},{last * (way == 'next-trial')}")
        last = secret
    (path := tmp_path / "rows.csv").write_text("\n".join(["secret,client,server,queue", *rows]))
    assert leaks(judge(open_recording(path))) == ({f"recording/{way}"} if way else set())


def test_the_time_cap_covers_the_set_up():
    with pytest.raises(Exception, match="time cap was reached before its first trial"):
        audit_sim("batching", {"step": 0.5}, max_seconds=5, surface=False)


def showing(fields_and_headers, **sim):
    """A server whose replies show something of the number of requests so far."""
    app, numbers = SimApp(SimSettings(**APART | sim)), iter(range(1000, 10**6))
    app._count = lambda key: fields_and_headers(next(numbers))
    return app


@pytest.mark.parametrize(
    "shown",
    [
        lambda n: ({"id": f"chatcmpl-{random.Random(n).getrandbits(64):016x}{n:08x}"}, {}),
        lambda n: ({"id": "req_Zq9X" + np.base_repr(n, 36)}, {}),
        lambda n: ({"workers": [{"served": 0}, {"served": n}]}, {}),
        lambda n: ({"request_no": (1 << 62) + n}, {}),
        lambda n: ({"sequence_number": n}, {}),
        lambda n: ({}, {"x-request-id": f"{n:016x}"}),
    ],
    ids=["behind random digits", "base 36", "in a list", "a large number", "under a known name", "a padded header"],
)
def test_a_counter_is_found_however_it_is_written(shown):
    assert leaks(run(audit_app(showing(shown), "arrival/next-request", **BRIEF)))


@pytest.mark.parametrize("lags", [True, False], ids=["leaky", "only a clock"])
def test_a_leak_that_lags_is_found_and_the_time_of_day_in_a_reply_is_none(lags):
    app = showing(lambda n: ({}, {"x-request-start": f"t={1.7e12 + 1000 * now():.0f}"}), prefill=0.0002)
    slow_until = 0

    async def server(exchange):
        nonlocal slow_until
        if lags and "prober" in exchange.headers["authorization"] and now() < slow_until:
            slow_until = 0
            await asyncio.sleep(0.01)
        is_long = exchange.method == "POST" and len(await peek(exchange)) > 500
        await app(exchange)
        slow_until = now() + 0.5 if is_long else slow_until

    assert leaks(run(audit_app(server, "batching,batching/next-request", **BRIEF))) == (
        {"batching/next-request"} if lags else set()
    )


@pytest.mark.parametrize("status", [429, 500])
def test_a_server_that_fails_before_its_screens_does_not_pass(status):
    app, progress = SimApp(SimSettings(**APART)), Quiet()
    progress.stops = []
    progress.advanced = lambda name, test: progress.stops.append(name)

    async def server(exchange):
        return exchange.outlet.respond(status, JSON, b"{}") if progress.stops else await app(exchange)

    report = run(audit_app(server, "batching", screens=True, resolution=0.5, max_replicas=1, progress=progress))
    assert states(report) == {"other-shapes": "open"} and report.verdict == "inconclusive"


def test_a_shape_that_a_balancer_scatters_is_sent_to_every_replica():
    apps = [SimApp(SimSettings(**APART, tier="system", context=1024, seed=seed)) for seed in range(4)]

    async def balancer(exchange):
        turns = json.loads(await peek(exchange))["messages"] if exchange.method == "POST" else [{"content": ""}]
        await apps[zlib.crc32(turns[-1]["content"][:64].encode()) % 4](exchange)

    assert leaks(run(audit_app(balancer, "cache/system", **BRIEF | {"max_replicas": 4}))) == {"cache/system"}


@pytest.mark.parametrize("used", [300, 700])
def test_a_shared_random_stream_that_has_been_used_never_passes(used):
    app = SimApp(SimSettings(**APART, samples=True, context=2048))
    for _ in range(used):
        app._sampler.choice(WORDS)
    assert states(run(audit_app(app, "arrival", **SAMPLED)))["arrival/sampled-text"] == (
        "leak" if used < 500 else "open"
    )


def test_a_prompt_grows_until_it_is_a_load_for_a_quick_engine():
    quick = {"prefill": 0.000018, "step": 0.007}
    finding = audit_sim("batching", quick, prompt_tokens=None, max_trials=40, max_replicas=1).channels[0]
    assert finding.prompt_tokens == 1280 and finding.verdict == "leak"
