"""A request that could not be sent goes to another backend, unless it has a stamp."""

import asyncio

import pytest

from partywall.net.clock import sleep_until
from partywall.net.response import ConnectError
from tests.support.backends import counts, fleet, mixed, resolver, two_with_shares
from tests.support.shares import engine, shares_policy
from tests.support.virtual import run
from tests.support.world import backend, chat, policy, tenant, world


async def refuse(*_, **__):
    raise ConnectError("refused", refused=True)


async def test_a_request_that_a_stock_replica_refused_goes_to_another():
    async with world(mixed(), main=engine()) as w:
        w.engines["stock"].request = refuse
        replies = await asyncio.gather(*(w.send("prober", chat(str(n), stream=n % 2 == 0)) for n in range(16)))
        assert all(reply.status == 200 and b"error" not in reply.body for reply in replies)
        assert not w.runtime.context.ordinary_loads and not w.state("prober").in_flight


@pytest.mark.parametrize("who", ["prober", "victim"])
async def test_requests_that_wait_for_a_replica_that_leaves_go_to_another(who):
    names, engines = {"main": {"10.0.0.1"}}, {f"main@10.0.0.{n}": engine() for n in (1, 2)}
    document = shares_policy(main={"discover": "dns"}, scheduling={"lanes": 1})
    async with world(document, look_up=resolver(names), **engines) as w:
        replies = [asyncio.create_task(w.send(who, chat(max_tokens=tokens))) for tokens in (4000, 4, 4)]
        await asyncio.sleep(0.1)
        names["main"] = {"10.0.0.2"}
        assert [(await each).status for each in replies] == [200] * 3 and counts(w)["main@10.0.0.2"] == 2


async def test_a_request_that_moves_obeys_the_policy_in_force():
    rules, tenants = {"scheduling": {"lanes": 1}}, [tenant("blog"), tenant("mate")]
    async with world(fleet(["a", "b"]) | {"serving_isolation_policy": rules, "tenants": tenants}) as w:
        replies = [asyncio.create_task(w.send("blog", chat(max_tokens=tokens))) for tokens in (8000, 7)]
        await asyncio.sleep(0.1)
        own, other = sorted("ab", key=counts(w).get, reverse=True)
        backends = [backend(name=own), backend(name=other, tenants=["clinic"])]
        await w.reload(policy(rules, tenants=[*tenants, tenant("clinic", sensitive=True)], backends=backends))
        w.engines[own].request = refuse
        assert (await replies[1]).status >= 500 and not w.received(other)


@pytest.mark.parametrize("who", ["prober", "victim"])
async def test_a_stamped_request_never_moves_and_is_told_to_try_again(who):
    async with world(two_with_shares(), main=engine(), more=engine()) as w:
        w.engines["main"].request = refuse
        replies = await asyncio.gather(*(w.send(who, chat(str(n))) for n in range(12)))
        refused = [reply for reply in replies if reply.status != 200]
        assert {(reply.status, "retry-after" in reply.headers) for reply in refused} == {(503, True)}
        assert len(w.received("more")) == 12 - len(refused) and not w.state(who).events["slips"]
        assert {(await w.send(who, chat(str(n)))).status for n in range(12)} == {200}


def test_a_request_that_moves_while_it_waits_shows_nothing_of_the_stores_delay():
    async def seconds(delay):
        names, engines = {"main": {"10.0.0.1"}}, {f"main@10.0.0.{n}": engine() for n in (1, 2)}
        document = shares_policy(main={"discover": "dns"}, scheduling={"lanes": 1})
        async with world(document, look_up=resolver(names), **engines) as w:
            take = w.runtime.leases.take

            async def slowly(*args, **options):
                lease = await take(*args, **options)
                await asyncio.sleep(delay)
                return lease

            w.runtime.leases.take = slowly
            await sleep_until(1060)
            replies = [asyncio.create_task(w.send("prober", chat(max_tokens=tokens))) for tokens in (4000, 4)]
            await asyncio.sleep(0.1)
            names["main"] = {"10.0.0.2"}
            moved = await replies[1]
            assert moved.status == 200 and w.received("main@10.0.0.2") and not w.state("prober").events["slips"]
            return round(moved.ended - moved.sent, 4)

    assert run(seconds(0.001)) == run(seconds(0.009))


def refuse_tenants(w, after, name="main", local=True):
    """The gateway's own requests still pass, so the engine is not taken to be down."""
    request = w.engines[name].request

    async def refuse(method, path, headers, data=b"", **options):
        if b"hello" not in data:
            return await request(method, path, headers, data, **options)
        await asyncio.sleep(after)
        raise ConnectError("no connection", local=local)

    w.engines[name].request = refuse


def test_a_connection_that_fails_shows_only_an_attempt_of_its_delay():
    async def seconds(delay):
        async with world(shares_policy(), main=engine()) as w:
            refuse_tenants(w, delay)
            await sleep_until(1060.1)
            reply = await w.send("prober", chat("hello"))
            assert reply.status == 503 and w.state("prober").events["slips"] == 1
            return round(reply.ended, 4)

    assert run(seconds(1.2)) == run(seconds(1.4)) != run(seconds(3))


async def test_a_failed_connection_does_not_show_its_time_to_other_requests():
    async with world(shares_policy(), main=engine()) as w:
        refuse_tenants(w, 1.23, local=False)
        failing, others = asyncio.create_task(w.send("prober", chat("hello"))), []
        for _ in range(30):
            await asyncio.sleep(0.05)
            others.append(asyncio.create_task(w.send("mate", chat("good day"))))
        assert (await failing).status == 503 and {(await each).status for each in others} == {200}
