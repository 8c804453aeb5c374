"""What a slot's hand-over takes for certain, and what it does not."""

import asyncio

import pytest

from partywall.net.response import ConnectError, NetworkError
from tests.masking.test_windows import DOCUMENT, overrunning
from tests.support.replicas import DistantStore, replicas
from tests.support.scripted import Slots
from tests.support.world import backend, chat, policy, world

COMPLETIONS, BODY = "/v1/completions", {"prompt": "the same", "max_tokens": 1}
LLAMA = policy(backends=[backend(engine="llama.cpp", timeout="1s")])


async def test_a_slots_tag_is_never_taken_from_a_store_that_may_have_forgotten(monkeypatch):
    take, asked = DistantStore.take, set()

    def recording(self, pool, among, tag="", *, verified=False):
        asked.add((pool.partition(":")[0], verified))
        return take(self, pool, among, tag)

    monkeypatch.setattr(DistantStore, "take", recording)
    async with replicas(LLAMA, 1, main=Slots(1)) as (w,):
        await w.send("victim", BODY, COMPLETIONS)
    assert asked == {("lanes", False), ("check", False), ("engine", True)}


async def test_a_request_that_never_landed_does_not_make_the_slot_its_tenants():
    async with world(LLAMA, main=(engine := Slots(1))) as w:
        for who, fields, status in (("victim", {}, 200), ("prober", {"temperature": 1000}, 504), ("prober", {}, 200)):
            assert (await w.send(who, BODY | fields | {"seed": 1}, COMPLETIONS)).status == status
    assert [reuse for reuse in engine.reuses if reuse[0] != "canary"] == []


@pytest.mark.parametrize(
    ("error", "is_idle"),
    [(NetworkError("cut"), False), (ConnectError("timed out"), False), (ConnectError("gone", refused=True), True)],
    ids=["cut", "timed out", "gone"],
)
async def test_a_fence_that_fails_shows_an_idle_engine_only_if_its_process_is_gone(error, is_idle):
    async with world(DOCUMENT, main=overrunning(100)) as w:
        request = w.engines["main"].request

        def failing(method, path, headers, body=b"", **options):
            if b"idle?" in body:
                raise error
            return request(method, path, headers, body, **options)

        w.engines["main"].request = failing
        await w.send("victim", chat("scripted"))
        await asyncio.sleep(2)
        assert (w.gate().overruns == 2) == is_idle
