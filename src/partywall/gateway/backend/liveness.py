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
    """Each party's failures are tried apart, so that a sensitive tenant's do not keep the others' waiting."""
    trying: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while await backend.has_failed.wait():
            backend.has_failed.clear()
            for party in backend.failed_for:
                if party not in trying or trying[party].done():
                    trying[party] = tasks.create_task(_try_for(backend, party))


async def _try_for(backend: Backend, party: str) -> None:
    while tenant := backend.failed_for.get(party):
        while not await _completes(backend, tenant):
            if backend.is_working:
                warn("engine_failing", backend=backend.name)
            backend.is_working = False
            await asyncio.sleep(_PAUSE_SECONDS)
        if not backend.is_working:
            note("engine_back", backend=backend.name)
        backend.is_working = True
        del backend.failed_for[party]
        await asyncio.sleep(_PAUSE_SECONDS)


async def _completes(backend: Backend, tenant: TenantPlan) -> bool:
    """In the slots of the tenant whose request failed, so that nobody else's cache is overwritten."""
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
