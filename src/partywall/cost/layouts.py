"""Ways to lay a policy's tenants out over simulated engines, and the choice among them."""

import math
from dataclasses import dataclass, replace
from functools import partial

from partywall.cost.engine_model import EngineModel
from partywall.cost.pricing import Bench, Engines, Priced, Replayer
from partywall.cost.simulate_engine import simulate_partition, simulate_shares
from partywall.cost.simulate_pacing import simulate_pacing
from partywall.cost.simulate_windows import simulate_windows
from partywall.cost.sizing import Size, Sizes, Sizing, least_sizes, propose
from partywall.cost.timeliness import ENOUGH, POOL, Run
from partywall.cost.variants import Variants
from partywall.gateway.request.balancing import MOST_OVER_THE_MEAN
from partywall.policy.plan import BackendPlan

PRIVATE, EVERYWHERE, ON_A_FEW, DEDICATED = "private replica", "shares everywhere", "shares on a few", "dedicated"

_SIMULATORS = {"shares": simulate_shares, "windows": simulate_windows, "pacing": simulate_pacing}
_NEARLY_AS_MUCH, _ROOM_FOR_SHARES = 0.85, 0.8


@dataclass(frozen=True)
class Layouts:
    model: EngineModel
    variants: Variants
    replicas: int = 1

    def replayer(self, control: str, sizes: Sizes | None = None) -> Replayer:
        plan = self.variants.plan(control, self.model.ticks_to_try(), sizes)
        return partial(_SIMULATORS.get(control, simulate_partition), self.model, plan)

    def stock(self) -> list[Engines]:
        return [Engines(self.replayer("partition"), self._parts(1 / self.replicas, 1 / self.replicas), self.replicas)]

    def with_shares(self, holders: int, sizes: Sizes) -> list[Engines]:
        """Put the shares on `holders` replicas, and spread the pool over all replicas as the gateway does."""
        pool, others = 1 - sum(size.share for size in sizes.values()) / 100, self.replicas - holders
        # The gateway bounds a replica's running requests, and a smaller pool takes longer over each.
        pool *= min(1.0, MOST_OVER_THE_MEAN * pool)
        whole = holders * pool + others
        engines = [Engines(self.replayer("shares", sizes), self._parts(1 / holders, pool / whole), holders)]
        return engines + [Engines(self.replayer("partition"), self._parts(0, 1 / whole), others)] * bool(others)

    def sizing(self, bench: Bench, unprotected: float | None, holders: int = 1) -> Sizing:
        """Size the shares at the first load, or lower if it overloads the engines, when no share would be enough."""
        load = _ROOM_FOR_SHARES * unprotected if unprotected and unprotected < bench.loads[0] else bench.loads[0]
        least = self._least_sizes(bench, load, self._parts(1 / holders, self._ordinary_part(bench, holders)))

        def simulate(sizes: Sizes) -> Run:
            label = ", ".join(f"{name} with {size.share}%" for name, size in sizes.items())
            return bench.run(label, self.with_shares(holders, sizes)[:1], load)

        return propose(least, simulate, self._tick(least))

    def backend(self, sizes: Sizes) -> BackendPlan:
        return self.variants.plan("shares", self.model.ticks_to_try(), sizes).backends[0]

    def _tick(self, sizes: Sizes) -> float:
        table = self.backend(sizes).table
        assert table
        return table.shortest_step / 1e6

    def private(self, holders: int, sizes: Sizes) -> list[Engines]:
        """Put the shares, and nothing else, on `holders` replicas. The other replicas are stock vLLM."""
        shares, others = self.without_the_pool.replayer("shares", sizes), self.replicas - holders
        own = Engines(shares, self._parts(1 / holders, 0), holders)
        return [own, Engines(self.replayer("partition"), self._parts(0, 1 / others), others)]

    def fewest_private(self, bench: Bench) -> tuple[int, Sizing]:
        """Equal shares give every tenant the same token rate. Shares sized by the work are used if equal ones fail."""
        load, holders = bench.loads[0], 1
        while True:
            by_work = self._least_sizes(bench, load, self._parts(1 / holders, 0))
            even = {name: Size(max(1, 90 // len(by_work)), size.memory) for name, size in by_work.items()}
            runs = [(bench.run(PRIVATE, self.private(holders, each)[:1], load), each) for each in (even, by_work)]
            run, sizes = max(runs, key=lambda each: min(each[0].timely, ENOUGH))
            if run.timely >= ENOUGH or 2 * holders >= self.replicas:
                return holders, Sizing.of(sizes, self.without_the_pool._tick(sizes))
            holders *= 2

    def fewest_holders(self, bench: Bench, unprotected: float) -> tuple[int, Sizing]:
        """Returns the fewest replicas, short of all, on which no tenant needs half an engine, and the sizes there."""
        holders = 1
        while (sizing := self.sizing(bench, unprotected, holders)).better_dedicated and holders < self.replicas - 1:
            holders = min(self.replicas - 1, 2 * holders)
        return holders, sizing

    @property
    def without_the_pool(self) -> "Layouts":
        return replace(self, variants=self.variants.without_the_pool())

    def _least_sizes(self, bench: Bench, load: float, parts: dict[str, float]) -> Sizes:
        requests = bench.peak.at(load, parts)
        served = self.replayer("partition")(requests).served if requests else []
        return least_sizes(self.model, requests, served, bench.sensitive)

    def _ordinary_part(self, bench: Bench, holders: int) -> float:
        """Returns the part of ordinary traffic that gives a replica with shares as many tokens as any other."""
        tokens = [(each.prompt + each.output, each.tenant in bench.sensitive) for each in bench.peak.requests]
        everyone, sensitive = sum(count for count, _ in tokens), sum(count for count, is_own in tokens if is_own)
        return max(0.0, everyone / self.replicas - sensitive / holders) / max(1, everyone - sensitive)

    def _parts(self, sensitive: float, ordinary: float) -> dict[str, float]:
        return {name: sensitive if name in self.variants.sensitive else ordinary for name in self.variants.tenants}


def apart(replayer: Replayer, variants: Variants, for_the_pool: int = 1) -> list[Engines]:
    """Give each sensitive tenant an engine of its own, and the pool `for_the_pool` engines."""
    pool = {name: 1 / for_the_pool for name in variants.tenants if name not in variants.sensitive}
    own = [Engines(replayer, {name: 1.0}) for name in variants.sensitive]
    return own + [Engines(replayer, pool, for_the_pool)] * bool(pool)


def best_of(layouts: list[Priced], load: float) -> Priced:
    """Of the timely layouts with nearly the most capacity, return the one that ordinary tenants notice least.

    A private replica that carries the load rules out the layouts in which sensitive tenants share an engine with them.
    """
    at_load = {each.control: next(run for run in each.runs if run.load == load) for each in layouts}
    timely = [each for each in layouts if at_load[each.control].timely >= ENOUGH] or layouts
    if at_load[PRIVATE].timely >= ENOUGH:
        timely = [each for each in timely if each.control in (PRIVATE, DEDICATED)]
    most = max(each.capacity for each in timely)

    def pool_reply(layout: Priced) -> list[float]:
        pool = at_load[layout.control].parties.get(POOL)
        return pool.reply[:1] or [math.inf] if pool else []

    return min((each for each in timely if each.capacity >= _NEARLY_AS_MUCH * most), key=pool_reply)
