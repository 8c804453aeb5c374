"""The one request path: identify, rebuild and route, admit and charge, wait for a lane, release, settle."""

import asyncio
import logging
from urllib.parse import unquote

from partywall.gateway.direct import DirectRelease
from partywall.gateway.intake import is_marked, make_job, parse
from partywall.gateway.job import Job
from partywall.gateway.logs import log, note, warn
from partywall.gateway.metering.probing import TINY_OUTPUT
from partywall.gateway.metering.store import StoreError
from partywall.gateway.refusal import Refusal, store_unavailable
from partywall.gateway.runtime import Runtime
from partywall.gateway.scheduled import ScheduledRelease
from partywall.gateway.tenant import Tenant
from partywall.gateway.timing.order import Line, Place
from partywall.net.clock import now
from partywall.net.exchange import JSON, BodyError, Exchange
from partywall.policy.prices import ON_TIME_BITS, millibits, slip_bits, slip_positions
from partywall.wire.dialect import Dialect
from partywall.wire.routes import BY_PATH, CHAT, DIALECTS
from partywall.wire.shape import Json, encode

_OFF_LOOP_BYTES = 256 << 10
# JSON can spend six bytes on one, and clients add white space and labels.
_ESCAPE_FACTOR, _LABEL_BYTES = 6, 8192
_TEMPLATE_TOKENS = 64
_MODELS = "/v1/models"


class RequestPath:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def __call__(self, exchange: Exchange) -> None:
        dialect, tenant = BY_PATH.get(exchange.path), None
        outcome = "client_closed"
        try:
            if dialect is None and self._runtime.answer_probe(exchange):
                return
            config = self._runtime.config
            caller = config.identifier.identify(exchange.headers)
            tenant = config.tenants[caller.tenant.name]
            if dialect is None:
                _list_models(exchange, tenant)
            elif exchange.method != "POST":
                raise Refusal(405, "method_not_allowed", "this route takes POST", headers={"allow": "POST"})
            refusal = await self._serve(exchange, dialect, tenant, caller.user) if dialect else None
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
        place = None
        try:
            body = await exchange.body(_ESCAPE_FACTOR * plan.max_bytes + _LABEL_BYTES)
            arrived = now()
            line = state.line if plan.rules.scheduling.ordering_leak_mitigation else Line()
            place = Place(line, arrived, plan.rules.timing.quantum)
            parsed = (
                await asyncio.to_thread(parse, dialect, body) if len(body) > _OFF_LOOP_BYTES else parse(dialect, body)
            )
            del body
            if runtime.config.tenants.get(plan.name) is not tenant:
                # The policy changed while the body was on its way; the old one must not route it.
                caller = runtime.config.identifier.identify(exchange.headers)
                tenant, user = runtime.config.tenants[caller.tenant.name], caller.user
            job = make_job(tenant, user, marked, dialect, parsed, runtime.secret, runtime.clock())
            if 0 < job.demand.tokens <= TINY_OUTPUT and state.probes.looks_like_probing(
                job.request[dialect.prompt_field]
            ):
                state.events["probing"] += 1
                if state.events["probing"] % 100 == 1:
                    warn("probing_suspected", tenant=plan.name)
            return await self._run(exchange, tenant, job, place, arrived, marked)
        finally:
            state.in_flight -= 1
            if place:
                place.leave()

    async def _run(
        self, exchange: Exchange, tenant: Tenant, job: Job, place: Place, start: float, marked: bool
    ) -> Refusal | None:
        runtime, plan, meter = self._runtime, tenant.plan, tenant.meter
        charge, demand = job.backend.plan.charge(plan), job.demand
        worst_tokens = demand.costs.size + _TEMPLATE_TOKENS + demand.tokens * job.request.get("n", 1)
        receipts = await meter.admit(worst_tokens, _worst_millibits(tenant, job, charge))
        headers = meter.headers()
        headers["x-request-id"] = job.stamp.id or "-"
        job.task, exchange.on_hang_up = asyncio.current_task(), job.abandon
        lane, started, punctual = None, False, False
        try:
            if exchange.hung_up:
                return Refusal(499, "client_closed", "the client hung up")
            lane = await runtime.seats.take(tenant.lane_pool, tenant.lanes)
            start = now() if lane.waited else start
            if (noise := plan.rules.timing.noise) != "none":
                await asyncio.sleep(tenant.state.rng.uniform(0, noise))
                start = now()
            started = True
            if not (plan.padded or marked):
                return await DirectRelease(job, exchange.outlet, headers, place).run()
            if plan.paced:
                # Stopping early would free the lane at a time that the engine decides.
                exchange.on_hang_up = None
            release = ScheduledRelease(job, exchange.outlet, headers, place, start, plan.paced)
            refusal = await release.run(runtime.metronome, tenant.state.rng, runtime.lateness.observe)
            punctual = release.slip is None
            if release.slip:
                tenant.state.events["slips" if plan.paced else "late"] += 1
            job.usage = None if refusal else job.usage
            return refusal
        finally:
            if lane:
                runtime.seats.leave(lane)
            if job.usage:
                meter.settle(receipts, "tokens", job.usage.prompt + job.usage.output)
            elif not (job.reached_engine or (started and plan.paced)):
                meter.settle(receipts, "tokens", 0)
            if not started:
                meter.settle(receipts, "leakage", 0)
            elif charge == "slips" and punctual:
                meter.settle(receipts, "leakage", millibits(ON_TIME_BITS))


def _worst_millibits(tenant: Tenant, job: Job, charge: str) -> int:
    if charge == "slips":
        turns = job.backend.plan.turns
        return millibits(slip_bits(slip_positions(job.demand.costs, job.demand.tokens, turns)))
    return millibits(tenant.plan.bits_per_query) if charge == "declared" else 0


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
