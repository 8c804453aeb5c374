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

# Longer than the pauses that a stall makes up for.
_PATIENCE_SECONDS = 10.0


class ControlError(Exception):
    """Says why, in words for the operator."""


def share_seal() -> Seal:
    return Seal(secret_from(SECRET_VARIABLE, "shares, as the engine has it", SHORTEST_SECRET).encode())


class ControlConnection:
    def __init__(self, transport: Transport, seal: Seal, epoch: float) -> None:
        self._transport, self._seal, self._epoch = transport, seal, epoch
        self.offset = 0.0, 0.0
        """The least and the most seconds by which the scheduler's clock can be ahead of this one."""
        self.hang_ups: list[tuple[str, int]] = []
        """Kept until the scheduler has acknowledged them."""
        self._shares: set[str] | None = None

    async def offer(self, proposal: Proposal, tenants: frozenset[str], varies: bool = False) -> Status:
        """Of the scheduler's shares, those that the table lacks and that belong to `tenants` go to the pool."""
        if self._shares is None:
            await self.ask(Order())
        assert proposal.table and self._shares is not None
        to_pool = tuple(sorted(self._shares.difference(proposal.table.shares) & tenants))
        return await self.ask(Order(proposal=dataclasses.replace(proposal, to_pool=to_pool), varies=varies))

    async def send_hang_ups(self) -> None:
        """Nothing is learned from the answer, since its time is a tenant's."""
        if sent := tuple(self.hang_ups):
            await self._exchange(Order(hang_ups=sent))
            del self.hang_ups[: len(sent)]

    async def ask(self, order: Order) -> Status:
        """The scheduler's status, once it has taken `order`."""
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
            raise ControlError("the answer at `control` is to another question")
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
