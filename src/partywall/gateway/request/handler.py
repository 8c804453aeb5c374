"""The one request path: identify, rebuild and route, admit and charge, wait for a lane, release, settle."""

import asyncio
import logging
from urllib.parse import unquote

from partywall.gateway.engine.ticket import Job
from partywall.gateway.events import log, note, warn
from partywall.gateway.ledger.meter import Reservation
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.refusal import Refusal, abandoned, store_unavailable
from partywall.gateway.release.direct import DirectRelease
from partywall.gateway.release.scheduled import ScheduledRelease
from partywall.gateway.request.admission import is_marked, make_job, parse
from partywall.gateway.request.probing import TINY_OUTPUT
from partywall.gateway.request.tenant import Tenant
from partywall.gateway.store.interface import StoreError
from partywall.isolation.ordering import Line, Place
from partywall.net.clock import now
from partywall.net.exchange import JSON, BodyError, Exchange
from partywall.wire.dialect import Dialect
from partywall.wire.routes import BY_PATH, CHAT, DIALECTS
from partywall.wire.shape import Json, encode

_OFF_LOOP_BYTES = 256 << 10
# JSON can spend six bytes on one, and clients add white space and labels.
_ESCAPE_FACTOR, _LABEL_BYTES = 6, 8192
_PROBING_SIGNALS_PER_LOG = 100
_MODELS = "/v1/models"


class Handler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def __call__(self, exchange: Exchange) -> None:
        dialect, tenant = BY_PATH.get(exchange.path), None
        outcome = "client_closed"
        try:
            if dialect is None and self._runtime.answer_probe(exchange):
                return
            tenant, user = self._identify(exchange)
            if dialect is None:
                _list_models(exchange, tenant)
            elif exchange.method != "POST":
                raise Refusal(405, "method_not_allowed", "this route takes POST", headers={"allow": "POST"})
            refusal = await self._serve(exchange, dialect, tenant, user) if dialect else None
            outcome = refusal.code if refusal else "ok"
        except (Refusal, BodyError, StoreError) as error:
            refusal = self._as_refusal(error)
            speaks = dialect or (DIALECTS["messages"] if "anthropic-version" in exchange.headers else CHAT)
            refusal.send(exchange.outlet, speaks, {})
            outcome = refusal.code
        finally:
            if tenant or outcome != "client_closed":
                (tenant.state.replies if tenant else self._runtime.anonymous)[outcome] += 1
            if tenant and log.isEnabledFor(logging.DEBUG):
                note("request", logging.DEBUG, tenant=tenant.plan.name, route=dialect and dialect.name, outcome=outcome)

    def _as_refusal(self, error: Refusal | BodyError | StoreError) -> Refusal:
        if isinstance(error, StoreError):
            self._runtime.health.failed(error)
            return store_unavailable()
        if isinstance(error, BodyError) and error.status == 413:
            return Refusal(413, "request_too_large", f"{error}; see max_prompt_kb")
        return Refusal(error.status, "body_incomplete", str(error)) if isinstance(error, BodyError) else error

    async def _serve(self, exchange: Exchange, dialect: Dialect, tenant: Tenant, user: str) -> Refusal | None:
        runtime, plan, state = self._runtime, tenant.plan, tenant.state
        marked = is_marked(exchange.headers)
        if not runtime.health.healthy:
            raise store_unavailable()
        if state.in_flight >= plan.lanes + plan.rules.scheduling.max_queued:
            raise Refusal(
                429, "too_many_requests", "this tenant's lanes and queue are full", headers={"retry-after": "1"}
            )
        state.in_flight += 1
        try:
            body = await exchange.body(_ESCAPE_FACTOR * plan.max_bytes + _LABEL_BYTES)
            arrived = now()
            # Requests must reach the lanes in the order they came, or one could wait for another behind it.
            async with state.intake:
                large = len(body) > _OFF_LOOP_BYTES
                parsed = await asyncio.to_thread(parse, dialect, body) if large else parse(dialect, body)
                del body
                if runtime.config.tenants.get(plan.name) is not tenant:
                    # The policy changed while the body was on its way; the old one must not route it.
                    tenant, user = self._identify(exchange)
                job = make_job(tenant, user, marked, dialect, parsed, runtime.secret, runtime.clock())
                _watch_for_probing(tenant, job)
                reservation = await tenant.meter.admit(job, job.backend.plan.charge(tenant.plan))
            return await self._run(exchange, tenant, job, reservation, arrived, marked)
        finally:
            state.in_flight -= 1

    def _identify(self, exchange: Exchange) -> tuple[Tenant, str]:
        config = self._runtime.config
        caller = config.identifier.identify(exchange.headers)
        return config.tenants[caller.tenant.name], caller.user

    async def _run(
        self, exchange: Exchange, tenant: Tenant, job: Job, reservation: Reservation, arrived: float, marked: bool
    ) -> Refusal | None:
        runtime, plan, state = self._runtime, tenant.plan, tenant.state
        timing, lane = plan.rules.timing, None
        place = Place(state.line if plan.rules.scheduling.ordering_leak_mitigation else Line(), arrived, timing.quantum)
        headers = tenant.meter.headers()
        headers["x-request-id"] = job.stamp.id
        job.task, exchange.on_hang_up = asyncio.current_task(), job.abandon
        try:
            if exchange.hung_up:
                return abandoned()
            lane = await runtime.leases.take(tenant.lane_pool, tenant.lanes)
            if timing.noise != "none":
                await asyncio.sleep(state.rng.uniform(0, timing.noise))
            reservation.started = True
            if plan.padded or marked:
                if plan.paced:
                    # Stopping early would free the lane at a time that the engine decides.
                    exchange.on_hang_up = None
                start = now() if lane.waited or timing.noise != "none" else arrived
                release = ScheduledRelease(job, exchange.outlet, headers, place, start, plan.paced)
                refusal = await release.run(runtime.timer, state.rng, runtime.lateness.observe)
                reservation.on_time = release.slip is None
                state.events["slips" if plan.paced else "late"] += not reservation.on_time
            else:
                refusal = await DirectRelease(job, exchange.outlet, headers, place).run()
            reservation.note_ending(job.usage, refusal)
            return refusal
        finally:
            place.leave()
            if lane:
                runtime.leases.leave(lane)
            # Whether a paced request got as far as the engine can depend on others, so it is taken as yes.
            reservation.settle(reached_engine=job.reached_engine or plan.paced)


def _watch_for_probing(tenant: Tenant, job: Job) -> None:
    state = tenant.state
    if 0 < job.demand.tokens <= TINY_OUTPUT and state.probes.looks_like_probing(job.request[job.dialect.prompt_field]):
        state.events["probing"] += 1
        if state.events["probing"] % _PROBING_SIGNALS_PER_LOG == 1:
            warn("probing_suspected", tenant=tenant.plan.name)


def _list_models(exchange: Exchange, tenant: Tenant) -> None:
    """In a form that both the OpenAI and the Anthropic SDK read."""
    if exchange.method != "GET" or not (exchange.path == _MODELS or exchange.path.startswith(f"{_MODELS}/")):
        raise Refusal(404, "not_found", "the gateway has no such route")
    same = {
        "object": "model",
        "type": "model",
        "owned_by": "partywall",
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
    }
    models: dict[str, Json] = {
        name: {"id": name, "display_name": name, **same} for backend in tenant.backends for name in backend.models
    }
    answer: Json | None = {"object": "list", "data": list(models.values()), "has_more": False}
    if exchange.path != _MODELS and not (answer := models.get(unquote(exchange.path.removeprefix(f"{_MODELS}/")))):
        raise Refusal(404, "model_not_found", "this tenant has no such model")
    exchange.outlet.respond(200, JSON, encode(answer))
