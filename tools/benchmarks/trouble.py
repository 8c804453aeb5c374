"""Real processes in trouble, over the stand-in device: `python -m tools.benchmarks.trouble [CASE...]`.

The budgets are the defaults, and the policy has what `partywall calibrate --write` gives.
"""

import asyncio
import contextlib
import json
import os
import random
import secrets
import signal
import statistics
import tempfile
import time
from collections import Counter

import uvloop

from partywall.gateway.quota.statement import statement
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now, sleep_until
from partywall.policy.loading import load_policy
from partywall.wire.words import random_text
from tools.benchmarks.fleet import TENANTS, calibrated
from tools.benchmarks.harness import ENGINE_CORE, OTHER_CORE, key_of, main, read_metrics, stolen_ms, total
from tools.benchmarks.headline import POOL, QUIET, served
from tools.benchmarks.load import Shape, one
from tools.servers import answers, free_port, gateway, valkey
from tools.standin.launch import MODEL, standin

# Two cores can stream about 3,300 tokens a second through shares, however many stand-in devices they run.
REQUESTS_A_SECOND = 0.6 * 3300 / Shape().reply
WORKERS, MINUTES, REPORT_MINUTES = 4, float(os.environ.get("MINUTES", 60)), 10


def with_defaults(path, **changes):
    document = json.loads(path.read_text()) | changes
    del document["serving_isolation_policy"]["metering"]
    path.write_text(json.dumps(document))
    return path


class Hour:
    def __init__(self, front, admin, plan, engines, restart):
        self._client, self._admin, self._plan = Client(Address.parse(front.url)), admin, plan
        self._engines, self._restart, self._rng, self._replies = engines, restart, random.Random(1), []

    async def run(self):
        began = now()
        async with asyncio.TaskGroup() as tasks:
            background = [self._arrivals(tasks), *map(self._pauses, range(2)), self._restart_at(began + 25 * MINUTES)]
            background = [tasks.create_task(each) for each in background]
            minute = 0
            while minute < MINUTES:
                await sleep_until(began + 60 * (minute := min(MINUTES, minute + REPORT_MINUTES)))
                await self._report(minute)
            for task in background:
                task.cancel()

    async def _arrivals(self, tasks):
        async def request(name):
            self._replies.append(await one(self._client, name, MODEL, Shape(), self._rng))

        due = now()
        while True:
            await sleep_until(due := due + self._rng.expovariate(REQUESTS_A_SECOND))
            tasks.create_task(request(self._rng.choice(TENANTS)["name"]))

    async def _pauses(self, number):
        while True:
            await asyncio.sleep(self._rng.uniform(30, 300))
            if engine := self._engines[number]:
                os.kill(pid := self._rng.choice([engine.core_pid, engine.api_pid]), signal.SIGSTOP)
                try:
                    await asyncio.sleep(self._rng.uniform(0.05, 0.4))
                finally:
                    os.kill(pid, signal.SIGCONT)

    async def _restart_at(self, time):
        await sleep_until(time)
        port, self._engines[0] = self._engines[0].port, None
        self._engines[0] = await asyncio.to_thread(self._restart, port)

    async def _report(self, minute):
        replies, self._replies = self._replies, []
        pages = [await asyncio.to_thread(read_metrics, self._admin + number) for number in range(WORKERS)]

        def largest(prefix):
            return max(value for page in pages for name, value in page.items() if name.startswith(prefix))

        counts = [
            max(
                sum(v for k, v in page.items() if k.startswith("partywall_stalls_total") and kind in k)
                for page in pages
            )
            for kind in ('"stall"', '"pause"', '"outage"')
        ]
        lines = await statement(self._plan, None, reset=False)
        firsts = [each.first for each in replies if each.first and each.tenant in POOL]
        cells = [f"{minute:g}", len(replies), dict(Counter(each.error for each in replies if each.error))]
        cells += [f"{1000 * statistics.median(firsts):.0f} ms"]
        cells += [f"{1000 * largest(f'partywall_{name}_seconds'):.0f} ms" for name in ("engine_grace", "relay_hold")]
        cells += [
            f"{largest('partywall_engine_pace'):.2f}",
            counts,
            sum(total(p, "partywall_slips_total") for p in pages),
        ]
        cells += [f"{max(line.used for line in lines if line.kind == 'leakage'):.0f}", stolen_ms()]
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def an_hour():
    """Four workers on Valkey before two engines at 60% load. Each engine pauses now and then, and one restarts."""
    controls, first = [f"127.0.0.1:{free_port()}" for _ in range(2)], contextlib.ExitStack()

    def restart(port=None):
        first.close()
        return first.enter_context(standin(QUIET, control=controls[0], port=port))

    with first, tempfile.TemporaryDirectory() as folder, valkey(folder) as store, contextlib.ExitStack() as stack:
        engines = [restart(), stack.enter_context(standin(QUIET, control=controls[1]))]
        second = {"name": "second", "url": engines[1].url, "control": controls[1]}
        path = stack.enter_context(calibrated(engines[0], controls[0], [second]))
        with_defaults(path, store=f"redis://127.0.0.1:{store.port}")
        admin, *_ = [free_port() for _ in range(WORKERS)]
        front = stack.enter_context(gateway(path, "--workers", WORKERS, "--admin-port", admin, patience=600))
        while not all(answers(admin + number, "/ready") for number in range(WORKERS)):
            time.sleep(1)
        print("| Minute | Replies | Errors | First token | Grace | Relay | Pace | Events | Slips | Bits | Stolen |")
        uvloop.run(Hour(front, admin, load_policy(path), engines, restart).run())
        print(Counter(json.loads(line)["event"] for line in front.output().splitlines() if line.startswith("{")))


async def _beside(url, name, burst, seconds=20):
    client, rng, outcomes, end = Client(Address.parse(url)), random.Random(1), Counter(), now() + seconds

    async def send(body, hang_up_after=None):
        headers = {"authorization": f"Bearer {key_of(name)}"}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(hang_up_after):
                response = await client.request("POST", "/v1/chat/completions", headers, body, silence=600)
                with contextlib.closing(response):
                    await response.body()
                outcomes[response.status] += 1

    async def disturb():
        while True:
            await burst(send, rng)
            await asyncio.sleep(0.1)

    sender, firsts = asyncio.create_task(disturb()), []
    while now() < end:
        await asyncio.sleep(rng.uniform(0, 0.2))
        reply = await one(client, POOL[0], MODEL, Shape(1000, 2), rng)
        assert not reply.error, reply.error
        firsts.append(reply.first)
    sender.cancel()
    return statistics.median(firsts), sorted(firsts)[len(firsts) * 9 // 10], dict(outcomes)


def _chat(text, **fields):
    return json.dumps({"model": MODEL, "messages": [{"role": "user", "content": text}], **fields}).encode()


def one_tenant():
    """A bystander's first token, while another ordinary tenant sends the worst that its limits allow."""

    fields = {
        "title": {"type": "string"},
        "year": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
    }

    def grammars(tokens, **grammar):
        body = _chat("hello", max_tokens=tokens, structured_outputs=grammar)
        return lambda send, rng: asyncio.gather(*(send(body) for _ in range(256)))

    def bodies(size):
        body = _chat((random_text(random.Random(1), 30_000) * 200)[:size], max_tokens=1)
        return lambda send, rng: asyncio.gather(*(send(body) for _ in range(4)))

    def hang_ups(send, rng):
        body = _chat("hello", max_tokens=500, stream=True, ignore_eos=True)
        return asyncio.gather(*(send(body, rng.uniform(0.01, 0.5)) for _ in range(10)))

    cases = {
        "nothing": lambda send, rng: asyncio.sleep(1),
        "hang-ups": hang_ups,
        "256 ordinary schemas": grammars(32, json={"type": "object", "properties": fields, "required": list(fields)}),
        "256 slow grammars": grammars(8, regex=r"(\w+ ?){1,50}\."),
        "4 bodies of 15 MB": bodies(15_000_000),
        "4 bodies of 2 MB": bodies(2_000_000),
    }
    os.sched_setaffinity(0, {OTHER_CORE})
    control = f"127.0.0.1:{free_port()}"
    with (
        standin(QUIET, control=control, core=ENGINE_CORE, engine_core=OTHER_CORE) as engine,
        calibrated(engine, control) as path,
        served(with_defaults(path)) as front,
    ):
        # Each case has a sender of its own, since slow grammars spend their sender's budget.
        for sender, (name, burst) in zip(POOL[1:], cases.items(), strict=False):
            median, p90, outcomes = uvloop.run(_beside(front.url, sender, burst))
            page = read_metrics(front.admin_port)
            events = [
                total(page, name) for name in ("partywall_stalls_total", f'partywall_slips_total{{tenant="{POOL[0]}"')
            ]
            print(f"| {name} | {1000 * median:.0f} ms | {1000 * p90:.0f} ms | {events} | {outcomes} |", flush=True)


if __name__ == "__main__":
    os.environ["PARTYWALL_SECRET"] = secrets.token_hex(16)
    main([one_tenant, an_hour])
