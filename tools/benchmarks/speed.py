"""Partywall beside vllm-router and LiteLLM, one core each: `python -m tools.benchmarks.speed [CASE...]`. Needs wrk."""

import asyncio
import contextlib
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import uvloop

from partywall.net.address import Address
from partywall.net.client import Client
from tools.benchmarks.harness import (
    ENGINE_CORE,
    OTHER_CORE,
    guarded,
    key_of,
    main,
    policy_file,
    process_seconds,
    program,
    tenant,
    total,
)
from tools.benchmarks.load import Shape, keep_busy
from tools.servers import PARTYWALL, free_port, gateway, running, valkey

PATH = "/v1/chat/completions"
ROUNDS = 3
WRK_SCRIPT = """
local body, tenants, requests, n = io.open("{body}"):read("*a"), {tenants}, {{}}, 0
function init()
  for i = 1, tenants do
    local headers = {{["content-type"] = "application/json", authorization = "Bearer t" .. (i - 1) .. "{suffix}"}}
    requests[i] = wrk.format("POST", "{path}", headers, body)
  end
end
function request() n = n % tenants + 1; return requests[n] end
"""


def instant():
    port = free_port()
    return running([sys.executable, "-m", "benchmarks.instant", port], port, "/health", ENGINE_CORE)


def partywall(engine, tenants=1, rules=None):
    return guarded(engine, "vllm", rules or {}, tenants=[tenant(f"t{i}") for i in range(tenants)])


def router(engine):
    port = free_port()
    command = [program("ROUTER", "vllm-router"), "--worker-urls", engine.url, "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port, "--log-level", "error"]
    return running(
        [*command, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()], port, "/health", OTHER_CORE
    )


@contextlib.contextmanager
def litellm(engine):
    port = free_port()
    model = {"model": "openai/instant", "api_base": f"{engine.url}/v1", "api_key": "none"}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"model_list": [{"model_name": "instant", "litellm_params": model}]}, config)
        config.flush()
        command = [program("LITELLM", "litellm"), "--config", config.name, "--host", "127.0.0.1", "--port", port]
        env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": key_of("t0"), "LITELLM_LOG": "ERROR"}
        with running(command, port, "/health/liveliness", OTHER_CORE, env, patience=180) as server:
            yield server


def request(size, **fields):
    return json.dumps({"model": "instant", "messages": [{"role": "user", "content": "word " * (size // 5)}], **fields})


def wrk(server, connections, size=4096, tenants=1, seconds=3):
    """Requests a second, the median latency, and the server's CPU seconds a request."""
    with tempfile.TemporaryDirectory() as folder:
        (body := Path(folder, "body")).write_text(request(size))
        (script := Path(folder, "script.lua")).write_text(
            WRK_SCRIPT.format(body=body, tenants=tenants, suffix=key_of(""), path=PATH)
        )
        command = f"wrk -t1 -c{connections} -d{seconds} --timeout 20 --latency -s {script} {server.url}"
        before = cpu_seconds(server)
        output = subprocess.run(command.split(), capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in output or "Socket errors" in output:
        raise RuntimeError(output)
    value, unit = re.search(r"50%\s+([\d.]+)(\w+)", output).groups()
    count = int(re.search(r"(\d+) requests in", output)[1])
    rate = float(re.search(r"Requests/sec:\s+([\d.]+)", output)[1])
    return rate, float(value) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit], (cpu_seconds(server) - before) / count


def cpu_seconds(server):
    return process_seconds(server.process.pid)


def resident_mb(server):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


async def stream(server, who, events, pause, hang_up_after=None):
    headers, body = (
        {"authorization": f"Bearer {key_of(who)}"},
        request(100, stream=True, max_tokens=events, temperature=pause),
    )
    response = await Client(Address.parse(server.url)).request("POST", PATH, headers, body.encode(), silence=120)
    if response.status != 200:
        raise RuntimeError(await response.body())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(hang_up_after):
            while await response.read():
                pass
    response.close()


def together(coroutines):
    async def gather():
        await asyncio.gather(*coroutines)

    uvloop.run(gather())


def cpu_per_event(server, streams=50, events=400):
    before = cpu_seconds(server)
    together(stream(server, "t0", events, 0.01) for _ in range(streams))
    return (cpu_seconds(server) - before) / (streams * events)


def peers():
    with instant() as engine, partywall(engine) as ours, router(engine) as rust, litellm(engine) as python:
        servers = {"Partywall": ours, "vllm-router": rust, "LiteLLM": python}
        figures = {name: [] for name in servers}
        for turn in range(ROUNDS):
            direct = wrk(engine, 1, seconds=1)[1]
            for name, server in servers.items():
                if name != "LiteLLM":
                    figures[name].append(
                        (wrk(server, 64)[0], wrk(server, 1, seconds=2)[1] - direct, cpu_per_event(server))
                    )
                elif turn == ROUNDS - 1:
                    added = wrk(server, 1, seconds=4)[1] - direct
                    figures[name].append((wrk(server, 64, seconds=8)[0], added, cpu_per_event(server, 5, 200)))
    for name, rounds in figures.items():
        rate, added, event = map(median, zip(*rounds, strict=True))
        print(f"| {name} | {rate:,.0f} requests/s | {added * 1e6:,.0f} us added | {event * 1e6:.0f} us an event |")


def scaling():
    with instant() as engine, partywall(engine, 10) as few, partywall(engine, 10_000) as many:
        wrk(many, 64, tenants=10_000, seconds=12)  # Each tenant's first request draws its credit.
        rounds = [(wrk(few, 64, tenants=10)[2], wrk(many, 64, tenants=10_000)[2]) for _ in range(ROUNDS)]
        small, large = map(median, zip(*rounds, strict=True))
        print(f"CPU a request: {small * 1e6:.0f} us with 10 tenants, {large * 1e6:.0f} us with 10,000")
        small, large = (wrk(few, 4, size)[2] for size in (100_000, 1_000_000))
        print(f"CPU a request: {small * 1e6:.0f} us at 100 kB, {large * 1e6:.0f} us at 1 MB")


def releases():
    """This checkout beside the one that BASELINE names, in turns."""
    with contextlib.ExitStack() as stack:
        engine, servers = stack.enter_context(instant()), {}
        for name, root in (("baseline", os.environ["BASELINE"]), ("this", Path(__file__).parents[2])):
            os.environ["PYTHONPATH"] = f"{root}/src"
            servers[name] = stack.enter_context(partywall(engine))
        rounds = [[wrk(server, 64, seconds=2)[0] for server in servers.values()] for _ in range(4 * ROUNDS)]
    for name, rates in zip(servers, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {median(rates):,.0f} requests/s |")
    print(f"ratio {median(ours / theirs for theirs, ours in rounds):.2f}")


def token_under_shares():
    """CPU a token in this checkout, and in the one that BASELINE names. Each has its own simulated engine."""
    os.environ["PARTYWALL_SECRET"], names = os.urandom(16).hex(), [f"t{number}" for number in range(64)]
    tenants, rules = (
        [tenant("clinic", sensitive=True), *map(tenant, names)],
        {"scheduling": {"sensitive_tenants": "shares", "ordering_leak_mitigation": "bursts"}, "metering": {}},
    )
    ticks = {"hold": "100ms", "allowance": "60ms", "step": {"base_ms": 2.6, "token_ms": 0.052, "sequence_ms": 0.31}}

    def microseconds(server):
        before, shape = process_seconds(server.process.pid), Shape(40, 128)
        replies = uvloop.run(keep_busy(server.url, "simulated", names[:32], 3, shape, ramp=0.5))
        assert not any(reply.error for reply in replies)
        return 1e6 * (process_seconds(server.process.pid) - before) / len(replies) / shape.reply

    with contextlib.ExitStack() as stack:
        servers = []
        for root in (os.environ["BASELINE"], Path(__file__).parents[2]):
            os.environ["PYTHONPATH"], port = f"{root}/src", free_port()
            command = [sys.executable, "-m", "partywall.sim", "--shares", "--port", port]
            engine = stack.enter_context(running(command, port, "/health", ENGINE_CORE))
            options = {"tenants": tenants, "control": f"127.0.0.1:{port}", "ticks": ticks, "canary_kb": 1}
            path = stack.enter_context(policy_file(engine, "vllm", rules, **options))
            servers.append(stack.enter_context(gateway(path, core=OTHER_CORE, patience=200)))
        rounds = [list(map(microseconds, servers)) for _ in range(5)]
    theirs, ours = map(median, zip(*rounds, strict=True))
    print(f"CPU a token: {theirs:.1f} us before, {ours:.1f} us here; ratio {median(b / a for a, b in rounds):.2f}")


def workers():
    """With two cores, two workers cannot each have one. So this shows how the CPU time divides among them."""
    for count in (1, 2, 4):
        with (
            instant() as engine,
            tempfile.TemporaryDirectory() as folder,
            valkey(folder, "--appendonly", "yes", "--appendfsync", "always") as store,
            policy_file(engine, "vllm", {}, tenants=[tenant("t0")], store=f"redis://127.0.0.1:{store.port}") as path,
            gateway(path, "--workers", count, core=OTHER_CORE) as server,
        ):
            time.sleep(2 * count)
            pid = server.process.pid
            pids = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
            before = [process_seconds(each) for each in pids]
            together(stream(server, "t0", 300, 0.03) for _ in range(200))
            used = [process_seconds(each) - was for each, was in zip(pids, before, strict=True)]
        print(f"| {count} | {1e6 * sum(used) / 60_000:.0f} us an event | the busiest has {max(used) / sum(used):.0%} |")


def frames():
    timing = {"pad_to_quantum": "all_requests", "bytes_per_token": 5}
    with instant() as engine, partywall(engine, 25, {"timing": timing}) as server:
        together(stream(server, f"t{i % 25}", 400, 0.04) for i in range(100))
        print_lateness(server.metrics())


def print_lateness(metrics):
    count = metrics["partywall_frame_lateness_seconds_count"]
    buckets = {name.split('"')[1]: value for name, value in metrics.items() if "lateness_seconds_bucket" in name}
    within = {bound: f"{value / count:.2%}" for bound, value in buckets.items()}
    print(f"{count:.0f} frames, {total(metrics, 'partywall_slips_total'):.0f} slips; share within each bound: {within}")


def soak(minutes=10):
    rng, end = random.Random(0), time.monotonic() + 60 * minutes

    async def client(server, number):
        await asyncio.sleep(number / 200)
        while time.monotonic() < end:
            await stream(server, f"t{number % 10}", 40, 0.5, rng.choice([None, rng.uniform(1, 15)]))

    async def watch(server):
        for minute in range(1, minutes + 1):
            await asyncio.sleep(59)
            streams = total(server.metrics(), "partywall_requests_in")
            print(f"minute {minute}: {resident_mb(server):.1f} MB, {streams:.0f} open", flush=True)

    with instant() as engine, partywall(engine, 10) as server:
        together([watch(server), *(client(server, number) for number in range(1000))])
        time.sleep(1)
        metrics = server.metrics()
        ended, left = (total(metrics, f"partywall_requests_{name}") for name in ("total", "in_flight"))
        print(f"{ended:.0f} streams, {left:.0f} left open")


def start_up():
    def seconds():
        start = time.perf_counter()
        subprocess.run([*PARTYWALL, "--help"], capture_output=True, check=True)
        return time.perf_counter() - start

    print(f"--help: {median(seconds() for _ in range(9)):.2f} s")


if __name__ == "__main__":
    os.sched_setaffinity(0, {ENGINE_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    main([peers, scaling, workers, releases, token_under_shares, frames, start_up, soak])
