"""One tenant's heavy use, and what it costs the others: `python -m tools.benchmarks.limits [CASE...]`."""

import asyncio
import contextlib
import json
import os
import re
import resource
import signal
import socket
import time
from collections import Counter
from pathlib import Path
from statistics import median

from partywall.net.address import Address
from partywall.net.client import Client
from tools.benchmarks.harness import ENGINE_CORE, guarded, key_of, main, tenant
from tools.benchmarks.speed import PATH, instant, print_lateness, request, stream, together

FLOOD_SECONDS = 90
PACED = {"timing": {"pad_to_quantum": "all_requests", "bytes_per_token": 5}}


def peak_mb(process_id):
    """Of the process and its children, as if all had peaked at once."""
    own = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())[1]) / 1024
    children = " ".join(path.read_text() for path in Path(f"/proc/{process_id}/task").glob("*/children"))
    return own + sum(map(peak_mb, children.split()))


async def call(port, who, path, body=b""):
    headers = {"authorization": f"Bearer {key_of(who)}"}
    client = Client(Address.parse(f"http://127.0.0.1:{port}"))
    response = await client.request("POST" if body else "GET", path, headers, body, silence=120)
    while await response.read():
        pass
    return response.status


def memory():
    """One tenant sends 512 requests of 15 MB, whose replies of 40 MB it never reads."""
    body, statuses, seconds = request(15_000_000).encode(), Counter(), []
    head = f"POST {PATH} HTTP/1.1\r\nauthorization: Bearer {key_of('a')}\r\ncontent-length: {len(body)}\r\n\r\n"

    async def send_and_ignore(port):
        with socket.socket() as connection, contextlib.suppress(TimeoutError, ConnectionError):
            connection.setblocking(False)
            loop = asyncio.get_running_loop()
            async with asyncio.timeout(FLOOD_SECONDS):
                await loop.sock_connect(connection, ("127.0.0.1", port))
                await loop.sock_sendall(connection, head.encode())
                await loop.sock_sendall(connection, body)
                await asyncio.Event().wait()

    async def ordinary(port):
        end = time.monotonic() + FLOOD_SECONDS
        while (start := time.monotonic()) < end:
            statuses[await call(port, "b", PATH, request(100_000).encode())] += 1
            seconds.append(time.monotonic() - start)
            await asyncio.sleep(0.1)

    with instant() as engine, guarded(engine, "vllm", {}, tenants=[tenant("a"), tenant("b")]) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        together([ordinary(server.port), *(send_and_ignore(server.port) for _ in range(512))])
        outcomes = {name: value for name, value in server.metrics().items() if "requests_total" in name}
        print(f"peak {peak_mb(server.process.pid):.0f} MB; {outcomes}")
    print(
        f"the other tenant: {dict(statuses)}, median {median(seconds) * 1000:.1f} ms, most {max(seconds) * 1000:.0f} ms"
    )


def frames_beside(*disturbances):
    """40 paced streams of 20 s on one engine, with 300 tenants on another."""
    paced = [tenant(f"t{i}", **PACED) for i in range(10)]
    tenants = [*paced, *(tenant(f"other{i}") for i in range(300 - len(paced)))]
    done = Counter()

    async def disturb(server, streams, disturbance):
        while not streams.done():
            await disturbance(server)
            done[disturbance.__name__] += 1

    async def scenario(server):
        streams = asyncio.gather(*(stream(server, f"t{i % len(paced)}", 400, 0.04) for i in range(40)))
        await asyncio.gather(streams, *(disturb(server, streams, each) for each in disturbances))

    with instant() as engine, instant() as quiet:
        names = [each["name"] for each in paced]
        others = [{"name": "paced", "url": quiet.url, "engine": "vllm", "tenants": names}]
        # The stand-in engine cannot pass the canaries on embeddings, so its tenants share one cache.
        rules = {"caching": {"kv_cache_scope": "shared"}}
        with guarded(engine, "openai", rules, tenants=tenants, others=others) as server:
            together([scenario(server)])
            print(f"beside {dict(done)}:")
            print_lateness(server.metrics())


async def embedding_batch(server):
    body = json.dumps({"model": "instant", "input": ["a few words"] * 2048}).encode()
    assert await call(server.port, "other0", "/v1/embeddings", body) == 200


async def scrape(server):
    assert await call(server.admin_port, "", "/metrics") == 200


async def reload(server):
    earlier = server.output().count('"reloaded"')
    server.process.send_signal(signal.SIGHUP)
    async with asyncio.timeout(300):
        while server.output().count('"reloaded"') == earlier:
            await asyncio.sleep(0.2)


def frames_beside_embeddings_and_scrapes():
    frames_beside(embedding_batch, scrape)


def frames_beside_reloads():
    frames_beside(reload)


if __name__ == "__main__":
    os.sched_setaffinity(0, {ENGINE_CORE})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    main([memory, frames_beside_embeddings_and_scrapes, frames_beside_reloads])
