"""The gateway's end of the control connection to one scheduler."""

import asyncio
import secrets
from collections.abc import Callable

from partywall.controls.shares.core.messages import (
    CONTROL_PATH,
    SECRET_VARIABLE,
    SHORTEST_SECRET,
    Message,
    Seal,
    microseconds,
    table_from,
)
from partywall.gateway.environment import secret_from
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import NetworkError, Transport
from partywall.policy.plan import BackendPlan

ConnectControl = Callable[[BackendPlan, int], Transport]
"""To a backend's rank."""
_PATIENCE_SECONDS = 3.0


class ControlError(Exception):
    """Says why, in words for the operator."""


def control_address(backend: BackendPlan, rank: int) -> Address:
    host, _, port = str(backend.config.control).rpartition(":")
    return Address.parse(f"http://{host}:{int(port) + rank}")


def control_over_network(backend: BackendPlan, rank: int) -> Transport:
    return Client(control_address(backend, rank))


def share_seal() -> Seal:
    return Seal(secret_from(SECRET_VARIABLE, "shares, as the engine has it", SHORTEST_SECRET).encode())


class Connection:
    def __init__(self, transport: Transport, seal: Seal, epoch: float) -> None:
        self._transport, self._seal, self._epoch = transport, seal, epoch
        self.skew = 0.0
        """Seconds by which the two clocks surely differ."""

    async def ask(self, message: Message) -> Message:
        """The scheduler's status, once it has taken `message`."""
        sent, nonce = self._epoch + now(), secrets.token_hex(16)
        sealed = self._seal.close("control", message | {"time": microseconds(sent), "nonce": nonce})
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                response = await self._transport.request(
                    "POST", CONTROL_PATH, {}, sealed, silence=_PATIENCE_SECONDS, pool="control"
                )
                try:
                    body = await response.body()
                finally:
                    response.close()
        except (NetworkError, TimeoutError) as error:
            advice = "start vLLM with --scheduler-cls partywall.vllm.Scheduler and PARTYWALL_CONTROL"
            raise ControlError(f"no scheduler answers at `control` ({str(error) or 'timed out'}); {advice}") from None
        status = self._open(response.status, body)
        if status["nonce"] != nonce:
            raise ControlError("the answer at `control` is to another question")
        self.skew = max(0.0, sent - status["time"] / 1e6, status["time"] / 1e6 - self._epoch - now())
        return status | {"table": status["table"] and table_from(status["table"])}

    def close(self) -> None:
        self._transport.close()

    def _open(self, status: int, body: bytes) -> Message:
        if status == 403:
            raise ControlError(f"the scheduler refuses this gateway: {body[:200].decode(errors='replace')}")
        if status != 200:
            raise ControlError(f"what answers at `control` is not a scheduler (HTTP {status})")
        try:
            return dict(self._seal.open("status", body))
        except ValueError as error:
            raise ControlError(f"what answers at `control` is not trusted: {error}") from None
