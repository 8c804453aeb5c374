"""The process's backends, with the tasks that watch them, from one policy to the next."""

import asyncio
from collections.abc import Callable

from partywall.controls.registry import CONTROLS
from partywall.gateway.backend.backend import Backend, Connect
from partywall.gateway.backend.health import Standing, has_leaked
from partywall.gateway.backend.liveness import watch_liveness
from partywall.gateway.backend.supervisor import Supervisor
from partywall.gateway.background import spawn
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
        self._standings: dict[str, dict[str, Standing]] = {}
        """By engine, also of those that have left: one that comes back must still live down its leak."""
        self._watchers: dict[Backend, asyncio.Task[None]] = {}

    def prepare(self, plan: Plan) -> dict[str, Backend]:
        """The backends for a new policy. One that keeps its standing is the same object; the rest begin checks."""
        controls = {each: [kind for kind in CONTROLS if kind.applies_to(each)] for each in plan.backends}
        return {
            each.name: self._kept(each) or self._start(each, self._connect(plan), controls[each])
            for each in plan.backends
        }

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

    def stop_unused(self) -> None:
        for backend in self.current.values():
            for control in backend.controls:
                control.follow(backend.plan)
        for backend in [backend for backend in self._watchers if backend not in self.current.values()]:
            self._watchers.pop(backend).cancel()
            self._standings[backend.plan.engine_id] = backend.standings
            backend.transport.close()
        self._standings = {engine: each for engine, each in self._standings.items() if has_leaked(each.values())}

    async def close(self) -> None:
        tasks = [*self._watchers.values(), *(task for _, task in self._services.lasting.values())]
        for task in tasks:
            task.cancel()
        for backend in self._watchers:
            backend.transport.close()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _kept(self, plan: BackendPlan) -> Backend | None:
        backend = self.current.get(plan.name)
        if not backend or not keeps_standing(backend.plan, plan):
            return None
        return None if backend.total_slots and plan.shortage(backend.total_slots) else backend

    def _start(self, plan: BackendPlan, connect: Connect, controls: list[type[Control]]) -> Backend:
        backend = Backend(plan, connect(plan), self._services.leases, self._offloader)
        self._standings |= {each.plan.engine_id: each.standings for each in self.current.values()}
        backend.inherit_leaks(self._standings.get(plan.engine_id, {}))
        backend.controls = [kind(backend, self._services) for kind in controls]
        self._watchers[backend] = spawn(_watch(backend))
        return backend
