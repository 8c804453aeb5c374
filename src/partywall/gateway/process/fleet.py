"""The one loop that makes the running engines follow the policy and DNS.

A *table* is a plan with one backend for each address, and is a pure function of a policy and of what DNS said. The loop
starts the replicas that a table needs, swaps the table, and stops the rest. Nothing else starts or stops a replica.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from partywall.errors import UserError
from partywall.gateway.background import cancel_all
from partywall.gateway.control import Services
from partywall.gateway.engine.engine import credentials
from partywall.gateway.events import log, note, warn
from partywall.gateway.process.discovery import LookUp, addresses_of
from partywall.gateway.replica import Replica
from partywall.gateway.store.choice import is_shared
from partywall.net.address import Address
from partywall.net.clock import now
from partywall.policy.changes import restart_reasons
from partywall.policy.plan import Plan
from partywall.policy.replicas import Addresses, is_one_engine, with_replicas

CHECK_SECONDS = 120.0
"""A start or a reload waits this long for its engines' checks."""
_DISCOVERY_SECONDS, _RELOAD_POLL_SECONDS, _REMEMBERED_SECONDS = 2.0, 0.1, 86_400.0


@dataclass
class _Reload:
    policy: Plan
    deadline: float
    done: asyncio.Future[None]
    table: Plan | None = None
    addresses: Addresses | None = None
    """`table` was made from these addresses."""


class Fleet:
    def __init__(self, services: Services, look_up: LookUp, install: Callable[[Plan], None]) -> None:
        """`install` is called with each table as it comes into force."""
        self._services, self._look_up, self._install = services, look_up, install
        self.current: dict[str, Replica] = {}
        self._replicas: dict[Address, Replica] = {}
        """This keeps replicas that have left, since a leak or a back-off must not be forgotten when one comes back."""
        self._found: Addresses = {}
        self._ever_found: Addresses = {}
        self._addresses: Addresses = {}
        """The table in force was made from these addresses."""
        self._reload: _Reload | None = None
        self._wake, self._look_up_at = asyncio.Event(), 0.0

    async def start(self, policy: Plan) -> None:
        self._policy: Plan = policy
        await self._look_up_names()
        self._swap(self._table_for(policy, self._found), self._found)

    async def reload(self, policy: Plan) -> None:
        """The old policy serves until the new one's engines are checked. Raises if the new one cannot take over."""
        self._reload = reload = _Reload(policy, now() + CHECK_SECONDS, asyncio.get_running_loop().create_future())
        self._look_up_at = 0.0
        self._wake.set()
        await reload.done

    async def run(self) -> None:
        while True:
            self._wake.clear()
            reload = self._reload
            if now() >= self._look_up_at - 1e-6:
                await self._look_up_names()
            try:
                if self._found != self._addresses:
                    self._follow_dns()
                if reload and reload is self._reload:
                    self._advance(reload)
            except Exception:
                log.exception("fleet_crashed")
                self._addresses, self._reload = {}, None  # The next round then makes the table in force again.
                if reload and not reload.done.done():
                    reload.done.set_exception(UserError("an engine could not be started; the log says where"))
            wait = _RELOAD_POLL_SECONDS if self._reload else self._look_up_at - now()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), wait if wait < math.inf else None)

    async def close(self) -> None:
        for replica in self._replicas.values():
            replica.stop()
        await cancel_all(task for replica in self._replicas.values() for task in replica.tasks.values())

    async def _look_up_names(self) -> None:
        reload = self._reload
        # Once an engine has gone, only DNS can say that the next one at its address is the backend's too.
        gone = {each.engine.plan.address.host for each in self.current.values() if not each.engine.reachable}
        known = {host: addresses - gone for host, addresses in self._found.items()}
        found = await addresses_of([self._policy, *([reload.policy] if reload else [])], known, self._look_up)
        self._found, self._ever_found = found, {**self._ever_found, **found}
        if reload is self._reload:
            self._look_up_at = now() + _DISCOVERY_SECONDS if found else math.inf

    def _follow_dns(self) -> None:
        """A new replica gets no traffic until it has passed, so the swap need not wait for that."""
        staying = {host: each & self._addresses.get(host, each) for host, each in self._found.items()}
        # An address that has left must go even if a new one is refused.
        for addresses in (self._found, staying) if staying != self._addresses else (self._found,):
            try:
                self._swap(self._require_no_restart(self._table_for(self._policy, addresses)), addresses)
            except UserError as error:
                warn("discovery_failed", cause=str(error))
            else:
                note("replicas_changed", replicas=sorted(self.current))
                break

    def _advance(self, reload: _Reload) -> None:
        try:
            if reload.addresses != self._found and not reload.done.cancelled():
                reload.table = self._require_no_restart(self._table_for(reload.policy, self._found))
                reload.addresses = self._found
                self._reconcile()
            if reload.table and not reload.done.done() and (self._is_ready(reload.table) or now() >= reload.deadline):
                self._swap(self._require_no_restart(reload.table), self._found)
                self._policy = reload.policy
                reload.done.set_result(None)
        except UserError as error:
            reload.done.set_exception(error)
        if reload.done.done():
            self._reload = None
            self._reconcile()

    def _is_ready(self, table: Plan) -> bool:
        replicas = {backend: self._replicas[backend.address] for backend in table.backends}
        if not all(replica.engine.checked.is_set() for replica in set(replicas.values()) - set(self.current.values())):
            return False
        answers = [each.follow(plan, is_in_force=False) for plan in replicas for each in replicas[plan].controls]
        return all(answers)

    def _table_for(self, policy: Plan, addresses: Addresses) -> Plan:
        """Build the table, and raise whatever could keep it from taking over before anything has changed."""
        table = with_replicas(policy, addresses)
        for backend in table.backends:
            credentials(backend)
            self._services.connect(backend, backend.address).close()
            for control in self._services.controls:
                control.applies_to(backend)
        return table

    def _require_no_restart(self, table: Plan) -> Plan:
        for reason in restart_reasons(self._table, table, is_shared(self._table)):
            raise UserError(reason)
        return table

    def _swap(self, table: Plan, addresses: Addresses) -> None:
        self._table, self._addresses = table, addresses
        self._reconcile()
        self.current = {backend.name: self._replicas[backend.address] for backend in table.backends}
        self._install(table)

    def _reconcile(self) -> None:
        """Start and stop replicas. An engine that is in both the current and the pending table follows the current."""
        tables = filter(None, (self._reload.table if self._reload else None, self._table))
        needed = {backend.address: backend for table in tables for backend in table.backends}
        for address, replica in list(self._replicas.items()):
            if address not in needed:
                replica.stop()
                if now() - (replica.stopped_at or now()) > _REMEMBERED_SECONDS and not replica.engine.leaks:
                    del self._replicas[address]
        for address, backend in needed.items():
            replica = self._replicas.get(address) or self._replicas.setdefault(
                address, Replica(backend, self._services)
            )
            if replica.stopped_at is not None or not replica.tasks:
                replica.engine.on_leak = partial(self._spread_leak, replica)
                for route, size in [leak for alias in self._aliases(replica) for leak in alias.engine.leaks.items()]:
                    replica.engine.inherit_leak(route, size)
            replica.follow(backend)

    def _spread_leak(self, finder: Replica, route: str) -> None:
        for alias in self._aliases(finder):
            if size := finder.engine.leaks.get(route):
                alias.engine.inherit_leak(route, size)
            elif alias.stopped_at is not None:
                alias.engine.leaks.pop(route, None)

    def _aliases(self, replica: Replica) -> list[Replica]:
        """Returns the same engine's other replicas: it may be known by its host name and by an IP address from DNS."""
        own, others = replica.engine.plan.address, self._replicas.items()
        return [each for address, each in others if address != own and is_one_engine(own, address, self._ever_found)]
