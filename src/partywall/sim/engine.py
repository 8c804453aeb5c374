"""Continuous batching, a prefix cache and speculation. Every leak has a switch, so each has a sealed twin."""

import asyncio
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from partywall.net.clock import now, sleep_until

_DRAFT_CONTEXT = 3
_DRAFT_LENGTH = 4
_DRAFT_POOL_SIZE = 50_000
_GRAMMARS_KEPT = 1000
Drafts = dict[tuple[str, ...], str]


@dataclass(frozen=True)
class SimSettings:
    """Times are seconds. A step costs `step`, plus `prefill` a new prompt token, plus `decode` a request."""

    step: float = 0.002
    prefill: float = 0.00005
    decode: float = 0.0003
    jitter: float = 0.0002
    max_batch: int = 8
    context: int = 8192
    block: int = 16
    cache_blocks: int = 4096
    cache: Literal["shared", "per_key", "off"] = "shared"
    """`per_key` is separate storage: a key's entries are neither found nor evicted by another."""
    unsalted_routes: tuple[str, ...] = ()
    contention: bool = True
    """False gives each key an engine of its own."""
    priorities: bool = True
    speculation: Literal["none", "private", "shared_pool"] = "none"
    grammars: Literal["shared", "per_key", "off"] = "shared"
    """The cache of compiled schemas and tools."""
    compile: float = 0.00001
    """For each byte of a schema."""
    mask: float = 0.0
    """For each token of a request with a grammar."""
    samples: bool = False
    """Draw each token at random: from the request's seed, or else from one stream for all."""
    plugin: bool = True
    report_cache: bool = True
    padded_events: bool = False
    crosstalk: bool = False
    """Reply with the previous request's prompt."""
    seed: int = 0


@dataclass(eq=False)
class Job:
    key: str
    salt: str
    prompt: list[str]
    output: list[str]
    priority: int
    emit: Callable[[list[str]], None]
    done: asyncio.Event = field(default_factory=asyncio.Event)
    cached: int = 0
    produced: int = 0
    drafts: Drafts = field(default_factory=dict)


class Engine:
    def __init__(self, settings: SimSettings) -> None:
        self.settings = settings
        self._rng = random.Random(settings.seed)
        self._caches: dict[str, OrderedDict[int, None]] = {}
        self._pool: Drafts = {}
        self._grammars: OrderedDict[int, None] = OrderedDict()
        self._waiting: dict[str, list[Job]] = {}
        self._runners: set[asyncio.Task[None]] = set()
        self.active: set[Job] = set()

    async def compile_grammar(self, key: str, grammar: bytes) -> None:
        settings = self.settings
        entry = hash((key if settings.grammars == "per_key" else "", grammar))
        if entry not in self._grammars or settings.grammars == "off":
            await sleep_until(now() + settings.compile * len(grammar))
            self._grammars[entry] = None
        if len(self._grammars) > _GRAMMARS_KEPT:
            self._grammars.popitem(last=False)

    async def run(self, job: Job) -> None:
        """Returns when the job is finished, or when someone sets `job.done` to abort it."""
        group = "" if self.settings.contention else job.key
        if group not in self._waiting:
            self._waiting[group] = []
            runner = asyncio.create_task(self._serve(group))
            self._runners.add(runner)
            runner.add_done_callback(self._runners.discard)
        self._waiting[group].append(job)
        self.active.add(job)
        try:
            await job.done.wait()
        finally:
            self.active.discard(job)

    async def _serve(self, group: str) -> None:
        settings, waiting = self.settings, self._waiting[group]
        batch: list[Job] = []
        while batch or waiting:
            if settings.priorities:
                waiting.sort(key=lambda job: job.priority)
            cost = settings.step + abs(self._rng.gauss(0, settings.jitter))
            while waiting and len(batch) < settings.max_batch:
                batch.append(job := waiting.pop(0))
                cost += settings.prefill * (len(job.prompt) - self._look_up(job))
            await sleep_until(now() + cost + settings.decode * len(batch))
            for job in batch:
                if not job.done.is_set():
                    self._advance(job)
            batch = [job for job in batch if not job.done.is_set()]
        del self._waiting[group]

    def _look_up(self, job: Job) -> int:
        settings = self.settings
        if settings.cache == "off":
            return 0
        blocks = self._caches.setdefault(job.key if settings.cache == "per_key" else "", OrderedDict())
        chain = hash(job.salt)
        for end in range(settings.block, len(job.prompt), settings.block):
            chain = hash((chain, *job.prompt[end - settings.block : end]))
            if chain in blocks and job.cached == end - settings.block:
                job.cached = end
            blocks[chain] = None
            blocks.move_to_end(chain)
        while len(blocks) > settings.cache_blocks:
            blocks.popitem(last=False)
        return job.cached

    def _advance(self, job: Job) -> None:
        start = job.produced
        job.produced = min(len(job.output), start + 1 + self._accepted_drafts(job))
        job.emit(job.output[start : job.produced])
        if job.produced == len(job.output):
            job.done.set()

    def _accepted_drafts(self, job: Job) -> int:
        if self.settings.speculation == "none":
            return 0
        if len(self._pool) > _DRAFT_POOL_SIZE:
            self._pool.clear()
        drafts = self._pool if self.settings.speculation == "shared_pool" else job.drafts
        text, known = job.prompt + job.output, len(job.prompt) + job.produced
        learn_from = known - _DRAFT_LENGTH - 1 if job.produced else 0
        for i in range(max(learn_from, _DRAFT_CONTEXT), known):
            drafts[tuple(text[i - _DRAFT_CONTEXT : i])] = text[i]
        if not job.produced:
            return 0
        end = known
        while (
            end < min(len(text), known + _DRAFT_LENGTH)
            and drafts.get(tuple(text[end - _DRAFT_CONTEXT : end])) == text[end]
        ):
            end += 1
        return end - known
