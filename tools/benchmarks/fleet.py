"""Fleets of whole vLLMs over the stand-in device: `python -m tools.benchmarks.fleet [CASE...]`.

CALIBRATED names a policy whose first backend has the stand-in's `ticks`; without it, the engine is calibrated first.
"""

import asyncio
import contextlib
import json
import os
import secrets
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from partywall.cost.replay import replay_for_real
from partywall.cost.timeliness import LatencyGoals, sum_up
from partywall.cost.traces import read_trace
from partywall.cost.traffic import traffic_from
from partywall.cost.variants import Variants
from partywall.net.clock import now
from partywall.policy.loading import load_policy
from tools.benchmarks.cost import trace
from tools.benchmarks.harness import ENGINE_CORE, OTHER_CORE, main, policy_file, program, tenant
from tools.benchmarks.headline import POOL, QUIET, SENSITIVE, SHARES, ordinary, served, ticks_in
from tools.benchmarks.load import Shape, keep_busy
from tools.servers import PARTYWALL, free_port, running
from tools.standin.launch import MODEL, standin

TENANTS = [tenant(name, sensitive=True) for name in SENSITIVE] + [tenant(name) for name in POOL]


def engine(control=None, port=None):
    return standin(QUIET, control=control, core=ENGINE_CORE, engine_core=OTHER_CORE, port=port)


@contextlib.contextmanager
def calibrated(first, control, others=()):
    """A policy in which `first`, and each of `others` that has `control`, has the stand-in's ticks."""
    with policy_file(first, "vllm", SHARES, tenants=TENANTS, control=control, canary_kb=2) as path:
        if not (source := os.environ.get("CALIBRATED")):
            subprocess.run([*PARTYWALL, "calibrate", source := path, "--write"], check=True)
        ticks = ticks_in(Path(source))
    others = [
        each | {"engine": "vllm", "canary_kb": 2} | ({"ticks": ticks} if "control" in each else {}) for each in others
    ]
    options = {"tenants": TENANTS, "control": control, "canary_kb": 2, "ticks": ticks, "others": others}
    with policy_file(first, "vllm", SHARES, **options) as path:
        yield path


def rolling_restart():
    """Two replicas with shares, under 19 streams. Each in turn gets SIGTERM, and starts again on its port."""
    controls, stacks = [f"127.0.0.1:{free_port()}" for _ in range(2)], [contextlib.ExitStack() for _ in range(2)]
    with stacks[0], stacks[1]:
        engines = [stack.enter_context(engine(control)) for stack, control in zip(stacks, controls, strict=True)]
        second = {"name": "second", "url": engines[1].url, "control": controls[1]}
        with calibrated(engines[0], controls[0], [second]) as path, served(path) as front:
            stopping = []

            async def restart_both():
                for number, (stack, control, old) in enumerate(zip(stacks, controls, engines, strict=True), 1):
                    await asyncio.sleep(15)
                    stopping.append(now())
                    await asyncio.to_thread(stack.close)
                    await asyncio.to_thread(stack.enter_context, engine(control, old.port))
                    while front.output().count('"shares_in_force"') < 2 + number:
                        await asyncio.sleep(1)
                await asyncio.sleep(10)

            async def under_load():
                task = asyncio.create_task(restart_both())
                replies = await keep_busy(front.url, MODEL, [*SENSITIVE, *ordinary(16)], lambda: not task.done())
                await task
                return replies

            replies = uvloop.run(under_load())
    failed = [each for each in replies if each.error]
    after = [round(min((each.sent - time for time in stopping), key=abs), 2) for each in failed]
    print(f"{len(replies)} requests; failed: {Counter(each.error for each in failed)}")
    print(f"Those were sent so many seconds after a SIGTERM: {sorted(after)}")


def behind_a_router():
    """vllm-router stands before two stock replicas, and is one backend with a partition."""
    flags = QUIET, "--enable-prompt-tokens-details"
    with standin(*flags) as first, standin(*flags) as second:
        for rule in ("round_robin", "random", "cache_aware"):
            command = [program("ROUTER", "vllm-router"), "--worker-urls", first.url, second.url, "--policy", rule]
            command += ["--host", "127.0.0.1", "--port", port := free_port(), "--log-level", "error"]
            command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
            with (
                running(command, port, "/health") as router,
                policy_file(router, "vllm", {}, tenants=TENANTS[3:], canary_kb=8) as path,
                running([*PARTYWALL, "serve", path, "--port", port := free_port()], port, "/health") as front,
            ):
                while "backend_checked" not in front.output():
                    time.sleep(0.2)
                replies = uvloop.run(keep_busy(front.url, MODEL, ordinary(8), 2, Shape(), ramp=0))
                lines = [json.loads(line) for line in front.output().splitlines() if '"route_' in line]
            routes = {line["route"]: line.get("cause", "open")[:40] for line in lines}
            print(
                f"| {rule} | {routes} | {Counter(each.error or 'served' for each in replies)} |",
                flush=True,
            )


def capacity():
    """Is the stand-in timely at 0.9 of the capacity that `cost` simulates, and late at 1.1?

    The trace is a minute of Azure's conversations. Its replies are cut to a quarter, so that the device is the limit,
    and not the API server's core.
    """
    control, limits = f"127.0.0.1:{free_port()}", LatencyGoals(2, 0.00025, 0.05)
    requests = [each for each in read_trace(trace("*_conv.csv")).requests if 600 <= each.time < 660]
    with engine(control) as first, calibrated(first, control) as path, tempfile.TemporaryDirectory() as out:
        rows = "".join(f"{each.time},{each.prompt + 31},{each.output // 4 + 1}\n" for each in requests)
        (table := Path(out, "trace.csv")).write_text("time,prompt,output\n" + rows)
        command = [*PARTYWALL, "cost", path, "--trace", table, "--simulate", "calibrated", "--controls", "shares"]
        subprocess.run([*command, "--out", out], check=True, stdout=subprocess.DEVNULL)
        variants = Variants(path, load_policy(path))
        traffic = traffic_from([str(table)], variants.tenants, None, None)
        for priced in json.loads(Path(out, "cost.json").read_text())["controls"]:
            for part in (0.9, 1.1):
                sent = traffic.at(load := part * priced["capacity"])
                replay = uvloop.run(replay_for_real(variants, variants.backend, priced["control"], sent))
                run = sum_up(load, sent, replay, variants.sensitive, limits)
                print(f"| {priced['control']} | {priced['capacity']:.2f} | {part} | {run.timely:.0%} |", flush=True)


if __name__ == "__main__":
    os.sched_setaffinity(0, {OTHER_CORE})
    os.environ["PARTYWALL_SECRET"] = secrets.token_hex(16)
    main([rolling_restart, behind_a_router, capacity])
