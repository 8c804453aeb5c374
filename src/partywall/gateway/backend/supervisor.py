"""Watch one backend: notice when it is away, and have its routes checked."""

import asyncio
from collections import deque

from partywall.gateway.backend.backend import Backend, BusyError
from partywall.gateway.backend.canary import Sender
from partywall.gateway.backend.health import EVENTS, Finding
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal
from partywall.net.clock import next_multiple, now, sleep_until
from partywall.net.response import ConnectError, NetworkError
from partywall.wire.dialect import count, objects
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import object_or_empty

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_BRIEF_ABSENCE_SECONDS = _RELISTING_SECONDS = 30.0
_LISTS_KEPT = 16
_WORST_FIRST = (Finding.NO_REUSE, Finding.UNCLEAR, Finding.PASSED, Finding.NOT_SERVED)
_SPECULATION = ["none", "private", "shared_pool"]


class _Unfit(Exception):
    """The engine is not what the policy declares."""


class Supervisor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._due = 0.0
        self._retries = 0
        self._listed: dict[str, str] = {}
        self._checking: asyncio.Task[None] | None = None
        self._restarts = 0
        self._lists: deque[frozenset[str]] = deque(maxlen=_LISTS_KEPT)
        self._warned = False

    async def watch(self) -> None:
        backend, began = self._backend, now()
        try:
            async with asyncio.TaskGroup() as checks:
                while True:
                    # A check can take minutes on a busy engine, and polling must go on beside it.
                    if await self._poll() and now() >= self._due and not (self._checking and not self._checking.done()):
                        self._checking = checks.create_task(self._check_all())
                    # By the clock: the time that the engine took to answer must not move the next check.
                    await sleep_until(next_multiple(_POLL_SECONDS, began))
        except Exception:
            backend.close_all("its supervisor crashed")
            backend.checked.set()
            raise

    async def describe(self) -> str | None:
        """Learn the engine's models and slots, without canaries. Returns what is wrong, if anything."""
        try:
            await self._list_models()
            await self._inspect()
        except (NetworkError, _Unfit) as error:
            return str(error)
        self._backend.models = self._listed
        return None

    async def _poll(self) -> bool:
        """Returns whether the engine answered."""
        backend, answered = self._backend, False
        try:
            await self._list_models()
            backend.reachable, backend.heard_at, answered = True, now(), True
        except NetworkError as error:
            self._note_silence(error)
        if backend.restarts != self._restarts:
            self._restarts, self._due, self._retries = backend.restarts, 0.0, 0
            if self._checking:
                self._checking.cancel()
        return answered

    def _note_silence(self, error: NetworkError) -> None:
        backend = self._backend
        if isinstance(error, BusyError) or (isinstance(error, ConnectError) and error.local):
            backend.reachable |= isinstance(error, BusyError)
            backend.heard_at = now()
            return
        self._due = 0.0  # Behind a proxy, this is all that shows of a restart.
        if isinstance(error, ConnectError):
            backend.lost_contact(error)
        if not backend.passed_at or now() - backend.heard_at > _BRIEF_ABSENCE_SECONDS:
            backend.reachable = False
            backend.close_all(str(error))
        backend.checked.set()

    async def _list_models(self) -> None:
        backend = self._backend
        listed = objects(object_or_empty(await backend.get("/v1/models") or b"").get("data"))
        names = {model["id"]: count(model.get("max_model_len")) for model in listed if type(model.get("id")) is str}
        backend.context_tokens |= {name: tokens for name, tokens in names.items() if tokens}
        if not (models := backend.declared_models or {name: name for name in names}):
            raise NetworkError("it lists no models; check its url, or declare `models`")
        if models.keys() != self._listed.keys():
            # Replicas behind one URL can each list other models, so a list that comes back waits for its check.
            has_come_back = frozenset(models) in self._lists
            self._lists.append(frozenset(models))
            self._due = min(self._due, now() + _RELISTING_SECONDS * has_come_back)
        # A new model is offered only once it has been checked.
        self._listed, backend.models = models, {name: models[name] for name in backend.models if name in models}

    async def _inspect(self) -> None:
        backend, declared = self._backend, self._backend.config
        facts = backend.facts = await backend.adapter.inspect(backend.get)
        if facts.trouble_with_seeds and backend.plan.hides_load:
            raise _Unfit(facts.trouble_with_seeds)
        if _SPECULATION.index(facts.speculation or "none") > _SPECULATION.index(declared.speculation):
            raise _Unfit(f"it is declared `speculation: {declared.speculation}`, but shows {facts.speculation}")
        if facts.speculation is None and declared.speculation != "shared_pool" and not self._warned:
            self._warned = True
            cause = (
                f"it does not show whether it speculates, so `speculation: {declared.speculation}` is taken on trust"
            )
            warn("speculation_unchecked", backend=backend.name, cause=cause)
        # With shares, a rank that dropped out of sight would be chosen by load.
        backend.ranks = declared.ranks or max(facts.ranks or 1, backend.ranks if backend.plan.has_shares else 1)
        backend.first_model = next(iter(self._listed.values()), "")
        if facts.context_tokens:
            backend.context_tokens |= dict.fromkeys(self._listed.values(), facts.context_tokens)
        if backend.plan.abilities.partition == "slot":
            self._count_slots(facts.slots)

    def _count_slots(self, shown: int | None) -> None:
        backend, declared = self._backend, self._backend.config.slots
        # In router mode each model has slots of its own, which one partition can leave to the engine.
        backend.pins_slots = bool(shown) or backend.plan.partitioned or not backend.plan.dedicated
        if not backend.pins_slots:
            return
        if not shown or (declared or 0) > shown:
            raise _Unfit(
                f"its /props shows {shown or 'no'} slots; check `engine` and `slots`. Router mode must be dedicated"
            )
        if shortage := backend.plan.shortage(declared or shown):
            raise _Unfit(shortage)
        backend.total_slots = declared or shown

    async def _check_all(self) -> None:
        backend, conclusive = self._backend, False
        self._due = float("inf")
        try:
            conclusive = await self._check_routes()
        except NetworkError as error:
            warn("check_put_off", backend=backend.name, cause=str(error))
        except _Unfit as error:
            backend.close_all(str(error))
            self._restarts = backend.restarts
        backend.checked.set()
        self._retries = 0 if conclusive else self._retries + 1
        every = backend.config.check_every
        wait = every if conclusive else min(every, _RETRY_SECONDS * 2 ** min(self._retries - 1, 10))
        self._due = min(self._due, now() + wait)

    async def _check_routes(self) -> bool:
        """Returns whether there is nothing to try again soon."""
        backend, listed, restarts = self._backend, self._listed, self._backend.restarts
        await self._inspect()
        if not backend.open_routes:
            backend.models = listed
        for control in () if backend.open_routes else backend.controls:
            await control.settle()
        findings = {}
        for route in backend.standings:
            findings[route] = finding = await self._check(route, listed)
            if finding is Finding.PASSED:
                await self._inspect()  # llama.cpp names its kind of speculation only once a slot has been used.
            # A pass may be an earlier engine's. A leak closes the route whichever engine it was.
            if backend.restarts != restarts and EVENTS[finding] != "leak":
                return False
            self._apply(route, finding)
            backend.models = self._served(backend.models)
        # A new model is offered only once every open route has passed with it.
        if all(findings[route] is Finding.PASSED for route in backend.open_routes & findings.keys()):
            backend.models = self._served(listed)
        note("backend_checked", backend=backend.name, open_routes=sorted(backend.open_routes))
        served = [route for route, finding in findings.items() if finding is not Finding.NOT_SERVED]
        return bool(served) and all(
            findings[route] is Finding.PASSED and route in backend.open_routes for route in served
        )

    def _served(self, models: dict[str, str]) -> dict[str, str]:
        """Without those that only another model's pass would let in."""
        routes = self._backend.open_routes & self._backend.standings.keys()
        return {
            name: model
            for name, model in models.items()
            if not routes or any((route, model) not in self._backend.unserved for route in routes)
        }

    async def _check(self, route: str, models: dict[str, str]) -> Finding:
        """The worst finding over the models."""
        backend, findings = self._backend, set()
        for name, model in models.items():
            is_new = name not in backend.models or (route, model) in backend.unserved
            opening = is_new or route not in backend.open_routes
            try:
                finding = await self._check_model(route, model, opening)
            except Refusal as error:
                if error.status != 404:
                    warn("canary_failed", backend=backend.name, route=route, cause=str(error))
                finding = Finding.UNCLEAR if error.status >= 500 else Finding.NOT_SERVED
            if EVENTS[finding] == "leak":
                return finding
            if finding is Finding.PASSED:
                backend.unserved.discard((route, model))
            elif finding is Finding.NOT_SERVED and opening:
                backend.unserved.add((route, model))
            findings.add(finding)
        return next(worst for worst in _WORST_FIRST if worst in findings)

    async def _check_model(self, route: str, model: str, opening: bool) -> Finding:
        sender = Sender(self._backend, DIALECTS[route], model)
        for control in self._backend.controls:
            if (finding := await control.check(sender, opening)) is not Finding.PASSED:
                return finding
        return Finding.PASSED

    def _apply(self, route: str, finding: Finding) -> None:
        backend = self._backend
        backend.record(route, EVENTS[finding])
        if finding not in (Finding.PASSED, Finding.NOT_SERVED):
            event = "check_inconclusive" if route in backend.open_routes else "route_closed"
            warn(
                event, backend=backend.name, route=route, cause=finding.value, advice=backend.adapter.advice_on(finding)
            )
