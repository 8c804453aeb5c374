"""A simulated vLLM with Partywall's scheduler: it reads stamps, and takes its table from the control connection."""

import asyncio
from dataclasses import dataclass

from partywall.controls.shares.core.controller import Controller
from partywall.controls.shares.core.messages import Stamp
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import Capacity
from partywall.controls.shares.seal import Seal
from partywall.net.clock import now, sleep_until
from partywall.sim.batcher import Sequence
from partywall.sim.engine import Engine, Job, SimSettings
from partywall.sim.stepper import Stepper


@dataclass(frozen=True)
class SchedulerSettings:
    secret: bytes
    epoch: float
    """The epoch plus the event loop's time is the time of day."""
    sequences: int = 64
    tokens: int = 2048
    per_request: float = 0.0003
    """The API server spends this many seconds on each request, one at a time, in a queue that all shares wait in."""
    is_invariant: bool = False
    """If set, the scheduler claims batch invariance. The engine's `rounding` decides whether that is true."""


class SharedEngine(Engine):
    """Shares decide what is cached and who goes first here, so the `SimSettings` for those do not apply."""

    def __init__(self, engine: SimSettings, settings: SchedulerSettings) -> None:
        super().__init__(engine, settings.epoch)
        self._per_request, self._seal, self._api_server = settings.per_request, Seal(settings.secret), asyncio.Lock()
        whole = Capacity(engine.cache_blocks, settings.sequences, settings.tokens)
        self._stepper = Stepper(self._milliseconds, whole, engine.block, f"simulated-{self._rng.getrandbits(32)}")
        self.batchers, self.dispatcher = self._stepper.batchers, self._stepper.dispatcher
        self.batchers.is_invariant = settings.is_invariant
        self._controller = Controller(self.dispatcher, self.batchers.tokens_in)

    def answer(self, message: bytes) -> tuple[int, bytes]:
        return self._seal.answer(self._controller, message, self._now)

    async def _receive(self, job: Job, sequence: Sequence) -> tuple[Stepper, Stamp | None]:
        async with self._api_server:
            await sleep_until(now() + self._per_request)
        if compiling := self.settings.compile * len(job.grammar):
            sequence.ready, sequence.mask = False, self.settings.mask
            asyncio.get_running_loop().call_later(compiling, setattr, sequence, "ready", True)
        self._controller.carry_out_orders()
        return self._stepper, self._seal.read_stamp(job.stamp)

    async def _step(self, stepper: Stepper, time: int) -> Work:
        began = self._now()
        self._controller.carry_out_orders()
        work = await super()._step(stepper, time)
        self._controller.record(stepper.step, began, self._now())
        return work
