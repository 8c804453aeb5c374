"""A simulated vLLM with Partywall's scheduler. It runs the product's own dispatcher, over simulated schedulers."""

import asyncio
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

from partywall.controls.shares.core.controller import Controller
from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.messages import Mark, microseconds
from partywall.controls.shares.core.step_cost import StepCost, Work
from partywall.controls.shares.core.table import GRAMMAR_BURST_SECONDS, Capacity
from partywall.controls.shares.seal import Seal
from partywall.net.clock import now, sleep_until
from partywall.sim.batcher import Batchers, Sequence
from partywall.sim.engine import Job, SimSettings

_IDLE_STEP_SECONDS = 0.001


@dataclass(frozen=True)
class SchedulerSettings:
    secret: bytes
    epoch: float
    """With the loop's time, this gives the time of day."""
    sequences: int = 64
    tokens: int = 2048
    per_request: float = 0.0003
    """The API server's seconds for each request, one after another: a queue that every share stands in."""


class SharedEngine:
    def __init__(self, engine: SimSettings, settings: SchedulerSettings) -> None:
        self._engine, self._settings, self._seal = engine, settings, Seal(settings.secret)
        self.cost = StepCost(1000 * engine.step, 0, 1000 * engine.prefill, 1000 * engine.decode, 0, 0)
        self._rng = random.Random(engine.seed)
        self.batchers = Batchers(Capacity(engine.cache_blocks, settings.sequences, settings.tokens), engine.block)
        self.dispatcher = Dispatcher[Sequence](self.batchers, f"simulated-{self._rng.getrandbits(32)}")
        self._controller = Controller(self.dispatcher, self.batchers.tokens_in)
        self._jobs: dict[str, tuple[Job, Callable[[Mark], None]]] = {}
        self._ids = itertools.count()
        self._api_server = asyncio.Lock()
        self._runner: asyncio.Task[None] | None = None

    def answer(self, message: bytes) -> tuple[int, bytes]:
        return self._seal.answer(self._controller, message, self._now)

    async def run(self, job: Job, stamp: object, compiling: float, marked: Callable[[Mark], None]) -> None:
        """Returns when the job is finished, or when someone sets `job.done` to abort it."""
        block, chain, blocks = self._engine.block, hash(job.salt), []
        for end in range(block, len(job.prompt), block):
            blocks.append(chain := hash((chain, *job.prompt[end - block : end])))
        sequence = Sequence(str(next(self._ids)), len(job.prompt), len(job.output), blocks, ready=not compiling)
        sequence.mask = self._engine.mask if compiling else 0.0
        async with self._api_server:
            await sleep_until(now() + self._settings.per_request)
        if compiling:
            asyncio.get_running_loop().call_later(compiling, setattr, sequence, "ready", True)
        self._jobs[sequence.id] = job, marked
        self._controller.carry_out_orders()
        self.dispatcher.add(sequence.id, sequence, self._seal.read_stamp(stamp), self._now())
        if not self._runner or self._runner.done():
            self._runner = asyncio.create_task(self._serve())
        await job.done.wait()
        del self._jobs[sequence.id]
        self.dispatcher.abort(sequence.id)

    async def _serve(self) -> None:
        dispatcher = self.dispatcher
        while dispatcher.has_work:
            time = dispatcher.next_time(self._now())
            await sleep_until(time / 1e6 - self._settings.epoch)
            began = self._now()
            self._controller.carry_out_orders()
            work, ended = dispatcher.step(time)
            await sleep_until(now() + self._seconds(work))
            self._controller.record(work, time, began, self._now())
            for batcher in self.batchers.shares.values():
                sampled, (_, finished) = batcher.sampled, batcher.settle()
                for sequence in sampled:
                    if sequence.mask > GRAMMAR_BURST_SECONDS and sequence not in finished:
                        dispatcher.end(dispatcher.entries[sequence.id], "slow_grammar", late=True)
                        continue
                    mark = dispatcher.mark(dispatcher.entries[sequence.id], time, sequence.cached)
                    if sequence in finished:
                        dispatcher.forget(sequence.id)
                    self._send(sequence, mark, batcher.produced(sequence))
            for entry, mark in ended:
                self._send(entry.request, mark, 0)

    def _send(self, sequence: Sequence, mark: Mark, produced: int) -> None:
        if sequence.id not in self._jobs:
            return
        job, marked = self._jobs[sequence.id]
        marked(mark)
        if not mark.ending:
            job.cached, job.produced = sequence.cached or 0, produced
            job.emit([job.output[job.produced - 1]])
        if sequence.id not in self.dispatcher.entries:
            job.done.set()

    def _seconds(self, work: Work) -> float:
        if not work.tokens:
            return _IDLE_STEP_SECONDS
        return self.cost.of(work) / 1000 + abs(self._rng.gauss(0, self._engine.jitter))

    def _now(self) -> int:
        return microseconds(self._settings.epoch + now())
