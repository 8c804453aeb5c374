"""Ordinary tenants see the same of a fleet through its changes, whatever the sensitive tenants do meanwhile."""

import asyncio
import random

import pytest

from partywall.controls.shares.funds import Funds
from partywall.net.clock import sleep_until
from partywall.wire.words import random_text
from tests.support.backends import resolver
from tests.support.shares import engine, shares_policy, until_the_last_reply
from tests.support.virtual import run
from tests.support.world import backend, chat, world

START = 1040
A, B, C = (f"10.0.0.{number}" for number in (1, 2, 3))


def document(share="25%", **main):
    # So small a budget is spent by a second replica's bits in hand, and so its balance shows.
    metering = {"leakage_period": "17s", "leakage_budget_bits": 400}
    written = shares_policy({"victim": share}, main={"discover": "dns"} | main, metering=metering)
    written["tenants"][0]["metering"] = {"leakage_budget_bits": 10_000}
    written["tenants"][1]["backends"] = ["main"]
    written["backends"].append(backend(name="stock", tenants=["mate"], check_every="1d"))
    return written


async def transcript(victims_requests):
    async def operate():
        changes = {3: {B}, 12: document("15%"), 20: {B, C}, 26: {C}, 33: document(canary_kb=2), 45: {A}}
        for time, change in changes.items():
            await sleep_until(START + time + 0.123)
            names.update(main=change) if isinstance(change, set) else await w.reload(change)

    async def send(who, time, body, hang_up_after):
        await sleep_until(START + time)
        reply = await w.send(who, body, hang_up_after=hang_up_after)
        writes = [(round(at, 5), len(data)) for at, data in reply.writes]
        return reply.status, reply.headers | {"x-request-id": ""}, writes

    def script(who, count, most_tokens):
        rng = random.Random(who)
        for _ in range(count):
            body = chat(random_text(rng, 40), max_tokens=rng.randint(1, most_tokens), stream=rng.random() < 0.7)
            yield send(who, rng.uniform(0, 60), body, rng.choice([None, None, rng.uniform(0.01, 2)]))

    names = {"main": {A}, "stock": {"10.0.1.1"}}
    engines = {f"main@{address}": engine(cache_blocks=4096) for address in (A, B, C)}
    async with world(document(), look_up=resolver(names), **engines) as w:
        others = asyncio.gather(operate(), *script("victim", victims_requests, 1000))
        seen = await asyncio.gather(*script("prober", 80, 50), *script("mate", 30, 50))
        _, *victims = await others
        assert {200, 503} <= {status for status, _, _ in seen}
        assert sum(status == 200 for status, _, _ in victims) >= victims_requests / 2
        return seen


@pytest.mark.parametrize("is_leaky", [False, True])
def test_replicas_reloads_and_periods_show_nothing_of_a_sensitive_tenant(is_leaky, monkeypatch):
    if is_leaky:
        monkeypatch.setattr(Funds, "_outlast_replies", until_the_last_reply)
    assert (run(transcript(0)) != run(transcript(30))) == is_leaky
