"""Several gateway processes before several simulated engines, with trouble, in virtual time.

The gateway, its ledger and store, the dispatcher, the clock and the barrier are real. The engine's cost and the network
are simulated. The budgets are the defaults.
"""

import asyncio
import contextlib
import random
import tempfile
from collections import Counter, deque
from pathlib import Path
from unittest import mock

from partywall.controls.shares.core.step_cost import StepCost
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import BodyError
from partywall.policy.plan import step_terms
from tests.support.replicas import DistantStore
from tests.support.shares import engine
from tests.support.virtual import MemoryTransport
from tests.support.world import chat, tenant, world

# What `calibrate` gives the stand-in device.
COST = StepCost(1.1, 5.8, 0.0175, 0, 4e-5, 8e-7, chunk_floor=15)
TICKS = {"hold": "60ms", "relay": "30ms", "allowance": "20ms", "allowance_per_kb": "0.2ms", "spacing": "2ms"}
TICKS |= {"chunk_spacing": "0.55ms", "step": step_terms(COST), "kv_tokens": 449_984}
_POLLS = [
    "partywall.controls.shares.core.constants.POLL_SECONDS",
    "partywall.gateway.engine.prober._POLL_SECONDS",
    "partywall.gateway.quota.store_health._EVERY_SECONDS",
    "partywall.gateway.quota.ledger._REPORT_SECONDS",
    "partywall.gateway.process.fleet._DISCOVERY_SECONDS",
]


@contextlib.contextmanager
def slow_polls(seconds):
    """Only to make a day affordable. No price or rule changes."""
    with contextlib.ExitStack() as stack:
        for name in _POLLS:
            stack.enter_context(mock.patch(name, seconds))
        yield


def document(**metering):
    main = {"name": "main", "url": "http://main", "engine": "vllm", "control": "main:8001", "discover": "dns"}
    scheduling = {"sensitive_tenants": "shares", "share": "5%", "ordering_leak_mitigation": "bursts"}
    return {
        "serving_isolation_policy": {"scheduling": scheduling, "metering": metering},
        "backends": [main | {"ticks": TICKS, "canary_kb": 1, "check_every": "1d"}],
        "tenants": [*(tenant(f"s{n}", sensitive=True) for n in range(3)), *(tenant(f"t{n}") for n in range(3))],
    }


class Replica:
    """A simulated engine, behind an API server that can pause and a network that jitters and retransmits."""

    def __init__(self, seed, jitter):
        self._rng, self._jitter = random.Random(seed), jitter
        self.paused_until, self.retransmits, self.posts = 0.0, 0, 0
        self.start()

    def start(self):
        self._app = engine(cache_blocks=28_124, context=131_072, sequences=1024, seed=self._rng.random(), compile=0)
        self.engine = self._app.shares
        self.engine._stepper._cost = lambda work: COST.of(work) * max(0.5, self._rng.gauss(1, 0.075))

    async def control(self, exchange):
        await self._carry(exchange, by_the_api_server=False)

    async def __call__(self, exchange):
        self.posts += exchange.method == "POST"
        await self._carry(exchange, by_the_api_server=True)

    async def _carry(self, exchange, by_the_api_server):
        outlet, written_at = exchange.outlet, 0.0

        def write(name, *arguments):
            nonlocal written_at
            due = max(now(), self.paused_until * by_the_api_server) + self._rng.uniform(*self._jitter)
            if by_the_api_server and self.retransmits and name == "write":
                self.retransmits, due = self.retransmits - 1, due + 0.2
            written_at = max(due, written_at + 1e-6)
            asyncio.get_running_loop().call_at(written_at, getattr(outlet, name), *arguments)

        class Delayed:
            def __getattr__(self, name):
                return lambda *arguments: write(name, *arguments)

        await asyncio.sleep(self._rng.uniform(*self._jitter))
        await sleep_until(self.paused_until * by_the_api_server)
        exchange.outlet = Delayed()
        with contextlib.suppress(BodyError):
            await self._app(exchange)
        await sleep_until(written_at + 1e-6)


class Fleet:
    def __init__(self, replicas, store, stack, policy, jitter):
        self.replicas = {f"main@10.0.0.{n + 1}": Replica(n, jitter) for n in range(replicas)}
        self.addresses = {name.partition("@")[2] for name in self.replicas}
        """What DNS gives."""
        self.gateways, self.outcomes, self.store = [], Counter(), store
        self._stack, self._policy, self._stacks, self._controls = stack, policy, {}, []

    async def start_gateway(self):
        async def look_up(host):
            return frozenset(self.addresses)

        controls = {(name, 0): MemoryTransport(replica.control) for name, replica in self.replicas.items()}
        stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        started = world(self._policy, store=self.store, controls=controls, look_up=look_up, **self.replicas)
        gateway = await stack.enter_async_context(started)
        for transport in (*controls.values(), *gateway.engines.values()):
            transport.sent = deque(maxlen=1)
        self._stacks[id(gateway)] = stack
        self._controls.append(controls)
        self.gateways.append(gateway)

    async def restart_gateway(self):
        """The oldest, with the new one first."""
        await self.start_gateway()
        await self._stacks.pop(id(self.gateways.pop(0))).aclose()

    async def crash(self, name, seconds):
        transports = [controls[name, 0] for controls in self._controls]
        transports += [gateway.engines[name] for gateway in self.gateways]
        for transport in transports:
            transport.kill()
        await asyncio.sleep(seconds)
        self.replicas[name].start()
        for transport in transports:
            transport.down = False

    async def ask(self, gateway, who="t0", text="hello", **fields):
        """Returns the seconds to its first token, if it had one."""
        reply = await gateway.send(who, chat(text, **{"max_tokens": 2, "stream": True} | fields))
        error = reply.body.partition(b'"code":"')[2].partition(b'"')[0].decode()
        self.outcomes[error or "ok"] += 1
        return next((at - reply.sent for at, data in reply.writes if b"content" in data), None)

    async def texts_by_replica(self):
        """For each replica, a prompt that an idle gateway sends there."""
        texts = {}
        for number in range(100 * len(self.replicas)):
            before = {name: replica.posts for name, replica in self.replicas.items()}
            await self.ask(self.gateways[0], "t1", text := f"text {number}")
            texts |= {name: text for name, replica in self.replicas.items() if replica.posts > before[name]}
            if len(texts) == len(self.replicas):
                return texts
        raise AssertionError("a replica gets no requests")

    def events(self):
        backends = (each for gateway in self.gateways for each in gateway.runtime.fleet.current.values())
        return sum((each.controls[-1].link.events for each in backends), Counter())


@contextlib.asynccontextmanager
async def fleet(processes, replicas, jitter=(0.001, 0.02), **metering):
    with tempfile.TemporaryDirectory() as folder:
        async with contextlib.AsyncExitStack() as stack:
            store = DistantStore(Path(folder) / "store.db", lambda: 0.0005)
            started = Fleet(replicas, store, stack, document(**metering), jitter)
            await asyncio.gather(*(started.start_gateway() for _ in range(processes)))
            yield started


async def troubled_hours(fleet, hours, busy_hour=10, is_quiet=False, seed=1):
    """Yields each hour's times to the first token, of one request every two minutes.

    Each replica pauses for 50 to 400 ms every 30 to 300 s, compiles for 2 to 10 s four times a day, and retransmits six
    times an hour, unless the day `is_quiet`. In the busy hour it also pauses for 35 to 130 ms every 5 s. Every process
    has a stream on a replica while that replica is in trouble.
    """
    rng, texts, began = random.Random(seed), await fleet.texts_by_replica(), now()

    async def trouble(name, kind, seconds):
        replica = fleet.replicas[name]
        streams = asyncio.gather(*(fleet.ask(each, "t1", texts[name], max_tokens=24) for each in fleet.gateways))
        await asyncio.sleep(0.12)
        paused = replica.engine if kind == "core" else replica
        paused.paused_until = max(paused.paused_until, now() + seconds)
        replica.retransmits += kind == "network"
        await streams

    async def source(name, gap, kinds, shortest, longest, first=0, last=hours):
        await sleep_until(began + 3600 * first)
        while (due := now() + gap()) < began + 3600 * min(last, hours):
            await sleep_until(due)
            tasks.create_task(trouble(name, rng.choice(kinds), rng.uniform(shortest, longest)))

    async with asyncio.TaskGroup() as tasks:
        for name in fleet.replicas:
            if not is_quiet:
                tasks.create_task(source(name, lambda: rng.uniform(30, 300), ["core", "api"], 0.05, 0.4))
                tasks.create_task(source(name, lambda: rng.expovariate(4 / 86_400), ["core"], 2, 10))
                tasks.create_task(source(name, lambda: rng.expovariate(6 / 3600), ["network"], 0, 0))
            if busy_hour < hours:
                busy = ["core", "core", "api", "api", "api"], 0.035, 0.13, busy_hour, busy_hour + 1
                tasks.create_task(source(name, lambda: rng.expovariate(1 / 5), *busy))
        for hour in range(hours):
            firsts = []
            for number in range(30):
                await sleep_until(began + 3600 * hour + 120 * (number + 0.5))
                who = "s0" if number % 10 == 0 else "t0"
                firsts += [await fleet.ask(rng.choice(fleet.gateways), who, f"{hour} {number}")][: who == "t0"]
            yield firsts
