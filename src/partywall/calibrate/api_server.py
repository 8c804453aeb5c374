"""Time vLLM's API server, which every request and every chunk of a stream passes through."""

import math
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable

from partywall.calibrate.share_load import Load, MarkedReply
from partywall.gateway.background import all_of
from partywall.net.clock import now
from partywall.policy.schema import DENSE_OVER_PROSE
from partywall.policy.values import whole_ms

_BURST, _BURST_PROMPT, _TRIES = 16, 32, 5
_IDLE_MARGIN, _CHUNK_MARGIN = 2.0, 6.0
# Measurements are at least this far apart: a slow spell lasts longer, and a short calibration must stay short.
_APART_SECONDS = 5.0


class ApiServerTimes:
    """Keeps the slowest of its measurements, since a shared host's speed can change by half within a minute."""

    def __init__(self, load: Load, longest_prompt: int) -> None:
        self._load, self._longest_prompt = load, longest_prompt
        self._measured_at = -math.inf
        self.keys: dict[str, float] = {}
        """This holds the measured keys of `ticks`, in seconds."""

    async def measure(self) -> None:
        """Time a request, a kB of prompt, a schema and a stream's chunk. Look-ups cost the engine no work."""
        if now() < self._measured_at + _APART_SECONDS:
            return
        load = self._load
        load.spacing = load.spacing_per_kb = 0.0
        await load.send(load.text(8), 1, has_schema=True)  # The first request is slow.
        small = await _median(lambda: load.send(load.text(8), 1, looks_up=True))
        large = await _median(lambda: load.send(load.text(self._longest_prompt), 1, looks_up=True))
        plain = await _median(lambda: load.send(load.text(8), 1))
        schema = await _median(lambda: load.send(load.text(8), 1, has_schema=True))
        per_kb = 1024 * (large.to_mark - small.to_mark) / max(1, large.size - small.size)
        load.spacing = self._keep("spacing", _IDLE_MARGIN * await self._time_a_request())
        self._keep("chunk_spacing", _CHUNK_MARGIN * await self._time_a_chunk())
        load.spacing_per_kb = self._keep("allowance_per_kb", _IDLE_MARGIN * per_kb) / DENSE_OVER_PROSE
        self._keep("grammar_allowance", whole_ms(_IDLE_MARGIN * max(0.0, schema.to_mark - plain.to_mark)))
        self._measured_at = now()

    def _keep(self, key: str, seconds: float) -> float:
        self.keys[key] = max(self.keys.get(key, 0.0), seconds)
        return self.keys[key]

    async def _time_a_request(self) -> float:
        load, each = self._load, []
        for _ in range(_TRIES):
            began = now()
            await all_of(load.send(load.text(_BURST_PROMPT), 1, looks_up=True) for _ in range(_BURST))
            each.append((now() - began) / _BURST)
        return statistics.median(each)

    async def _time_a_chunk(self) -> float:
        """Returns the median gap, in seconds, between the arrivals of one step's chunks."""
        load, by_step = self._load, defaultdict(list)
        for reply in await all_of(load.send(load.text(8), 2 * _BURST, streamed=True) for _ in range(_BURST)):
            for time, arrival in reply.arrivals:
                by_step[time].append(arrival)
        gaps = [(max(each) - min(each)) / (len(each) - 1) for each in by_step.values() if len(each) > 1]
        return statistics.median(gaps or [0.0])


async def _median(send: Callable[[], Awaitable[MarkedReply]]) -> MarkedReply:
    return sorted([await send() for _ in range(_TRIES)], key=lambda reply: reply.to_mark)[_TRIES // 2]
