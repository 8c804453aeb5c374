"""Watch one backend, and open only the routes that have passed their check."""

import asyncio

from partywall.gateway.engine.backend import Backend
from partywall.gateway.engine.canaries import Finding, RouteCheck
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal, unavailable
from partywall.net.clock import now
from partywall.net.response import NetworkError
from partywall.wire.dialect import objects
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import object_or_empty

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_WORST_FIRST = (Finding.NO_REUSE, Finding.UNCLEAR, Finding.PASSED, Finding.NOT_SERVED)
_UNCLEAR_CHECKS_TOLERATED = 2
# Checking again until one check passes would let a leaky engine through by luck.
_PASSES_AFTER_A_LEAK = 3
_SPECULATION = ["none", "private", "shared_pool"]


class _Unfit(Exception):
    pass


class Supervisor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._due = 0.0
        self._retries = 0
        self._listed: dict[str, str] = {}
        self._passes_owed: dict[str, int] = {}
        self._unclear: dict[str, int] = {}

    async def watch(self) -> None:
        backend = self._backend
        try:
            while True:
                await self.poll()
                backend.checked.set()
                await asyncio.sleep(_POLL_SECONDS)
        except Exception:
            backend.close_all("its supervisor crashed")
            backend.checked.set()
            raise

    def inherit(self, earlier: "Supervisor") -> None:
        """A reload must not wipe out what is held against a route."""
        self._passes_owed = earlier._passes_owed

    async def describe(self) -> str | None:
        """Learn the engine's models and slots, without canaries. Returns what is wrong, if anything."""
        try:
            await self._list_models()
            await self._inspect()
        except (NetworkError, _Unfit) as error:
            return str(error)
        self._backend.models = self._listed
        return None

    async def poll(self) -> None:
        backend = self._backend
        try:
            await self._list_models()
            # An engine that was away may have come back with other flags.
            if backend.reachable and now() < self._due:
                return
            backend.reachable = True
            await self._inspect()
            complete = await self._check_routes()
        except NetworkError as error:
            backend.close_all(str(error), reachable=False)
            return
        except _Unfit as error:
            backend.close_all(str(error))
            complete = False
        self._retries = 0 if complete else self._retries + 1
        backoff = _RETRY_SECONDS * 2 ** min(self._retries - 1, 10)
        self._due = now() + (backend.config.check_every if complete else min(backoff, backend.config.check_every))

    async def _list_models(self) -> None:
        backend = self._backend
        listed = objects(object_or_empty(await backend.get("/v1/models") or b"").get("data"))
        names = [model["id"] for model in listed if type(model.get("id")) is str]
        if not (models := backend.declared_models or {name: name for name in names}):
            raise NetworkError("it lists no models; check its url, or declare `models`")
        if models.keys() != self._listed.keys():
            self._due = 0.0
        # A new model is offered only once it has been checked.
        self._listed, backend.models = models, {name: models[name] for name in backend.models if name in models}

    async def _inspect(self) -> None:
        backend, declared = self._backend, self._backend.config
        facts = await backend.adapter.inspect(backend.get)
        if _SPECULATION.index(facts.speculation or "none") > _SPECULATION.index(declared.speculation):
            raise _Unfit(f"it is declared `speculation: {declared.speculation}`, but shows {facts.speculation}")
        if not backend.pins_slots:
            return
        if not facts.slots or (declared.slots or 0) > facts.slots:
            raise _Unfit(f"its /props shows {facts.slots or 'no'} slots; check `engine` and `slots`")
        backend.total_slots = declared.slots or facts.slots
        if shortage := backend.plan.shortage(backend.total_slots):
            raise _Unfit(shortage)
        backend.slots = backend.plan.allot_slots(backend.total_slots)

    async def _check_routes(self) -> bool:
        """Returns whether there is nothing to try again soon."""
        backend = self._backend
        findings = {route: await self._check(route) for route in backend.plan.routes if route != "count_tokens"}
        # llama.cpp names its kind of speculation only once a slot has served a request.
        await self._inspect()
        if not backend.reachable:
            return False
        for route, finding in findings.items():
            self._apply(route, finding)
        if not (backend.models and any(self._unclear[route] for route in backend.open_routes & findings.keys())):
            backend.models = self._listed
        if backend.open_routes - {"count_tokens"} and "count_tokens" in backend.plan.routes:
            backend.open_routes.add("count_tokens")
        else:
            backend.open_routes.discard("count_tokens")
        backend.problem = None if backend.open_routes else "no route has passed its check"
        note("backend_checked", backend=backend.name, open_routes=sorted(backend.open_routes))
        served = {route for route, finding in findings.items() if finding is not Finding.NOT_SERVED}
        return bool(served) and served <= backend.open_routes and not any(self._unclear.values())

    async def _check(self, route: str) -> Finding:
        backend = self._backend
        if not backend.plan.partitioned:
            return Finding.PASSED
        findings = set()
        for model in dict.fromkeys(self._listed.values()):
            try:
                finding = await RouteCheck(backend, DIALECTS[route], model).run()
            except Refusal as error:
                warn("canary_failed", backend=backend.name, route=route, cause=str(error))
                return Finding.UNCLEAR
            if finding is Finding.LEAKS:
                backend.open_routes.discard(route)
                return finding
            findings.add(finding)
        return next(worst for worst in _WORST_FIRST if worst in findings)

    def _apply(self, route: str, finding: Finding) -> None:
        backend = self._backend
        self._unclear[route] = self._unclear.get(route, 0) + 1 if finding is Finding.UNCLEAR else 0
        if finding is Finding.LEAKS or (finding is not Finding.PASSED and self._passes_owed.get(route)):
            self._passes_owed[route] = _PASSES_AFTER_A_LEAK
        elif finding is Finding.PASSED:
            self._passes_owed[route] = max(0, self._passes_owed.get(route, 0) - 1)
            if not self._passes_owed[route]:
                backend.open_routes.add(route)
                backend.closed_routes.pop(route, None)
            return
        if route in backend.open_routes and 0 < self._unclear[route] <= _UNCLEAR_CHECKS_TOLERATED:
            return
        backend.open_routes.discard(route)
        if finding is Finding.NOT_SERVED:
            backend.closed_routes[route] = Refusal(404, "route_not_served", finding.value)
        else:
            backend.closed_routes[route] = unavailable("backend_not_verified", "the engine failed its isolation check")
            warn("route_closed", backend=backend.name, route=route, cause=finding.value, advice=backend.adapter.advice)
