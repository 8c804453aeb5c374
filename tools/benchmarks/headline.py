"""What shares cost, and whether they leak: `python -m tools.benchmarks.headline [CASE...]`.

Three sensitive tenants have 5% each, beside 27 ordinary ones, with what `partywall calibrate --write` gives. The engine
is vLLM over the stand-in device, or with --cpu its CPU build. For your own, start it with Partywall's scheduler, give
it no other traffic, and pass --engine URL --control HOST:PORT. The table that is printed names no host and no key.
"""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import signal
import subprocess
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import uvloop
from ruamel.yaml import YAML

from partywall.controls.shares.core.step_cost import work_of
from partywall.cost.replay import run_freely
from partywall.net.clock import now
from partywall.policy.loading import load_policy
from partywall.policy.plan import step_cost
from tools.benchmarks import harness
from tools.benchmarks.harness import (
    ENGINE_CORE,
    OTHER_CORE,
    audit,
    key_of,
    policy_file,
    process_seconds,
    read_metrics,
    stolen_ms,
    tenant,
    total,
)
from tools.benchmarks.load import Shape, keep_busy, medians
from tools.servers import PARTYWALL, free_port, gateway
from tools.standin import cost as true_cost
from tools.standin.launch import standin

SENSITIVE = ("agent", "rag", "chat")
POOL = tuple(f"team-{number}" for number in range(27))
SHARES = {"scheduling": {"sensitive_tenants": "shares", "share": "5%", "ordering_leak_mitigation": "bursts"}}
AUDITS = [f"arrival:{POOL[0]}", f"batching:{SENSITIVE[1]}", f"arrival:{SENSITIVE[1]}", f"batching:{POOL[0]}"]
QUIET = "--disable-uvicorn-access-log"
# Steps to compare with the stand-in's own cost: (new tokens, tokens before them) for each sequence.
STEPS = {
    "1 decoding": [(1, 1000)],
    "64 decoding": [(1, 1000)] * 64,
    "128 decoding, long": [(1, 3000)] * 128,
    "a prompt of 1,000": [(1000, 0)],
    "a chunk of 8,192": [(8192, 8192)],
}


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ordinary(count):
    return [POOL[number % len(POOL)] for number in range(count)]


class Bench:
    def __init__(self, options):
        self.options, self.control = options, options.control or f"127.0.0.1:{free_port()}"
        self.is_standin = not (options.engine or options.cpu)
        self.label = "your vLLM" if options.engine else "CPU vLLM, 3 layers" if options.cpu else "stand-in device"
        self.streams = (1, 8) if options.cpu else tuple(options.streams)
        self.shape = Shape(256, 64) if options.cpu else Shape()
        self.stock = {}
        self.flags = ["--authorized"] if options.engine else []

    def engine(self, has_shares, port=None):
        options = self.options
        if options.engine:
            # With no table, its scheduler is the stock one.
            return contextlib.nullcontext(SimpleNamespace(url=options.engine))
        flags = [QUIET, *options.vllm_flag]
        if options.cpu:
            flags += ["--scheduler-cls", "partywall.vllm.Scheduler"] * has_shares
            return harness.vllm(*flags, layers=3, env={"PARTYWALL_CONTROL": self.control if has_shares else ""})
        control = self.control if has_shares else None
        return standin(
            *flags, control=control, device=options.device, core=ENGINE_CORE, engine_core=OTHER_CORE, port=port
        )

    def load(self, url, tenants, seconds, shape=None, ramp=2.0):
        began = now()
        replies = uvloop.run(keep_busy(url, self.model, tenants, seconds, shape or self.shape, ramp))
        return replies, began + 2 * ramp, began + seconds

    def median(self, url, tenants):
        return medians(*self.load(url, tenants, self.options.seconds + 4))

    def tokens_a_second(self, url):
        """By the engine's own count. The replies are plain, so that the engine is the limit, and not this machine."""
        many = 3 if self.options.cpu else 32
        tenants, warm_up = [*SENSITIVE * many, *ordinary(10 * many)], 12

        def made():
            with urllib.request.urlopen(f"{self.running.url}/metrics") as page:
                lines = [
                    line
                    for line in page.read().decode().splitlines()
                    if line.startswith("vllm:generation_tokens_total")
                ]
            return sum(float(line.split()[-1]) for line in lines), now()

        async def measure():
            seconds = 2 * self.options.seconds
            clients = asyncio.create_task(
                keep_busy(url, self.model, tenants, warm_up + seconds, self.shape._replace(streamed=False), 6)
            )
            await asyncio.sleep(warm_up)
            before = await asyncio.to_thread(made)
            await asyncio.sleep(seconds)
            after = await asyncio.to_thread(made)
            assert not any(reply.error for reply in await clients)
            return (after[0] - before[0]) / (after[1] - before[1])

        return uvloop.run(measure())

    def use(self, engine):
        self.running = engine
        with urllib.request.urlopen(f"{engine.url}/v1/models") as page:
            self.model = json.load(page)["data"][0]["id"]

    def measure_stock(self, cases):
        with self.engine(has_shares=False) as engine:
            self.use(engine)
            if self.options.engine:
                self.clear_table()
            if "screens" in cases:
                self.screen("bare", engine.url)
            if "waits" in cases:
                self.stock = {count: self.median(engine.url, ordinary(count)) for count in self.streams}
            if "throughput" in cases:
                self.stock["tokens"] = self.tokens_a_second(engine.url)
            if "audits" in cases:
                names = [tenant(name) for name in (*SENSITIVE, *POOL)]
                with harness.guarded(engine, "vllm", {}, tenants=names, canary_kb=2) as server:
                    for pair in self.options.audit or AUDITS[:2]:
                        self.audit("partition alone", server, pair, "--max-seconds", 120)

    def clear_table(self):
        with self.policy(self.running) as path:
            uvloop.run(run_freely(load_policy(path).backends[0]))

    def policy(self, engine, is_long=False, **backend):
        tenants = [tenant(name, sensitive=True) for name in SENSITIVE] + [tenant(name) for name in POOL]
        # An audit of hours would use up a day's quota, and its stalls would lengthen the hold.
        rules = SHARES if is_long and (self.options.resolution or 1) < 0.05 else SHARES | {"metering": {}}
        return policy_file(engine, "vllm", rules, tenants=tenants, control=self.control, canary_kb=2, **backend)

    def calibrate(self, path):
        began = now()
        said = subprocess.run(
            [*PARTYWALL, "calibrate", str(path), "--write", *self.flags], stdout=subprocess.PIPE, text=True
        )
        print(said.stdout, f"calibrate took {now() - began:.0f} s", sep="", flush=True)
        said.check_returncode()
        if self.is_standin:
            fitted, bends = step_cost(load_policy(path).backends[0].config.ticks.step), self.options.device or {}
            for name, chunks in STEPS.items():
                work = work_of(chunks)
                truth = true_cost.step_ms(
                    work.tokens,
                    work.context,
                    work.attention,
                    work.chunks,
                    **{key: bends[key] for key in ("experts", "graphs", "mixed_ms") if key in bends},
                )
                row(
                    self.label,
                    f"cost of {name}",
                    f"{truth:.1f} ms",
                    f"{fitted.of(work):.1f} ms",
                    f"{fitted.of(work) / truth:.2f}",
                )

    def events(self, server, before=None):
        metrics = read_metrics(server.admin_port)
        counts = {
            kind: total(metrics, f'partywall_stalls_total{{backend="main",kind="{kind}"')
            for kind in ("stall", "pause", "outage")
        }
        counts |= {"slip": total(metrics, "partywall_slips_total"), "reply": total(metrics, "partywall_requests_total")}
        counts["stolen ms"] = stolen_ms()
        return {name: int(count - (before or {}).get(name, 0)) for name, count in counts.items()}

    def waits(self, server):
        whole, stock = self.median(server.url, SENSITIVE[:1])[1], self.stock[self.streams[0]][1]
        row(
            self.label,
            "a sensitive tenant's lone reply, padded",
            f"{stock:.2f} s",
            f"{whole:.2f} s",
            f"{whole / stock:.2f}",
        )
        for count in self.streams:
            before, pids = self.events(server), [server.process.pid, getattr(self.running, "api_pid", os.getpid())]
            cpu = [process_seconds(pid) for pid in pids]
            (first, whole), (stock_first, stock_whole) = self.median(server.url, ordinary(count)), self.stock[count]
            events = self.events(server, before)
            row(
                self.label,
                f"{count} streams, whole reply",
                f"{stock_whole:.2f} s",
                f"{whole:.2f} s",
                f"{whole / stock_whole:.2f}",
                events,
            )
            row(
                self.label,
                f"{count} streams, first token",
                f"{1000 * stock_first:.0f} ms",
                f"{1000 * first:.0f} ms",
                f"{1000 * (first - stock_first):+.0f} ms",
            )
            gap, stock_gap = (
                1000 * (end - start) / (self.shape.reply - 1) for start, end in ((first, whole), self.stock[count])
            )
            row(
                self.label,
                f"{count} streams, between tokens",
                f"{stock_gap:.1f} ms",
                f"{gap:.1f} ms",
                f"{gap / stock_gap:.2f}",
            )
            if self.is_standin and count >= 64:
                ours, theirs = (
                    1e6 * (process_seconds(pid) - was) / events["reply"] / self.shape.reply
                    for pid, was in zip(pids, cpu, strict=True)
                )
                row(
                    self.label,
                    f"{count} streams, CPU a token: API server, gateway",
                    f"{theirs:.0f} µs",
                    f"{ours:.0f} µs",
                    f"{ours / theirs:.2f}",
                )

    def throughput(self, server):
        before, rate, stock = self.events(server), self.tokens_a_second(server.url), self.stock["tokens"]
        row(
            self.label,
            "saturated, tokens a second",
            f"{stock:.0f}",
            f"{rate:.0f}",
            f"{rate / stock:.0%}",
            self.events(server, before),
        )

    def audit(self, control, server, pair, *flags):
        channel, prober = pair.split(":")
        keys = {"PARTYWALL_VICTIM_KEY": key_of(SENSITIVE[0]), "PARTYWALL_PROBER_KEY": key_of(prober)}
        sizes = ("--prompt-tokens", 200 if self.options.cpu else 1000, "--output-tokens", 3)
        flags = ("--no-surface", "--max-replicas", 1, *sizes, *flags)
        audit(f"{self.label}, {control}, {prober} on {SENSITIVE[0]}", server.url, channel, *flags, env=keys)

    def screen(self, control, url):
        """The default audit. On CPU that takes long, so only the two screens that a real model can fail."""
        keys = {"PARTYWALL_VICTIM_KEY": key_of(SENSITIVE[0]), "PARTYWALL_PROBER_KEY": key_of(POOL[0])}
        label, began = f"{self.label}, {control}", now()
        if self.options.cpu:
            for channel in ("arrival/sampled-text", "batching/decoding")[: 1 if control == "shares" else 2]:
                audit(label, url, channel, "--max-trials", 65, "--max-replicas", 1, "--no-surface", env=keys)
        else:
            audit(label, url, "cache,batching,arrival", env=keys, is_default=True)
        row(label, "screens", f"{now() - began:.0f} s")

    def screens(self, server):
        self.screen("shares", server.url)

    def audit_shares(self, server, pair):
        if pair == "screens":
            return self.screens(server)
        resolution, before = self.options.resolution or (0.1 if self.options.cpu else 0.05), self.events(server)
        flags = ("--resolution", resolution, "--max-seconds", self.options.audit_seconds)
        self.audit("shares", server, pair, "--expect-no-reuse", *flags)
        return print(f"  {pair}: {self.events(server, before)}", flush=True)

    def audits(self, ticks, pairs):
        """Two audits on one engine would hide each other's leaks. A stand-in mostly sleeps, so each has its own."""
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(pairs)) as threads:

            def start(pair):
                lane = Bench(self.options)
                engine = stack.enter_context(lane.engine(has_shares=True))
                return stack.enter_context(
                    served(stack.enter_context(lane.policy(engine, is_long=pair != "screens", ticks=ticks)))
                )

            list(threads.map(self.audit_shares, list(threads.map(start, pairs)), pairs))

    def trouble(self, server, engines):
        """On the stand-in, under 64 streams. A client that gets an error tries again after a second."""

        def signalled(pid):
            async def pause():
                os.kill(pid, signal.SIGSTOP)
                await asyncio.sleep(3)
                os.kill(pid, signal.SIGCONT)

            return pause

        async def ten_pauses():
            for _ in range(10):
                await signalled(self.running.core_pid)()
                await asyncio.sleep(4)

        async def slower():
            self.running.device(slowdown=1.3)
            await asyncio.sleep(self.options.slow_seconds)
            self.running.device(slowdown=1.0)

        async def restart():
            for pid in (self.running.core_pid, self.running.api_pid):
                os.kill(pid, signal.SIGKILL)
            self.running = await asyncio.to_thread(engines.enter_context, self.engine(True, self.running.port))
            await asyncio.sleep(25)

        def bits():
            metrics = read_metrics(server.admin_port)
            left = {
                name: value for name, value in metrics.items() if name.startswith("partywall_budget_remaining_bits")
            }
            return left, total(metrics, "partywall_stall_budget_remaining_bits")

        async def under_load(event):
            async def after_a_while():
                await asyncio.sleep(4)
                await event()
                await asyncio.sleep(6)

            task = asyncio.create_task(after_a_while())
            replies = await keep_busy(server.url, self.model, [*SENSITIVE, *ordinary(61)], lambda: not task.done())
            await task
            return replies

        cases = {"the API server paused": signalled(self.running.api_pid), "ten pauses of 3 s": ten_pauses}
        for name, event in (
            cases | {f"30% slower for {self.options.slow_seconds} s": slower, "killed and restarted": restart}
        ).items():
            before, (own, common) = self.events(server), bits()
            replies = uvloop.run(under_load(event))
            own_now, common_now = bits()
            most = common - common_now + max(own[name] - own_now[name] for name in own)
            errors = Counter(reply.error for reply in replies if reply.error)
            row(
                self.label,
                name,
                f"{most:.0f} bits at most",
                dict(errors),
                f"last reply: {replies[-1].error or 'served'}",
                self.events(server, before),
            )


@contextlib.contextmanager
def served(path):
    with gateway(path, "--admin-port", admin := free_port(), patience=1200) as server:
        server.admin_port = admin
        try:
            yield server
        finally:
            print(*(line for line in server.output().splitlines() if '"warning"' in line), sep="\n", flush=True)


def ticks_in(path):
    return YAML(typ="safe").load(path)["backends"][0]["ticks"]


def run_cases(bench, cases, ticks):
    with contextlib.ExitStack() as stack:
        bench.use(stack.enter_context(bench.engine(has_shares=True)))
        path = stack.enter_context(bench.policy(bench.running, **{"ticks": ticks} if ticks else {}))
        if not ticks:
            bench.calibrate(path)
        server = cases and stack.enter_context(served(path))
        for case in cases:
            if case == "audits":
                for pair in bench.options.audit or AUDITS:
                    bench.audit_shares(server, pair)
            else:
                bench.trouble(server, stack) if case == "trouble" else getattr(bench, case)(server)
        return ticks_in(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="Of calibrate, screens, waits, throughput, audits and trouble.")
    parser.add_argument("--engine", metavar="URL")
    parser.add_argument("--control", metavar="HOST:PORT")
    parser.add_argument("--calibrated", type=Path, metavar="POLICY", help="Take its `ticks`, and do not calibrate.")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--device", type=json.loads, help="The stand-in's options, as JSON.")
    parser.add_argument("--vllm-flag", action="append", default=[])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 64, 128])
    parser.add_argument("--seconds", type=int, default=15, help="For each figure.")
    parser.add_argument("--slow-seconds", type=int, default=300)
    parser.add_argument("--audit", action="append", metavar="CHANNEL:PROBER")
    parser.add_argument("--audit-seconds", type=int, default=1800)
    parser.add_argument("--no-twins", action="store_true", help="Audit only with shares.")
    parser.add_argument("--resolution", type=float)
    options = parser.parse_args()
    cases = options.cases or ["waits", "throughput", "audits"]
    if bool(options.engine) != bool(options.control) or (options.engine and "PARTYWALL_SECRET" not in os.environ):
        parser.error("--engine needs --control, and the engine's PARTYWALL_SECRET in the environment")
    if set(cases) - {"calibrate", "screens", "waits", "throughput", "audits", "trouble"} or (
        "trouble" in cases and (options.engine or options.cpu)
    ):
        parser.error("the cases are calibrate, screens, waits, throughput and audits, and on the stand-in also trouble")
    os.environ.setdefault("PARTYWALL_SECRET", secrets.token_hex(16))
    if not options.engine:
        os.sched_setaffinity(0, {OTHER_CORE})

    bench = Bench(options)
    row("Engine", "Measure", "Stock", "Shares", "Ratio")
    if {"screens", "waits", "throughput", "audits"} & set(cases) and not options.no_twins:
        bench.measure_stock(cases)
    ticks = options.calibrated and ticks_in(options.calibrated)
    lanes = [*(options.audit or AUDITS) * ("audits" in cases), *["screens"] * ("screens" in cases)] * bench.is_standin
    cases = [case for case in cases if case != "calibrate" and not (lanes and case in ("audits", "screens"))]
    if cases or not ticks:
        ticks = run_cases(bench, cases, ticks)
    if lanes:
        bench.audits(ticks, lanes)


if __name__ == "__main__":
    main()
