"""Find out whether an engine still completes requests. One that has lost its core goes on listing its models."""

import asyncio
import secrets

from partywall.gateway.backend.backend import Backend
from partywall.gateway.backend.fetching import fetch
from partywall.gateway.backend.ticket import own_ticket
from partywall.gateway.events import note, warn
from partywall.gateway.refusal import Refusal
from partywall.wire.routes import DIALECTS

_POLL_SECONDS = 1.0


async def watch_liveness(backend: Backend) -> None:
    """Not where load is hidden: a tenant's failure must not start a request there, and shares have their own probe."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        route = next((route for route in backend.standings if route in backend.open_routes), None)
        if backend.plan.masked or backend.plan.has_shares or not route:
            backend.is_suspect, backend.is_working = False, True
        elif backend.is_suspect or not backend.is_working:
            was_working, backend.is_working = backend.is_working, await _completes(backend, route)
            backend.is_suspect = False
            if was_working != backend.is_working:
                (warn if was_working else note)(
                    "engine_failing" if was_working else "engine_back", backend=backend.name
                )


async def _completes(backend: Backend, route: str) -> bool:
    dialect, slots = DIALECTS[route], backend.slots_for(backend.plan.members[-1])
    body = dialect.simple_request("Canary: alive?", dialect.fewest_tokens)
    try:
        await fetch(own_ticket(backend, dialect, body, secrets.token_hex(16), slots=slots))
    except Refusal as refusal:
        return refusal.code != "engine_failed"
    return True
