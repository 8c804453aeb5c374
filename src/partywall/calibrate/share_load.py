"""Load an engine with shares, and note when each request reached its scheduler and each token came back."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from partywall.calibrate.driver import Driver
from partywall.controls.shares.core.table import POOL
from partywall.controls.shares.own_requests import Marks
from partywall.controls.shares.seal import Seal
from partywall.gateway.engine.fetching import fetch
from partywall.gateway.engine.ticket import own_ticket
from partywall.gateway.refusal import Refusal
from partywall.net.clock import now, sleep_until
from partywall.wire.routes import CHAT
from partywall.wire.shape import Json
from partywall.wire.words import WORDS

_SCHEMA_PROPERTIES = 20
_TOKENS_PER_WORD = 1.25


class MarkedReply(NamedTuple):
    size: int
    to_scheduler: float
    """This is the allowance that the request would have needed, in seconds."""
    to_mark: float
    """This is the time from sending the request to its first mark, in seconds."""
    lateness: float
    """This is the longest that any part of the reply arrived after its mark's time, in seconds."""
    arrivals: list[tuple[int, float]]
    """Each pair is a mark's time in microseconds, and its arrival on the event loop's clock."""


class Load:
    def __init__(self, driver: Driver, seal: Seal, epoch: float) -> None:
        self._driver, self._engine, self._rng = driver, driver.engine, driver.rng
        self._seal, self.epoch = seal, epoch
        self.spacing = self.spacing_per_kb = self._next_send = 0.0

    def text(self, tokens: int) -> str:
        return self._driver.text(tokens, _TOKENS_PER_WORD)

    def length(self, least: int, most: int) -> int:
        """Draw a length from a log-uniform distribution."""
        return round(math.exp(self._rng.uniform(math.log(min(least, most)), math.log(most))))

    async def send(
        self,
        text: str | list[Json],
        tokens: int,
        share: str = POOL,
        streamed: bool = False,
        has_schema: bool = False,
        looks_up: bool = False,
    ) -> MarkedReply:
        """Send one request. A reply that is not streamed leaves the API server idle enough to measure the engine."""
        body: Json = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens} | (
            {"response_format": self._schema()} if has_schema else {"ignore_eos": True}
        )
        ticket = own_ticket(
            self._engine, CHAT, body, "calibration", streamed=streamed, rank=0 if self._engine.ranks > 1 else None
        )
        turn = max(now(), self._next_send)
        self._next_send = turn + self.spacing + self.spacing_per_kb * ticket.demand.costs.size / 1024
        await sleep_until(turn)
        sent, got = self.epoch + now(), Marks(self._seal, share, 0, looks_up, streamed)
        await fetch(ticket, got)
        if not got.marks or (arrived := got.marks[0].arrived) is None:
            raise Refusal(502, "no_marks", "its replies have no marks: `url` and `control` must lead to one engine")
        arrivals = [(mark.time, at) for mark, at in zip(got.marks, got.arrivals, strict=True)]
        lateness = max(self.epoch + at - time / 1e6 for time, at in arrivals)
        size, first = ticket.demand.costs.size, got.marks[0].time
        return MarkedReply(size, arrived / 1e6 - sent, first / 1e6 - sent, lateness, arrivals)

    def _schema(self) -> Json:
        names = [f"{word}_{self._rng.randrange(10**6)}" for word in self._rng.sample(WORDS, _SCHEMA_PROPERTIES)]
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}
        return {"type": "json_schema", "json_schema": {"name": "calibration", "schema": schema}}


async def keep_busy(clients: list[Callable[[], Awaitable[MarkedReply]]], seconds: float) -> list[MarkedReply]:
    """Each client sends one request after another. Those that are still running at the end are hung up on."""
    replies = []

    async def repeat(client: Callable[[], Awaitable[MarkedReply]]) -> None:
        while True:
            replies.append(await client())

    tasks = [asyncio.create_task(repeat(client)) for client in clients]
    try:
        failed, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in failed:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return replies
