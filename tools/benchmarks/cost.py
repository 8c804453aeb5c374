"""What the controls cost on production traces: `python -m tools.benchmarks.cost [CASE...]`."""

import heapq
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import types
from collections import Counter, defaultdict
from pathlib import Path

from partywall.cost.engine_model import engine_model
from partywall.cost.simulate_pacing import simulate_pacing
from partywall.cost.simulate_windows import simulate_windows
from partywall.cost.timeliness import LatencyGoals, sum_up
from partywall.cost.traces import read_trace
from partywall.cost.traffic import traffic_from
from partywall.gateway.request.balancing import in_order
from partywall.policy.loading import load_policy
from tools.benchmarks.harness import OTHER_CORE, OUT, main, policy_file, vllm
from tools.benchmarks.shares import FLAGS, POOL, QUICK, SENSITIVE, SHARES, UNPADDED, tenants
from tools.servers import PARTYWALL, free_port

NO_ENGINE = types.SimpleNamespace(url="http://127.0.0.1:1")
CAPS = {"max_prompt_kb": 64, "max_tokens": 1024, "lanes": 64}


def trace(name):
    if not (folder := os.environ.get("TRACES")):
        sys.exit("set TRACES to a folder that holds the traces; see docs/benchmarks.md")
    return next(Path(folder).rglob(name))


def cost(label, path, *flags):
    out, start = OUT / "cost" / label.replace(" ", "-"), time.monotonic()
    subprocess.run([*PARTYWALL, "cost", path, *map(str, flags), "--out", out], check=True, stdout=subprocess.DEVNULL)
    return json.loads((out / "cost.json").read_text()), time.monotonic() - start


def simulate(label, rules, *flags, sizes=None, **backend):
    members = tenants(dict.fromkeys(SENSITIVE, "5%") | (sizes or {}), POOL)
    flags = ("--trace", trace("*_conv.csv"), "--simulate", "h100-8b", *flags)
    with policy_file(NO_ENGINE, "vllm", rules, tenants=members, control="127.0.0.1:2", **backend) as path:
        report, seconds = cost(label, path, *flags)
    if proposal := report["proposal"]:
        report["controls"].append(proposal)
        report["capacity_kept"][proposal["control"]] = proposal["capacity"] / report["controls"][0]["capacity"]
    at_60 = 0.6 * report["controls"][0]["capacity"]
    print(f"{label}: {seconds:.0f} s; capacity {report['controls'][0]['capacity']:.2f}; proposed {report['sizing']}")
    for each in report["controls"]:
        parties = next(run for run in each["runs"] if abs(run["load"] - at_60) < 1e-9)["parties"]
        pool, agent = parties["the pool"], parties["agent"]
        cells = [each["control"], f"{report['capacity_kept'][each['control']]:.0%}", pool["reply"], agent["reply"]]
        cells += [f"{pool['timely']:.0%}", f"{agent['timely']:.0%}", sum(party["slips"] for party in parties.values())]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
        medians = {f"{run['load'] / at_60 * 0.6:.0%}": run["parties"]["the pool"]["reply"][:1] for run in each["runs"]}
        print(f"  The pool's median reply at each load: {medians}", flush=True)


def conversation():
    simulate("conversation", SHARES, "--controls", "shares,dedicated", "--load", 0.44, "--seconds", 3600)


def bursty():
    flags = ("--trace", f"agent={trace('*_code.csv')}", "--controls", "shares,dedicated", "--load", 0.25)
    simulate("bursty", SHARES, *flags, sizes={"agent": "30%"})


def every_control():
    simulate("every control", SHARES)


def layouts():
    """Four replicas, with 6.1 times the conversations, which is about half of their capacity."""
    flags = ("--trace", trace("*_conv.csv"), "--simulate", "h100-8b", "--replicas", 4, "--load", 6.1)
    members = tenants(dict.fromkeys(SENSITIVE, "5%"), POOL)
    with policy_file(NO_ENGINE, "vllm", SHARES, tenants=members, control="127.0.0.1:2") as path:
        report, seconds = cost("layouts", path, *flags)
    print(f"{seconds:.0f} s; {report['fleet']}; {report['sizing']}")
    for each in report["controls"]:
        parties = next(run for run in each["runs"] if run["load"] == 6.1)["parties"]
        replies = [parties[name]["reply"][:1] for name in ("the pool", "agent")]
        print(f"| {each['control']} | {each['capacity']:.1f} | {replies} | {parties['the pool']['timely']:.0%} |")


def balance():
    """Mooncake's trace over four replicas that keep every block. A request runs for 20 ms an output token."""
    requests = read_trace(trace("conversation_trace.jsonl")).requests
    weights = dict.fromkeys("abcd", 1.0)

    def replay(choose):
        caches, loads, work, running, hits = defaultdict(set), Counter(), Counter(), [], 0
        for each in requests:
            while running and running[0][0] <= each.time:
                loads[heapq.heappop(running)[1]] -= 1
            # The gateway sees 6 kB of a prompt, which is three of these blocks.
            name = choose(repr(each.prefix[:3]).encode(), loads)
            hits += len(list(itertools.takewhile(caches[name].__contains__, each.prefix)))
            caches[name].update(each.prefix)
            loads[name] += 1
            work[name] += each.output
            heapq.heappush(running, (each.time + 0.02 * each.output, name))
        return hits, max(work.values()) * len(weights) / work.total()

    perfect, (hits, most) = replay(lambda *_: "a")[0], replay(lambda key, loads: in_order(key, weights, loads)[0])
    print(f"{hits / perfect:.1%} of the hits of one cache for all; the busiest replica has {most:.2f} times the mean")


def best_masks():
    """A grid of deadlines and turns. The loads are 10, 30, 60, 80 and 90% of the capacity that `conversation` finds."""
    members = [
        {key: each[key] for key in each if key != "scheduling"} for each in tenants(dict.fromkeys(SENSITIVE), POOL)
    ]
    traffic = traffic_from([str(trace("*_conv.csv"))], [*SENSITIVE, *POOL], None, None)
    grid = [
        (simulate_windows, {"window": f"{own}ms", "shared_window": f"{shared}ms"}, {"per_token": f"{token}ms"})
        for own, shared in ((300, 500), (400, 700), (500, 1000))
        for token in (8, 12, 16, 24)
    ]
    paced = {"pad_to_quantum": "all_requests", "first_token": "1s", "per_prompt_kb": "50ms", "bytes_per_token": 4}
    grid += [
        (simulate_pacing, {"sensitive_tenants": "shared"}, paced | {"per_token": f"{ms}ms"}) for ms in (20, 33, 48)
    ]
    for simulator, scheduling, timing in grid:
        timing = {"pad_to_quantum": "none", "first_token": "30ms", "per_prompt_kb": "6ms"} | timing
        rules = {"scheduling": CAPS | scheduling, "timing": timing}
        with policy_file(NO_ENGINE, "vllm", rules, tenants=members, slots=2048) as path:
            plan = load_policy(path)
        model, cells = engine_model("h100-8b", plan.backends[0], None), []
        for load in (0.44, 1.3, 2.63, 3.5) if simulator is simulate_windows else (2.63, 3.5, 3.94):
            requests = traffic.at(load)
            run = sum_up(
                load, requests, simulator(model, plan, requests), list(SENSITIVE), LatencyGoals(2, 0.00025, 0.05)
            )
            pool = run.parties["the pool"]
            cells.append(f"{load}: {run.timely:.0%}, {pool.reply[:1]}, {pool.slips} slips, {run.overruns} overruns")
        print(scheduling, timing["per_token"], "; ".join(cells), flush=True)


def against_vllm():
    """The first 80 s of the conversation trace, with a quarter of its lengths, on vLLM 3L and on its fitted model."""
    os.sched_setaffinity(0, {OTHER_CORE})
    os.environ["PARTYWALL_SECRET"], control = os.urandom(16).hex(), f"127.0.0.1:{free_port()}"
    members, flags = tenants(dict.fromkeys(SENSITIVE, "10%"), POOL), ("--scheduler-cls", "partywall.vllm.Scheduler")
    with (
        vllm(*FLAGS, *flags, layers=3, env={"PARTYWALL_CONTROL": control}) as engine,
        policy_file(engine, "vllm", SHARES | UNPADDED, tenants=members, control=control, **QUICK) as path,
        tempfile.NamedTemporaryFile("w", suffix=".csv") as scaled,
    ):
        rows = [
            (each.time, each.prompt // 4 + 31, each.output // 4 + 1)
            for each in read_trace(trace("*_conv.csv")).requests
        ]
        scaled.write("time,prompt,output\n" + "".join(f"{t},{p},{o}\n" for t, p, o in rows if t <= 80))
        scaled.flush()
        calibrate = [*PARTYWALL, "calibrate", path, "--prose", "--write", "--max-seconds", "60"]
        subprocess.run(calibrate, check=True)
        flags = ("--trace", scaled.name, "--controls", "shares", "--load", 0.5, "--timely-token-ms", 500)
        reports = {
            "real": cost("real", path, *flags)[0],
            "model": cost("model", path, *flags, "--simulate", "calibrated")[0],
        }
    for label, report in reports.items():
        for each in report["controls"]:
            run = next(run for run in each["runs"] if run["load"] == 0.5)
            pool = run["parties"]["the pool"]
            print(label, each["control"], f"{run['tokens_per_second']:.1f} tokens/s", pool, flush=True)


if __name__ == "__main__":
    main([conversation, bursty, every_control, layouts, balance, best_masks, against_vllm])
