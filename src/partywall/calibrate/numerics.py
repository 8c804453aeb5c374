"""Find out whether an engine's numbers follow its batch: repeat the numerics probe beside neighbours of many shapes.

It runs with no table, so the probe and its neighbours are in the same forward passes.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from partywall.calibrate.driver import Driver
from partywall.calibrate.step_fit import Timed
from partywall.controls.shares.canary import PROBE_TOKENS, completion_ticket, probe_digest, probe_ticket
from partywall.gateway.engine.fetching import fetch

Measure = Callable[[Awaitable[object]], Awaitable[list[Timed]]]
"""A `Measure` awaits some work, and returns the steps that the engine took meanwhile."""
# A kernel can change its plan at any one size. Beyond CUDA graphs' 512 tokens, sizes are only sampled.
_EVERY_CHUNK_UP_TO, _MOST_DECODERS, _LONGEST_NEIGHBOUR = 512, 256, 24_000
_ROUNDS, _SHORT_PROMPT, _DECODES_BESIDE = 6, 8, 16
_TOKEN_IDS = range(100, 1000)


class Numerics(NamedTuple):
    digest: str | None
    """The digest is None unless the engine has passed."""
    finding: str


class _Failed(Exception):
    """The message says why the engine has not passed."""


class NumericsCheck:
    def __init__(self, driver: Driver, measure: Measure, context: int, sequences: int, step_tokens: int) -> None:
        self._driver, self._measure, self._sequences = driver, measure, sequences
        self._longest = min(context - 2 * PROBE_TOKENS, _LONGEST_NEIGHBOUR)
        self._chunks = set(range(2, 1 + min(_EVERY_CHUNK_UP_TO, self._longest, step_tokens - 2)))
        self._digest: str | None = None
        self._probes = 0

    async def run(self) -> Numerics:
        try:
            await self._probe("alone")
            await self._beside_every_chunk()
            await self._beside("long prompts", self._read_long_prompts)
            await self._beside("other replies", self._decode_in_every_number)
        except* _Failed as failures:
            self._digest, finding = None, str(failures.exceptions[0])
        else:
            finding = f"{self._probes} probes gave the same logprobs beside neighbours of many shapes"
        return Numerics(self._digest, finding)

    async def _beside_every_chunk(self) -> None:
        """The engine's own record of its steps shows which sizes have really met a probe."""
        missing = set(self._chunks)

        async def read_each() -> None:
            for size in sorted(missing):
                await self._neighbour(size, 1)

        for _ in range(_ROUNDS):
            steps = await self._beside("a chunk of a prompt", read_each)
            missing -= {work.tokens - work.sequences + 1 for work, _ in steps if work.chunks == 1 < work.sequences}
            if not missing:
                return
        raise _Failed(f"the probe never shared a forward pass with a chunk of {min(missing)} tokens")

    async def _read_long_prompts(self) -> None:
        size = self._longest
        while size > _EVERY_CHUNK_UP_TO:
            await self._neighbour(size, _DECODES_BESIDE)
            size = size * 2 // 3

    async def _decode_in_every_number(self) -> None:
        """Replies that end one after another take the batch through its sizes."""
        count = min(_MOST_DECODERS, self._sequences - 2, self._longest // 2)
        async with asyncio.TaskGroup() as tasks:
            for number in range(count):
                tasks.create_task(self._neighbour(_SHORT_PROMPT, count + number))

    async def _beside(self, what: str, neighbours: Callable[[], Awaitable[None]]) -> list[Timed]:
        is_over = False

        async def keep_probing() -> None:
            while not is_over:
                await self._probe(f"beside {what}")

        async def together() -> None:
            nonlocal is_over
            async with asyncio.TaskGroup() as tasks:
                # Two probe loops run out of phase, so that one probe is in the engine while the other is in transit.
                for _ in range(2):
                    tasks.create_task(keep_probing())
                    await self._neighbour(_SHORT_PROMPT, _DECODES_BESIDE)
                await neighbours()
                is_over = True

        return await self._measure(together())

    async def _probe(self, where: str) -> None:
        digest = probe_digest(await fetch(probe_ticket(self._driver.engine, 0)))
        if not digest:
            raise _Failed("the probe's reply had no logprobs")
        self._digest, self._probes = self._digest or digest, self._probes + 1
        if digest != self._digest:
            raise _Failed(f"the probe's logprobs changed {where}")

    async def _neighbour(self, prompt: int, reply: int) -> None:
        await fetch(completion_ticket(self._driver.engine, 0, self._driver.rng.choices(_TOKEN_IDS, k=prompt), reply))
