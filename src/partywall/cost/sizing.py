"""Find each sensitive tenant's share and memory by simulating its traffic beside everyone else's."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from partywall.controls.shares.core.constants import FEWEST_BLOCKS
from partywall.controls.shares.core.step_cost import StepCost, work_of
from partywall.cost.engine_model import EngineModel
from partywall.cost.timeliness import ENOUGH, POOL, Run, Served
from partywall.cost.traces import Request
from partywall.cost.traffic import cached_tokens
from partywall.errors import UserError
from partywall.policy.editing import editing, merge

_HEADROOM, _GROWTH = 1.25, 1.4
_LONGEST_FITTED, _BURSTS_FITTED = 0.99, 0.9
_LONGEST_IDLE_SECONDS = 300
# A proposal aims above the fraction that counts as timely, so that it is not at its limit.
_WANTED = 0.95
_TOO_LARGE_PERCENT = 50
_MOST_PERCENT, _LEAST_PERCENT = 90, 1


class Size(NamedTuple):
    """Both sizes are percentages of the engine."""

    share: int
    memory: int

    def as_policy(self) -> dict[str, str]:
        return {"share": f"{self.share}%", "memory": f"{self.memory}%"}


Sizes = dict[str, Size]


@dataclass(frozen=True)
class Sizing:
    tick: float
    """The tick is the shortest step, in seconds."""
    shares: dict[str, float]
    better_dedicated: list[str]
    """These tenants need so much that an engine of their own costs little more."""
    memory: dict[str, float]

    @classmethod
    def of(cls, sizes: Sizes, tick: float, better_dedicated: Sequence[str] = ()) -> "Sizing":
        shares, memory = ({name: size[part] / 100 for name, size in sizes.items()} for part in range(2))
        return cls(tick, shares, list(better_dedicated), memory)

    @property
    def sizes(self) -> Sizes:
        return {name: Size(round(100 * share), round(100 * self.memory[name])) for name, share in self.shares.items()}


def least_sizes(model: EngineModel, requests: list[Request], unprotected: list[Served], sensitive: list[str]) -> Sizes:
    """A share covers its tenant's part of the work with room to spare. Its memory holds its requests.

    Memory that nobody's running requests need then goes to keep each tenant's live sessions cached.
    """
    work, parties = Counter[str](), defaultdict[str, list[tuple[Request, Served]]](list)
    for request, served, cached in zip(requests, unprotected, cached_tokens(requests), strict=True):
        party = request.tenant if request.tenant in sensitive else POOL
        work[party] += _microseconds(model.cost, request, cached)
        parties[party].append((request, served))

    def memory(party: str, idle: float = 0) -> int:
        return math.ceil(100 * _tokens_held(parties[party], idle) / model.kv_tokens)

    least = max(_LEAST_PERCENT, math.ceil(100 * FEWEST_BLOCKS / model.whole.blocks))
    shares = {name: max(least, math.ceil(100 * _HEADROOM * work[name] / (work.total() or 1))) for name in sensitive}
    sizes = _fitted({name: Size(share, max(share, memory(name))) for name, share in shares.items()})
    more = {name: max(0, memory(name, _LONGEST_IDLE_SECONDS) - size.memory) for name, size in sizes.items()}
    spare = max(0, _MOST_PERCENT - memory(POOL) - sum(size.memory for size in sizes.values()))
    part = min(1, spare / (sum(more.values()) or 1))
    return {name: Size(size.share, size.memory + int(part * more[name])) for name, size in sizes.items()}


def propose(sizes: Sizes, simulate: Callable[[Sizes], Run], tick: float) -> Sizing:
    """From `least_sizes`, grow the share of each tenant that is late, for as long as the pool can spare it."""
    tried = [(sizes, simulate(sizes))]
    while (grown := _grown(*tried[-1])) != tried[-1][0]:
        tried.append((grown, simulate(grown)))
    # The last sizes may have taken so much that the pool is late.
    if len(tried) > 1 and tried[-1][1].timely < ENOUGH:
        (small, _), (large, _) = tried[-2:]
        between = {name: Size(*((a + b) // 2 for a, b in zip(small[name], large[name], strict=True))) for name in small}
        tried.append((between, simulate(between)))
    sizes, run = tried[-1] if tried[-1][1].timely >= ENOUGH else max(tried, key=lambda each: each[1].timely)
    if (traded := _traded(sizes, run)) != sizes and (other := simulate(traded)).timely > run.timely:
        sizes, run = traded, other
    late = [name for name in sizes if name in run.parties and run.parties[name].timely < ENOUGH]
    return Sizing.of(sizes, tick, [name for name in sizes if name in late or sizes[name].memory >= _TOO_LARGE_PERCENT])


def write_sizing(path: Path, sizing: Sizing | None) -> None:
    if not sizing:
        raise UserError("no shares were proposed, so nothing was written; a proposal needs --simulate, or `ticks`")
    with editing(path) as (document, _):
        for tenant in document["tenants"]:
            if size := sizing.sizes.get(str(tenant["name"])):
                merge(tenant, {"scheduling": size.as_policy()})


def _grown(sizes: Sizes, run: Run) -> Sizes:
    grown = dict(sizes)
    if POOL in run.parties and run.parties[POOL].timely < ENOUGH:
        return grown
    for name, size in sizes.items():
        if name in run.parties and (timely := run.parties[name].timely) < _WANTED:
            room = _MOST_PERCENT - sum(each.memory for other, each in grown.items() if other != name)
            # A tenant that is late for most of its requests needs far more, so its share grows by two steps.
            share = min(room, math.ceil(size.share * _GROWTH ** (1 + (timely < 0.5))))
            grown[name] = Size(share, max(share, size.memory))
    return grown


def _traded(sizes: Sizes, run: Run) -> Sizes:
    """Where the pool can spare no more, the tenants that are timely give their headroom to those that are late."""
    late = [name for name in sizes if name in run.parties and run.parties[name].timely < _WANTED]
    if not late:
        return sizes
    shares = {name: size.share if name in late else math.ceil(size.share / _HEADROOM) for name, size in sizes.items()}
    each = (sum(size.share for size in sizes.values()) - sum(shares.values())) // len(late)
    shares |= {name: shares[name] + each for name in late}
    return _fitted({name: Size(share, max(share, sizes[name].memory)) for name, share in shares.items()})


def _fitted(sizes: Sizes) -> Sizes:
    """Scale the sizes down if they would leave the pool too little."""
    scale = min(1.0, (_MOST_PERCENT - len(sizes)) / max(1, sum(size.memory for size in sizes.values())))
    return {name: Size(*(max(_LEAST_PERCENT, int(scale * part)) for part in size)) for name, size in sizes.items()}


def _microseconds(cost: StepCost, request: Request, cached: int) -> int:
    new, a_token = request.prompt - cached, work_of([(1, request.prompt + request.output // 2)])
    in_steps = cost.beside_weights(work_of([(new, cached)])) + request.output * cost.beside_weights(a_token)
    return round(1000 * (in_steps + cost.token * (new + request.output)))


def _tokens_held(own: list[tuple[Request, Served]], idle: float) -> int:
    """Returns the KV tokens that hold nearly any one request of a party, and all of its requests in most bursts.

    A turn stays until the next of its session, if that comes within `idle` seconds. A cache cannot know that a session
    has ended, so the last turn stays as long as the one before it.
    """
    stays, last = [_HEADROOM * (served.last - served.first) for _, served in own], dict[int, int]()
    for number, (request, _) in enumerate(own):
        if (
            request.session
            and request.session in last
            and (gap := request.time - own[last[request.session]][0].time) < idle
        ):
            stays[last[request.session]], stays[number] = gap - 1e-6, max(stays[number], gap)
        last[request.session] = number
    running, held, together = list[tuple[float, int]](), 0, [0]
    for (request, served), stay in zip(own, stays, strict=True):
        while running and running[0][0] <= request.time:
            held -= heapq.heappop(running)[1]
        if served.last < math.inf:
            held += (tokens := request.prompt + request.output)
            heapq.heappush(running, (request.time + stay, tokens))
            together.append(held)
    lengths = [0, *(request.prompt + request.output for request, _ in own)]
    return max(_quantile(lengths, _LONGEST_FITTED), _quantile(together, _BURSTS_FITTED))


def _quantile(values: list[int], part: float) -> int:
    return sorted(values)[math.ceil(part * len(values)) - 1]
