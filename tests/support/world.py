"""A gateway and its engines, in memory and in virtual time."""

import asyncio
import contextlib
import hashlib
import json
import random
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from partywall.controls.registry import CONTROLS
from partywall.controls.windows.control import Windows
from partywall.gateway.offload import InProcess
from partywall.gateway.process.discovery import in_dns
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.request.handler import Handler
from partywall.gateway.store.sqlite import SqliteStore
from partywall.net.clock import now
from partywall.net.response import NetworkError
from partywall.policy.resolve import resolve
from partywall.policy.schema import Policy
from partywall.sim.app import SimApp
from partywall.wire.sse import DONE, EventParser
from tests.support.virtual import MemoryTransport

EPOCH = 1_800_000_000.0
CHAT = "/v1/chat/completions"
FAST = {"quantum": "5ms", "first_token": "40ms", "per_prompt_kb": "15ms", "per_token": "10ms", "round_frames": 2}
FAST |= {"pad_until": "deadline"}
PACED = {
    "scheduling": {"sensitive_tenants": "shared", "lanes": 3, "max_prompt_kb": 2, "max_tokens": 64},
    "timing": FAST | {"pad_to_quantum": "all_requests", "first_token": "100ms", "per_token": "15ms"},
}
WINDOWS = {
    "scheduling": {"window": "150ms", "shared_window": "200ms", "lanes": 3, "max_prompt_kb": 2, "max_tokens": 64},
    "timing": FAST,
}


class InlineStore(SqliteStore):
    async def _off_loop(self, work):
        return work()

    def _open(self, serving):
        super()._open(serving)
        self._db.execute("PRAGMA synchronous = OFF")


def tenant(name, **settings):
    return {"name": name, "keys": [{"sha256": hashlib.sha256(f"{name}-key".encode()).hexdigest()}], **settings}


def backend(name="main", engine="vllm", **settings):
    return {"name": name, "url": f"http://{name}", "engine": engine, "canary_kb": 1, **settings}


def policy(rules=None, *, sensitive=False, tenants=None, backends=None, **rest):
    return {
        "serving_isolation_policy": rules or {},
        "backends": backends or [backend()],
        "tenants": tenants or [tenant("victim", sensitive=sensitive), tenant("prober")],
        **rest,
    }


def merged(rules, **sections):
    return rules | {name: rules.get(name, {}) | values for name, values in sections.items()}


def plan_of(document, folder="."):
    return resolve(Policy.model_validate(document), Path(folder))


def chat(text="hello there", **fields):
    return {"model": "simulated", "messages": [{"role": "user", "content": text}], "max_tokens": 4, **fields}


@dataclass
class Reply:
    sent: float
    status: int = 0
    headers: dict = field(default_factory=dict)
    writes: list = field(default_factory=list)
    ended: float = 0.0

    @property
    def body(self):
        return b"".join(data for _, data in self.writes)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return [json.loads(data) for data in EventParser().feed(self.body) if data != DONE]

    @property
    def text(self):
        documents = self.events if "event-stream" in self.headers["content-type"] else [self.json]
        choices = [choice for document in documents for choice in document.get("choices", ())]
        return "".join(
            c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices
        )


async def send(transport, who, body, path=CHAT, headers=None, hang_up_after=None):
    reply, response = Reply(now()), None
    headers = ({"authorization": f"Bearer {who}-key"} if who else {}) | (headers or {})
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    with contextlib.suppress(TimeoutError, NetworkError):
        async with asyncio.timeout(hang_up_after):
            response = await transport.request("GET" if body is None else "POST", path, headers, data, silence=3600)
            reply.status, reply.headers = response.status, response.headers
            while piece := await response.read():
                reply.writes.append(piece)
    if response:
        response.close()
    reply.ended = now()
    await asyncio.sleep(0)  # Lets the gateway settle, as any real network would.
    return reply


class World:
    def __init__(self, runtime, engines, folder):
        self.runtime, self.engines, self.folder = runtime, engines, folder
        self.app = Handler(runtime.context, runtime.answer_probe)
        self.client = MemoryTransport(self.app)

    def send(self, *arguments, **options):
        return send(self.client, *arguments, **options)

    def received(self, name="main"):
        """The requests that reached an engine, as it saw them."""
        return [json.loads(body) for _, _, body in self.engines[name].sent if body and b"Canary: " not in body]

    def state(self, name):
        return self.runtime.context.tenants[name].state

    def account(self, name, kind):
        return self.runtime.context.tenants[name].meter.accounts[kind]

    def backend(self, name="main"):
        return self.runtime.fleet.current[name].engine

    def control(self, kind, name="main"):
        return next((each for each in self.runtime.fleet.current[name].controls if type(each) is kind), None)

    def gate(self):
        return (windows := self.control(Windows)) and windows.gate

    async def reload(self, document):
        plan = plan_of(document, self.folder)
        self.runtime.take_keys(plan)
        await self.runtime.reload(plan)


@contextlib.asynccontextmanager
async def world(document, folder=None, epoch=EPOCH, store=None, controls=None, wait=True, look_up=in_dns, **apps):
    """`apps` are the engines, by backend name; those left out are simulated. `controls` are by name and rank."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, engines, requests = Path(folder or scratch), {}, Counter()

        def connect(backend, address):
            if address != backend.address:
                return controls[backend.name, address.port - backend.control_address(0).port]
            return engines.get(backend.name) or engines.setdefault(
                backend.name, MemoryTransport(apps.get(backend.name) or SimApp())
            )

        controls = controls or {(name, 0): MemoryTransport(app) for name, app in apps.items()}

        def rng_for(name):
            requests[name] += 1
            return random.Random(f"{name} {requests[name]}")

        store = store or InlineStore(folder / "store.db")
        runtime = Runtime(
            store,
            CONTROLS,
            connect=connect,
            epoch=epoch,
            rng_for=rng_for,
            offloader=InProcess(),
            look_up=look_up,
        )
        try:
            await runtime.start(plan_of(document, folder))
            for each in (replica.engine for replica in runtime.fleet.current.values()):
                if wait and not getattr(apps.get(each.name), "hangs", False):
                    await each.checked.wait()
            yield World(runtime, engines, folder)
        finally:
            await runtime.close()
