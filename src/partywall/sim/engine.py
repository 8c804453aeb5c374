"""Run a stepper on the event loop's clock. Every leak has a setting that closes it, so both cases can be tested."""

import asyncio
import itertools
import random
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from partywall.controls.shares.core.messages import Mark, Stamp, microseconds
from partywall.controls.shares.core.step_cost import StepCost, Work
from partywall.controls.shares.core.table import Capacity
from partywall.net.clock import now, sleep_until
from partywall.sim.batcher import Cache, Sequence, evict
from partywall.sim.stepper import Stepper
from partywall.sim.tiers import Shape
from partywall.wire.words import WORDS

_IDLE_STEP_SECONDS = 0.001
_DRAFT_CONTEXT = 3
_DRAFT_LENGTH = 4
_DRAFT_POOL_SIZE = 50_000
_GRAMMARS_KEPT = 1000
_TOKENS_PER_TIE = 8
Drafts = dict[tuple[str, ...], str]


@dataclass(frozen=True)
class SimSettings:
    """Times are seconds. A step costs `step`, plus `prefill` a token computed, plus `decode` a request."""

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
    """`grammars` sets who shares the cache of compiled schemas and tools."""
    compile: float = 0.00001
    """Compiling takes this long for each byte of a schema."""
    mask: float = 0.0
    """A grammar's mask takes this long for each token."""
    samples: bool = False
    """Draw each token at random: from the request's seed, or else from one stream for all."""
    plugin: bool = True
    tier: Shape | None = None
    counter: Literal["id", "hex_id", "header", "usage"] | None = None
    """`counter` sets where a reply shows how many requests the engine has had."""
    batch_text: bool = False
    """If set, greedy text depends on whether other requests run beside it."""
    rounding: Callable[[Work], object] | None = None
    """Text and logprobs depend on this function of each token's forward pass. With None they are exact."""
    chunk_floor: float = 0.0
    """A forward pass with a chunk of a prompt takes at least this long."""
    sealed: bool = False
    """If set, `tier`, `counter` and `batch_text` depend only on requests with the same key."""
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
    grammar: bytes
    stamp: object
    emit: Callable[[list[str], Mark | None], None]
    done: asyncio.Event = field(default_factory=asyncio.Event)
    cached: int = 0
    produced: int = 0
    sent: int = 0
    errors: list[int] = field(default_factory=list)
    """Each token so far has a number that stands for the rounding errors of all the passes up to it."""
    known: int = 0
    """The second cache tier holds this many of the prompt's tokens."""
    drafts: Drafts = field(default_factory=dict)


class Engine:
    def __init__(self, settings: SimSettings, epoch: float = 0.0) -> None:
        self.settings, self._epoch = settings, epoch
        self._rng, self._ids = random.Random(settings.seed), itertools.count()
        self._caches, self._grammars = defaultdict[str, Cache](Cache), Cache()
        self._pool: Drafts = {}
        whole = Capacity(sys.maxsize, settings.max_batch, sys.maxsize)
        self._steppers = defaultdict[str, Stepper](lambda: Stepper(self._milliseconds, whole, settings.block))
        self._runners: dict[Stepper, asyncio.Task[None]] = {}
        self._jobs: dict[Sequence, Job] = {}
        self.active = self._jobs.keys()
        self.slowdown, self.paused_until = 1.0, 0.0
        """These two can be set while the engine runs, to slow its steps or to stall it."""

    def keys_running(self) -> list[str]:
        return [job.key for job in self._jobs.values()]

    async def run(self, job: Job) -> None:
        """Returns when the job is finished, or when someone sets `job.done` to abort it."""
        block, chain, blocks = self.settings.block, hash(job.salt), []
        for end in range(block, len(job.prompt), block):
            blocks.append(chain := hash((chain, *job.prompt[end - block : end])))
        sequence = Sequence(str(next(self._ids)), max(1, len(job.prompt)), len(job.output), blocks, known=job.known)
        stepper, stamp = await self._receive(job, sequence)
        self._jobs[sequence] = job
        stepper.dispatcher.add(sequence.id, sequence, stamp, self._now(), has_grammar=bool(job.grammar))
        if stepper not in self._runners:
            self._runners[stepper] = asyncio.create_task(self._serve(stepper))
        try:
            await job.done.wait()
        finally:
            del self._jobs[sequence]
            stepper.dispatcher.abort(sequence.id)

    async def _receive(self, job: Job, sequence: Sequence) -> tuple[Stepper, Stamp | None]:
        """Do all that happens to a request before the dispatcher gets it."""
        settings = self.settings
        grammar = job.key if settings.grammars == "per_key" else "", job.salt * settings.plugin, job.grammar
        if job.grammar and (grammar not in self._grammars or settings.grammars == "off"):
            await sleep_until(now() + settings.compile * len(job.grammar))
            self._grammars[grammar] = None
            evict(self._grammars, _GRAMMARS_KEPT)
        sequence.priority = job.priority if settings.priorities else 0
        if settings.cache == "off":
            sequence.blocks = ()
        sequence.cache = self._caches[job.key if settings.cache == "per_key" else ""]
        return self._steppers["" if settings.contention else job.key], None

    async def _serve(self, stepper: Stepper) -> None:
        while stepper.dispatcher.has_work:
            await self._wait_until(time := stepper.next_time(self._now()))
            work = await self._step(stepper, time)
            for sequence, mark in stepper.settle_with_marks(self._now()):
                if (job := self._jobs.get(sequence)) and not job.done.is_set():
                    self._send(stepper, sequence, job, mark)
            for cache in self._caches.values():
                evict(cache, self.settings.cache_blocks)
            if not work.tokens and stepper.dispatcher.has_work:
                await asyncio.sleep(_IDLE_STEP_SECONDS)
        del self._runners[stepper]

    async def _step(self, stepper: Stepper, time: int) -> Work:
        work = stepper.begin(time, self._now())
        await self._wait_until(stepper.end)
        await sleep_until(self.paused_until)
        return work

    def _send(self, stepper: Stepper, sequence: Sequence, job: Job, mark: Mark | None) -> None:
        if all(entry.request is not sequence for entry, _, _ in stepper.step.ended):
            job.cached = sequence.cached or 0
            job.produced = min(len(job.output), job.produced + 1 + self._accepted_drafts(job))
            self._round(job, sequence.batch)
        entry = stepper.dispatcher.entries.get(sequence.id)
        if entry and entry.is_withheld and job.produced < len(job.output):
            return
        start, job.sent = job.sent, job.produced
        job.emit(job.output[start : job.produced], mark)
        if job.produced == len(job.output) or not entry:
            stepper.dispatcher.abort(sequence.id)  # With drafts, a reply is whole before its batcher expects.
            job.done.set()

    def _round(self, job: Job, batch: Work) -> None:
        """Simulate rounding errors. Each stays in the request's KV cache, and now and then changes a token."""
        shape = self.settings.rounding(batch) if self.settings.rounding else None
        for position in range(len(job.errors), job.produced):
            job.errors.append(error := zlib.crc32(repr((job.errors[-1:], shape)).encode()))
            if self.settings.rounding and error % _TOKENS_PER_TIE == 0:
                job.output[position] = f" {WORDS[error // _TOKENS_PER_TIE % len(WORDS)]}"

    def _milliseconds(self, work: Work) -> float:
        settings = self.settings
        cost = StepCost(1000 * settings.step, 0, 1000 * settings.prefill, 1000 * settings.decode, 0, 0)
        cost = cost._replace(chunk_floor=1000 * settings.chunk_floor)
        return self.slowdown * cost.of(work) + 1000 * abs(self._rng.gauss(0, settings.jitter))

    def _now(self) -> int:
        return microseconds(self._epoch + now())

    async def _wait_until(self, time: float) -> None:
        await sleep_until(time / 1e6 - self._epoch)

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
