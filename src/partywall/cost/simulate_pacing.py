"""Simulate pacing in front of an engine that steps as fast as it can."""

import heapq
import math
from collections import defaultdict, deque

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.core.prices import ON_TIME_BITS
from partywall.controls.pacing.core.prices import ATTEMPTS, slip_bits
from partywall.controls.pacing.core.timetable import Timetable
from partywall.cost.engine_model import BYTES_PER_TOKEN, EngineModel, size_of
from partywall.cost.simulate_engine import simulate_partition
from partywall.cost.timeliness import REFUSED, Replay, Served
from partywall.cost.traces import Request
from partywall.policy.plan import Plan


def simulate_pacing(model: EngineModel, plan: Plan, requests: list[Request]) -> Replay:
    """A reply slips if its first or last token is late. Its lane is taken to be freed on schedule even so."""
    served, started = [REFUSED] * len(requests), list[tuple[Request, int, Timetable]]()
    lanes, queues = defaultdict[str, list[float]](list), defaultdict[str, deque[float]](deque)
    for number, request in enumerate(requests):
        tenant, busy, queue = plan.tenants[request.tenant], lanes[request.tenant], queues[request.tenant]
        while queue and queue[0] <= request.time:
            queue.popleft()
        is_too_large = size_of(request) > tenant.max_bytes or request.output > (tenant.max_tokens or math.inf)
        if is_too_large or len(queue) >= max(1, tenant.rules.scheduling.max_queued):
            continue
        start = max(request.time, heapq.heappop(busy)) if len(busy) == tenant.lanes else request.time
        units = math.ceil(request.output * BYTES_PER_TOKEN / tenant.rules.timing.bytes_per_token)
        timetable = Timetable(Demand(Costs(tenant.rules.timing, size_of(request)), units, ""), start)
        heapq.heappush(busy, timetable.last)
        queue.append(start)
        started.append((request._replace(time=start), number, timetable))
    started.sort(key=lambda each: each[:2])
    made = simulate_partition(model, plan, [request for request, *_ in started]).served if started else []
    for (request, number, timetable), engine in zip(started, made, strict=True):
        tenant, first, last = plan.tenants[request.tenant], timetable.first, timetable.last
        slipped = request.time + engine.first > first or request.time + engine.last > last
        if slipped:
            attempts = (first + attempt * (last - request.time) for attempt in ATTEMPTS)
            first = last = next((attempt for attempt in attempts if attempt >= request.time + engine.last), math.inf)
        price = slip_bits(tenant.rules.timing, tenant.max_tokens or request.output) if slipped else ON_TIME_BITS
        arrived, is_charged = requests[number].time, plan.backends[0].charge(tenant) == "slips"
        served[number] = Served(first - arrived, last - arrived, slipped=slipped, bits=price * is_charged)
    return Replay(served)
