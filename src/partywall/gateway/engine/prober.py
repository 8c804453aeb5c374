"""Watch one engine: notice when it is away or failing, and have its routes checked."""

import asyncio
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable

from partywall.controls.core.retry import retry_delay
from partywall.gateway.engine.engine import Engine
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.health import Finding
from partywall.gateway.engine.inspection import BusyError, Misfit, inspect, list_models
from partywall.gateway.engine.ticket import liveness_ticket
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal
from partywall.net.clock import next_multiple, now, sleep_until
from partywall.net.response import ConnectError, NetworkError
from partywall.policy.plan import TenantPlan

Check = Callable[[str, str, bool], Awaitable[Finding]]
"""A check tests one route with one model. Its flag asks for the thorough check that a route needs to open."""
_POLL_SECONDS, _RETRY_SECONDS = 1.0, 5.0
_BRIEF_ABSENCE_SECONDS = _RELISTING_SECONDS = 30.0
_CHECKS_A_PASS_LASTS = 3


class Prober:
    def __init__(self, engine: Engine, check: Check) -> None:
        self._engine, self._check_model = engine, check
        self._due, self._failures, self._generation = 0.0, 0, 0
        self._began = self._check_seconds = 0.0
        self._listed: dict[str, str] = {}
        self._lists: deque[dict[str, str]] = deque(maxlen=16)
        self._tried_at: dict[str, float] = {}
        self._proved_at: dict[str, float] = {}
        """This is when each route last passed with its offered models, so an unproved new model cannot close it."""

    async def run(self) -> None:
        engine, self._began = self._engine, now()
        checking: asyncio.Task[None] | None = None
        # A check can take minutes on a busy engine, and polling must go on beside it.
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_failures(tasks))
            while True:
                has_answered = await self._poll()
                if engine.generation != self._generation:
                    self._generation, self._due, self._failures = engine.generation, 0.0, 0
                    if checking:
                        checking.cancel()
                if not checking or checking.done():
                    self._expire_passes()
                    if has_answered and now() >= self._due:
                        self._due, checking = math.inf, tasks.create_task(self._check_all())
                # Polls follow a fixed grid, since the time that the engine took to answer must not move the next check.
                await sleep_until(next_multiple(_POLL_SECONDS, self._began))

    def _expire_passes(self) -> None:
        engine = self._engine
        lasts = engine.config.pass_lasts or _CHECKS_A_PASS_LASTS * engine.config.check_every
        for route in engine.open_routes.intersection(engine.model_routes):
            if now() - max(engine.passed[route][0], self._proved_at.get(route, 0.0)) > lasts + self._check_seconds:
                engine.record(route, "expiry")
                self._due, self._failures = 0.0, 0
                warn("route_closed", backend=engine.name, route=route, cause="its last pass has expired")

    async def _poll(self) -> bool:
        engine = self._engine
        try:
            models = await list_models(engine)
        except NetworkError as error:
            self._note_silence(error)
            return False
        if models != self._listed:
            # Replicas behind one URL can each list other models, so a list that comes back waits for its check.
            self._due = min(self._due, now() + _RELISTING_SECONDS * (models in self._lists))
            self._lists.append(models)
        engine.offer(models)
        self._listed, engine.reachable, engine.heard_at = models, True, now()
        return True

    def _note_silence(self, error: NetworkError) -> None:
        engine = self._engine
        if isinstance(error, BusyError) or (isinstance(error, ConnectError) and error.local):
            engine.reachable |= isinstance(error, BusyError)
            engine.heard_at = now()
            return
        self._due = 0.0  # Check again, since behind a proxy a failed poll is the only sign of a restart.
        if isinstance(error, ConnectError):
            engine.lost_contact(error)
        if not engine.passed or now() - engine.heard_at > _BRIEF_ABSENCE_SECONDS:
            engine.reachable = False
            engine.close_all(str(error))
        engine.checked.set()

    async def _check_all(self) -> None:
        engine, is_conclusive, started = self._engine, False, now()
        try:
            is_conclusive = await self._check_routes(self._listed, engine.generation)
        except NetworkError as error:
            warn("check_put_off", backend=engine.name, cause=str(error))
        except Misfit as error:
            engine.close_all(str(error))
            self._generation = engine.generation
        engine.checked.set()
        self._check_seconds = now() - started
        self._failures, every = 0 if is_conclusive else self._failures + 1, engine.config.check_every
        wait = every if is_conclusive else retry_delay(self._failures, _RETRY_SECONDS, every)
        self._due = min(self._due, now() + wait)

    async def _check_routes(self, listed: dict[str, str], generation: int) -> bool:
        """Returns whether the check was conclusive, so that it need not be retried soon."""
        engine, findings = self._engine, {}
        await inspect(engine, listed)
        if engine.open_routes:
            # Tenants can see canaries run, so the time that the engine took over its pages must not move them.
            await sleep_until(next_multiple(_POLL_SECONDS, self._began))
        else:
            engine.models = listed
        for route in engine.model_routes:
            size = engine.check_size
            findings[route] = finding = await self._check(route, listed)
            if finding is Finding.PASSED and not engine.open_routes:
                await inspect(engine, listed)  # llama.cpp names its kind of speculation only once a slot has been used.
            # A pass may be an earlier engine's. A leak closes the route whichever engine it was.
            if finding.event == "leak" or engine.generation == generation:
                engine.record(route, finding.event, size)
            if engine.generation != generation:
                return False
            if finding not in (Finding.PASSED, Finding.NOT_SERVED):
                event, advice = "check_inconclusive" if route in engine.open_routes else "route_closed", engine.adapter
                warn(event, backend=engine.name, route=route, cause=finding.value, advice=advice.advice_on(finding))
            engine.models = self._served(engine.models)
        passed = {route for route, finding in findings.items() if finding is Finding.PASSED}
        # A new model is offered only once every open route has passed with it.
        if engine.open_routes & findings.keys() <= passed:
            engine.models = self._served(listed)
        note("backend_checked", backend=engine.name, open_routes=sorted(engine.open_routes))
        served = {route for route, finding in findings.items() if finding is not Finding.NOT_SERVED}
        return bool(served) and served <= passed & engine.open_routes

    def _served(self, models: dict[str, str]) -> dict[str, str]:
        """Returns `models` without those that every open route has rejected."""
        engine = self._engine
        routes = engine.open_routes.intersection(engine.model_routes)
        return {
            name: model
            for name, model in models.items()
            if not routes or any((route, model) not in engine.unserved for route in routes)
        }

    async def _check(self, route: str, models: dict[str, str]) -> Finding:
        """Check the route with each model, and return the worst finding."""
        engine, findings, of_offered = self._engine, set(), set()
        is_proved = route in engine.open_routes and engine.passed[route][1] == engine.check_terms
        for name, model in models.items():
            is_new = name not in engine.models or (route, model) in engine.unserved
            try:
                finding = await self._check_model(route, model, is_new or not is_proved)
            except Refusal as error:
                if error.status != 404:
                    warn("canary_failed", backend=engine.name, route=route, cause=str(error))
                finding = Finding.UNCLEAR if error.status >= 500 else Finding.NOT_SERVED
            if finding.event == "leak":
                return finding
            if finding is Finding.PASSED:
                engine.unserved.discard((route, model))
            elif finding is Finding.NOT_SERVED and (is_new or route not in engine.open_routes):
                engine.unserved.add((route, model))
            findings.add(finding)
            of_offered |= set() if is_new else {finding}
        if of_offered - {Finding.NOT_SERVED} == {Finding.PASSED}:
            self._proved_at[route] = now()
        unproved = [finding for finding in Finding if finding in findings and finding.event == "no_proof"]
        return unproved[0] if unproved else Finding.PASSED if Finding.PASSED in findings else Finding.NOT_SERVED

    async def _follow_failures(self, tasks: asyncio.TaskGroup) -> None:
        """Each party's failures are tried apart, so that a sensitive tenant's do not keep the others' waiting."""
        while True:
            tasks.create_task(self._try_for(await self._engine.failures.get()))

    async def _try_for(self, tenant: TenantPlan) -> None:
        """An engine whose core process has died still lists its models, so only a request shows that it works."""
        engine, works = self._engine, False
        while not works:
            await sleep_until(self._tried_at.get(tenant.party, 0.0) + 1)
            works, self._tried_at[tenant.party] = await self._completes(tenant), now()
            if works != engine.is_working:
                (note if works else warn)("engine_back" if works else "engine_failing", backend=engine.name)
            engine.is_working = works
        engine.failed_for.discard(tenant.name)

    async def _completes(self, tenant: TenantPlan) -> bool:
        """Send a test request in the failing tenant's own slots, so that nobody else's cache is overwritten."""
        engine = self._engine
        if engine.open_routes and tenant.name in engine.plan.member_names and engine.plan.probes_on_failure:
            try:
                await fetch(liveness_ticket(engine, secrets.token_hex(16), slots=engine.slots_for(tenant)))
            except Refusal as refusal:
                return refusal.code != "engine_failed"
        return True
