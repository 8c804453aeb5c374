"""The process's backends, with the tasks that watch them, from one policy to the next."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from partywall.controls.registry import CONTROLS
from partywall.gateway.backend.backend import Backend, Connect
from partywall.gateway.backend.leaks import Leaks
from partywall.gateway.backend.liveness import watch_liveness
from partywall.gateway.backend.supervisor import Supervisor
from partywall.gateway.background import cancel_all, spawn
from partywall.gateway.control import Control, Services
from partywall.gateway.offload import Offloader
from partywall.policy.changes import keeps_standing
from partywall.policy.plan import BackendPlan, Plan


async def _watch(backend: Backend) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(Supervisor(backend).watch())
        tasks.create_task(watch_liveness(backend))
        for control in backend.controls:
            tasks.create_task(control.keep())


class Backends:
    def __init__(self, connect: Callable[[Plan], Connect], offloader: Offloader, services: Services) -> None:
        self._connect, self._offloader, self._services = connect, offloader, services
        self.current: dict[str, Backend] = {}
        self._next: dict[str, Backend] = {}
        """Those that a reload has started. The old policy's replicas come and go while these are checked."""
        self._taking_over: dict[str, Backend] = {}
        self.leaks = Leaks()
        self._watchers: dict[Backend, asyncio.Task[None]] = {}

    @contextlib.contextmanager
    def prepared_for(self, plan: Plan) -> Iterator[dict[str, Backend]]:
        """Gives the backends to install, and stops those that are out of use afterwards."""
        try:
            self._taking_over = self._prepare(plan)
            yield self._taking_over
        finally:
            self._taking_over = {}
            self._stop_unused()

    def _prepare(self, plan: Plan) -> dict[str, Backend]:
        """The backends for a new policy. One that keeps its standing is the same object; the rest begin checks."""
        controls = {each: [kind for kind in CONTROLS if kind.applies_to(each)] for each in plan.backends}
        return {
            each.name: self._kept(each) or self._start(each, self._connect(plan), controls[each])
            for each in plan.backends
        }

    def start_next(self, plan: Plan | None) -> list[Backend]:
        """Gives the new and changed backends of a reload, which run until the next call. None ends the reload."""
        prepared = self._prepare(plan) if plan else {}
        self._next = {name: each for name, each in prepared.items() if each is not self.current.get(name)}
        self._stop_unused()
        return list(self._next.values())

    async def take_policy(self, plan: Plan, prepared: dict[str, Backend]) -> None:
        await asyncio.gather(
            *(control.take_policy(each) for each in plan.backends for control in prepared[each.name].controls)
        )

    def install(self, plan: Plan, prepared: dict[str, Backend]) -> None:
        connect = self._connect(plan)
        transports = {each: connect(each) for each in plan.backends if prepared[each.name].plan is not each}
        for each, transport in transports.items():
            prepared[each.name].adopt(each, transport)
        self.current = prepared

    def _stop_unused(self) -> None:
        for backend in self.current.values():
            for control in backend.controls:
                control.follow(backend.plan)
        in_use = {*self.current.values(), *self._next.values(), *self._taking_over.values()}
        for backend in [backend for backend in self._watchers if backend not in in_use]:
            self._watchers.pop(backend).cancel()
            backend.transport.close()

    async def close(self) -> None:
        for backend in self._watchers:
            backend.transport.close()
        await cancel_all(self._watchers.values())
        await cancel_all([task for _, task in self._services.lasting.values()])

    def _kept(self, plan: BackendPlan) -> Backend | None:
        for backend in filter(None, (self.current.get(plan.name), self._next.get(plan.name))):
            if keeps_standing(backend.plan, plan) and not (backend.total_slots and plan.shortage(backend.total_slots)):
                return backend
        return None

    def _note_leak(self, finder: Backend, route: str, leaks: bool) -> None:
        if not leaks:
            self.leaks.remove(finder.address, route)
            return
        self.leaks.add(finder.address, route, finder.check_size)
        # While a reload waits, an engine can have an old backend and a new one.
        for backend in self._watchers:
            if self.leaks.is_one_engine(finder.address, backend.address):
                backend.inherit_leak(route, finder.check_size)

    def _start(self, plan: BackendPlan, connect: Connect, controls: list[type[Control]]) -> Backend:
        backend = Backend(plan, connect(plan), self._services.leases, self._offloader)
        backend.on_leak = partial(self._note_leak, backend)
        for route in backend.standings:
            for size in self.leaks.sizes(backend.address, route):
                backend.inherit_leak(route, size)
        backend.controls = [kind(backend, self._services) for kind in controls]
        self._watchers[backend] = spawn(_watch(backend))
        return backend
