"""The process's backends, with the tasks that watch them, from one policy to the next."""

import asyncio
from collections.abc import Callable
from functools import partial

from partywall.controls.core.prices import millibits
from partywall.controls.shares.canary import check_shares
from partywall.controls.shares.connection import ConnectControl, share_seal
from partywall.controls.shares.link import ShareLink
from partywall.controls.windows.core.boundaries import overrun_bits
from partywall.controls.windows.core.calendar import Calendar
from partywall.controls.windows.gate import WindowGate
from partywall.errors import UserError
from partywall.gateway.backend.backend import Backend, Connect
from partywall.gateway.backend.supervisor import Supervisor
from partywall.gateway.background import spawn
from partywall.gateway.ledger.account import Account
from partywall.gateway.ledger.ledger import Ledger
from partywall.gateway.ledger.terms import overrun_account
from partywall.gateway.offload import Offloader
from partywall.gateway.store.leases import Leases
from partywall.policy.changes import keeps_standing
from partywall.policy.plan import BackendPlan, Plan

_DESCRIBED_POLL_SECONDS = 0.05


async def _watch(backend: Backend) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(Supervisor(backend).watch())
        if link := backend.shares:
            while not backend.first_model:
                await asyncio.sleep(_DESCRIBED_POLL_SECONDS)
            await link.keep(lambda: backend.ranks, partial(check_shares, backend, link))


class Backends:
    def __init__(
        self,
        connect: Callable[[Plan], Connect],
        connect_control: ConnectControl,
        leases: Leases,
        offloader: Offloader,
        ledger: Ledger,
        epoch: float,
    ) -> None:
        self._connect, self._leases, self._offloader, self._ledger = connect, leases, offloader, ledger
        self._connect_control, self._epoch = connect_control, epoch
        self.current: dict[str, Backend] = {}
        self._watchers: dict[Backend, asyncio.Task[None]] = {}
        self._gates: dict[str, tuple[WindowGate, asyncio.Task[None]]] = {}

    def prepare(self, plan: Plan) -> dict[str, Backend]:
        """The backends for a new policy. One that keeps its standing is the same object; the rest begin checks."""
        for each in plan.backends:
            if each.has_shares and not each.table:
                raise UserError(f"the backend {each.name} has no `ticks` yet; run `partywall calibrate POLICY --write`")
        return {each.name: self._kept(each) or self._start(each, self._connect(plan)) for each in plan.backends}

    async def agree_on_shares(self, plan: Plan, prepared: dict[str, Backend]) -> None:
        """Give the schedulers of the backends that are kept their new tables. Raises if one cannot be used."""
        links = {each: link for each in plan.backends if (link := prepared[each.name].shares) and link.plan is not each}
        for each, link in links.items():
            link.propose(each)
        for each, link in links.items():
            await link.settled.wait()
            if link.statuses and link.problem:
                raise UserError(f"the backend {each.name}: {link.problem}")

    def install(self, plan: Plan, prepared: dict[str, Backend]) -> None:
        connect = self._connect(plan)
        transports = {each: connect(each) for each in plan.backends if prepared[each.name].plan is not each}
        for each in plan.backends:
            backend = prepared[each.name]
            if each in transports:
                backend.adopt(each, transports[each])
            if backend.gate:
                backend.gate.budget, backend.gate.price = self._budget(each)
        self.current = prepared

    def stop_unused(self) -> None:
        for backend in self.current.values():
            if backend.shares and backend.shares.plan is not backend.plan:
                backend.shares.propose(backend.plan)  # The reload failed.
        for backend in [backend for backend in self._watchers if backend not in self.current.values()]:
            self._watchers.pop(backend).cancel()
            backend.transport.close()

    async def close(self) -> None:
        tasks = [*self._watchers.values(), *(task for _, task in self._gates.values())]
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

    def _start(self, plan: BackendPlan, connect: Connect) -> Backend:
        backend = Backend(plan, connect(plan), self._leases, self._offloader, self._gate(plan))
        for earlier in self.current.values():
            if earlier.plan.engine_id == plan.engine_id:
                backend.inherit_leaks(earlier)
        if plan.has_shares:
            backend.shares = ShareLink(plan, self._connect_control, share_seal(), self._epoch)
        self._watchers[backend] = spawn(_watch(backend))
        return backend

    def _gate(self, plan: BackendPlan) -> WindowGate | None:
        if plan.turns and plan.name not in self._gates:
            calendar = Calendar(plan.turns, plan.guard, self._epoch)
            gate = WindowGate(plan.name, calendar, self._leases, *self._budget(plan))
            self._gates[plan.name] = gate, spawn(gate.keep())
        return self._gates[plan.name][0] if plan.turns else None

    def _budget(self, plan: BackendPlan) -> tuple[Account, int]:
        terms = overrun_account(plan)
        return self._ledger.account(terms), millibits(overrun_bits(plan.turns, terms.period))
