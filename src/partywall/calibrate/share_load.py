"""Load an engine with shares, and note when each request reached its scheduler and each token came back."""

import asyncio
from typing import NamedTuple

from partywall.calibrate.driver import TEMPLATE_TOKENS, Driver
from partywall.controls.shares.own_requests import Marks
from partywall.controls.shares.seal import Seal
from partywall.gateway.backend.fetching import fetch
from partywall.gateway.backend.ticket import own_ticket
from partywall.gateway.refusal import Refusal
from partywall.net.clock import now
from partywall.wire.routes import CHAT
from partywall.wire.shape import Json, encode
from partywall.wire.words import WORDS

_SCHEMA_PROPERTIES = 20
_TOKENS_PER_WORD = 1.25
_SHORT_PROMPT, _SHORT_REPLY, _LONG_REPLY = 32, 8, 96
_SCHEMAS = 0.02


class MarkedReply(NamedTuple):
    size: int
    has_schema: bool
    to_admission: float
    """From its sending to the first tick at which it was ready."""
    lateness: float
    """The most by which a part of the reply followed its tick."""


class Load:
    def __init__(self, driver: Driver, seal: Seal, epoch: float) -> None:
        self._driver, self._backend, self._rng = driver, driver.backend, driver.rng
        self._seal, self._epoch = seal, epoch
        self.samples: list[MarkedReply] = []

    def text(self, tokens: int) -> str:
        return self._driver.text(tokens, _TOKENS_PER_WORD)

    async def send(self, share: str, text: str, tokens: int, has_schema: bool = False) -> None:
        body = CHAT.simple_request(text, tokens)
        body |= {"response_format": self._schema()} if has_schema else {"ignore_eos": True}
        sent, got, rank = now(), Marks(self._seal, share, 0), 0 if self._backend.ranks > 1 else None
        await fetch(own_ticket(self._backend, CHAT, body, "calibration", streamed=True, rank=rank), got)
        if not got.marks or got.marks[0].admitted is None:
            raise Refusal(502, "no_marks", "its replies have no marks: `url` and `control` must lead to one engine")
        pairs = zip(got.marks, got.arrivals, strict=True)
        lateness = max(self._epoch + arrival - mark.time / 1e6 for mark, arrival in pairs)
        to_admission = got.marks[0].admitted / 1e6 - self._epoch - sent
        self.samples.append(MarkedReply(len(encode(body)), has_schema, to_admission, lateness))

    async def keep_busy(self, share: str, clients: int, longest: int, until: float, spell: float) -> None:
        """Every `spell` seconds all shares change together: to long prompts, long replies, or both, and so on."""
        longest = max(_SHORT_PROMPT, longest - TEMPLATE_TOKENS - _LONG_REPLY)
        rng, cached = self._rng, self.text(longest)

        async def client() -> None:
            while now() < until:
                kind = int((until - now()) / spell) % 3
                if rng.random() < _SCHEMAS:
                    await self.send(share, self.text(_SHORT_PROMPT), _SHORT_REPLY, has_schema=True)
                elif kind == 0:
                    await self.send(share, self.text(rng.randint(1, longest)), rng.randint(1, _SHORT_REPLY))
                elif kind == 1:
                    await self.send(share, self.text(_SHORT_PROMPT), rng.randint(1, _LONG_REPLY))
                else:
                    await self.send(share, cached + self.text(_SHORT_PROMPT // 4), rng.randint(1, _LONG_REPLY))

        await asyncio.gather(*(client() for _ in range(clients)))

    def _schema(self) -> Json:
        names = [f"{word}_{self._rng.randrange(10**6)}" for word in self._rng.sample(WORDS, _SCHEMA_PROPERTIES)]
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}
        return {"type": "json_schema", "json_schema": {"name": "calibration", "schema": schema}}
