"""Replay traffic on a set of engines, and search for the highest load at which its replies are timely."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

from partywall.cost.timeliness import ENOUGH, LatencyGoals, Replay, Run, Served, sum_up
from partywall.cost.traces import Request
from partywall.cost.traffic import Traffic

Replayer = Callable[[list[Request]], Replay]

USUAL_LOADS = (0.3, 0.6)
"""These loads are fractions of the unprotected engine's capacity."""
_PRECISION = 0.025
_LEAST_LOAD = 1 / 32
# A short trace would otherwise be copied without end, in the search for a load that the engine cannot take.
_MOST_REQUESTS = 500_000


class Engines(NamedTuple):
    """These engines are alike and get alike traffic, so only one of them is run."""

    replayer: Replayer
    parts: dict[str, float] | None = None
    """Each engine gets this fraction of each tenant's traffic. With None, it gets all the traffic."""
    number: int = 1


@dataclass(frozen=True)
class Priced:
    control: str
    capacity: float
    """The capacity is the highest load that was tried and was timely, as a multiple of the trace."""
    is_limit: bool
    """This is true if a load above `capacity` was tried."""
    engines: int
    runs: list[Run]


@dataclass(frozen=True)
class Bench:
    traffic: Traffic
    peak: Traffic
    """Capacity is searched for in this part of `traffic`."""
    sensitive: list[str]
    limits: LatencyGoals
    loads: tuple[float, ...]
    say: Callable[[str], None]
    processes: Executor | None = None

    def run(self, label: str, engines: list[Engines], load: float, at_peak: bool = True) -> Run:
        job = engines, self.peak if at_peak else self.traffic, load, self.sensitive, self.limits
        run = self.processes.submit(_run, *job).result() if self.processes else _run(*job)
        self.say(f"Tried {label}, at {load:.3g} times the trace: {run.timely:.0%} of replies were timely.")
        return run

    def replay(self, control: str, engines: list[Engines]) -> Priced:
        """Run only the loads that were asked for, with no search for the capacity."""
        return _priced(control, {load: self.run(control, engines, load, at_peak=False) for load in self.loads}, {})

    def search(self, control: str, engines: list[Engines], unprotected: float | None = None) -> Priced:
        """Search for the capacity. `unprotected` is the capacity with no control, or None if that is not yet known."""
        runs: dict[float, Run] = {}

        def is_timely(load: float) -> bool:
            if load not in runs:
                runs[load] = self.run(control, engines, load)
            return runs[load].timely >= ENOUGH

        most = max(1.0, _MOST_REQUESTS / len(self.peak.requests))
        if unprotected is None:
            _narrow(1.0, [], is_timely, most)
            for load in usual_loads(_priced(control, runs, {}).capacity):
                is_timely(load)
        else:
            _narrow(unprotected or 1.0, usual_loads(unprotected), is_timely, most)
        if self.peak is self.traffic:
            for load in self.loads:
                is_timely(load)
            return _priced(control, runs, {})
        return _priced(control, runs, {load: self.run(control, engines, load, at_peak=False) for load in self.loads})


def usual_loads(unprotected: float) -> list[float]:
    return [part * (unprotected or 1.0) for part in USUAL_LOADS]


def _priced(control: str, runs: dict[float, Run], also: dict[float, Run]) -> Priced:
    capacity = max((load for load, run in runs.items() if run.timely >= ENOUGH and run.parties), default=0.0)
    return Priced(control, capacity, capacity < max(runs), 1, [run for _, run in sorted((runs | also).items())])


def _run(engines: list[Engines], traffic: Traffic, load: float, sensitive: list[str], limits: LatencyGoals) -> Run:
    requests, served, overruns = list[Request](), list[Served](), 0
    for replayer, parts, number in engines:
        if own := traffic.at(load, parts):
            replay = replayer(own)
            requests += own * number
            served += replay.served * number
            overruns += replay.overruns * number
    return sum_up(load, requests, Replay(served, overruns), sensitive, limits)


def _narrow(start: float, also: list[float], is_timely: Callable[[float], bool], most: float) -> None:
    """Double or halve from `start` until the limit is between two loads, and then narrow it."""
    low = max([0.0, *(load for load in also if is_timely(load))])
    high = min([start, *(load for load in also if load > low)])
    while is_timely(high):
        if high >= most:
            return
        low, high = high, min(most, 2 * high)
    while high - low > _PRECISION * max(start, low) and high > _LEAST_LOAD * start:
        middle = (low + high) / 2
        low, high = (middle, high) if is_timely(middle) else (low, middle)
