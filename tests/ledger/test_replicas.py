"""Real gateway processes on real stores, with faults."""

import asyncio
import contextlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from partywall.sim.app import SimApp
from tests.support.processes import eventually, post, serving, write_policy
from tests.support.scripted import Scripted, use_tools
from tests.support.world import chat, policy, tenant
from tools.servers import gateway, valkey

QUOTA = 200
ONE_TENANT = [tenant("victim")]


def limited(requests=QUOTA, **rest):
    return policy({"metering": {"per_tenant_query_quota": {"requests": requests}}}, tenants=ONE_TENANT, **rest)


class Counting(SimApp):
    requests = 0

    async def _complete(self, exchange, dialect, body):
        self.requests += 1
        await super()._complete(exchange, dialect, body)


@pytest.fixture
def store(needs_valkey, tmp_path):
    with valkey(tmp_path) as server:
        server.location = f"redis://127.0.0.1:{server.port}"
        yield server


def burst(urls, count):
    with ThreadPoolExecutor(24) as pool:
        return list(pool.map(lambda i: post(urls[i % len(urls)], "victim", chat(max_tokens=1))[0], range(count)))


def test_three_replicas_admit_no_more_than_the_quota(store, sim_url, tmp_path):
    path = write_policy(tmp_path, limited(store=store.location), sim_url)
    with gateway(path) as a, gateway(path) as b, gateway(path) as c:
        statuses = burst([a.url, b.url, c.url], 10 * QUOTA)
    assert (statuses.count(200), statuses.count(429)) == (QUOTA, 9 * QUOTA)


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
def test_kill_9_only_ever_over_charges(kind, request, tmp_path):
    rng, engine = random.Random(0), Counting()
    location, replicas = ("store.db", 1) if kind == "sqlite" else (request.getfixturevalue("store").location, 3)
    with serving(engine) as url:
        path = write_policy(tmp_path, limited(store=location), url)
        for last in (False, False, True):
            with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
                servers = [stack.enter_context(gateway(path)) for _ in range(replicas)]
                load = pool.submit(burst, [server.url for server in servers], 10 * QUOTA if last else QUOTA // 3)
                for server in [] if last else servers:
                    moment = engine.requests + rng.randint(1, 10)
                    eventually(lambda moment=moment, load=load: engine.requests >= moment or load.done())
                    server.process.kill()
                load.result()
    # Each death strands at most the credit in hand and the requests in flight.
    assert QUOTA - 2 * (replicas * 3 + 24) <= engine.requests <= QUOTA


def test_a_frozen_or_wiped_store_gives_503_then_recovers_with_no_fresh_quota(store, sim_url, tmp_path):
    with gateway(write_policy(tmp_path, limited(4, store=store.location), sim_url)) as server:

        def ready():
            return post(server.url, None, None, "/ready")[0]

        statuses = [post(server.url, "victim", chat())[0]]
        store.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: ready() == 503)
            statuses.append(post(server.url, "victim", chat())[0])
        finally:
            store.process.send_signal(signal.SIGCONT)
        eventually(lambda: ready() == 200)
        statuses.append(post(server.url, "victim", chat())[0])
        store.process.kill()
        eventually(lambda: ready() == 503)
        with valkey(tmp_path, port=store.port):
            eventually(lambda: ready() == 200)
            statuses += [post(server.url, "victim", chat())[0] for _ in range(3)]
    assert statuses == [200, 503, 200, 200, 200, 429]


def test_workers_and_replicas_share_lanes_and_salts(store, tmp_path):
    running, most, salts = [0], [0], set()

    async def count(exchange, body):
        running[0] += 1
        most[0] = max(most[0], running[0])
        salts.add(body["cache_salt"])
        await asyncio.sleep(0.03)
        running[0] -= 1
        await use_tools(exchange, body)

    with serving(Scripted(count, "hello")) as url:
        path = write_policy(
            tmp_path, policy({"scheduling": {"lanes": 2}}, tenants=ONE_TENANT, store=store.location), url
        )
        with gateway(path, "--workers", 2) as a, gateway(path) as b:
            eventually(lambda: a.output().count("backend_checked") == 2)
            assert burst([a.url, b.url], 60) == [200] * 60
    assert (most[0], len(salts)) == (2, 1)
