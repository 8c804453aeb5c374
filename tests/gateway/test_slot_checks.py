"""The check of llama.cpp's slots, while other replicas and their tenants want the same slots."""

import asyncio
import contextlib
import itertools

import pytest

from partywall.controls.partition.slot_check import SlotCheck
from partywall.gateway.engine.canary import Sender
from partywall.gateway.engine.health import Finding
from partywall.gateway.refusal import Refusal
from partywall.gateway.store.interface import StoreError
from partywall.wire.routes import DIALECTS
from tests.masking.test_windows import UNPADDED_WINDOWS
from tests.support.replicas import DistantStore, replicas
from tests.support.scripted import Slots
from tests.support.world import backend, policy, tenant, world

COMPLETIONS, BODY = "/v1/completions", {"prompt": "the same", "max_tokens": 1}
LLAMA = [backend(engine="llama.cpp", check_every="100d", timeout="1s")]
TENANTS = [f"t{number}" for number in range(4)]
CROWDED = policy(
    {"metering": {"per_tenant_query_quota": {"requests": 10**6}}}, backends=LLAMA, tenants=list(map(tenant, TENANTS))
)


def opening_check(w):
    return SlotCheck(Sender(w.backend(), DIALECTS["completions"], "simulated"), opening=True).run()


@contextlib.asynccontextmanager
async def every_slot_busy(w):
    async def client(number):
        while busy:
            assert (await w.send(TENANTS[number], BODY | {"seed": number}, COMPLETIONS)).status == 200

    busy = True
    clients = asyncio.gather(*map(client, range(len(TENANTS))))
    await asyncio.sleep(0.1)
    yield
    busy = False
    await clients


@pytest.mark.parametrize("windows", [False, True], ids=["plain", "under windows"])
@pytest.mark.parametrize("slots", [1, 2])
async def test_replicas_that_check_at_once_all_pass(slots, windows):
    document = policy(UNPADDED_WINDOWS if windows else None, sensitive=windows, backends=LLAMA)
    async with replicas(document, 3, main=Slots(slots)) as fleet:
        assert await asyncio.gather(*map(opening_check, fleet)) == [Finding.PASSED] * 3


@pytest.mark.parametrize("slots", [1, 2])
async def test_a_replica_can_join_while_every_slot_is_busy(slots):
    async with replicas(CROWDED, 2, main=(engine := Slots(slots))) as (busy, joining), every_slot_busy(busy):
        assert await opening_check(joining) is Finding.PASSED
    assert all(finder == owner for finder, owner in engine.reuses)


async def test_tenants_traffic_does_not_hide_a_slot_that_is_handed_over_warm():
    async with replicas(CROWDED, 2, main=(engine := Slots(1))) as (busy, joining), every_slot_busy(busy):
        complete = engine._complete
        engine._complete = lambda exchange, body: complete(exchange, body | {"cache_prompt": True})
        assert await opening_check(joining) is Finding.LEAKS


async def test_a_check_does_not_make_a_tenant_with_its_own_slot_wait_for_another_tenant():
    document = policy(backends=[backend(engine="llama.cpp", check_every="100d")])
    async with replicas(document, 2, main=Slots(2)) as (busy, joining):
        assert busy.backend().plan.allot_slots(2) == {"prober": range(1), "victim": range(1, 2)}
        slow = asyncio.create_task(busy.send("prober", BODY | {"temperature": 60}, COMPLETIONS))
        await asyncio.sleep(0.1)
        check = asyncio.create_task(opening_check(joining))
        await asyncio.sleep(0.5)
        reply = await busy.send("victim", BODY, COMPLETIONS)
        assert (reply.status, reply.ended - reply.sent < 0.1) == (200, True)
        assert ((await slow).status, await check) == (200, Finding.PASSED)


@pytest.mark.parametrize(("overwritten", "finding"), [(3, Finding.PASSED), (1000, Finding.UNCLEAR)])
async def test_a_route_opens_only_once_a_canary_has_outlasted_the_look_from_another_slot(overwritten, finding):
    async def overwriting(exchange, body):
        if body["id_slot"] == 0 and next(looks) < overwritten:
            await w.send("victim", BODY, COMPLETIONS)
        await complete(exchange, body)

    async with world(policy(backends=LLAMA), main=(engine := Slots(2))) as w:
        complete, engine._complete, looks = engine._complete, overwriting, itertools.count()
        assert await opening_check(w) is finding


async def test_a_canary_that_was_given_up_on_cannot_land_after_the_next_owners():
    async with world(policy(backends=LLAMA), main=(engine := Slots(1))) as w:
        complete = engine._complete
        engine._complete = lambda exchange, body: complete(exchange, body | {"temperature": 3})
        with pytest.raises(Refusal, match="in time"):
            await opening_check(w)
        engine._complete = complete
        assert (await w.send("victim", BODY, COMPLETIONS)).status == 200
        await asyncio.sleep(10)
        assert (engine._held[0][0], w.runtime.leases.taken) == (BODY["prompt"], 0)


@pytest.mark.parametrize("after", [0, 0.01, 0.03, 0.1])
async def test_a_cancelled_check_keeps_no_lease(after):
    async with replicas(CROWDED, 1, lambda: 0.003, main=Slots(2)) as (w,):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(opening_check(w), after)
        await asyncio.sleep(10)
        assert w.runtime.leases.taken == 0


@pytest.mark.parametrize("failing", ["check", "engine"])
async def test_a_check_without_the_store_is_refused(monkeypatch, failing):
    take = DistantStore.take

    async def away(self, pool, *arguments, **options):
        if pool.startswith(failing):
            raise StoreError("away")
        return await take(self, pool, *arguments, **options)

    async with replicas(CROWDED, 1, main=Slots(1)) as (w,):
        monkeypatch.setattr(DistantStore, "take", away)
        with pytest.raises(Refusal, match="cannot meter"):
            await opening_check(w)
        await asyncio.sleep(1)
        assert w.runtime.leases.taken == 0
