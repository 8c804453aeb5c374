"""The gateway's end of the control connection to one scheduler."""

import asyncio
import contextlib
import dataclasses
import secrets

from partywall.controls.core.plugin import SECRET_VARIABLE, SHORTEST_SECRET
from partywall.controls.shares.core.messages import CONTROL_PATH, Order, Proposal, Status, microseconds
from partywall.controls.shares.seal import Seal
from partywall.gateway.environment import secret_from
from partywall.net.clock import now
from partywall.net.response import NetworkError, Transport

# This timeout is longer than the engine's pauses that a stall makes up for.
_PATIENCE_SECONDS = 10.0


class ControlError(Exception):
    """The message tells the operator why the control connection failed."""


def share_seal() -> Seal:
    return Seal(secret_from(SECRET_VARIABLE, "shares, as the engine has it", SHORTEST_SECRET).encode())


class ControlConnection:
    def __init__(self, transport: Transport, seal: Seal, epoch: float) -> None:
        self._transport, self._seal, self._epoch = transport, seal, epoch
        self.offset = 0.0, 0.0
        """The scheduler's clock is ahead of this one by a number of seconds between these two bounds."""
        self.hang_ups: list[tuple[str, int]] = []
        """Hang-ups stay here until the scheduler has acknowledged them."""
        self._shares: set[str] | None = None

    async def offer(self, proposal: Proposal, tenants: frozenset[str], varies: bool = False) -> Status:
        """Of the scheduler's shares, those that the table lacks and that belong to `tenants` go to the pool."""
        if self._shares is None:
            await self.ask(Order())
        assert proposal.table and self._shares is not None
        to_pool = tuple(sorted(self._shares.difference(proposal.table.shares) & tenants))
        return await self.ask(Order(proposal=dataclasses.replace(proposal, to_pool=to_pool), varies=varies))

    async def send_hang_ups(self) -> None:
        """Send the pending hang-ups. The answer is ignored, since a tenant decided when it was asked for."""
        if sent := tuple(self.hang_ups):
            await self._exchange(Order(hang_ups=sent))
            del self.hang_ups[: len(sent)]

    async def ask(self, order: Order) -> Status:
        sent, status = self._epoch + now(), await self._exchange(order)
        self.offset = status.time / 1e6 - self._epoch - now(), status.time / 1e6 - sent
        self._shares = set(status.shares)
        return status

    async def _exchange(self, order: Order) -> Status:
        nonce = secrets.token_hex(16)
        sealed = self._seal.close(dataclasses.replace(order, time=microseconds(self._epoch + now()), nonce=nonce))
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                request = self._transport.request("POST", CONTROL_PATH, {}, sealed, silence=_PATIENCE_SECONDS)
                with contextlib.closing(await request) as response:
                    body = await response.body()
        except (NetworkError, TimeoutError) as error:
            advice = "start vLLM with --scheduler-cls partywall.vllm.Scheduler and PARTYWALL_CONTROL"
            raise ControlError(f"no scheduler answers at `control` ({str(error) or 'timed out'}); {advice}") from None
        status = self._open(response.status, body)
        if status.nonce != nonce:
            raise ControlError("the answer at `control` is stale or replayed")
        return status

    def close(self) -> None:
        self._transport.close()

    def _open(self, status: int, body: bytes) -> Status:
        if status == 403:
            raise ControlError(f"the scheduler refuses this gateway: {body[:200].decode(errors='replace')}")
        if status != 200:
            raise ControlError(f"what answers at `control` is not a scheduler (HTTP {status})")
        try:
            return self._seal.open(Status, body)
        except ValueError as error:
            raise ControlError(f"what answers at `control` is not trusted: {error}") from None
