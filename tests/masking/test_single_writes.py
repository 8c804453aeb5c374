"""What is due at one time leaves in one write: the gap between two would show how busy the gateway has been."""

import asyncio
import contextlib
import json

import pytest

from partywall.gateway.release.direct import DirectRelease
from partywall.net.clock import now
from partywall.net.limits import ConnectionLimits
from partywall.net.reply import Reply
from partywall.net.server import Server
from tests.net.harness import attach
from tests.support.shares import SECRET, TICKS, engine, shares_policy
from tests.support.world import chat, policy, world

ONE_FRAME = {
    "scheduling": {"sensitive_tenants": "shared"},
    "timing": {"pad_until": "reply", "first_token": "1s", "round_frames": 1, "frame_bytes": 4096},
}
CASES = {
    "pool": (shares_policy(ticks=TICKS), "prober", 5),
    "pool, one tick": (shares_policy(ticks=TICKS | {"allowance_per_kb": "50ms"}), "prober", 1),
    "share": (shares_policy(timing={"pad_to_quantum": "none"}), "victim", 5),
    "padded, one frame": (policy(ONE_FRAME, sensitive=True), "victim", 1),
}


@pytest.fixture(autouse=True)
def secret(nothing_crashes_in_the_background, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())


async def ask(server, who, tokens, connection, words):
    """Returns when each write was made."""
    wire, times = attach(server), []
    write = wire.write
    wire.write = lambda data: (times.append(now()), write(data))
    body = json.dumps(chat("word " * words, stream=True, max_tokens=tokens))
    head = f"authorization: Bearer {who}-key\r\nconnection: {connection}\r\ncontent-length: {len(body)}"
    await wire.deliver(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    await asyncio.sleep(5)
    assert b"data: [DONE]" in wire.taken and wire.taken.endswith(b"0\r\n\r\n")
    assert wire.closed == (connection == "close")
    return times


async def split_replies(case, connection="keep-alive"):
    """In pairs, so that some replies are held behind their tenant's earlier one."""
    document, who, tokens = CASES[case]
    async with world(document, **({} if "padded" in case else {"main": engine()})) as w:
        server, replies = Server(w.app, ConnectionLimits()), []
        for _ in range(4):
            replies += await asyncio.gather(*(ask(server, who, tokens, connection, words) for words in (300, 1)))
    return sum(len(set(times)) < len(times) for times in replies)


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
@pytest.mark.parametrize("case", CASES)
async def test_no_two_writes_of_a_reply_have_the_same_deadline(case, connection):
    assert await split_replies(case, connection) == 0


@pytest.mark.parametrize("case", CASES)
async def test_the_leaky_twin_that_writes_each_part_by_itself(monkeypatch, case):
    monkeypatch.setattr(Reply, "corked", lambda _: contextlib.nullcontext())
    assert await split_replies(case) > 0


async def test_the_leaky_twin_that_splits_a_reply_that_was_held(monkeypatch):
    monkeypatch.setattr(DirectRelease, "_catch_up", DirectRelease._advance)
    assert await split_replies("pool, one tick") > 0
