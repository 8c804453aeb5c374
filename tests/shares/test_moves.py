"""A request that could not be sent goes to another backend."""

import asyncio

import pytest

from partywall.net.clock import now, sleep_until
from partywall.net.response import ConnectError
from tests.support.backends import IMAGE, counts, fleet, mixed, resolver, two_with_shares
from tests.support.shares import engine, shares_policy
from tests.support.virtual import run
from tests.support.world import backend, chat, policy, tenant, world


async def refuse(*_, **__):
    raise ConnectError("refused", refused=True)


@pytest.mark.parametrize("lost", ["main", "stock"])
async def test_a_request_that_was_never_sent_goes_to_another_replica(lost):
    async with world(mixed(), main=engine()) as w:
        w.engines[lost].request = refuse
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


async def test_a_sensitive_request_that_was_never_sent_goes_to_its_other_share():
    async with world(two_with_shares(), main=engine(), more=engine()) as w:
        w.engines["main"].request = refuse
        replies = await asyncio.gather(*(w.send("victim", chat(str(n))) for n in range(12)))
        assert {reply.status for reply in replies} == {200} and w.state("victim").events["slips"] < 12
        assert len(w.received("more")) == 12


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


def test_a_request_that_moves_after_a_failed_connection_shows_only_a_rung_of_the_delay():
    async def seconds(delay):
        async with world(mixed(), main=engine()) as w:

            async def refuse_late(*_, **__):
                await asyncio.sleep(delay)
                raise ConnectError("refused")

            await sleep_until(1060.1)
            w.engines["main"].request = refuse_late
            replies = await asyncio.gather(*(w.send("prober", chat(str(n))) for n in range(8)))
            assert w.state("prober").events["slips"] and {reply.status for reply in replies} == {200}
            return round(max(reply.ended - reply.sent for reply in replies), 4)

    assert run(seconds(0.051)) == run(seconds(0.059))


def refuse_tenants(w, after, name="main", local=True):
    """The gateway's own requests still pass, so the engine is not taken to be down."""
    request = w.engines[name].request

    async def refuse(method, path, headers, data=b"", **options):
        if b"hello" not in data:
            return await request(method, path, headers, data, **options)
        await asyncio.sleep(after)
        raise ConnectError("no connection", local=local)

    w.engines[name].request = refuse


def test_a_move_that_is_refused_shows_only_a_rung_of_the_delay():
    async def refusals(delay):
        async with world(mixed(metering={"per_tenant_query_quota": {"requests": 8}}), main=engine()) as w:
            refuse_tenants(w, delay)
            await sleep_until(1060.1)
            replies = await asyncio.gather(*(w.send("prober", chat(f"hello {n}")) for n in range(8)))
            return [round(reply.ended - reply.sent, 4) for reply in replies if reply.status == 429]

    assert run(refusals(0.051)) == run(refusals(0.059)) != []


async def test_moves_that_cannot_be_paid_for_end_together():
    document = mixed(metering={"leakage_budget_bits": 1000}, scheduling={"lanes": 256})
    async with world(document, main=engine()) as w:
        refuse_tenants(w, 0.3)
        replies = await asyncio.gather(*(w.send("prober", chat(f"hello {n}")) for n in range(160)))
        cut = [reply for reply in replies if reply.status == 503]
        assert {reply.json["error"]["code"] for reply in cut} == {"leakage_budget_exceeded"}
        assert len(cut) == w.state("prober").events["slips"] > 20 and len({round(each.ended, 3) for each in cut}) == 1


async def routed_to(w, who, name="main"):
    """A text that goes to that backend."""
    for text in (f"hello {number}" for number in range(99)):
        before = len(w.received(name))
        await w.send(who, chat(text))
        if len(w.received(name)) > before:
            return text
    raise AssertionError(f"nothing goes to {name}")


def test_a_padded_stream_that_moves_shows_only_a_rung_of_the_delay():
    async def writes(delay):
        async with world(two_with_shares(), main=engine(), more=engine()) as w:
            text = await routed_to(w, "victim")
            refuse_tenants(w, delay)
            await sleep_until(1060.1)
            reply = await w.send("victim", chat(text, stream=True))
            assert {event["id"] for event in reply.events} == {reply.headers["x-request-id"]}
            return [at for at, _ in reply.writes]

    assert run(writes(1.2)) == run(writes(1.4)) != run(writes(1.6))


def test_until_its_rung_a_request_that_moves_keeps_its_lane_and_its_load():
    async def seen(delay):
        async with world(mixed(scheduling={"lanes": 1}), main=engine()) as w:
            text = await routed_to(w, "prober")
            refuse_tenants(w, delay)
            await sleep_until(1060.1)
            moving = asyncio.create_task(w.send("prober", chat(text, stream=True), hang_up_after=1.3))
            await asyncio.sleep(0.01)
            behind = asyncio.create_task(w.send("prober", chat(IMAGE)))
            await asyncio.sleep(1.35)
            loads = dict(w.runtime.context.ordinary_loads), w.backend().controls[-1].streams_seen_by("", now())
            await moving
            return loads, round((await behind).ended, 4), w.state("prober").events["slips"]

    assert run(seen(1.2)) == run(seen(1.4))


async def test_a_move_that_is_refused_makes_the_next_request_of_its_lane_no_slip():
    document = two_with_shares(scheduling={"lanes": 1}, metering={"per_tenant_query_quota": {"requests": 20}})
    async with world(document, main=engine(), more=engine()) as w:
        failing, other = await routed_to(w, "victim"), await routed_to(w, "victim", "more")
        while w.account("victim", "requests").remaining > 2:
            await w.send("victim", chat(other))
        refuse_tenants(w, 1.2)
        replies = await asyncio.gather(w.send("victim", chat(failing)), w.send("victim", chat(other)))
        assert [reply.status for reply in replies] == [429, 200] and w.state("victim").events["slips"] == 1


@pytest.mark.parametrize("leaving", [1, 2, 3])
async def test_a_request_that_moves_outlives_any_one_replica(leaving):
    names = {"main": {f"10.0.0.{n}" for n in (1, 2, 3)}}
    engines = {f"main@{address}": engine() for address in names["main"]}
    async with world(shares_policy(main={"discover": "dns"}), look_up=resolver(names), **engines) as w:
        text = await routed_to(w, "victim", "main@10.0.0.1")
        refuse_tenants(w, 12, "main@10.0.0.1")
        moving = asyncio.create_task(w.send("victim", chat(text)))
        await asyncio.sleep(12.1)
        names["main"].remove(f"10.0.0.{leaving}")
        assert (await moving).status == 200 and w.state("victim").events["slips"] == 1


async def test_a_failed_connection_does_not_show_its_time_to_other_requests():
    async with world(shares_policy(), main=engine()) as w:
        refuse_tenants(w, 1.23, local=False)
        failing, others = asyncio.create_task(w.send("prober", chat("hello"))), []
        for _ in range(30):
            await asyncio.sleep(0.05)
            others.append(asyncio.create_task(w.send("mate", chat("good day"))))
        assert (await failing).status == 503 and {(await each).status for each in others} == {200}


async def test_a_key_that_is_revoked_during_a_move_is_told_that_the_policy_changed():
    async with world(document := mixed(), main=engine()) as w:
        text = await routed_to(w, "prober")
        refuse_tenants(w, 1.2)
        moving = asyncio.create_task(w.send("prober", chat(text)))
        await asyncio.sleep(1.25)
        document["tenants"][2]["keys"] = tenant("another")["keys"]
        await w.reload(document)
        assert (await moving).json["error"]["code"] == "policy_changed"
