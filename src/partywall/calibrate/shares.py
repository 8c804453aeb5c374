"""Measure an engine with shares: what a step costs, and the hold and allowances that it can keep.

The cost is measured with no table, where no step waits for the clock. The rest is measured under the fitted table, at
a load that the API server can carry, so that no queue of the calibration's own making is taken for the engine's.
"""

import asyncio
import gc
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from partywall.calibrate.api_server import ApiServerTimes
from partywall.calibrate.driver import TEMPLATE_TOKENS, Driver
from partywall.calibrate.forecast import Forecast, forecast
from partywall.calibrate.images import time_images
from partywall.calibrate.numerics import Numerics, NumericsCheck
from partywall.calibrate.share_load import Load, MarkedReply, keep_busy
from partywall.calibrate.step_fit import Timed, fit, margin_for
from partywall.controls.shares.connection import ControlConnection, ControlError
from partywall.controls.shares.core.constants import BUSY
from partywall.controls.shares.core.messages import Order, Proposal, Status, microseconds
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import POOL, Table
from partywall.controls.shares.seal import Seal
from partywall.errors import UserError
from partywall.net.clock import now
from partywall.net.response import Transport
from partywall.policy.plan import step_terms
from partywall.policy.schema import CHUNKS_WAITED_FOR, Ticks
from partywall.policy.values import whole_ms

T = TypeVar("T")
USUAL_SECONDS = 100.0
# These fractions of the time go to each of the four loads that the cost is fitted to, and to the run under the table.
_FOR_EACH_LOAD, _FOR_THE_TABLE = 0.13, 0.38
_LONGEST_PROMPT, _USUAL_PROMPT, _SHORT_PROMPT, _LONG_REPLY = 24_000, 2000, 32, 128
_SLOW_PROMPT_SECONDS = 2.0
_MOST_CLIENTS, _STREAMS, _PREFIXES = 128, 24, 4
_MARGIN = 1.25
_LEAST_GRACE, _LEAST_RELAY, _GATEWAY_SECONDS = 0.03, 0.03, 0.02
# This grace is long enough that no step stalls while the steps' lateness is measured.
_TRIAL_GRACE = 2.0
_TYPICAL_RUN, _SLOW_RUN = 0.5, 0.9
_BAD_MOMENT_SECONDS, _FEWEST_TO_SPARE = 1.0, 200


@dataclass(frozen=True)
class ShareProposal:
    keys: dict[str, Any]
    """These keys become the backend's `ticks`."""
    forecast: Forecast
    samples: int
    missed: int
    numerics: Numerics


class ShareCalibration:
    def __init__(self, driver: Driver, control: Transport, seal: Seal, epoch: float) -> None:
        self._driver, self._plan, self._rng, self._epoch = driver, driver.plan, driver.rng, epoch
        self._load, self._control = Load(driver, seal, epoch), ControlConnection(control, seal, epoch)
        self._proposal, self._streams = Proposal(None, 0), 0
        self._steps: list[tuple[Work, int, int]] = []

    async def run(self, seconds: float, miss_rate: float, tick: float | None) -> ShareProposal:
        status = await self._set(None)
        self._context = min(self._driver.context or status.kv_tokens, status.kv_tokens)
        is_fixed = bool(tick) or not self._plan.rules.scheduling.lending

        api_server = ApiServerTimes(self._load, min(_LONGEST_PROMPT, self._context // 2))
        timed = await self._time_steps(status.whole.sequences, _FOR_EACH_LOAD * seconds, api_server)
        keys: dict[str, Any] = dict(api_server.keys)
        cost = fit(timed, may_bend=not is_fixed)
        # A fixed tick leaves no room when every share is busy, so its cost must cover nearly every run of steps.
        margin = margin_for(cost, timed, _SLOW_RUN if is_fixed else _TYPICAL_RUN)
        megapixels, for_an_image, encoding = await time_images(self._driver, self._load, cost, self._steps_of)
        cost = cost.scaled(margin)._replace(image=round(encoding, 1))
        keys |= {"image_allowance": whole_ms(for_an_image)} if megapixels else {}
        if tick and 1000 * tick <= 1.1 * cost.empty:
            raise UserError(f"an empty step takes {cost.empty:.1f} ms, which leaves nothing of that tick")
        numerics = await self._check_numerics(status)
        fitted: dict[str, Any] = {"step": step_terms(cost)} | (
            {"probe_digest": numerics.digest} if numerics.digest else {}
        )
        fitted |= {"image_megapixels": megapixels} if megapixels else {}
        trial = Ticks.model_validate(fitted | {"hold": "1s", "allowance": "0s"}).model_copy(
            update=keys | {"tick": tick}
        )
        table = self._plan.with_ticks(trial).table
        assert table
        table = table._replace(grace=microseconds(_TRIAL_GRACE))

        replies = await self._stream(table, _FOR_THE_TABLE * seconds)
        lags = [lag / 1e6 for _, _, lag in self._steps]
        lateness = [reply.lateness + _TRIAL_GRACE for reply in replies]
        # A gateway allows for the pool's streams by itself.
        for_streams = CHUNKS_WAITED_FOR * keys["chunk_spacing"] * self._streams
        needs = [each.to_scheduler - keys["allowance_per_kb"] * each.size / 1024 - for_streams for each in replies]
        # One pause of the host holds up every stream, and is a stall: the hold need not cover it.
        spare = max(miss_rate, min(0.1, _STREAMS / max(1, len(replies))))
        grace = whole_ms(max(_LEAST_GRACE, _MARGIN * _all_but(lags, miss_rate)))
        relay = whole_ms(max(_LEAST_RELAY, _MARGIN * _all_but(lateness, spare) - grace))
        allowance = whole_ms(_MARGIN * max(0.0, _all_but(_steady(replies, needs), miss_rate)) + _GATEWAY_SECONDS)
        keys = {"hold": grace + relay + (tick or 0), "relay": relay, "allowance": allowance} | keys
        keys = {
            name: f"{1000 * value:.3f}".rstrip("0").rstrip(".") + "ms"
            for name, value in (({"tick": tick} if tick else {}) | keys).items()
        }
        keys |= fitted | {"kv_tokens": status.kv_tokens, "context_tokens": self._driver.context or status.kv_tokens}
        keys |= {"sequences": status.whole.sequences, "step_tokens": status.whole.tokens, "margin": round(margin, 3)}
        if overhead := _kv_overhead(await self._ask(), table):
            keys["kv_overhead_tokens"] = overhead
        missed = sum(need > allowance for need in needs)
        expected = forecast(self._plan.with_ticks(Ticks.model_validate(keys)))
        return ShareProposal(keys, expected, len(replies), missed, numerics)

    async def _check_numerics(self, status: Status) -> Numerics:
        if self._plan.rules.scheduling.batches == "apart":
            return Numerics(None, "`batches: apart` needs no check")
        if not status.is_invariant:
            return Numerics(None, "vLLM is not in a batch-invariant mode that Partywall trusts (see docs/shares.md)")
        sizes = self._context, status.whole.sequences, status.whole.tokens
        return await NumericsCheck(self._driver, self._steps_of, *sizes).run()

    async def _time_steps(self, sequences: int, seconds: float, api_server: ApiServerTimes) -> list[Timed]:
        """Time steps under loads that each bring out one term of the cost. The API server is timed between loads."""
        load, rng, room = self._load, self._rng, max(_SHORT_PROMPT, self._context - TEMPLATE_TOKENS - _LONG_REPLY)
        many, usual = max(1, min(_MOST_CLIENTS, sequences // 2)), min(room // 2, _USUAL_PROMPT)
        longest = min(room * 3 // 4, _LONGEST_PROMPT)
        prefixes = [load.text(min(room // 2, 2 * _USUAL_PROMPT) >> number) for number in range(_PREFIXES)]

        def one_prompt() -> Awaitable[MarkedReply]:
            return load.send(load.text(load.length(8, longest)), rng.randint(1, 12))

        def a_mixture() -> Awaitable[MarkedReply]:
            return load.send(load.text(load.length(8, usual)), rng.randint(1, _LONG_REPLY // 2))

        def short_contexts() -> Awaitable[MarkedReply]:
            return load.send(load.text(_SHORT_PROMPT), rng.randint(1, _LONG_REPLY))

        def long_contexts() -> Awaitable[MarkedReply]:
            return load.send(rng.choice(prefixes) + load.text(8), rng.randint(_LONG_REPLY // 2, _LONG_REPLY))

        await api_server.measure()
        timed = await self._steps_of(self._read_longer_prompts(longest))
        for client, counts in (
            (one_prompt, [1]),
            (a_mixture, [2, 8]),
            (short_contexts, [many // 4, many]),
            (long_contexts, [many // 16, many // 2]),
        ):
            for count in counts:
                clients = [client] * max(1, min(count, sequences))
                timed += await self._steps_of(keep_busy(clients, seconds / len(counts)))
            await api_server.measure()
        return timed

    async def _read_longer_prompts(self, longest: int) -> None:
        """Send ever longer prompts even if time is short, since a fit to short ones can far overprice a long one."""
        for halvings in reversed(range(max(1, longest // _SHORT_PROMPT).bit_length())):
            began = now()
            await self._load.send(self._load.text(longest >> halvings), 2)
            if now() - began > _SLOW_PROMPT_SECONDS:
                return

    async def _steps_of(self, work: Awaitable[object]) -> list[Timed]:
        await self._ask()
        self._steps = []
        await self._beside_asking(work)
        return [(done, max(1, taken) / 1000) for done, taken, _ in self._steps]

    async def _stream(self, table: Table, seconds: float) -> list[MarkedReply]:
        status, load, rng = await self._set(table), self._load, self._rng

        def client(share: str) -> Awaitable[MarkedReply]:
            room = min(self._context, status.shares[share].largest) - TEMPLATE_TOKENS - _LONG_REPLY
            text = load.text(load.length(8, max(8, min(room // 2, _USUAL_PROMPT))))
            return load.send(text, rng.randint(1, _LONG_REPLY), share, streamed=True)

        # A slow engine gets only as many streams as can each finish a few replies in the time.
        affordable = int(1000 * seconds / table.cost.token / _USUAL_PROMPT)
        streams = self._streams = max(1, min(_STREAMS, affordable, status.shares[POOL].sequences // 2))
        clients: list[Callable[[], Awaitable[MarkedReply]]] = [
            partial(client, share) for share in (*table.shares, *[POOL] * streams)
        ]
        # A gateway allows for what a faster rate would add.
        load.spacing, load.spacing_per_kb = BUSY * load.spacing, BUSY * load.spacing_per_kb
        await load.send(load.text(8), 1, looks_up=True)
        await self._ask()
        self._steps = []
        gc.disable()  # This process's own pauses would be taken for the API server's.
        try:
            return await self._beside_asking(keep_busy(clients, seconds))
        finally:
            gc.enable()

    async def _set(self, table: Table | None) -> Status:
        """Propose the table, and return once it has started."""
        await self._control.ask(Order())
        self._load.epoch = self._epoch + sum(self._control.offset) / 2
        self._proposal = Proposal(table, microseconds(self._load.epoch + now() + 0.5))
        status = await self._ask()
        await asyncio.sleep(1)
        return status

    async def _ask(self) -> Status:
        status = await self._control.ask(Order(proposal=self._proposal, measure=True))
        if status.problem:
            raise ControlError(status.problem)
        self._steps += status.steps
        return status

    async def _beside_asking(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=1)
                await self._ask()
            return task.result()
        finally:
            task.cancel()


def _kv_overhead(status: Status, table: Table) -> int:
    """Estimate the overhead from each share's shortfall against its fraction. Up to two blocks are only rounding."""
    short = {name: status.kv_tokens * table.memory(name) - status.shares[name].largest for name in table.shares}
    return max(
        (round(tokens / (1 - table.memory(name))) for name, tokens in short.items() if tokens > 2 * status.block),
        default=0,
    )


def _steady(replies: list[MarkedReply], needs: list[float]) -> list[float]:
    """Drop the second around the worst need, since covering one bad moment would delay every request for good."""
    times = [reply.arrivals[0][1] for reply in replies]
    worst = max(zip(needs, times, strict=True), default=(0, 0))[1]
    rest = [need for need, time in zip(needs, times, strict=True) if abs(time - worst) > _BAD_MOMENT_SECONDS / 2]
    return rest if len(rest) >= _FEWEST_TO_SPARE else needs


def _all_but(values: list[float], share: float) -> float:
    return sorted(values)[-1 - math.floor(share * len(values))] if values else 0.0
