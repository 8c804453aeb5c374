"""Several engines behind one URL."""

import itertools
import json
import random
import zlib

from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.sim.replies import render
from partywall.wire.routes import BY_PATH

ROUTINGS = ("in turn", "at random", "by load", "by prefix")


async def peek(exchange):
    """The body, left in place for the next reader."""
    exchange.add_body(body := await exchange.body())
    return body


class Fleet:
    def __init__(self, count, routing, **sim):
        self.replicas = [SimApp(SimSettings(seed=seed, **sim)) for seed in range(count)]
        self._routing, self._turn, self._rng = routing, itertools.count(), random.Random(0)
        self._busy = [0] * count

    async def __call__(self, exchange):
        index = await self._choose(exchange) % len(self.replicas) if exchange.path in BY_PATH else 0
        self._busy[index] += 1
        try:
            await self.replicas[index](exchange)
        finally:
            self._busy[index] -= 1

    async def _choose(self, exchange):
        if self._routing == "in turn":
            return next(self._turn)
        if self._routing == "at random":
            return self._rng.randrange(len(self.replicas))
        if self._routing == "by load":
            first = next(self._turn)
            return min(range(first, first + len(self._busy)), key=lambda i: self._busy[i % len(self._busy)])
        if self._routing == "by key":
            return "victim" in exchange.headers["authorization"]
        prompt = render(BY_PATH[exchange.path].name, json.loads(await peek(exchange)))
        return zlib.crc32(prompt[:40].encode())


def losing_the_salt(is_large, **sim):
    engine = SimApp(SimSettings(**sim))

    async def app(exchange):
        if body := await exchange.body():
            request = json.loads(body)
            exchange.add_body(json.dumps(request | {"cache_salt": ""} if is_large(body, request) else request).encode())
        await engine(exchange)

    return app
