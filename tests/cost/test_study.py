"""The simulator against the gateway itself, and the command from end to end."""

import asyncio
import io
import json
import random
import re
from collections import Counter
from statistics import median

import pytest
from rich.console import Console

from partywall.calibrate.forecast import forecast, speed_of
from partywall.controls.shares.core.step_cost import StepCost
from partywall.cost.engine_model import EngineModel, engine_model
from partywall.cost.layouts import Layouts
from partywall.cost.pricing import Bench
from partywall.cost.simulate_engine import simulate_partition, simulate_shares
from partywall.cost.simulate_pacing import simulate_pacing
from partywall.cost.simulate_windows import simulate_windows
from partywall.cost.sizing import Sizing, write_sizing
from partywall.cost.timeliness import REFUSED, LatencyGoals, Replay, Served, sum_up
from partywall.cost.trace_cost import Fleet, TraceSettings, study_traces
from partywall.cost.trace_report import publish
from partywall.cost.traces import AS_FOUND, Request
from partywall.cost.traffic import Traffic, traffic_from
from partywall.cost.variants import Variants
from partywall.errors import UserError
from partywall.net.clock import now, sleep_until
from partywall.policy.loading import load_policy
from partywall.sim.stepper import Stepper
from partywall.wire.words import random_text
from tests.support.processes import partywall
from tests.support.shares import FOLLOWING, SECRET, TICKS, engine, shares_policy
from tests.support.world import PACED, WINDOWS, chat, merged, plan_of, policy, world
from tools.servers import PARTYWALL, free_port, running

MODEL = EngineModel("the simulated engine's", StepCost(2.16, 0, 0.05, 0.3, 0, 0), 65_536, 8192, 64, 2048)
LIMITS = LatencyGoals(2, 0.00025, 0.05)
UNORDERED = {"scheduling": {"ordering_leak_mitigation": False}}
ONE_FRAME = {"timing": {"round_frames": 1, "bytes_per_token": 4}}


def trace(count, gap, names=("victim", "prober"), seed=0):
    rng = random.Random(seed)
    times = sorted(rng.uniform(0, count * gap) for _ in range(count))
    return [Request(time, rng.choice(names), rng.randint(20, 300), rng.randint(5, 60)) for time in times]


@pytest.mark.parametrize(
    ("simulate", "document", "gap"),
    [
        (simulate_partition, policy(UNORDERED), 0.06),
        (simulate_shares, shares_policy(["victim"], ["prober"], timing={"pad_to_quantum": "none"}, **UNORDERED), 0.06),
        (simulate_pacing, policy(merged(PACED, **UNORDERED, **ONE_FRAME), sensitive=True), 0.3),
        (
            simulate_windows,
            policy(merged(WINDOWS, **UNORDERED, timing={"pad_to_quantum": "none"}), sensitive=True),
            0.3,
        ),
    ],
    ids=["partition", "shares", "pacing", "windows"],
)
async def test_the_simulator_agrees_with_the_gateway_in_front_of_an_engine_of_the_same_speed(
    simulate, document, gap, monkeypatch
):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())
    requests, rng = trace(150, gap), random.Random(1)
    async with world(document, main=engine(cache_blocks=4096)) as w:
        start = now()

        async def send(request):
            await sleep_until(start + request.time)
            text = random_text(rng, request.prompt - 10)
            reply = await w.send(request.tenant, chat(text, max_tokens=request.output, stream=True))
            return reply.ended - reply.sent

        measured = await asyncio.gather(*map(send, requests))
    simulated = [served.last for served in simulate(MODEL, plan_of(document), requests).served]
    assert median(simulated) == pytest.approx(median(measured), rel=0.2)


def test_a_shared_prefix_is_a_hit_only_within_its_tenant():
    requests = [Request(n, name, 2100, 1, (1, 2, 3, 4)) for n, name in enumerate(["victim", "victim", "prober"])]
    cold, warm, other = (each.first for each in simulate_partition(MODEL, plan_of(policy()), requests).served)
    assert warm < cold / 10 and other == pytest.approx(cold)


def test_what_a_control_refuses_or_cuts_is_counted_and_an_engine_that_lags_is_slower():
    shares, too_long = plan_of(shares_policy()), [Request(0, "victim", 20_000, 5), Request(0, "victim", 16_000, 900)]
    assert simulate_shares(MODEL, shares, too_long).served == [REFUSED] * 2
    masked = [Request(0, "victim", 1000, 5), Request(0, "prober", 10, 65)]
    assert simulate_pacing(MODEL, plan_of(policy(PACED)), masked).served == [REFUSED] * 2
    assert simulate_windows(MODEL, plan_of(policy(WINDOWS, sensitive=True)), masked).served == [REFUSED] * 2
    slow = EngineModel("slow", MODEL.cost._replace(token=0.5), 65_536, 8192, 64, 2048)
    usual, lagging = (simulate_shares(model, shares, trace(100, 0.01)).served for model in (MODEL, slow))
    assert REFUSED not in lagging and median(each.last for each in lagging) > 2 * median(each.last for each in usual)


def test_a_refused_request_is_not_timely_and_the_worst_party_decides():
    requests = [Request(0, name, 1000, 11) for name in ("a", "b", "b", "c", "c", "c")]
    served = [Served(2.2, 2.7), REFUSED, Served(1, 1.1), Served(2.3, 2.4), Served(1, 1.6), Served(1, 1.1)]
    run = sum_up(1, requests, Replay(served), ["a"], LIMITS)
    assert {name: each.timely for name, each in run.parties.items()} == {"a": 1, "the pool": 0.4}
    assert (run.timely, run.tenants["b"].refused) == (0.4, 1)


def on_and_off(name, rng, seconds=600):
    """Idle for three quarters of the time, with peaks of 16 times its mean."""
    rates = [rng.choice([0] * 12 + [0.3, 0.6, 1.1, 14]) for _ in range(seconds // 5)]
    times = (5 * (slot + rng.random()) for slot, rate in enumerate(rates) for _ in range(round(5 * rate / 2)))
    return [Request(time, name, 4000, 100) for time in times]


def studied(tmp_path, requests, sensitive, replicas=1, seconds=None, batches="auto"):
    document = shares_policy(sensitive, ["pool"], ticks=None, scheduling={"batches": batches})
    policy_path, _, trace_path, *_ = files(tmp_path, document, sorted(requests))
    controls, said = None if replicas > 1 else ("shares",), []
    settings = TraceSettings((str(trace_path),), controls, "h100-8b", LIMITS, (1.0,), seconds, replicas)
    return study_traces(policy_path, settings, AS_FOUND, False, said.append), said


def test_a_bursty_tenant_is_proposed_more_than_a_steady_one_with_the_same_work_and_the_proposal_is_priced(tmp_path):
    bursty = on_and_off("bursty", random.Random(0), 200)
    steady = [Request(200 * n / len(bursty), "steady", 4000, 100) for n in range(len(bursty))]
    pool = [Request(n / 10, "pool", 1000, 100) for n in range(2000)]
    study, said = studied(tmp_path, steady + bursty + pool, ["steady", "bursty"], batches="together")
    assert study.sizing.shares["bursty"] > 1.3 * study.sizing.shares["steady"] and len(said) > 10
    proposed = next(run for run in study.proposal.runs if run.load == 1).parties
    assert min(proposed[name].timely for name in ("steady", "bursty")) >= 0.95
    assert study.proposal.capacity >= 1


def test_on_one_engine_cost_says_what_token_rate_each_share_gets(tmp_path):
    study, _ = studied(tmp_path, trace(100, 0.1, ["a", *["pool"] * 9]), ["a"])
    publish(Console(file=(page := io.StringIO()), width=300), study, tmp_path)
    assert "With its proposed share, a gets a token every" in page.getvalue()


def agent_trace(sessions, is_named):
    """Each session has ten turns, which start at 20,000 tokens. The agent's rate is the same for any number of them."""
    turns = ((*divmod(n % (10 * sessions), sessions), n // (10 * sessions)) for n in range(60))
    agent = [
        Request(3 * n, "agent", 20_000 + 500 * turn, 60, session=is_named * (1 + session + sessions * wave))
        for n, (turn, session, wave) in enumerate(turns)
    ]
    return agent + [Request(n / 4, "pool", 3000, 20) for n in range(720)]


def test_follow_ups_need_a_smaller_share_and_live_sessions_more_memory(tmp_path):
    def proposed(*kind):
        policy_path, _, path, *_ = files(tmp_path, shares_policy(["agent"], ["pool"], None), agent_trace(*kind))
        layouts = Layouts(engine_model("h100-8b", None, None), Variants(policy_path, load_policy(policy_path)))
        traffic = traffic_from([str(path)], ["agent", "pool"], None, None)
        return layouts.sizing(Bench(traffic, traffic, ["agent"], LIMITS, (1.0,), print), None).sizes["agent"]

    cold, few, many = proposed(2, False), proposed(2, True), proposed(6, True)
    assert max(few.share, many.share) < 0.6 * cold.share
    assert few.memory < 100 * 6 * 20_000 / 450_000 < many.memory < 50


@pytest.mark.parametrize("pool", [(), ("prober",)], ids=["private", "beside a pool"])
async def test_the_forecast_of_a_long_prompt_is_what_its_tenant_then_waits(pool, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())
    ticks = FOLLOWING | {"kv_tokens": 65_536, "context_tokens": 8192, "sequences": 64}
    document = shares_policy(["victim"], pool, ticks, timing={"pad_to_quantum": "none"})
    said, text = speed_of(plan_of(document).backends[0], "victim", 6000), random_text(random.Random(0), 5990)
    async with world(document, main=engine(cache_blocks=4096)) as w:
        for expected in re.search(r"after (\S+) s cold and (\S+) s cached", said).groups():
            reply = await w.send("victim", chat(text, max_tokens=1, stream=True))
            assert reply.ended - reply.sent == pytest.approx(float(expected), rel=0.25)
    assert ("while the pool is busy; stock" in said) == bool(pool)
    assert "s cold and" in forecast(plan_of(document).backends[0]).speed


def test_a_fleet_keeps_small_tenants_on_one_replica_and_names_the_layout_that_it_cannot_try(tmp_path):
    requests = trace(600, 0.05, ["a", "b", "c", *["pool"] * 60])
    requests = [each._replace(prompt=10 * each.prompt) for each in requests]
    study, _ = studied(tmp_path, requests, ["a", "b", "c"], replicas=4)
    kept = study.capacity_kept
    assert study.fleet == Fleet("private replica", 1) and kept["dedicated"] < 0.4 < 0.7 < kept["private replica"]
    publish(Console(file=(page := io.StringIO()), width=300), study, tmp_path)
    assert "Make 1 of the 4 replicas private" in page.getvalue() and "s cold and" in page.getvalue()
    study, _ = studied(tmp_path, requests[:100], ["a", "b", "c"], replicas=2)
    assert "dedicated" not in study.capacity_kept and "too few" in study.notes[-1]


def test_the_peak_has_each_partys_own_busiest_minutes():
    pool = [Request(n, "pool", 100 + 900 * (n < 600), 1) for n in range(3600)]
    burst = [Request(3000 + n / 10, "agent", 500, 1) for n in range(100)]
    peak = Traffic(sorted([*pool, *burst, Request(5, "agent", 500, 1)])).peak(["agent"]).requests
    assert Counter((each.tenant, each.prompt) for each in peak) == {
        ("pool", 1000): 600,
        ("pool", 100): 1,
        ("agent", 500): 100,
    }
    assert peak[-1].time == 600


@pytest.mark.parametrize("simulate", [simulate_partition, simulate_shares])
def test_steps_that_are_taken_together_give_the_times_of_single_ones(simulate, monkeypatch):
    model = engine_model("h100-8b", None, None)
    plan = plan_of(shares_policy(ticks=model.ticks_to_try()))
    requests = trace(200, 0.2, ["victim", *["prober"] * 20])
    requests = [each._replace(prompt=8 * each.prompt, output=5 * each.output) for each in requests]
    quickly = simulate(model, plan, requests).served
    monkeypatch.setattr(Stepper, "fast_forward", lambda *_: None)
    singly = simulate(model, plan, requests).served
    ratios = sorted(ours.last / theirs.last for ours, theirs in zip(quickly, singly, strict=True))
    assert (
        quickly != singly and ratios[10] > 0.97 and ratios[-10] < 1.03 and median(ratios) == pytest.approx(1, abs=0.005)
    )


def test_a_proposal_is_written_into_the_policy_unless_it_would_not_load(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(json.dumps(shares_policy()))
    write_sizing(path, Sizing(0.01, {"victim": 0.07}, [], {"victim": 0.3}))
    assert load_policy(path).backends[0].shares["victim"][::2] == (0.07, 0.3)
    before = path.read_text()
    with pytest.raises(UserError):
        write_sizing(path, Sizing(0.01, {"victim": 0.9}, [], {"victim": 0.9}))
    assert path.read_text() == before


def files(tmp_path, document, requests):
    (tmp_path / "policy.yaml").write_text(json.dumps(document))
    rows = "".join(",".join(map(str, [*request[:4], request.session or ""])) + "\n" for request in requests)
    (tmp_path / "trace.csv").write_text("time,tenant,prompt_tokens,output_tokens,session\n" + rows)
    return tmp_path / "policy.yaml", "--trace", tmp_path / "trace.csv", "--out", tmp_path


def test_the_command_prices_every_control_with_no_engine_and_says_that_it_simulated(tmp_path):
    requests = trace(300, 0.02, ["victim", *["prober", "mate"] * 4, "<script>"])
    done = partywall("cost", *files(tmp_path, shares_policy(ticks=None), requests), "--simulate", "h100-8b")
    assert done.returncode == 0, done.stderr
    report, page = json.loads((tmp_path / "cost.json").read_text()), (tmp_path / "cost.html").read_text()
    kept = report["capacity_kept"]
    assert kept["partition"] == 1 and kept["shares"] > max(kept["windows"], kept["pacing"]) and "dedicated" in kept
    assert report["simulated"] == "h100-8b" and "SIMULATED" in done.stdout and "SIMULATED" in page
    assert page.count("<polyline") == 5 and "<script>" not in page and "&lt;script&gt;" in page
    assert "scheduling: {share: " in done.stdout


@pytest.mark.parametrize(("gap", "is_written"), [(0.5, True), (0.0002, False)])
def test_shares_that_would_be_late_are_not_written(tmp_path, gap, is_written):
    arguments = files(tmp_path, shares_policy(ticks=None), trace(4000 if gap < 0.1 else 40, gap))
    before = arguments[0].read_text()
    done = partywall(
        "cost", *arguments, "--simulate", "h100-8b", "--controls", "shares", "--write", "--timely-first-ms", 500
    )
    assert (done.returncode == 0, arguments[0].read_text() != before) == (is_written, is_written)
    assert is_written or "nothing was written" in done.stderr


def test_the_command_replays_a_trace_through_real_gateways(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())
    port, requests = free_port(), trace(12, 0.1)
    with running([PARTYWALL[0], "-m", "partywall.sim", "--shares", "--port", port], port, "/health") as sim:
        main = {"url": sim.url, "control": f"127.0.0.1:{port}", "canary_kb": 1}
        document = shares_policy(ticks=TICKS | {"kv_tokens": 65_536}, main=main)
        done = partywall("cost", *files(tmp_path, document, requests), "--controls", "shares")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "cost.json").read_text())
    unprotected, shared = (each["runs"][0]["tenants"]["victim"] for each in report["controls"])
    assert report["simulated"] is None and unprotected["requests"] == sum(r.tenant == "victim" for r in requests)
    assert unprotected["refused"] == shared["refused"] == unprotected["bits"] == 0 < shared["bits"]
