"""Load an engine to a policy's worst case, and find the times that it can keep.

Requests go through the gateway's own upstream path and are cut into the units that pacing releases, so
what is measured is what a deadline would have judged.
"""

import asyncio
import math
import random
import string
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from partywall.calibrate.shares import ShareCalibration, ShareProposal
from partywall.errors import UserError
from partywall.gateway.engine.backend import Backend, network
from partywall.gateway.engine.control import control_address, control_over_network, share_seal
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.supervisor import Supervisor
from partywall.gateway.engine.ticket import Ticket, Unattended
from partywall.gateway.offload import InProcess
from partywall.gateway.refusal import Refusal
from partywall.gateway.release.buffer import ReplyBuffer, buffer_for
from partywall.gateway.store.leases import LocalLeases
from partywall.isolation.calendar import Demand
from partywall.isolation.costs import RESUMED_BYTES_PER_TOKEN, Costs
from partywall.net.address import Address
from partywall.net.clock import now
from partywall.net.response import Transport
from partywall.policy.editing import editing, merge
from partywall.policy.plan import MASKED_MAX_TOKENS, BackendPlan, Plan
from partywall.policy.values import format_duration, whole_ms
from partywall.wire.dialect import Stamp
from partywall.wire.routes import CHAT
from partywall.wire.shape import Json, encode
from partywall.wire.words import random_text

_MARGIN = 1.05
_SEGMENT_TOKENS = 64
_SMALLEST_BYTES = 200
_UNCAPPED_BYTES = 4096
_STEPS = 40
_TEMPLATE_TOKENS = 64
_PROSE_BYTES_PER_TOKEN = 4
_LATER_REQUESTS = 3


class TimedReply(NamedTuple):
    size: int
    times: list[float]
    """When each unit was in, and last the end, from the request's start."""


@dataclass(frozen=True)
class Proposal:
    first_token: float
    per_prompt_kb: float
    per_token: float
    window: float
    concurrency: int
    samples: int
    missed: int


class _Stopwatch:
    def __init__(self, buffer: ReplyBuffer) -> None:
        self._buffer, self._start = buffer, now()
        self.times: list[float] = []

    def add(self, event: Json) -> None:
        self._buffer.add(event)
        self.times += [now() - self._start] * (self._buffer.units - len(self.times))

    def stop(self) -> list[float]:
        return [*self.times, now() - self._start]


class Calibration:
    def __init__(self, plan: BackendPlan, transport: Transport, rng: random.Random, dense: bool) -> None:
        """`dense` prompts have a token for nearly every byte, as one built to be expensive would."""
        self._plan, self._rng, self._dense = plan, rng, dense
        self._backend = Backend(plan, transport, LocalLeases(), InProcess(), None)
        self._bytes = max(
            m.max_bytes if m.masked or m.rules.scheduling.max_prompt_kb else _UNCAPPED_BYTES for m in plan.members
        )
        self._tokens = max(member.max_tokens or MASKED_MAX_TOKENS for member in plan.members)
        self._samples: list[TimedReply] = []

    async def run(self, requests: int, seconds: float, miss_rate: float) -> Proposal:
        if problem := await Supervisor(self._backend).describe():
            raise UserError(f"the backend {self._plan.name}: {problem}")
        concurrency = max(self._plan.concurrency.values())
        if self._backend.pins_slots:
            concurrency = self._backend.total_slots if self._plan.turns else min(concurrency, self._backend.total_slots)
        deadline = now() + seconds
        try:
            await asyncio.gather(*(self._measure(self._bytes) for _ in range(concurrency)))
            self._samples.clear()  # The engine was warming up.
            self._left = requests
            while not self._samples or (self._left > 0 and now() < deadline):
                self._left -= concurrency
                await asyncio.gather(*(self._keep_busy(deadline) for _ in range(concurrency)))
        except Refusal as refusal:
            raise UserError(f"at the policy's largest request, {refusal.message}; {self._what_fits()}") from None
        return propose(self._samples, miss_rate, self._bytes, self._tokens, concurrency)

    def _what_fits(self) -> str:
        if not (context := self._backend.context_tokens.get(self._backend.first_model)):
            return "lower max_prompt_kb or max_tokens"
        tokens = min(self._tokens, context // 2)
        size = (context - tokens - _TEMPLATE_TOKENS) * (1 if self._dense else _PROSE_BYTES_PER_TOKEN)
        fitting = f"`max_prompt_kb: {math.floor(10 * size / 1024) / 10:g}` and `max_tokens: {tokens}`"
        return f"its context of {context:,} tokens fits {fitting}"

    async def _keep_busy(self, deadline: float) -> None:
        # The worst for a first token is that every lane starts a largest prompt at once, and paced lanes
        # that once started together stay in step. So each round opens that way.
        await self._measure(self._bytes)
        for _ in range(_LATER_REQUESTS):
            if self._left <= 0 or now() >= deadline:
                return
            self._left -= 1
            await self._measure(self._rng.choice([self._bytes, self._bytes, min(self._bytes, _SMALLEST_BYTES)]))

    async def _measure(self, size: int) -> None:
        backend, rng = self._backend, self._rng
        # Short replies bring the next prompt sooner, which is what stalls the others.
        tokens = self._tokens if rng.random() < 0.5 else rng.randint(1, self._tokens)
        request = {"model": backend.engine_model(None), **CHAT.simple_request("", tokens)}
        if "ignore_eos" not in backend.adapter.unsupported and backend.config.engine != "openai":
            request["ignore_eos"] = True
        room = max(8, size - len(encode(request)))
        text = "".join(rng.choices(string.digits, k=room)) if self._dense else random_text(rng, room // 5)
        request["messages"][0]["content"] = text
        demand = Demand(Costs(self._plan.rules.timing, size), tokens, "")
        slots = range(backend.total_slots) if backend.pins_slots else None
        ticket = Ticket(backend, CHAT, request, Stamp("", 0, ""), demand, None, slots, streamed=True)
        stopwatch = _Stopwatch(buffer_for(ticket, self._plan.rules.timing.bytes_per_token))
        await fetch(ticket, stopwatch, Unattended())
        self._samples.append(TimedReply(len(encode(request)), stopwatch.stop()))


def propose(samples: list[TimedReply], miss_rate: float, largest: int, tokens: int, concurrency: int) -> Proposal:
    """The schedule that ends soonest, on average, among those that few enough samples would have missed."""
    spare = math.floor(miss_rate * len(samples))
    slowest_gap = max((sample.times[-1] - sample.times[0]) / max(1, len(sample.times) - 1) for sample in samples)
    slowest_kb = max(sample.times[0] * 1024 / sample.size for sample in samples if sample.size > largest / 2)
    mean_kb = sum(sample.size for sample in samples) / len(samples) / 1024
    mean_units = sum(len(sample.times) - 1 for sample in samples) / len(samples)
    best = (math.inf, 0.0, 0.0, 0.0)
    for per_token in {whole_ms(slowest_gap * step / _STEPS) for step in range(1, _STEPS + 1)}:
        leads = [max(at - i * per_token for i, at in enumerate(sample.times)) for sample in samples]
        for per_kb in (slowest_kb * step / 10 for step in range(11)):
            needs = sorted(lead - per_kb * sample.size / 1024 for lead, sample in zip(leads, samples, strict=True))
            first = max(0.0, needs[-1 - spare])
            # The first token counts twice: it is what a person waits for.
            best = min(best, (2 * (first + per_kb * mean_kb) + per_token * mean_units, first, per_kb, per_token))
    first, per_kb, per_token = (whole_ms(value * _MARGIN) for value in best[1:])
    missed = sum(
        any(at > first + per_kb * sample.size / 1024 + i * per_token for i, at in enumerate(sample.times))
        for sample in samples
    )
    longest_prefill = first + per_kb * (largest + RESUMED_BYTES_PER_TOKEN * tokens) / 1024
    # Room for the largest prompt, at least as long again of output, and the guard.
    window = (longest_prefill + max(longest_prefill, min(tokens, _SEGMENT_TOKENS) * per_token)) / 0.9
    return Proposal(first, per_kb, per_token, whole_ms(window), concurrency, len(samples), missed)


async def calibrate_plan(
    plan: Plan,
    requests: int,
    seconds: float,
    miss_rate: float,
    dense: bool,
    authorized: bool,
    tick: float | None = None,
) -> dict[str, Proposal | ShareProposal]:
    backends = [b for b in plan.backends if b.has_shares or b.masked or any(member.padded for member in b.members)]
    if not backends:
        raise UserError("this policy has no deadlines: it needs a sensitive tenant, or pad_to_quantum: all_requests")
    for backend in backends:
        Address.parse(backend.config.url).require_permission(authorized)
        if backend.has_shares:
            control_address(backend, 0).require_permission(authorized)
    proposals: dict[str, Proposal | ShareProposal] = {}
    for backend in backends:
        engine, rng = network(plan)(backend), random.Random()
        if backend.has_shares:
            control, epoch = control_over_network(backend, 0), time.time() - now()
            calibration = ShareCalibration(backend, engine, control, share_seal(), epoch, rng)
            proposals[backend.name] = await calibration.run(requests, seconds, miss_rate, dense, tick)
        else:
            proposals[backend.name] = await Calibration(backend, engine, rng, dense).run(requests, seconds, miss_rate)
    return proposals


def as_policy(proposals: dict[str, Proposal | ShareProposal]) -> dict[str, Any]:
    """The keys to merge into the policy. Of several backends with deadlines, the slowest decides."""
    document: dict[str, Any] = {}
    if timed := [each for each in proposals.values() if isinstance(each, Proposal)]:

        def slowest(field: str) -> str:
            return format_duration(max(getattr(each, field) for each in timed))

        document["serving_isolation_policy"] = {
            "scheduling": {"window": slowest("window"), "shared_window": slowest("window")},
            "timing": {field: slowest(field) for field in ("first_token", "per_prompt_kb", "per_token")},
        }
    ticked = {name: each for name, each in proposals.items() if isinstance(each, ShareProposal)}
    if ticked:
        document["backends"] = [{"name": name, "ticks": each.as_policy()} for name, each in ticked.items()]
    return document


def write_into(path: Path, keys: dict[str, Any]) -> None:
    with editing(path) as (document, _):
        merge(document, {name: values for name, values in keys.items() if name != "backends"})
        for measured in keys.get("backends", ()):
            for backend in document["backends"]:
                if str(backend["name"]) == measured["name"]:
                    merge(backend, {"ticks": measured["ticks"]})
