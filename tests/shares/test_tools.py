"""`calibrate`, `init` and `check` with shares."""

import asyncio
import contextlib
import json
import random
import re
import subprocess

import pytest

from partywall.calibrate.driver import driving
from partywall.calibrate.proposals import write_into
from partywall.calibrate.shares import ShareCalibration
from partywall.calibrate.starter import write_starter
from partywall.calibrate.step_fit import fit
from partywall.controls.shares.core.step_cost import StepCost, work_of
from partywall.controls.shares.seal import Seal
from partywall.errors import UserError
from partywall.net.clock import now
from partywall.policy.editing import editing
from partywall.policy.loading import load_policy
from partywall.report.check.assessment import assess
from partywall.wire.words import random_text
from tests.support.shares import FOLLOWING, SECRET, TICKS, engine, replace_measured_ticks, shares_policy
from tests.support.virtual import MemoryTransport
from tests.support.world import EPOCH, chat, plan_of, world
from tools.servers import PARTYWALL, free_port, gateway, running
from tools.standin.cost import step_ms

POLICY = """\
# Ours, with a café.
serving_isolation_policy:
  scheduling: {sensitive_tenants: shares}  # why
backends:
  - name: main  # the only one
    url: "http://127.0.0.1:8000"
    engine: vllm
    control: "127.0.0.1:8001"
tenants:
  # The first.
  - name: a
    keys: [{env: A}]
"""


def test_the_fit_finds_a_known_cost_with_its_floor():
    truth, rng, steps = StepCost(1.1, 5.6, 0.0175, 0.01, 4.15e-5, 8e-7), random.Random(0), []
    for _ in range(2000):
        decoding = [(1, rng.randint(0, 8000)) for _ in range(rng.randint(1, 100))]
        work = work_of([*decoding, (rng.choice([1, rng.randint(1, 2000)]), rng.randint(0, 20_000))])
        steps.append((work, truth.of(work) * rng.gauss(1, 0.02) + 500 * (rng.random() < 0.005)))
    fitted = fit(steps)
    assert fitted.floor == pytest.approx(truth.floor, rel=0.1)
    assert [fitted.of(work) for work, _ in steps] == pytest.approx([truth.of(work) for work, _ in steps], rel=0.03)


@pytest.mark.parametrize("terms", [{"chunk": 4.0}, {"chunk_floor": 15.0}], ids=str)
def test_the_fit_finds_what_a_chunk_of_a_prompt_adds(terms):
    truth, rng, steps = StepCost(1.1, 5.6, 0.0175, 0.01, 4.15e-5, 8e-7, **terms), random.Random(0), []
    for _ in range(2000):
        decoding = [(1, rng.randint(0, 4000)) for _ in range(int(2 ** rng.uniform(0, 7)))]
        work = work_of([*decoding, (int(2 ** rng.uniform(1, 13)) if rng.random() < 0.3 else 1, rng.randint(0, 8000))])
        steps.append((work, truth.of(work) * rng.gauss(1, 0.02)))
    fitted = fit(steps)
    assert [fitted.of(work) for work, _ in steps] == pytest.approx([truth.of(work) for work, _ in steps], rel=0.06)


@pytest.mark.parametrize("tick", [None, 0.02])
async def test_what_is_calibrated_serves_a_flood_of_every_share_without_slips(tick):
    app, plan = engine(), plan_of(shares_policy(ticks=None)).backends[0]
    async with driving(plan, MemoryTransport(app), random.Random(0), dense=False) as driver:
        calibration = ShareCalibration(driver, MemoryTransport(app), Seal(SECRET), EPOCH)
        proposal = await calibration.run(seconds=30, miss_rate=0.005, tick=tick)
    assert proposal.keys["step"]["token_ms"] == pytest.approx(0.05, rel=0.15) and proposal.keys["kv_tokens"] == 8192
    assert ("tick" in proposal.keys) == bool(tick) and not proposal.forecast.problem
    async with world(shares_policy(ticks=proposal.keys), main=app) as w:
        rng, names = random.Random(1), ["victim", "other", "prober", "mate"]

        async def client(name):
            for _ in range(6):
                reply = await w.send(name, chat(random_text(rng, rng.randint(1, 600)), max_tokens=30, stream=True))
                assert reply.status == 200

        await asyncio.gather(*map(client, names * 8))
        assert not any(w.state(name).events["slips"] for name in names)


@pytest.mark.parametrize("seed", range(6))
async def test_a_short_calibration_on_a_busy_host_does_not_guess_the_cost_of_a_long_prompt(seed):
    async def other_work(rng):
        while True:
            await asyncio.sleep(rng.expovariate(10))
            asyncio.get_running_loop().spend(rng.expovariate(20))

    app, plan = engine(cache_blocks=4096), plan_of(shares_policy(ticks=None)).backends[0]
    busy = asyncio.create_task(other_work(random.Random(seed)))
    async with driving(plan, MemoryTransport(app), random.Random(seed), dense=False) as driver:
        proposal = await ShareCalibration(driver, MemoryTransport(app), Seal(SECRET), EPOCH).run(0.3, 0.005, None)
    busy.cancel()
    cost = plan_of(shares_policy(ticks=proposal.keys)).backends[0].table.cost
    assert cost.of(work_of([(2000, 4000)])) < 2.5 * 2000 * 1000 * app.engine.settings.prefill


@pytest.mark.parametrize("slow_from", [0, 4])
async def test_the_api_server_is_allowed_for_at_its_slowest(slow_from):
    async def slow_spell():
        await asyncio.sleep(slow_from)
        app.shares._per_request = 0.004
        await asyncio.sleep(6)
        app.shares._per_request = 0.001

    app, plan = engine(), plan_of(shares_policy(ticks=None)).backends[0]
    async with driving(plan, MemoryTransport(app), random.Random(0), dense=False) as driver:
        calibration = ShareCalibration(driver, MemoryTransport(app), Seal(SECRET), EPOCH)
        proposal, _ = await asyncio.gather(calibration.run(seconds=20, miss_rate=0.005, tick=None), slow_spell())
    assert plan_of(shares_policy(ticks=proposal.keys)).backends[0].config.ticks.spacing == pytest.approx(0.008, rel=0.2)


async def test_the_forecast_is_what_each_tenant_then_waits():
    app, plan = engine(), plan_of(shares_policy(ticks=None)).backends[0]
    async with driving(plan, MemoryTransport(app), random.Random(0), dense=False) as driver:
        calibration = ShareCalibration(driver, MemoryTransport(app), Seal(SECRET), EPOCH)
        proposal = await calibration.run(seconds=10, miss_rate=0.005, tick=None)
    forecast = proposal.forecast
    async with world(shares_policy(ticks=proposal.keys), main=app) as w:
        for name, wait in (("prober", forecast.ordinary), ("victim", forecast.sensitive)):
            text = random_text(random.Random(name), forecast.prompt)
            reply = await w.send(name, chat(text, max_tokens=forecast.reply, stream=True))
            assert reply.ended - reply.sent == pytest.approx(wait.whole, abs=0.05)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\n")])
def test_writing_keeps_every_line_of_the_policy(tmp_path, encoding, newline):
    (path := tmp_path / "policy.yaml").write_text(POLICY, encoding, newline=newline)
    path.chmod(0o640)
    (link := tmp_path / "link.yaml").symlink_to(path)
    for tick in ("30ms", "20ms"):
        write_into(link, {"backends": [{"name": "main", "ticks": TICKS | {"tick": tick}}]})
    lines = path.read_bytes().decode(encoding).split(newline)
    assert [line for line in lines if line in POLICY.split("\n")] == POLICY.split("\n")
    assert path.read_bytes().startswith("# Ours".encode(encoding))
    assert load_policy(link).backends[0].table.tick == 20_000
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    "ticks",
    ["ticks:  # Later.", "ticks: null", "ticks: {tick: 1s, hold: 1s, allowance: 1s, step: {base_ms: 1, token_ms: 1}}"],
)
def test_writing_adds_to_what_is_there_and_follows_an_alias(tmp_path, ticks):
    text = POLICY.replace("    engine:", f"    {ticks}\n    engine:") + "    timing: *times\n"
    text = text.replace("backends:", "  timing: &times\n    per_token: 9ms  # A guess.\nbackends:")
    (path := tmp_path / "policy.yaml").write_text(text)
    rules = {"timing": {"per_token": "7ms", "first_token": "1.5s"}, "scheduling": {"window": "2s"}}
    write_into(path, {"serving_isolation_policy": rules, "backends": [{"name": "main", "ticks": TICKS}]})
    plan = load_policy(path)
    own = plan.tenants["a"].rules
    assert (own.timing.per_token, own.timing.first_token, own.scheduling.window) == (0.007, 1.5, 2)
    assert plan.backends[0].config.ticks == plan_of(shares_policy(ticks=TICKS)).backends[0].config.ticks
    assert "    per_token: 7ms  # A guess.\n" in path.read_text()
    assert re.findall("#.*", path.read_text()) == re.findall("#.*", text)


def test_a_change_that_would_break_the_policy_leaves_it_as_it_was(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(POLICY)
    with pytest.raises(UserError, match="engine"), editing(path) as (document, _):
        document["backends"][0]["engine"] = "none"
    assert path.read_text() == POLICY and list(tmp_path.iterdir()) == [path]


def test_check_says_what_a_share_closes_gives_and_reveals():
    victim, _, prober, _ = assess(plan_of(shares_policy(ticks=TICKS)))
    assert {name for name, (state, _) in victim.channels.items() if state == "open"} == {
        "availability",
        "gateway process",
    }
    assert prober.channels["eviction"][0] == prober.channels["ordering"][0] == "open"
    assert "a token every 20 ms" in victim.terms["speed"] and victim.terms["largest request"].startswith(
        "about 2,048 tokens"
    )
    assert "20,000" in victim.terms["the pool as one observer"] and "lending" not in victim.terms
    assert "pool's load" in assess(plan_of(shares_policy()))[0].terms["lending"]
    unmetered = assess(plan_of(shares_policy(metering={"leakage_budget_bits": "none"})))[0]
    assert unmetered.channels["ordering"][0] == "open"
    assert "lending" not in assess(plan_of(shares_policy(scheduling={"lending": False})))[0].terms


def test_init_calibrate_and_serve_as_processes(tmp_path):
    port, path = free_port(), tmp_path / "policy.yaml"

    def partywall(*arguments):
        return subprocess.run([*PARTYWALL, *map(str, arguments)], capture_output=True, text=True, check=True).stdout

    with running([PARTYWALL[0], "-m", "partywall.sim", "--shares", "--port", port], port, "/health") as sim:
        said = partywall("init", sim.url, "--out", path, "--shares", "--sensitive", "legal")
        assert "a share of 10% is slow" in said
        assert f"PARTYWALL_CONTROL=127.0.0.1:{port + 1} vllm serve MODEL --port {port} --scheduler-cls" in said
        path.write_text(path.read_text().replace(f':{port + 1}"', f':{port}"\n    canary_kb: 1'))
        assert "will not start" in " ".join(partywall("check", path).split())
        partywall("calibrate", path, "--write", "--max-seconds", 3, "--force")
        assert "a token every" in " ".join(partywall("check", path).split())
        replace_measured_ticks(path)
        with gateway(path, patience=200) as server:
            assert '"shares_in_force"' in server.output()


def test_init_makes_the_last_of_several_engines_a_private_replica(tmp_path):
    ports, path = [free_port(), free_port()], tmp_path / "policy.yaml"
    with contextlib.ExitStack() as stack:
        commands = ([PARTYWALL[0], "-m", "partywall.sim", "--port", port] for port in ports)
        urls = [stack.enter_context(running(each, each[-1], "/health")).url for each in commands]
        starter = asyncio.run(write_starter(urls[::-1], path, ["blog"], ["legal", "clinic"], False, True))
        with pytest.raises(UserError, match="given twice"):
            asyncio.run(write_starter(urls[:1] * 2, tmp_path / "other.yaml", ["blog"], ["legal"], False, True))
    stock, private = load_policy(path).backends
    assert (stock.member_names, stock.has_shares) == ({"blog"}, False)
    assert (private.member_names, private.is_private) == ({"legal", "clinic"}, True)
    assert private.config.control == f"127.0.0.1:{max(ports) + 1}" and "private replica" in starter.advice[0]


@pytest.mark.parametrize("bend", ["experts", "graphs"])
def test_the_fit_follows_a_cost_that_bends(bend):
    rng, steps = random.Random(0), []
    for _ in range(3000):
        decoding = [(1, rng.randint(0, 4000)) for _ in range(int(2 ** rng.uniform(0, 7)))]
        work = work_of([*decoding, (int(2 ** rng.uniform(0, 13)) if rng.random() < 0.3 else 1, rng.randint(0, 8000))])
        steps.append((work, step_ms(work.tokens, work.context, work.attention, **{bend: True})))

    def worst(may_bend):
        fitted = fit([(work, ms * rng.gauss(1, 0.02)) for work, ms in steps], may_bend)
        return sorted(abs(fitted.of(work) / ms - 1) for work, ms in steps)[-30]

    assert worst(may_bend=True) < 0.1 < worst(may_bend=False)


async def test_a_calibration_on_a_host_that_keeps_pausing_is_not_taken_for_the_engines_own():
    async def pausing():
        while True:
            await asyncio.sleep(2)
            app.shares.paused_until = now() + 1.2

    app, plan = engine(), plan_of(shares_policy(ticks=None)).backends[0]
    pauses = asyncio.create_task(pausing())
    async with driving(plan, MemoryTransport(app), random.Random(0), dense=False) as driver:
        proposal = await ShareCalibration(driver, MemoryTransport(app), Seal(SECRET), EPOCH).run(30, 0.005, None)
    pauses.cancel()
    assert proposal.keys["step"]["token_ms"] == pytest.approx(0.05, rel=0.15)
    assert "busy or paused" in proposal.forecast.problem


@pytest.mark.parametrize("text", [POLICY, json.dumps(shares_policy(ticks=None), indent=2)], ids=["YAML", "JSON"])
def test_a_new_calibration_takes_a_fixed_tick_away(tmp_path, text):
    (path := tmp_path / "policy.yaml").write_text(text)
    more = FOLLOWING | {"step": FOLLOWING["step"] | {"curve": [[0, 0.1], [8, 1.0], [32, 2.5]]}}
    bent = FOLLOWING | {"step": FOLLOWING["step"] | {"curve": [[0, 0.0], [16, 2.5]]}}
    for ticks in (TICKS, more, bent, FOLLOWING):
        write_into(path, {"backends": [{"name": "main", "ticks": ticks}]})
        table = load_policy(path).backends[0].table
        assert (bool(table.tick), bool(table.cost.curve)) == (ticks is TICKS, ticks in (more, bent))


def test_check_says_what_memory_holds_and_that_an_alert_is_no_bound():
    document = shares_policy(scheduling={"share": "5%", "memory": "40%"}, metering={"when_spent": "alert"})
    victim, _, prober, _ = assess(plan_of(document))
    assert "3,276" in victim.terms["largest request"] and "1,638" in prober.terms["largest request"]
    assert victim.channels["ordering"][0] == "open" and "NO BOUND HOLDS" in prober.terms["queries allowed"]
