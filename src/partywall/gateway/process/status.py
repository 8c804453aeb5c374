"""What `partywall status` shows: each replica, and the accounts nearest their limits, as this process sees them."""

import heapq
from typing import Any

import msgspec

from partywall.gateway.process.runtime import Runtime
from partywall.gateway.process.slices import in_slices

_ACCOUNTS_SHOWN = 10


class Replica(msgspec.Struct):
    name: str
    problem: str | None
    open_routes: list[str]
    ordinary_requests: int
    sensitive_tenants: list[str]
    ordinary_tenants: int
    controls: dict[str, Any]


class Usage(msgspec.Struct):
    tenant: str
    kind: str
    used: float
    """A fraction of the limit."""


class Status(msgspec.Struct):
    problem: str | None
    replicas: list[Replica]
    nearest_their_limits: list[Usage]


async def status_of(runtime: Runtime) -> Status:
    context, usage = runtime.context, list[Usage]()
    async for tenants in in_slices(list(context.tenants.values())):
        found = (
            Usage(tenant.plan.name, kind, round(1 - account.unspent / account.limit, 3))
            for tenant in tenants
            for kind, account in tenant.meter.accounts.items()
            if kind != "rate" and account.unspent < account.limit
        )
        usage = heapq.nlargest(_ACCOUNTS_SHOWN, [*usage, *found], key=lambda each: each.used)
    replicas = []
    for backend in runtime.backends.current.values():
        refusal = backend.refusal(min(backend.open_routes or backend.plan.routes))
        sensitive = [member.name for member in backend.plan.members if member.sensitive]
        replicas.append(
            Replica(
                backend.name,
                refusal.message if refusal else None,
                sorted(backend.open_routes),
                context.ordinary_loads[backend.name],
                sensitive,
                len(backend.plan.members) - len(sensitive),
                {name: value for control in backend.controls for name, value in control.status().items()},
            )
        )
    return Status(runtime.unready, replicas, usage)


def degradations(runtime: Runtime) -> dict[str, object]:
    """By backend, why its tenants wait longer than usual or are refused."""
    controls = (control for backend in runtime.backends.current.values() for control in backend.controls)
    return {control.backend.name: cause for control in controls if (cause := control.status().get("degraded"))}
