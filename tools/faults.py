"""A seeded fault run: real gateway replicas, Valkey and llama.cpp on loopback, with faults at random.

    python -m tools.faults --seed 1 --faults 25

The seed fixes the faults, their order and the pauses; the processes' own timing still varies.
It exits with 1 if a token is reused across tenants, or if more is admitted than docs/operations.md allows.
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

from tools.servers import ISOLATING, answers, gateway, llama, valkey

FAULTS = ("kill", "snapshot", "wipe", "failover", "reload")
SLOTS = 2
QUOTA = 12
SENDERS = 2
CREDIT = 2
"""The most that a replica holds of a quota this small."""
BUSY = ("a", "b", "c")
METERED = {"d": 8, "e": 8, "f": 4, "g": 2}
"""How often each sends, so that their quotas run out at different points of a run."""
OPENING, ENDING = "Every tenant begins like this: ", " then has words of its own"
PATIENCE = 120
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


@dataclass(eq=False)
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
    """The admissions of one tenant that a loss may refill: those of stopped replicas, since a running one drew."""
    by_life = {}
    for request in requests:
        by_life.setdefault(request.life, []).append(request)
    stopped = [life for life in by_life if life.killed_at < ended + RESTORED_WITHIN]
    known_until = -math.inf
    for life in by_life.keys() - stopped:
        before = [request for request in by_life[life] if request.answered < began]
        admitted = sorted(request.sent for request in before if request.status == 200)
        # Its first admission took a draw, as did any more than its credit, and a refusal, which stands for a second.
        drawn_after = admitted[:1] + admitted[:-CREDIT]
        drawn_after += [request.sent - 1.5 for request in before if request.status == 429]
        known_until = max([known_until, *drawn_after])
    return {r for life in stopped for r in by_life[life] if r.status == 200 and r.answered > known_until}


class Run:
    def __init__(self, folder, engine, store, seed):
        self._path, self._engine, self._store, self._seed = folder / "policy.yaml", engine, store, seed
        self._rng = random.Random(seed)
        self._over, self._quiet = threading.Event(), threading.Event()
        self._ready = []
        self.requests, self.losses, self.faults = [], [], Counter()
        write_policy(self._path, engine, store.endpoint.url)

    def go(self, faults, replicas):
        with ThreadPoolExecutor(replicas + SENDERS + 1) as pool:
            try:
                jobs = [pool.submit(self._keep_a_gateway) for _ in range(replicas)]
                wait_for(lambda: len(self._ready) == replicas or any(job.done() for job in jobs), "the gateways")
                for job in [job for job in jobs if job.done()]:
                    job.result()
                # One quota is spent from the start, so that every loss has one to refill.
                self._spend_quota("d")
                weights = dict.fromkeys(BUSY, faults) | METERED
                jobs += [pool.submit(self._send, sender, weights) for sender in range(SENDERS)]
                jobs.append(pool.submit(self._press_spent_quotas))
                self._inject(faults)
            finally:
                self._over.set()
        for job in jobs:
            job.result()

    def _keep_a_gateway(self):
        failures = 0
        while not self._over.is_set():
            try:
                with gateway(self._path, ready_path="/health") as server:
                    failures, life = 0, Life(server)
                    while server.process.poll() is None and not self._over.wait(0.1):
                        if answers(server.port, "/ready"):
                            self._ready.append(life)
                            break
                    while server.process.poll() is None and not self._over.wait(0.05):
                        pass
                    assert self._over.is_set() or life.killed_at < math.inf, f"a gateway died:\n{server.output()}"
                    assert "Traceback" not in server.output(), server.output()
            except RuntimeError:
                # A gateway does not start while the store is away.
                if (failures := failures + 1) == 4:
                    raise

    def _spend_quota(self, tenant):
        def is_spent():
            self.requests += (asked := [ask(life, tenant) for life in self._ready])
            return all(request.status == 429 for request in asked)

        wait_for(is_spent, "a quota to run out")

    def _send(self, sender, weights):
        rng = random.Random(f"{self._seed} {sender}")
        while not self._over.wait(rng.uniform(0, 0.1)):
            (tenant,) = rng.choices(list(weights), list(weights.values()))
            for _ in range(rng.randint(1, 3)):
                if (ready := list(self._ready)) and not self._quiet.is_set():
                    self.requests.append(ask(rng.choice(ready), tenant))

    def _press_spent_quotas(self):
        """So that any refill is taken, and that running replicas know the balances, which keeps the bound tight."""
        while not self._over.wait(0.5):
            for tenant in {request.tenant for request in list(self.requests) if request.status == 429}:
                self.requests += [ask(life, tenant) for life in list(self._ready)]

    def _serve(self, tenant):
        def is_served():
            self.requests += (asked := [ask(life, tenant) for life in self._ready[:1]])
            return asked and asked[0].status == 200

        wait_for(is_served, "service")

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
        wait_for(lambda: sum(r.status == 200 and r.sent > since for r in self.requests[start:]) >= 6, "service")

    def _kill(self):
        wait_for(lambda: self._ready, "a gateway")
        life = self._ready.pop(int(self._rng.random() * len(self._ready)))
        life.killed_at = time.monotonic()
        life.server.process.kill()

    def _snapshot(self):
        """At its worst: the snapshot gives a slot to one tenant, others then use it, and that tenant is back first."""
        first, *others = self._rng.sample(BUSY, len(BUSY))
        self._quiet.set()
        self._serve(first)
        time.sleep(0.1)
        snapshot = self._store.primary.snapshot()
        for tenant in others:
            self._serve(tenant)
        with self._loss():
            self._store.primary.restart(snapshot)
        self._serve(first)
        self._quiet.clear()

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
        allowed[tenant] = QUOTA + len({request for loss in run.losses for request in forgotten(own, *loss)})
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
