"""Simulate an engine under windows, by the gateway's own calendar and its own rule for what fits a turn."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from partywall.controls.core.demand import Costs, Demand
from partywall.controls.pacing.core.timetable import Timetable
from partywall.controls.windows.control import fit_to_turn
from partywall.controls.windows.core.boundaries import Boundaries
from partywall.controls.windows.core.calendar import Calendar, Turn
from partywall.cost.engine_model import PATIENCE_SECONDS, EngineModel, sequence_of, size_of
from partywall.cost.simulate_engine import simulate_partition
from partywall.cost.timeliness import REFUSED, Replay, Served
from partywall.cost.traces import Request
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import MASKED_MAX_TOKENS, Plan, TenantPlan
from partywall.sim.batcher import Sequence


@dataclass(eq=False)
class _Job:
    number: int
    request: Request
    tenant: TenantPlan
    demand: Demand
    start: float = 0.0
    first: float = math.inf
    done: int = 0
    last_turn: int | None = None


def simulate_windows(model: EngineModel, plan: Plan, requests: list[Request]) -> Replay:
    if not plan.backends[0].turns:
        return simulate_partition(model, plan, requests)
    return _Windows(model, plan, requests).run()


class _Windows:
    def __init__(self, model: EngineModel, plan: Plan, requests: list[Request]) -> None:
        self._plan, self._backend, self._requests = plan, plan.backends[0], requests
        self._calendar, self._stepper = Calendar(self._backend.turns, self._backend.guard, 0), model.stepper()
        self._served = [Served()] * len(requests)
        self._arrived, self._time = 0, 0.0
        self._lanes_taken = Counter[str]()
        self._queued = defaultdict[str, deque[_Job]](deque)
        self._waiting = defaultdict[str, deque[_Job]](deque)
        """These jobs have a lane and wait for a slot in the engine. The key is their turn."""
        self._running: dict[Sequence, _Job] = {}

    def run(self) -> Replay:
        boundaries, overruns = Boundaries(), 0
        for turn in self._calendar.from_time(0):
            is_over = self._arrived == len(self._requests) and not self._lanes_taken.total()
            if is_over or turn.start > self._requests[-1].time + PATIENCE_SECONDS:
                break
            boundaries.fund(True)
            boundaries.open(turn.number, False)
            self._run_turn(turn, boundaries.open_turn == turn.number)
            boundaries.close(engine_is_busy=bool(self._running))
            overruns += boundaries.overran
        return Replay(self._served, overruns)

    def _run_turn(self, turn: Turn, is_open: bool) -> None:
        self._time, no_room, waiting = max(self._time, turn.start), list[_Job](), self._waiting[turn.owner]
        while self._time < turn.end:
            while self._next_arrival() <= self._time:
                self._arrive(self._arrived)
                self._arrived += 1
            while is_open and waiting and len(self._running) < self._backend.concurrency[turn.owner]:
                if not self._start(job := waiting.popleft(), turn):
                    no_room.append(job)
            if self._running:
                self._step()
                if not (is_open and waiting):
                    self._stepper.fast_forward(1e6 * min(self._next_arrival(), turn.end))
                    self._time = self._stepper.end / 1e6
            else:
                self._time = min(self._next_arrival(), turn.end)
        waiting.extendleft(reversed(no_room))

    def _next_arrival(self) -> float:
        return self._requests[self._arrived].time if self._arrived < len(self._requests) else math.inf

    def _arrive(self, number: int) -> None:
        request = self._requests[number]
        tenant, queue = self._plan.tenants[request.tenant], self._queued[request.tenant]
        asked = Demand(
            Costs(tenant.rules.timing, size_of(request)), tenant.max_tokens or MASKED_MAX_TOKENS, tenant.turn
        )
        try:
            demand = fit_to_turn(asked, self._calendar, can_resume=True, asked_in=None)
        except Refusal:
            demand = asked._replace(tokens=0)
        is_full = self._lanes_taken[tenant.name] + len(queue) >= tenant.lanes + tenant.rules.scheduling.max_queued
        if size_of(request) > tenant.max_bytes or demand.tokens < request.output or is_full:
            self._served[number] = REFUSED
            return
        queue.append(_Job(number, request, tenant, demand))
        self._fill_lane(tenant)

    def _fill_lane(self, tenant: TenantPlan) -> None:
        if self._queued[tenant.name] and self._lanes_taken[tenant.name] < tenant.lanes:
            job = self._queued[tenant.name].popleft()
            job.start = self._time
            self._lanes_taken[tenant.name] += 1
            self._waiting[tenant.turn].append(job)

    def _start(self, job: _Job, turn: Turn) -> bool:
        segment = self._calendar.next_segment(job.demand, self._time, job.done)
        if segment.turn.number != turn.number:
            return False
        request, scope = job.request, job.tenant.scope()
        keeps_its_cache = job.tenant.rules.caching.reuse_across_turns
        sequence = sequence_of(job.number, request, scope if keeps_its_cache else scope and (*scope, str(turn.number)))
        sequence.prompt, sequence.output = request.prompt + job.done, min(segment.tokens, request.output - job.done)
        if job.done and scope and (keeps_its_cache or job.last_turn == turn.number):
            sequence.known = sequence.prompt  # At best, a segment finds the one before it in the cache.
        self._running[sequence], job.last_turn = job, turn.number
        self._stepper.dispatcher.add(sequence.id, sequence, None, self._stepper.dispatcher.cutoff)
        return True

    def _step(self) -> None:
        stepper, now = self._stepper, 1e6 * self._time
        stepper.begin(stepper.next_time(now), now)
        self._time = stepper.end / 1e6
        for entry, _, _ in stepper.step.ended:
            self._leave(self._running.pop(entry.request), REFUSED)
        begun, finished = stepper.settle()
        for sequence in begun:
            self._running[sequence].first = min(self._running[sequence].first, self._time)
        for sequence in finished:
            job = self._running.pop(sequence)
            job.done += sequence.produced
            if job.done < job.request.output:
                self._waiting[job.tenant.turn].append(job)
            else:
                self._finish(job)

    def _finish(self, job: _Job) -> None:
        first, last = job.first, self._time
        if job.tenant.padded and job.tenant.pads_to_deadline:
            timetable = Timetable(job.demand._replace(tokens=job.request.output), job.start, self._calendar)
            first, last = max(first, timetable.first), max(last, timetable.last)
        self._leave(job, Served(first - job.request.time, last - job.request.time))

    def _leave(self, job: _Job, served: Served) -> None:
        self._served[job.number] = served
        self._lanes_taken[job.tenant.name] -= 1
        self._fill_lane(job.tenant)
