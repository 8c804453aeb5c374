"""Replicas that come and go in DNS."""

import asyncio

import pytest

from partywall.controls.shares.link import Misbehaved
from partywall.gateway.process.discovery import in_dns
from partywall.net.clock import now
from partywall.sim.app import SimApp
from tests.support.backends import counts, fleet, mixed, never_checked, resolver
from tests.support.shares import engine, shares_policy
from tests.support.virtual import run
from tests.support.world import backend, chat, policy, tenant, world


async def test_replicas_follow_their_name_and_one_that_leaves_finishes_its_reply():
    addresses = {"10.0.0.1"}

    async def look_up(host):
        if not addresses:
            raise OSError("no such name")
        return frozenset(addresses)

    document = fleet(["pool"], discover="dns")
    async with world(document, look_up=look_up) as w:
        running, began = asyncio.create_task(w.send("prober", chat(max_tokens=5000))), now()
        addresses.add("10.0.0.2")
        await asyncio.sleep(2.5)
        addresses.remove("10.0.0.1")
        await asyncio.sleep(2.5)
        assert list(w.runtime.fleet.current) == ["pool@10.0.0.2"] and not running.done()
        assert (await running).status == 200 and now() > began + 5
        addresses.clear()
        await w.reload(document)
        await w.backend("pool@10.0.0.2").checked.wait()
        assert (await w.send("prober", chat())).status == 200 and counts(w)["pool@10.0.0.2"] == 1


def test_the_systems_resolver_gives_one_address_for_one_engine():
    assert asyncio.run(in_dns("localhost")) == {"127.0.0.1"}


async def test_on_a_replica_that_has_left_a_sensitive_tenants_hang_up_ends_nobody_elses_reply():
    async def pools_reply(hang_up_after):
        names, engines = {"main": {"10.0.0.1"}}, {f"main@10.0.0.{n}": engine() for n in (1, 2)}
        async with world(shares_policy(main={"discover": "dns"}), look_up=resolver(names), **engines) as w:
            pool = asyncio.create_task(w.send("prober", chat(max_tokens=1000, stream=True)))
            await asyncio.sleep(0.1)
            names["main"] = {"10.0.0.2"}
            await w.send("victim", chat(max_tokens=1000, stream=True), hang_up_after=hang_up_after)
            return (await pool).text

    assert await pools_reply(4) == await pools_reply(None)


async def test_an_address_that_passes_to_another_name_is_only_that_backends():
    names = {"stock": {"10.0.0.1"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", discover="dns", tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        for stock, expected in ((set(), ["stock", "own@10.0.0.1"]), ({"10.0.0.1"}, ["stock", "own"])):
            names |= {"stock": stock, "own": {"10.0.0.1"}}
            await asyncio.sleep(5)
            assert list(w.runtime.fleet.current) == expected
        assert w.backend("own").config.url == "http://own.invalid"


async def test_a_replica_that_leaves_and_comes_back_keeps_its_leak():
    names = {"pool": {"10.0.0.1", "10.0.0.2"}}
    async with world(fleet(["pool"], discover="dns"), look_up=resolver(names)) as w:
        w.backend("pool@10.0.0.1").record("chat", "leak")
        for addresses in ({"10.0.0.2"}, {"10.0.0.1", "10.0.0.2"}):
            names["pool"] = addresses
            await asyncio.sleep(2.01)
        await w.backend("pool@10.0.0.1").checked.wait()
        assert "chat" not in w.backend("pool@10.0.0.1").open_routes


@pytest.mark.parametrize("url", ["http://own", "http://own/a-path"])
async def test_an_address_that_a_fixed_backend_leads_to_is_not_discovered_for_another(url):
    names = {"stock": {"10.0.0.1", "10.0.0.2"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", url=url, tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        assert list(w.runtime.fleet.current) == ["stock@10.0.0.1", "own"]


async def test_an_address_that_has_left_goes_even_if_the_new_ones_are_refused():
    names = {"stock": {"10.0.0.1"}, "own": {"10.0.0.2"}}
    backends = [backend(name=name, engine="sglang", discover="dns") for name in names]
    backends[1]["tenants"] = ["victim"]
    tenants = [tenant("victim", sensitive=True), tenant("prober"), tenant("mate")]
    async with world(policy(backends=backends, tenants=tenants), look_up=resolver(names)) as w:
        names |= {"stock": {"10.0.0.3"}, "own": {"10.0.0.1"}}
        await asyncio.sleep(2.5)
        assert list(w.runtime.fleet.current) == ["stock", "own"]
        await asyncio.sleep(2)
        assert list(w.runtime.fleet.current) == ["stock@10.0.0.3", "own@10.0.0.1"]


@pytest.mark.parametrize("own", [{}, {"discover": "dns"}], ids=["fixed", "discovered"])
async def test_a_failed_look_up_does_not_give_a_dedicated_engine_to_others(own):
    names = {"stock": {"10.0.0.1", "10.0.0.2"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", tenants=["victim"], **own)]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        names["own"] = set()
        await asyncio.sleep(5)
        assert list(w.runtime.fleet.current) == ["stock@10.0.0.1", "own"]


async def test_a_fixed_backend_that_cannot_be_looked_up_keeps_an_address_that_another_name_gains():
    names = {"stock": {"10.0.0.1"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        names |= {"stock": {"10.0.0.1", "10.0.0.2"}, "own": set()}
        await asyncio.sleep(5)
        assert list(w.runtime.fleet.current) == ["stock@10.0.0.1", "own"]


async def test_a_renamed_host_does_not_gain_the_address_of_a_name_that_cannot_be_looked_up():
    names = {"stock": {"10.0.0.1", "10.0.0.2"}, "alias": {"10.0.0.1", "10.0.0.2"}, "own": {"10.0.0.2"}}
    backends = [backend(name="stock", discover="dns"), backend(name="own", discover="dns", tenants=["victim"])]
    async with world(policy(backends=backends), look_up=resolver(names)) as w:
        names["own"], backends[0]["url"] = set(), "http://alias"
        await w.reload(policy(backends=backends))
        assert list(w.runtime.fleet.current) == ["stock@10.0.0.1", "own"]


async def test_replicas_are_followed_while_a_reload_waits_for_its_checks():
    names = {"a": {"10.0.0.1", "10.0.0.2"}, "b": {"10.0.0.8"}, "c": {"10.0.0.9"}}
    async with world(fleet(["a"], discover="dns"), look_up=resolver(names), **{"c@10.0.0.9": never_checked}) as w:
        reloading = asyncio.create_task(w.reload(fleet(discover="dns")))
        await asyncio.sleep(1)
        names["a"] = {"10.0.0.1", "10.0.0.3"}
        await asyncio.sleep(2.5)
        assert list(w.runtime.fleet.current) == ["a@10.0.0.1", "a@10.0.0.3"] and not reloading.done()
        await reloading
        assert list(w.runtime.fleet.current) == ["a@10.0.0.1", "a@10.0.0.3", "b@10.0.0.8", "c@10.0.0.9"]
        assert "chat" in w.backend("b@10.0.0.8").open_routes


def test_replicas_that_change_elsewhere_give_a_failed_check_of_shares_no_more_tries(monkeypatch):
    async def tries(changing):
        async def failing(*_):
            times.append(now())
            raise Misbehaved("it leaks")

        times, names, document = [], {"main": {"10.0.0.9"}, "stock": {"10.0.0.1"}}, mixed()
        monkeypatch.setattr("partywall.controls.shares.control.check_shares", failing)
        document["backends"][1]["discover"] = "dns"
        async with world(document, look_up=resolver(names), main=engine()):
            for number in range(10):
                await asyncio.sleep(10)
                names["stock"] = {"10.0.0.1", f"10.0.1.{number * changing}"}
        return len(times)

    assert run(tries(changing=True)) == run(tries(changing=False)) > 3


def waiting_reload(w):
    """It changes the backend `a`, and waits for a new one."""
    return asyncio.create_task(w.reload(fleet(["a", "c"], discover="dns", canary_kb=2)))


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_leak_that_is_found_while_a_reload_waits_must_be_lived_down(leaves):
    names = {"a": (both := {"10.0.0.1", "10.0.0.2"}), "c": {"10.0.0.9"}}
    async with world(fleet(["a"], discover="dns"), look_up=resolver(names), **{"c@10.0.0.9": never_checked}) as w:
        reloading = waiting_reload(w)
        await asyncio.sleep(119)
        w.backend("a@10.0.0.1").record("chat", "leak")
        names["a"] = {"10.0.0.2"} if leaves else both
        await reloading
        names["a"] = both
        await asyncio.sleep(2.01)
        await w.backend("a@10.0.0.1").checked.wait()
        assert "chat" not in w.backend("a@10.0.0.1").open_routes
        await asyncio.sleep(60)
        assert "chat" in w.backend("a@10.0.0.1").open_routes


async def test_a_replica_that_appears_while_a_reload_waits_is_checked_for_the_new_policy_too():
    names = {"a": {"10.0.0.1"}, "c": {"10.0.0.9"}}
    async with world(fleet(["a"], discover="dns"), look_up=resolver(names), **{"c@10.0.0.9": never_checked}) as w:
        reloading = waiting_reload(w)
        await asyncio.sleep(1)
        names["a"] = {"10.0.0.2"}
        await reloading
        assert (await w.send("prober", chat())).status == 200


@pytest.mark.parametrize("turns", range(1, 10))
async def test_discovery_outlives_a_reload_that_is_cancelled(turns):
    async with world(document := fleet(["a"], discover="dns"), look_up=resolver(names := {"a": {"10.0.0.1"}})) as w:
        reloading = asyncio.create_task(w.reload(document))
        for _ in range(turns):
            await asyncio.sleep(0)
        reloading.cancel()
        names["a"] = {"10.0.0.2"}
        await asyncio.sleep(5)
        assert list(w.runtime.fleet.current) == ["a@10.0.0.2"]


@pytest.mark.parametrize("turns", range(5))
async def test_a_replica_that_appears_as_a_reload_begins_is_still_checked(turns):
    names, looked_up = {"a": {"10.0.0.1"}}, asyncio.Event()

    async def look_up(host):
        looked_up.set()
        return frozenset(names[host])

    async with world(document := fleet(["a"], discover="dns"), look_up=look_up) as w:
        names["a"] = {"10.0.0.2"}
        looked_up.clear()
        await looked_up.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        await w.reload(document)
        await asyncio.sleep(10)
        assert (await w.send("prober", chat())).status == 200


async def test_an_address_that_passes_to_another_name_is_checked_again():
    names = {"a": {"10.0.0.1"}, "b": {"10.0.0.2"}}
    async with world(fleet(["a", "b"], discover="dns"), look_up=resolver(names), **{"b@10.0.0.1": never_checked}) as w:
        names |= {"a": {"10.0.0.3"}, "b": {"10.0.0.1"}}
        await asyncio.sleep(10)
        assert w.backend("a@10.0.0.3").open_routes and not w.backend("b@10.0.0.1").open_routes


async def test_a_change_in_dns_does_not_start_a_reloads_checks_again():
    async def slow(exchange):
        await asyncio.sleep(0.05 * (exchange.method == "POST"))
        await app(exchange)

    app, names = SimApp(), {"a": {"10.0.0.1"}, "c": {"10.0.0.9"}}
    async with world(fleet(["a"], discover="dns"), look_up=resolver(names), **{"c@10.0.0.9": slow}) as w:
        reloading = asyncio.create_task(w.reload(fleet(["a", "c"], discover="dns")))
        for number in range(50):
            await asyncio.sleep(2)
            names["a"] = {"10.0.0.1", "10.0.0.2"} if number % 2 else {"10.0.0.1"}
        assert reloading.done() and "chat" in w.backend("c@10.0.0.9").open_routes


async def test_a_replica_that_leaves_is_asked_again_what_it_is_when_it_comes_back():
    names, app = {"main": {"10.0.0.1"}}, engine()
    engines = {"main@10.0.0.1": app, "main@10.0.0.2": engine()}
    async with world(shares_policy(main={"discover": "dns"}), look_up=resolver(names), **engines) as w:
        replica, names["main"] = w.backend("main@10.0.0.1"), {"10.0.0.2"}
        await asyncio.sleep(3)
        await w.backend("main@10.0.0.2").checked.wait()
        assert (replica.ranks, replica.first_model) == (1, "")
        names["main"] = {"10.0.0.1"}
        await asyncio.sleep(60)
        assert w.backend("main@10.0.0.1") is replica and (await w.send("victim", chat())).status == 200
