"""Find out whether an engine still completes requests. One that has lost its core goes on listing its models."""

import asyncio
import secrets

from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.fetching import fetch
from partywall.gateway.backend.ticket import own_ticket
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal
from partywall.policy.plan import TenantPlan
from partywall.wire.routes import DIALECTS

_PAUSE_SECONDS = 1.0


async def watch_liveness(backend: Backend) -> None:
    while await backend.has_failed.wait():
        # In the slots of a tenant whose request failed, so that nobody else's cache is overwritten.
        tenant = next(iter(backend.failed_for.values()), None)
        while tenant and not await _completes(backend, tenant):
            if backend.is_working:
                warn("engine_failing", backend=backend.name)
            backend.is_working = False
            await asyncio.sleep(_PAUSE_SECONDS)
        if not backend.is_working:
            note("engine_back", backend=backend.name)
        backend.is_working, backend.failed_for = True, {}
        backend.has_failed.clear()
        await asyncio.sleep(_PAUSE_SECONDS)


async def _completes(backend: Backend, tenant: TenantPlan) -> bool:
    route = next((route for route in backend.standings if route in backend.open_routes), None)
    if not route or tenant.name not in backend.plan.member_names or backend.plan.masked:
        return True  # Its checks decide.
    dialect = DIALECTS[route]
    body = dialect.simple_request("Canary: alive?", dialect.fewest_tokens)
    try:
        await fetch(own_ticket(backend, dialect, body, secrets.token_hex(16), slots=backend.slots_for(tenant)))
    except Refusal as refusal:
        return refusal.code != "engine_failed"
    return True
