"""The admin port. Its metrics and its status show every tenant's activity, so they are served nowhere else."""

import heapq
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from partywall.gateway.process.metrics import render
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.replica import Replica
from partywall.gateway.request.handler import is_probe
from partywall.net.exchange import JSON, Exchange

_ACCOUNTS_SHOWN = 10


class ReplicaStatus(msgspec.Struct):
    name: str
    problem: str | None
    open_routes: list[str]
    ordinary_requests: int
    sensitive_tenants: list[str]
    ordinary_tenants: int
    controls: dict[str, Any]


class AccountUse(msgspec.Struct):
    tenant: str
    kind: str
    used: float
    """This is a fraction of the limit."""


class GatewayStatus(msgspec.Struct):
    problem: str | None
    replicas: list[ReplicaStatus]
    nearest_their_limits: list[AccountUse]


class AdminApp:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def __call__(self, exchange: Exchange) -> None:
        runtime, outlet = self._runtime, exchange.outlet
        if exchange.path == "/metrics":
            outlet.respond(200, {"content-type": CONTENT_TYPE_LATEST}, *await render(runtime))
        elif exchange.path == "/status":
            outlet.respond(200, JSON, msgspec.json.encode(status_of(runtime)))
        elif exchange.path == "/ready" and not runtime.unready and (causes := _degradations(runtime)):
            outlet.respond(200, JSON, msgspec.json.encode({"status": "degraded", "reasons": causes}))
        elif is_probe(exchange):
            runtime.answer_probe(exchange)
        else:
            outlet.respond(404, JSON, b'{"error":{"message":"no such route"}}')


def status_of(runtime: Runtime) -> GatewayStatus:
    uses = (
        AccountUse(name, kind, round(1 - account.unspent / account.limit, 3))
        for name, tenant in runtime.context.tenants.items()
        for kind, account in tenant.meter.accounts.items()
        if kind != "rate" and account.unspent < account.limit
    )
    replicas = [_status_of(runtime, replica) for replica in runtime.fleet.current.values()]
    return GatewayStatus(runtime.unready, replicas, heapq.nlargest(_ACCOUNTS_SHOWN, uses, key=lambda use: use.used))


def _status_of(runtime: Runtime, replica: Replica) -> ReplicaStatus:
    engine, controls = replica.engine, dict[str, Any]()
    list(replica.report(controls))
    problem = replica.problem and ": ".join(filter(None, (replica.problem, engine.problem)))
    sensitive = [member.name for member in engine.plan.members if member.sensitive]
    load, ordinary = runtime.context.ordinary_loads[engine.name], len(engine.plan.members) - len(sensitive)
    return ReplicaStatus(engine.name, problem, sorted(engine.open_routes), load, sensitive, ordinary, controls)


def _degradations(runtime: Runtime) -> dict[str, object]:
    """Returns, for each troubled backend, why its tenants wait longer than usual or are refused."""
    statuses = (_status_of(runtime, replica) for replica in runtime.fleet.current.values())
    return {each.name: cause for each in statuses if (cause := each.controls.get("degraded") or each.problem)}
