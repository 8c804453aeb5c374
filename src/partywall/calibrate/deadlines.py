"""Load an engine to a policy's worst case, and find the times that it can keep.

Requests go through the gateway's own upstream path and are cut into the units that pacing releases, so
what is measured is what a deadline would have judged.
"""

import asyncio
import math
from dataclasses import dataclass
from typing import NamedTuple

from partywall.calibrate.driver import TEMPLATE_TOKENS, Driver, to_the_cap
from partywall.controls.core.demand import RESUMED_BYTES_PER_TOKEN
from partywall.controls.padding.buffer import ReplyBuffer, buffer_for
from partywall.errors import UserError
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.ticket import Sink, own_ticket
from partywall.gateway.refusal import Refusal
from partywall.net.clock import now
from partywall.policy.plan import MASKED_MAX_TOKENS
from partywall.policy.values import whole_ms
from partywall.wire.routes import CHAT
from partywall.wire.shape import Json, encode

_MARGIN = 1.05
_SEGMENT_TOKENS = 64
_SMALLEST_BYTES = 200
_UNCAPPED_BYTES = 4096
_STEPS = 40
_PROSE_BYTES_PER_TOKEN, _PROSE_BYTES_PER_WORD = 4, 5
_LATER_REQUESTS = 3


class TimedReply(NamedTuple):
    size: int
    times: list[float]
    """These are the seconds from the request's start to each unit's arrival, and then to the reply's end."""


@dataclass(frozen=True)
class Proposal:
    first_token: float
    per_prompt_kb: float
    per_token: float
    window: float
    concurrency: int
    samples: int
    missed: int


class _Stopwatch(Sink):
    def __init__(self, buffer: ReplyBuffer) -> None:
        self._buffer, self._start = buffer, now()
        self.times: list[float] = []

    def add(self, event: Json) -> None:
        self._buffer.add(event)
        self.times += [now() - self._start] * (self._buffer.units - len(self.times))

    def stop(self) -> list[float]:
        return [*self.times, now() - self._start]


class DeadlineCalibration:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._plan, self._engine, self._rng = driver, driver.plan, driver.engine, driver.rng
        members = driver.plan.members
        self._bytes = max(
            m.max_bytes if m.masked or m.rules.scheduling.max_prompt_kb else _UNCAPPED_BYTES for m in members
        )
        self._tokens = max(member.max_tokens or MASKED_MAX_TOKENS for member in members)
        self._samples: list[TimedReply] = []

    async def run(self, requests: int, seconds: float, miss_rate: float) -> Proposal:
        concurrency = max(self._plan.concurrency.values())
        if self._engine.pins_slots:
            concurrency = self._engine.total_slots if self._plan.turns else min(concurrency, self._engine.total_slots)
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
        if not (context := self._driver.context):
            return "lower max_prompt_kb or max_tokens"
        tokens = min(self._tokens, context // 2)
        size = (context - tokens - TEMPLATE_TOKENS) * (1 if self._driver.dense else _PROSE_BYTES_PER_TOKEN)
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
        backend, rng = self._engine, self._rng
        # Short replies bring the next prompt sooner, which is what stalls the others.
        tokens = self._tokens if rng.random() < 0.5 else rng.randint(1, self._tokens)
        request = {"model": backend.engine_model(None), **CHAT.simple_request("", tokens), **to_the_cap(self._plan)}
        room = max(8, size - len(encode(request)))
        request["messages"][0]["content"] = self._driver.text(room, _PROSE_BYTES_PER_WORD)
        slots = range(backend.total_slots) if backend.pins_slots else None
        ticket = own_ticket(backend, CHAT, request, None, slots=slots, streamed=True)
        stopwatch = _Stopwatch(buffer_for(ticket, self._plan.rules.timing.bytes_per_token))
        await fetch(ticket, stopwatch)
        self._samples.append(TimedReply(len(encode(request)), stopwatch.stop()))


def propose(samples: list[TimedReply], miss_rate: float, largest: int, tokens: int, concurrency: int) -> Proposal:
    """Find the schedule that ends soonest on average, among those that at most `miss_rate` of the samples miss."""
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
    # A window holds the largest prompt, at least as much time again for output, and the guard.
    window = (longest_prefill + max(longest_prefill, min(tokens, _SEGMENT_TOKENS) * per_token)) / 0.9
    return Proposal(first, per_kb, per_token, whole_ms(window), concurrency, len(samples), missed)
