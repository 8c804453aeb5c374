"""A seeded fault run: real gateway replicas, Valkey and llama.cpp on loopback, with faults at random.

    python -m devtools.faults --seed 1 --faults 25

The seed fixes the faults, their order and the pauses; the processes' own timing still varies.
It exits with 1 if a token is reused across tenants, or if more is admitted than docs/stores.md allows.
"""

import argparse
import contextlib
import hashlib
import http.client
import json
import math
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from valkey import Valkey

from devtools.servers import ISOLATING, gateway, llama, valkey

FAULTS = ("kill", "snapshot", "wipe", "failover", "reload")
SLOTS = 2
QUOTA = 20
CREDIT = 2
"""The most that a replica holds of a quota this small."""
BUSY = ("a", "b", "c")
METERED = {"d": 0.05, "e": 0.15, "f": 0.3, "g": 0.6}
"""The share of the run after which each would have spent its quota."""
OPENING = "Every tenant begins with these very words, which one of them must never find in the cache of another. "
ENDING = " then goes on in words that only its own earlier requests can have left there."
PATIENCE = 60
RESTORED_WITHIN = 5.0


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}")
        time.sleep(0.02)


class Endpoint:
    """An address that follows the primary, as a DNS name does: connections already made stay where they are."""

    def __init__(self, target, delay=0.0):
        self.target, self.delay = target, delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(self._listener.accept()[0],), daemon=True).start()

    def _join(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                time.sleep(self.delay / 2)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Node:
    """One Valkey server, which keeps its port across restarts."""

    def __init__(self, folder, *flags):
        folder.mkdir(exist_ok=True)
        self._dump, self._stack, self.port = folder / "dump.rdb", contextlib.ExitStack(), None
        self._start(*flags)

    def command(self, *words):
        with Valkey(host="127.0.0.1", port=self.port) as client:
            return client.execute_command(*words)

    def snapshot(self):
        self.command("SAVE")
        return self._dump.read_bytes()

    def restart(self, snapshot=None):
        self._server.process.kill()
        self.close()
        self._dump.unlink(missing_ok=True)
        if snapshot:
            self._dump.write_bytes(snapshot)
        self._start()

    def close(self):
        self._stack.close()

    def _start(self, *flags):
        flags = "--repl-diskless-sync-delay", 0, "--shutdown-timeout", 0, *flags
        self._server = self._stack.enter_context(valkey(self._dump.parent, *flags, port=self.port))
        self.port = self._server.port


class Pair:
    """A primary and its standby, behind an endpoint."""

    def __init__(self, folder):
        with contextlib.ExitStack() as stack:
            self.primary = stack.enter_context(contextlib.closing(Node(folder / "one")))
            follow = "--replicaof", "127.0.0.1", self.primary.port
            self.standby = stack.enter_context(contextlib.closing(Node(folder / "two", *follow)))
            self.endpoint = stack.enter_context(contextlib.closing(Endpoint(self.primary.port)))
            self._await_standby()
            self.close = stack.pop_all().close

    def fail_over(self):
        self._await_standby()
        self.primary.command("FAILOVER")
        wait_for(lambda: self.standby.command("ROLE")[0] == b"master", "the failover")
        self.primary, self.standby = self.standby, self.primary
        self.endpoint.target = self.primary.port

    def _await_standby(self):
        def is_online():
            return self.primary.command("INFO", "replication").get("slave0", {}).get("state") == "online"

        wait_for(is_online, "the standby")


@dataclass(eq=False)
class Life:
    """One gateway process."""

    server: object
    killed_at: float = math.inf


@dataclass
class Request:
    tenant: str
    life: Life
    sent: float
    answered: float
    status: int
    prompt: int
    cached: int


def write_policy(path, engine, store, lanes=2):
    def tenant(name):
        keys = [{"sha256": hashlib.sha256(f"{name}-key".encode()).hexdigest()}]
        quota = {"requests": QUOTA if name in METERED else 10**6}
        return {"name": name, "keys": keys, "metering": {"per_tenant_query_quota": quota}}

    document = {
        "serving_isolation_policy": {"caching": {"show_cache_counters": True}, "scheduling": {"lanes": lanes}},
        "backends": [{"name": "main", "url": engine.url, "engine": "llama.cpp", "slots": SLOTS}],
        "tenants": [tenant(name) for name in (*BUSY, *METERED)],
        "store": store,
    }
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(document))
    draft.replace(path)


def ask(life, tenant):
    """Prompts differ only from the tenant's name on, so a hit that ends there was on another tenant's tokens."""
    body = json.dumps({"model": "any", "prompt": OPENING + tenant + ENDING, "max_tokens": 1})
    headers = {"authorization": f"Bearer {tenant}-key", "content-type": "application/json"}
    sent, status, prompt, cached = time.monotonic(), 0, 0, 0
    connection = http.client.HTTPConnection("127.0.0.1", life.server.port, timeout=PATIENCE)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("POST", "/v1/completions", body, headers)
        response = connection.getresponse()
        reply, status = response.read(), response.status
        if status == 200:
            usage = json.loads(reply)["usage"]
            prompt, cached = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    return Request(tenant, life, sent, time.monotonic(), status, prompt, cached)


def forgotten(requests, began, ended):
    """The most that one loss can refill of one tenant's quota: what stopped replicas drew after any running one did."""
    by_life = {}
    for request in requests:
        by_life.setdefault(request.life, []).append(request)
    stopped = [life for life in by_life if life.killed_at < ended + RESTORED_WITHIN]
    known_until = -math.inf
    for life in by_life.keys() - stopped:
        before = [request for request in by_life[life] if request.answered < began]
        # More admissions than its credit took a draw, and so did a refusal, which stands for a second.
        drawn_after = [request.sent for request in before if request.status == 200][:-CREDIT]
        drawn_after += [request.sent - 1.5 for request in before if request.status == 429]
        known_until = max([known_until, *drawn_after])
    total = 0
    for life in stopped:
        since = [r for r in by_life[life] if r.answered > known_until - 0.5 and r.sent < ended and r.status != 429]
        total += len(since) + CREDIT if since else 0
    return total


class Run:
    def __init__(self, folder, engine, store, seed):
        self._path, self._engine, self._store, self._seed = folder / "policy.yaml", engine, store, seed
        self._rng = random.Random(seed)
        self._over = threading.Event()
        self._ready = []
        self.requests, self.losses, self.faults = [], [], Counter()
        write_policy(self._path, engine, store.endpoint.url)

    def go(self, faults, replicas):
        with ThreadPoolExecutor(replicas + len(BUSY) + len(METERED)) as pool:
            try:
                jobs = [pool.submit(self._keep_a_gateway) for _ in range(replicas)]
                wait_for(lambda: len(self._ready) == replicas or any(job.done() for job in jobs), "the gateways")
                for job in [job for job in jobs if job.done()]:
                    job.result()
                pauses = dict.fromkeys(BUSY, 0.15) | {name: share * faults / QUOTA for name, share in METERED.items()}
                jobs += [pool.submit(self._send, tenant, pause) for tenant, pause in pauses.items()]
                self._inject(faults)
            finally:
                self._over.set()
        for job in jobs:
            job.result()

    def _keep_a_gateway(self):
        failures = 0
        while not self._over.is_set():
            try:
                with gateway(self._path) as server:
                    failures = 0
                    self._ready.append(life := Life(server))
                    while server.process.poll() is None and not self._over.wait(0.05):
                        pass
                    assert self._over.is_set() or life.killed_at < math.inf, f"a gateway died:\n{server.output()}"
                    assert "Traceback" not in server.output(), server.output()
            except RuntimeError:
                # A gateway does not start while the store is away.
                if (failures := failures + 1) == 4:
                    raise

    def _send(self, tenant, pause):
        rng = random.Random(f"{self._seed} {tenant}")
        while not self._over.wait(rng.uniform(0, 2 * pause)):
            for _ in range(2 if tenant in BUSY else 1):
                if ready := list(self._ready):
                    self.requests.append(ask(rng.choice(ready), tenant))

    def _inject(self, count):
        rng, deck = self._rng, []
        self._await_service()
        for _ in range(count):
            deck = deck or rng.sample(FAULTS, len(FAULTS))
            self.faults[fault := deck.pop()] += 1
            getattr(self, f"_{fault}")()
            # Some faults come on the heels of the last.
            if rng.random() < 0.3:
                time.sleep(rng.uniform(0, 1))
            else:
                self._await_service()
        self._await_service()

    def _await_service(self):
        start, since = len(self.requests), time.monotonic()
        wait_for(lambda: sum(r.status == 200 and r.sent > since for r in self.requests[start:]) >= 12, "service")

    def _kill(self):
        wait_for(lambda: self._ready, "a gateway")
        life = self._ready.pop(int(self._rng.random() * len(self._ready)))
        life.killed_at = time.monotonic()
        life.server.process.kill()

    def _snapshot(self):
        snapshot = self._store.primary.snapshot()
        time.sleep(self._rng.uniform(0.2, 1))
        with self._loss():
            self._store.primary.restart(snapshot)

    def _wipe(self):
        with self._loss():
            if self._rng.random() < 0.5:
                self._store.primary.command("FLUSHALL")
            else:
                self._store.primary.restart()

    def _failover(self):
        self._store.fail_over()

    def _reload(self):
        write_policy(self._path, self._engine, self._store.endpoint.url, lanes=self._rng.choice([1, 2]))
        for life in list(self._ready):
            life.server.process.send_signal(signal.SIGHUP)

    @contextlib.contextmanager
    def _loss(self):
        began = time.monotonic()
        yield
        self.losses.append((began, time.monotonic()))


def summary(run):
    served = [request for request in run.requests if request.status == 200]
    hits = [request for request in served if request.cached]
    own_hits = sum(request.cached >= request.prompt - 2 for request in hits)
    admitted, allowed = {}, {}
    for tenant in METERED:
        own = [request for request in run.requests if request.tenant == tenant]
        admitted[tenant] = sum(request.status == 200 for request in own)
        allowed[tenant] = QUOTA + sum(forgotten(own, *loss) for loss in run.losses)
    return {
        "faults": dict(run.faults),
        "statuses": dict(Counter(request.status for request in run.requests)),
        "own_hits": own_hits,
        "hits_across_tenants": len(hits) - own_hits,
        "admitted": admitted,
        "allowed": allowed,
    }


def problems(result):
    checks = {
        "tokens were reused across tenants": result["hits_across_tenants"],
        "more was admitted than the bound": any(n > result["allowed"][t] for t, n in result["admitted"].items()),
        "no tenant had a hit of its own, so reuse would not have shown": not result["own_hits"],
        "no quota ran out, so a refill would not have shown": 429 not in result["statuses"],
        "some kind of fault never happened": len(result["faults"]) < len(FAULTS),
    }
    return [problem for problem, found in checks.items() if found]


def fault_run(seed, faults, replicas=2):
    with (
        tempfile.TemporaryDirectory() as folder,
        llama("-np", SLOTS, *ISOLATING) as engine,
        contextlib.closing(Pair(Path(folder))) as store,
    ):
        run = Run(Path(folder), engine, store, seed)
        run.go(faults, replicas)
    return summary(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=25)
    parser.add_argument("--replicas", type=int, default=3)
    result = fault_run(**vars(parser.parse_args()))
    print(json.dumps(result))
    sys.exit("; ".join(problems(result)) or 0)


if __name__ == "__main__":
    main()
