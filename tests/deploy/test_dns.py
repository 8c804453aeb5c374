"""`discover: dns` with a real DNS server.

The gateway asks the system's resolver, so the test runs again in namespaces of its own, where that is CoreDNS.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request

import pytest

from partywall.net.address import Address
from partywall.net.client import Client
from tests.clients.__main__ import raise_loopback
from tests.support.world import backend, chat, policy, send
from tools.fetch import COREDNS
from tools.servers import gateway, running

UNSHARE = ["unshare", "--map-root-user", "--mount", "--net"]
INSIDE = "PARTYWALL_TEST_NAMESPACE"
FIRST, SECOND = "127.0.0.2", "127.0.0.3"


def test_replicas_follow_a_real_dns_server(tmp_path):
    if INSIDE not in os.environ:
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            pytest.skip("this machine gives no user namespaces")
        done = subprocess.run(
            [*UNSHARE, sys.executable, "-m", "pytest", __file__, "--basetemp", tmp_path / "inside"],
            env=os.environ | {INSIDE: "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout
        return

    def publish(*addresses):
        (tmp_path / "next").write_text("".join(f"{address} engines.test\n" for address in addresses))
        (tmp_path / "next").replace(tmp_path / "hosts")

    raise_loopback()
    publish(FIRST)
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--bind", tmp_path / "resolv.conf", "/etc/resolv.conf"], check=True)
    (tmp_path / "Corefile").write_text(
        f".:53 {{\nbind 127.0.0.1\nhosts {tmp_path / 'hosts'} {{\nreload 100ms\n}}\n}}\n"
    )
    pool = backend("pool", url="http://engines.test:8000", discover="dns")
    (tmp_path / "policy.yaml").write_text(json.dumps(policy(backends=[pool])))
    with contextlib.ExitStack() as stack:
        stack.enter_context(running([COREDNS, "-conf", tmp_path / "Corefile"], 53, None))
        # This namespace has only loopback, where one engine answers at both addresses.
        engine = [sys.executable, "-m", "partywall.sim", "--host", "0.0.0.0", "--port", 8000]
        stack.enter_context(running(engine, 8000, "/health"))
        front = stack.enter_context(gateway(tmp_path / "policy.yaml", "--access-log", "--admin-port", 9400))
        asyncio.run(replace_the_replica(front, publish))
        served = [line for line in map(json.loads, front.output().splitlines()) if line["event"] == "request"]
    assert {line["outcome"] for line in served} == {"ok"}
    assert [line["backend"] for line in served if line["output_tokens"] > 1000] == [f"pool@{FIRST}"]
    assert [line["backend"] for line in served if line["output_tokens"] == 5] == [f"pool@{SECOND}"] * 10


def open_replicas():
    with urllib.request.urlopen("http://127.0.0.1:9400/metrics") as page:
        lines = [line for line in page.read().decode().splitlines() if line.startswith("partywall_route_open{")]
    return {line.split('"')[1] for line in lines if 'route="chat"' in line and float(line.split()[-1])}


async def replace_the_replica(front, publish):
    client = Client(Address.parse(front.url))

    async def until_open(*addresses):
        publish(*addresses)
        give_up_at = time.monotonic() + 120
        while open_replicas() != {f"pool@{address}" for address in addresses}:
            assert time.monotonic() < give_up_at
            await send(client, "prober", chat(str(time.monotonic())))

    long = asyncio.create_task(send(client, "prober", chat(max_tokens=5000, stream=True)))
    await asyncio.sleep(0.5)
    await until_open(FIRST, SECOND)
    await until_open(SECOND)
    for number in range(10):
        await send(client, "prober", chat(str(number), max_tokens=5))
    await long
    await asyncio.sleep(0.5)  # The access log is written after the reply.
