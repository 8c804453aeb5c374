"""The tenants' port: identify the caller, then serve its request or give one of the unmetered replies."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from partywall.gateway.events import log, note
from partywall.gateway.identity.identifier import KeyNotFetched
from partywall.gateway.refusal import Refusal, abandoned, store_unavailable, too_many
from partywall.gateway.request import cors
from partywall.gateway.request.context import Context
from partywall.gateway.request.models import list_models
from partywall.gateway.request.parsing import plain_name
from partywall.gateway.request.serving import DROPPED_HEADER, Request
from partywall.gateway.request.tenant import Tenant
from partywall.gateway.request.unmetered import LONGEST_DELAY, AnonymousRates
from partywall.gateway.store.interface import StoreError
from partywall.net.clock import now
from partywall.net.exchange import JSON, BodyError, Exchange
from partywall.wire.dialect import Dialect
from partywall.wire.routes import CHAT, DIALECTS, dialect_at

PROBES = ("/health", "/ready")
_HUNG_UP = abandoned()


def is_probe(exchange: Exchange) -> bool:
    return exchange.path in PROBES and exchange.method in ("GET", "HEAD")


class Handler:
    def __init__(self, context: Context, answer_probe: Callable[[Exchange], None]) -> None:
        self._context, self._answer_probe = context, answer_probe
        self._anonymous_rates = AnonymousRates()

    async def __call__(self, exchange: Exchange) -> None:
        if is_probe(exchange):
            if await self._may_answer(exchange, None):
                self._answer_probe(exchange)
            return
        headers = cors.reply_headers(self._context.plan.policy.cors, exchange)
        if cors.is_allowed_preflight(exchange, headers):
            # A preflight has no key, and a rate limit by address would let others there count a tenant's preflights.
            exchange.outlet.respond(200, headers | cors.preflight_headers(exchange), b"")
            return
        dialect, tenant = dialect_at(exchange.path), None
        refusal: Refusal | None = _HUNG_UP
        figures: dict[str, object] = {}
        try:
            tenant, user = await self._identify(exchange)
            refusal = await self._serve(exchange, dialect, tenant, user, headers, figures)
        except (Refusal, BodyError, StoreError) as error:
            refusal = self._as_refusal(error)
        else:
            return
        finally:
            self._count(tenant, dialect, refusal, headers, figures)
        # The traceback would keep the request's body while the reply waits.
        refusal.__traceback__ = refusal.__context__ = None
        if not exchange.hung_up and await self._may_answer(exchange, tenant):
            if tenant and refusal.param:
                note("field_refused", tenant=tenant.plan.name, field=plain_name(refusal.param))
            speaks = dialect or (DIALECTS["messages"] if "anthropic-version" in exchange.headers else CHAT)
            refusal.send(exchange.outlet, speaks, headers)

    async def _identify(self, exchange: Exchange) -> tuple[Tenant, str]:
        try:
            return self._context.identify(exchange.headers)
        except KeyNotFetched as refusal:
            await refusal.wait()
        if exchange.hung_up:
            raise abandoned()
        return self._context.identify(exchange.headers)

    async def _serve(
        self,
        exchange: Exchange,
        dialect: Dialect | None,
        tenant: Tenant,
        user: str,
        headers: dict[str, str],
        figures: dict[str, object],
    ) -> Refusal | None:
        """Serve the request, and add its access-log fields to `figures`."""
        plan = tenant.plan
        if not exchange.outlet.belongs_to(plan.name, plan.rules.limits.connections, plan.sensitive):
            raise too_many("too_many_connections", "this tenant has too many connections; see limits.connections")
        if dialect is None:
            models = list_models(exchange, tenant)
            if await self._may_answer(exchange, tenant):
                exchange.outlet.respond(200, JSON | headers, models)
            return None
        if exchange.method != "POST" and "sec-websocket-key" in exchange.headers:
            # On this status a client that tried a WebSocket first falls back to HTTP at once.
            raise Refusal(426, "websocket_not_served", "this route takes POST over HTTP, and no WebSocket")
        if exchange.method != "POST":
            raise Refusal(405, "method_not_allowed", "this route takes POST", headers={"allow": "POST"})
        if not self._context.store_health.healthy:
            raise store_unavailable()
        if tenant.state.in_flight >= plan.lanes + plan.rules.scheduling.max_queued:
            raise too_many("too_many_requests", "this tenant's lanes and queue are full")
        request = Request(self._context, exchange, dialect, tenant, user, headers)
        try:
            return await request.serve()
        finally:
            if log.isEnabledFor(logging.DEBUG):
                figures |= request.describe()

    async def _may_answer(self, exchange: Exchange, tenant: Tenant | None) -> bool:
        """Wait until an unmetered reply is within its caller's rate. Returns False if it must get no reply."""
        if tenant:
            rate, limits = tenant.state.unmetered, tenant.plan.rules.limits
        else:
            # Probes have their own rate, so that a client with a wrong key does not delay those from its address.
            rate = self._anonymous_rates.of((exchange.peer, is_probe(exchange)), now())
            limits = self._context.plan.policy.serving_isolation_policy.limits
        delay = rate.delay(now(), limits.unmetered_replies_per_second)
        if delay != 0:
            hung_up = asyncio.Event()
            exchange.on_hang_up = hung_up.set
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(hung_up.wait(), delay or LONGEST_DELAY)
        return delay is not None

    def _as_refusal(self, error: Refusal | BodyError | StoreError) -> Refusal:
        if isinstance(error, StoreError):
            self._context.store_health.failed(error)
            return store_unavailable()
        if isinstance(error, BodyError) and error.status == 413:
            return Refusal(413, "request_too_large", f"{error}; see max_prompt_kb")
        return Refusal(error.status, "body_incomplete", str(error)) if isinstance(error, BodyError) else error

    def _count(
        self,
        tenant: Tenant | None,
        dialect: Dialect | None,
        refusal: Refusal | None,
        headers: dict[str, str],
        figures: dict[str, object],
    ) -> None:
        outcome = refusal.code if refusal else "ok"
        (tenant.state.replies if tenant else self._context.anonymous)[outcome] += 1
        if tenant and log.isEnabledFor(logging.DEBUG):
            line = {"tenant": tenant.plan.name, "route": dialect and dialect.name, "outcome": outcome}
            if refusal and refusal.param:
                line["field"] = plain_name(refusal.param)
            if DROPPED_HEADER in headers:
                line["dropped"] = headers[DROPPED_HEADER]
            note("request", logging.DEBUG, **line, **figures)
