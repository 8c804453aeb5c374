"""A stream that waits long is kept open on the gateway's own clock."""

import asyncio
from itertools import pairwise

import pytest

from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from partywall.wire.routes import DIALECTS
from tests.support.fleet import peek
from tests.support.world import chat, policy, world


def waiting(seconds, status=200):
    app = SimApp()

    async def server(exchange):
        if exchange.method == "POST" and b"hello" in await peek(exchange):
            await asyncio.sleep(seconds)
            if status != 200:
                return exchange.outlet.respond(status, JSON, b"{}")
        return await app(exchange)

    return server


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize(("seconds", "pings"), [(19, []), (35, [20, 30]), (39, [20, 30])])
async def test_pings_follow_the_arrival_and_not_the_engine(path, seconds, pings):
    async with world(policy(), main=waiting(seconds)) as w:
        reply = await w.send("prober", chat(stream=True), path)
    assert [round(at - reply.sent, 3) for at, data in reply.writes if data.startswith(b":")] == pings
    assert reply.status == 200 and "x-request-id" in reply.headers and len(reply.events) > 3
    assert max(later - earlier for earlier, later in pairwise([reply.sent, *(at for at, _ in reply.writes)])) <= 20


@pytest.mark.parametrize(("streamed", "status"), [(True, 200), (False, 502)])
async def test_an_error_after_a_ping_is_an_event(streamed, status):
    async with world(policy(), main=waiting(25, 500)) as w:
        reply = await w.send("prober", chat(stream=streamed))
    assert reply.status == status and (reply.events[-1] if streamed else reply.json)["error"]["code"] == "engine_failed"


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
async def test_an_error_after_a_ping_is_as_long_as_any_other_that_is_padded(route):
    dialect = DIALECTS[route]
    body = dialect.simple_request("hello", 16) | {"model": "simulated", "stream": True}

    async def sizes(message):
        app = SimApp()

        async def server(exchange):
            if exchange.method == "POST" and b"hello" in await peek(exchange):
                return exchange.outlet.respond(400, JSON, b'{"error":{"message":"%b"}}' % message)
            await asyncio.sleep(25 * (exchange.method == "POST" and b"slowly" in await peek(exchange)))
            return await app(exchange)

        rules = {"scheduling": {"sensitive_tenants": "shared", "lanes": 1}, "timing": {"pad_until": "reply"}}
        async with world(policy(rules, sensitive=True), main=server) as w:
            _, reply = await asyncio.gather(w.send("victim", chat("slowly")), w.send("victim", body, dialect.path))
        assert reply.status == 200 and message in reply.body
        return [len(data) for _, data in reply.writes]

    assert await sizes(b"short") == await sizes("語".encode() * 800)
