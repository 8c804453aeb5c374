"""Measure an engine with shares: what a step costs, and the tick, hold and allowances that it can keep."""

import asyncio
import math
import statistics
from dataclasses import dataclass
from typing import Any

from partywall.calibrate.driver import Driver
from partywall.calibrate.share_load import Load, MarkedReply
from partywall.calibrate.step_fit import Timed, fit, with_margin
from partywall.controls.shares.connection import Connection, ControlError
from partywall.controls.shares.core.messages import Order, Proposal, Status, microseconds
from partywall.controls.shares.core.step_cost import StepCost, Work
from partywall.controls.shares.core.table import POOL, Table
from partywall.controls.shares.seal import Seal
from partywall.errors import UserError
from partywall.net.clock import now
from partywall.net.response import Transport
from partywall.policy.values import whole_ms

# A tick is so many times the part of a step that every step has, and so many times an empty step.
_BASES_PER_TICK, _EMPTY_STEPS_PER_TICK = 10, 2.5
_SHORTEST_TICK = 0.005
_ROUND_SECONDS = 30.0
_MARGIN, _IDLE_MARGIN = 1.1, 2.0
_GATEWAY_SECONDS = 0.005
_TRIES = 5


@dataclass(frozen=True)
class ShareProposal:
    """Seconds, but for the step's cost."""

    tick: float
    hold: float
    allowance: float
    allowance_per_kb: float
    grammar_allowance: float
    step: StepCost
    engine: dict[str, float]
    """What `check` and `cost` need to know of it, by its key in the policy."""
    samples: int
    missed: int

    def as_policy(self) -> dict[str, Any]:
        names = ("tick", "hold", "allowance", "allowance_per_kb", "grammar_allowance")
        times = {name: f"{1000 * getattr(self, name):.3f}".rstrip("0").rstrip(".") + "ms" for name in names}
        step = {f"{name}_ms": value for name, value in self.step._asdict().items()}
        return times | {"step": step} | self.engine


class ShareCalibration:
    def __init__(self, driver: Driver, control: Transport, seal: Seal, epoch: float) -> None:
        self._driver, self._plan, self._epoch = driver, driver.plan, epoch
        self._load = Load(driver, seal, epoch)
        self._control = Connection(control, seal, epoch)
        self._table: Table | None = None
        self._steps: list[Timed] = []

    async def run(self, requests: int, seconds: float, miss_rate: float, tick: float | None) -> ShareProposal:
        """A fifth of the time runs without ticks, a fifth tries the first fit, and the rest counts misses."""
        deadline, a_round = now() + seconds, min(_ROUND_SECONDS, seconds / 5)
        status = await self._set(None)
        context = self._driver.context or int(status.kv_tokens)
        per_kb, grammar = await self._time_when_idle(min(context, status.kv_tokens) * 3 // 4)
        cost = fit(free := await self._run_freely(status.whole[1], context, a_round))

        first = await self._saturate(self._table_for(cost, tick), context, a_round)
        cost = with_margin(fit([*free, *first]), first)
        table = self._table_for(cost, tick)
        self._load.samples, steps = [], list[Timed]()
        while not steps or (len(self._load.samples) < requests and now() < deadline):
            steps += await self._saturate(table, context, min(a_round, max(a_round / 3, deadline - now())))
        # The hold was measured with this cost, so it may only grow.
        cost = max(cost, with_margin(cost, steps))
        margin = sum(cost.of(work) for work, _ in steps) / sum(taken for _, taken in steps)
        _, sequences, step_tokens = status.whole
        engine: dict[str, float] = {"kv_tokens": status.kv_tokens, "context_tokens": context, "sequences": sequences}
        engine |= {"step_tokens": step_tokens, "margin": round(margin, 3)}
        return self._propose(table.tick / 1e6, cost, per_kb, grammar, engine, miss_rate)

    async def _time_when_idle(self, longest: int) -> tuple[float, float]:
        """What a kB and a schema add to a request's way to the scheduler."""
        load = self._load

        async def median(tokens: int, has_schema: bool = False) -> MarkedReply:
            load.samples = []
            for _ in range(_TRIES):
                await load.send(POOL, text if tokens == longest else load.text(tokens), 1, has_schema)
            return load.samples[0]._replace(to_admission=statistics.median(s.to_admission for s in load.samples))

        text = load.text(longest)  # One for all tries: only its tokenising is timed, and that is not cached.
        await median(8, has_schema=True)
        small, large, schema = await median(8), await median(longest), await median(8, has_schema=True)
        per_kb = 1024 * (large.to_admission - small.to_admission) / max(1, large.size - small.size)
        return _IDLE_MARGIN * max(0.0, per_kb), _IDLE_MARGIN * max(0.0, schema.to_admission - small.to_admission)

    async def _run_freely(self, sequences: int, context: int, seconds: float) -> list[Timed]:
        await self._ask()
        self._steps = []
        for clients in (1, max(1, sequences // 32), max(1, sequences // 8)):
            until = now() + seconds / 3
            await self._beside_asking(self._load.keep_busy(POOL, clients, min(context // 4, 2048), until, seconds / 9))
        return self._steps

    async def _saturate(self, table: Table, context: int, seconds: float) -> list[Timed]:
        status, cost = await self._set(table), table.cost
        for share in table.shares:
            await self._load.send(share, self._load.text(8), 1, has_schema=True)  # Builds its compiler.
            self._load.samples.pop()
        await self._ask()
        self._steps, until, loads = [], now() + seconds, []
        for share, size in status.shares.items():
            rate = table.rates(share)[0]
            # Enough clients to use the share up with replies alone, and prompts that it can read in a while.
            clients = min(size.sequences, math.ceil(rate / (cost.token + cost.sequence)) + 1)
            in_a_while = int(seconds * 1e6 / table.tick * rate / cost.token / clients / 2)
            longest = min(size.largest, context, max(in_a_while, 256))
            loads.append(self._load.keep_busy(share, clients, longest, until, seconds / 3))
        await self._beside_asking(asyncio.gather(*loads))
        return self._steps

    def _table_for(self, cost: StepCost, tick: float | None) -> Table:
        empty = cost.of(Work()) / 1000
        tick = tick or whole_ms(max(_SHORTEST_TICK, _BASES_PER_TICK * cost.base / 1000, _EMPTY_STEPS_PER_TICK * empty))
        if tick <= _MARGIN * empty:
            raise UserError(f"an empty step takes {1000 * empty:.1f} ms, which leaves nothing of that tick")
        return Table(microseconds(tick), cost, self._plan.rules.scheduling.lending, self._plan.shares)

    def _propose(
        self, tick: float, cost: StepCost, per_kb: float, grammar: float, engine: dict[str, float], miss_rate: float
    ) -> ShareProposal:
        samples = self._load.samples

        def need(sample: MarkedReply) -> float:
            """Beyond the tick that every stamp allows."""
            return sample.to_admission - tick - per_kb * sample.size / 1024

        # Half of the misses each. One late step slips every reply in it, and a few minutes show too few such steps
        # to place the worst, so the hold has a tick to spare.
        hold = whole_ms(_MARGIN * _all_but([sample.lateness for sample in samples], miss_rate / 2) + tick)
        plain = _all_but([need(sample) for sample in samples if not sample.has_schema], miss_rate / 2)
        allowance = whole_ms(_MARGIN * max(0.0, plain) + _GATEWAY_SECONDS)
        grammar = whole_ms(max([grammar, *(_MARGIN * need(s) - allowance for s in samples if s.has_schema)]))
        missed = sum(s.lateness > hold or need(s) > allowance + grammar * s.has_schema for s in samples)
        return ShareProposal(tick, hold, allowance, per_kb, grammar, cost, engine, len(samples), missed)

    async def _set(self, table: Table | None) -> Status:
        self._table, self._since = table, microseconds(self._epoch + now())
        return await self._ask()

    async def _ask(self) -> Status:
        status = await self._control.ask(Order(proposal=Proposal(self._table, self._since), measure=True))
        if status.problem:
            raise ControlError(status.problem)
        self._steps += [(work, max(1, taken) / 1000) for work, taken in status.steps]
        return status

    async def _beside_asking(self, work: Any) -> None:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=1)
                await self._ask()
            task.result()
        finally:
            task.cancel()


def _all_but(values: list[float], share: float) -> float:
    return sorted(values)[-1 - math.floor(share * len(values))] if values else 0.0
