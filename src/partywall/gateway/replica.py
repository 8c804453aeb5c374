"""An engine together with its controls, and the tasks that watch it while a routing table has it."""

import asyncio
from collections.abc import Iterator

from partywall.gateway.background import spawn
from partywall.gateway.control import Control, Services
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.prober import Prober
from partywall.gateway.engine.ticket import Answer, Ticket
from partywall.gateway.metric import Metric, gauge
from partywall.gateway.refusal import Refusal
from partywall.net.clock import now
from partywall.policy.plan import BackendPlan, TenantPlan
from partywall.wire.routes import DIALECTS


class Replica:
    def __init__(self, plan: BackendPlan, services: Services) -> None:
        self.engine = Engine(plan, services.connect(plan, plan.address), services.leases, services.offloader)
        self._services, self._prober = services, Prober(self.engine, self._check)
        self.controls: list[Control] = []
        self.tasks: dict[Prober | Control, asyncio.Task[None]] = {}
        self.stopped_at: float | None = None

    def follow(self, plan: BackendPlan) -> None:
        """Run the engine and its controls under this plan from now on."""
        engine, services, known = self.engine, self._services, {type(each): each for each in self.controls}
        if plan is not engine.plan:
            engine.adopt(plan, services.connect(plan, plan.address))
        kinds = (kind for kind in services.controls if kind.applies_to(plan))
        self.controls = [known.get(kind) or kind(engine, services) for kind in kinds]
        for control in self.controls:
            control.follow(plan, is_in_force=True)
        parts: list[Prober | Control] = [self._prober, *self.controls]
        for part in self.tasks.keys() - parts:
            self.tasks.pop(part).cancel()
        for part in parts:
            if not (task := self.tasks.get(part)) or self.stopped_at is not None:
                self.tasks[part] = spawn(self._run(part, task))
        self.stopped_at = None

    def stop(self) -> None:
        """Stop watching, and let replies finish. A later engine at this address is checked before it gets traffic."""
        if self.stopped_at is None:
            self.stopped_at = now()
            for task in self.tasks.values():
                task.cancel()
            self.engine.forget(None)
            self.engine.transport.close()
        self.tasks = {part: task for part, task in self.tasks.items() if not task.done()}

    def refusal(self, route: str, model: str = "", tenant: TenantPlan | None = None) -> Refusal | None:
        """A control's refusal comes before the engine's trouble, since that control may be hiding the trouble."""
        refusal = self.engine.refusal(route, model)
        for control in self.controls if not refusal or refusal.status >= 500 else ():
            refusal = control.refusal(tenant) or refusal
        return refusal

    @property
    def problem(self) -> str | None:
        """Returns why the replica can serve nobody, or None if it can serve."""
        refusal = self.refusal(min(self.engine.open_routes or self.engine.model_routes))
        return refusal.message if refusal else None

    def report(self, status: dict[str, object]) -> Iterator[Metric]:
        engine, epoch = self.engine, self._services.epoch
        for route in engine.plan.routes:
            labels, is_open = {"backend": engine.name, "route": route}, route in engine.open_routes
            yield gauge("partywall_route_open", "Whether the route has passed its isolation check.", is_open, labels)
            if is_open and route in engine.passed:
                time = epoch + engine.passed[route][0]
                yield gauge("partywall_route_passed_timestamp_seconds", "When an open route last passed.", time, labels)
        for control in self.controls:
            yield from control.report(status)

    async def _run(self, part: Prober | Control, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        try:
            await part.run()
        except Exception:
            self.stop()
            self.engine.close_all("a task that watches it has crashed")
            self.engine.checked.set()
            raise

    async def _check(self, route: str, model: str, opening: bool) -> Finding:
        sender = Sender(self.engine, DIALECTS[route], model, self._fetch_own)
        for control in self.controls:
            if (finding := await control.check(sender, opening)) is not Finding.PASSED:
                return finding
        return Finding.PASSED

    async def _fetch_own(self, ticket: Ticket) -> Answer:
        for control in self.controls:
            if answer := await control.fetch_own(ticket):
                return answer
        return await fetch(ticket)
