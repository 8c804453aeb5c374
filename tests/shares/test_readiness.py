"""When a new gateway says that it is ready."""

import asyncio
import contextlib

import pytest

from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from tests.support.backends import fleet, never_checked, resolver
from tests.support.replicas import DistantStore
from tests.support.shares import engine, shares_policy
from tests.support.world import world


async def dead(exchange):
    exchange.outlet.respond(503, JSON, b"{}")


async def test_a_new_gateway_is_ready_once_each_tenant_has_a_checked_backend_or_after_a_while(monkeypatch):
    monkeypatch.setattr("partywall.gateway.process.fleet.CHECK_SECONDS", 20)

    document = fleet(["a", "b"])
    document["tenants"][0]["backends"] = ["b"]
    async with world(document, b=never_checked, wait=False) as w:
        await w.backend("a").checked.wait()
        assert w.runtime.unready == "the backends are being checked"
        await asyncio.sleep(20)
        assert not w.runtime.unready and not w.backend("b").checked.is_set()


async def test_a_dead_backend_does_not_make_a_new_gateway_ready():
    document = fleet()
    document["tenants"][0]["backends"] = ["b", "c"]
    async with world(document, b=never_checked, c=dead, wait=False) as w:
        await w.backend("a").checked.wait(), await w.backend("c").checked.wait()
        assert w.runtime.unready == "the backends are being checked"


async def test_a_new_gateway_stays_ready_when_one_tenants_replica_is_replaced():
    names, document = {"a": {"10.0.0.1"}, "b": {"10.0.0.2"}}, fleet(["a", "b"], discover="dns")
    document["tenants"][0]["backends"] = ["b"]
    async with world(document, look_up=resolver(names), **{"b@10.0.0.3": never_checked}) as w:
        assert not w.runtime.unready
        names["b"] = {"10.0.0.3"}
        await asyncio.sleep(3)
        assert not w.runtime.unready and not w.backend("b@10.0.0.3").checked.is_set()


async def test_a_probe_before_any_replica_exists_does_not_end_the_start():
    names, document = {"a": set(), "b": set()}, fleet(["a", "b"], discover="dns")
    document["tenants"][0]["backends"] = ["b"]
    async with world(document, look_up=resolver(names), a=dead, b=dead, **{"b@10.0.0.2": never_checked}) as w:
        assert w.runtime.unready
        names |= {"a": {"10.0.0.1"}, "b": {"10.0.0.2"}}
        await asyncio.sleep(3), await w.backend("a@10.0.0.1").checked.wait()
        assert w.runtime.unready == "the backends are being checked"


@pytest.mark.parametrize("has_shares", [False, True])
async def test_processes_that_start_together_send_no_more_canaries_than_each_would_alone(has_shares, tmp_path):
    async def kilobytes(processes):
        document = shares_policy(main={"canary_kb": 16}) if has_shares else fleet(["main"], canary_kb=16)
        app, store = engine(cache_blocks=16_000) if has_shares else SimApp(), DistantStore(tmp_path / f"{processes}.db")
        async with contextlib.AsyncExitStack() as stack:
            started = (stack.enter_async_context(world(document, store=store, main=app)) for _ in range(processes))
            gateways = await asyncio.gather(*started)
            assert all("chat" in w.backend().open_routes for w in gateways)
            return sum(len(body.replace(b"  ", b"")) for w in gateways for _, _, body in w.engines["main"].sent) >> 10

    assert await kilobytes(6) < 1.1 * 6 * await kilobytes(1)
