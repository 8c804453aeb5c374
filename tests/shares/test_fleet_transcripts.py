"""Ordinary tenants see the same of a fleet through its changes, whatever the sensitive tenants do meanwhile."""

import asyncio
import random

import pytest

from partywall.controls.shares.core.dispatch import Dispatcher
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import POOL
from partywall.gateway.request.context import Context
from partywall.gateway.store.interface import StoreError
from partywall.net.clock import sleep_until
from partywall.wire.words import random_text
from tests.support.backends import resolver
from tests.support.shares import engine, shares_policy
from tests.support.virtual import run
from tests.support.world import EPOCH, backend, chat, world

START = 1040
A, B, C = (f"10.0.0.{number}" for number in (1, 2, 3))


def document(share="25%", **main):
    # So small a budget makes requests wait for bits that are reserved.
    metering = {"leakage_period": "17s", "leakage_budget_bits": 100}
    written = shares_policy({"victim": share}, main={"discover": "dns"} | main, metering=metering)
    written["tenants"][0]["metering"] = {"leakage_budget_bits": 10_000}
    written["tenants"][1]["backends"] = ["main"]
    written["backends"].append(backend(name="stock", tenants=["mate"], check_every="1d"))
    return written


def stall_next(shares, seconds):
    def stalling(time):
        made = Dispatcher.step(shares.dispatcher, time)
        if made.works.get(POOL, Work()).tokens:
            del shares.dispatcher.step
            shares.paused_until = made.end / 1e6 - EPOCH + seconds
        return made

    shares.dispatcher.step = stalling


async def transcript(victims_requests):
    async def operate():
        changes = {9: {B}, 12: document("15%"), 14: {B, C}, 30: {C}, 33: document(canary_kb=2), 45: {A}}
        for time, change in changes.items():
            await sleep_until(START + time + 0.123)
            names.update(main=change) if isinstance(change, set) else await w.reload(change)

    async def pauses():
        """Each comes at the first step of the pool's after its time, so that it is the same in every run."""
        for time in (7, 23, 24, 50):
            await sleep_until(START + time)
            for app in engines.values():
                stall_next(app.shares, 0.3)

    async def lose_the_store():
        async def away(*_):
            raise StoreError("it is away")

        await sleep_until(START + 38)
        w.runtime.services.store.draw = w.runtime.services.store.report_credit = away
        await sleep_until(START + 43)
        del w.runtime.services.store.draw, w.runtime.services.store.report_credit

    async def send(who, time, body, hang_up_after):
        await sleep_until(START + time)
        reply = await w.send(who, body, hang_up_after=hang_up_after)
        writes = [(round(at, 5), len(data)) for at, data in reply.writes]
        return reply.status, reply.headers | {"x-request-id": ""}, writes

    def script(who, count, most_tokens):
        rng = random.Random(who)
        for _ in range(count):
            # The victim has one conversation, which loads one replica.
            text = random_text(rng, 40) if who != "victim" else "the same"
            body = chat(text, max_tokens=rng.randint(1, most_tokens), stream=rng.random() < 0.7)
            yield send(who, rng.uniform(0, 60), body, rng.choice([None, None, rng.uniform(0.01, 2)]))

    names = {"main": {A, B}, "stock": {"10.0.1.1"}}
    engines = {f"main@{address}": engine(cache_blocks=4096) for address in (A, B, C)}
    async with world(document(), look_up=resolver(names), **engines) as w:
        others = asyncio.gather(operate(), pauses(), lose_the_store(), *script("victim", victims_requests, 1000))
        seen = await asyncio.gather(*script("prober", 80, 50), *script("mate", 30, 50))
        _, _, _, *victims = await others
        assert {200, 503} <= {status for status, _, _ in seen}
        assert sum(status == 200 for status, _, _ in victims) >= victims_requests / 3
        return seen


@pytest.mark.parametrize("is_leaky", [False, True])
def test_replicas_reloads_periods_stalls_and_a_lost_store_show_nothing_of_a_sensitive_tenant(is_leaky, monkeypatch):
    if is_leaky:
        monkeypatch.setattr(Context, "loads_of", lambda self, tenant: self.ordinary_loads)
    assert (run(transcript(0)) != run(transcript(90))) == is_leaky
