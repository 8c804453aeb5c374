"""The admin port. Its metrics show every tenant's activity, so they are served nowhere else."""

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from partywall.gateway.process.metrics import render
from partywall.gateway.process.runtime import Runtime
from partywall.gateway.process.status import degradations, status_of
from partywall.gateway.request.handler import is_probe
from partywall.net.exchange import JSON, Exchange


class AdminApp:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def __call__(self, exchange: Exchange) -> None:
        if exchange.path == "/metrics":
            exchange.outlet.respond(200, {"content-type": CONTENT_TYPE_LATEST}, *await render(self._runtime))
        elif exchange.path == "/status":
            exchange.outlet.respond(200, JSON, msgspec.json.encode(await status_of(self._runtime)))
        elif exchange.path == "/ready" and not self._runtime.unready and (causes := degradations(self._runtime)):
            exchange.outlet.respond(200, JSON, msgspec.json.encode({"status": "degraded", "reasons": causes}))
        elif is_probe(exchange):
            self._runtime.answer_probe(exchange)
        else:
            exchange.outlet.respond(404, JSON, b'{"error":{"message":"no such route"}}')
