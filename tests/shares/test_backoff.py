"""A source's public events are bounded by backing off, and nobody is refused for them."""

import asyncio
import json
import math
import random
import statistics

import pytest

from partywall.controls.shares.core.backoff import Backoff, Level, bits_for
from partywall.controls.shares.core.constants import SHORTEST_OUTAGE
from partywall.controls.shares.core.jitter_buffer import JitterBuffer
from partywall.controls.shares.core.messages import Mark
from partywall.controls.shares.core.offset import Offset
from partywall.controls.shares.core.prices import delay_choices, outage_choices
from partywall.controls.shares.core.step_cost import Work
from partywall.controls.shares.core.table import POOL
from partywall.gateway.process.admin import AdminApp, status_of
from partywall.gateway.store.interface import StoreError
from partywall.net.clock import now
from partywall.report.check.assessment import assess
from tests.support.dispatching import add, dispatcher_with, step
from tests.support.shares import engine, shares_policy
from tests.support.trouble import COST, document, fleet, slow_polls, troubled_hours
from tests.support.virtual import MemoryTransport
from tests.support.world import EPOCH, chat, plan_of, world

DAY, STEP = 86_400_000_000, 1000 * COST.empty
QUIET = (0.0002, 0.0004)
each_allowance = pytest.mark.parametrize("bits", [1200, 2000, 20_000])


def planned(bits=2000):
    return plan_of(document(stall_allowance_bits=bits)).backends[0]


def most_in_a_day(times):
    return max(sum(first <= time < first + DAY for time in times) for first in times[:: 1 + len(times) // 200])


def stalls_of_an_engine_that_is_always_late(table, rng):
    """It is late by as little as it can be, and now and then it waits for the level to fall."""
    dispatcher, times = dispatcher_with(table=table), []
    clock = dispatcher.clock
    while len(times) < 5000 and (not times or times[-1] < times[0] + 3 * DAY):
        if rng.random() < 0.02:
            clock.idle_until(table, clock.end + rng.randrange(DAY // 8))
        add(dispatcher, "r", POOL, 1, 1, dispatcher.cutoff + 1)
        before = clock.stalls
        while dispatcher.entries:
            step(dispatcher, max(clock.latest_grace(table), clock.grace(table, clock.end)) * 102 // 100)
        times += [clock.end] * (clock.stalls - before)
    return times


@each_allowance
@pytest.mark.parametrize("seed", range(3))
def test_an_engine_that_is_always_late_shows_no_more_than_the_allowance(bits, seed):
    count = most_in_a_day(stalls_of_an_engine_that_is_always_late(planned(bits).table, random.Random(seed)))
    assert bits / 2 < bits_for(count, delay_choices(STEP, DAY)) <= bits


def test_the_leaky_twin_puts_a_cap_on_the_delay(monkeypatch):
    monkeypatch.setattr("partywall.controls.shares.core.constants.MOST_DOUBLINGS", 8)
    count = most_in_a_day(stalls_of_an_engine_that_is_always_late(planned().table, random.Random(0)))
    assert bits_for(count, delay_choices(STEP, DAY)) > 2000


@each_allowance
def test_so_does_a_gateway_whose_every_step_comes_late(bits):
    barrier, time, times = JitterBuffer(), 10 * DAY, []
    barrier.hold, barrier.level = 30_000, Level(planned(bits).backoffs[0])
    while time < 13 * DAY:
        late = barrier.deadline(mark := barrier.released + 1 if times else time) + 1
        barrier.arrive(0, Mark(mark, due=1), "part", time := late)
        while barrier.first:
            barrier.release(time := barrier.next_time(time), time)
        times.append(time)
    assert barrier.pauses == len(times) and bits_for(most_in_a_day(times), delay_choices(STEP, DAY)) <= bits


@each_allowance
def test_and_so_do_outages_and_corrections_that_follow_each_other_at_once(bits):
    level, time, times = Level(planned(bits).backoffs[1]), 10 * DAY, []
    while time < 13 * DAY:
        for _ in ("a correction", "an outage"):
            level.record(time)
            times.append(time)
        time += math.ceil(SHORTEST_OUTAGE * level.factor(time))
    assert bits / 2 < bits_for(most_in_a_day(times), outage_choices(STEP, DAY)) <= bits


def test_marks_keep_their_order_while_a_hold_of_hours_falls():
    table = planned().table
    clock = dispatcher_with(table=table).clock
    clock.reset(table.backoff)
    while clock.grace(table, clock.end) < 1.5 * 3600e6:
        clock.level.record(clock.end)
    clock.stall(table, clock.end, clock.end + 1, is_creeping=False)
    marks = []
    for _ in range(3000):
        clock.advance(table, Work(), 1000)
        marks.append(clock.end + clock.latest_grace(table))
    assert marks == sorted(set(marks))


def test_an_allowance_too_small_for_any_back_off_is_refused_with_the_least_that_will_do():
    with pytest.raises(Exception, match=r"stall_allowance_bits` of [\d,]+ or more"):
        planned(300)


def test_a_level_from_a_clock_that_was_a_year_ahead_is_ignored():
    level = Level(Backoff())
    level.raise_to(366 * DAY, DAY)
    assert level.factor(DAY) == 1


def test_check_adds_up_all_that_a_tenant_can_learn():
    assert "16,000 bits a period" in assess(plan_of(document()))[-1].terms["the most that it can learn"]


@pytest.mark.parametrize("ppm", [1, -20, 50, 200])
@pytest.mark.parametrize("jitter", [0.0002, 0.02])
def test_a_drifting_clock_is_followed_with_few_corrections(ppm, jitter):
    offset, rng, corrections, worst = Offset(0), random.Random(0), 0, 0.0
    for time in range(86_400):
        true = ppm * 1e-6 * time + 0.05 * (time > 40_000)
        measured = true - rng.uniform(jitter / 20, jitter), true + rng.uniform(jitter / 20, jitter)
        if offset.is_wrong(time, *measured):
            corrections += offset.correct(time, *measured)
        worst = max(worst, abs(offset.at(time) - true))
    assert corrections <= 14 and worst < 0.016


@pytest.mark.parametrize(("processes", "replicas", "hours"), [(1, 1, 5), (2, 4, 2)])
async def test_hours_of_trouble_refuse_nobody_and_keep_the_first_token_quick(processes, replicas, hours):
    with slow_polls(30):
        async with fleet(processes, replicas) as f:
            firsts = [each async for each in troubled_hours(f, hours)]
            assert set(f.outcomes) == {"ok"} and statistics.median(firsts[-1]) < 1.5
            assert f.events()["stall"] > 10 * processes * replicas


async def test_two_hours_after_a_bad_hour_the_first_token_is_quick_again():
    with slow_polls(30):
        async with fleet(1, 1) as f:
            quiet, bad, _, _, later = [each async for each in troubled_hours(f, 5, busy_hour=1, is_quiet=True)]
            assert max(bad) > 1.5 * statistics.median(quiet) > later[0]


async def test_a_large_fleet_serves_from_its_start():
    with slow_polls(10):
        async with fleet(6, 6, QUIET) as f:
            tools = [{"type": "function", "function": {"name": "f"}}]
            for number in range(100):
                await f.ask(f.gateways[number % 6], text=str(number), tools=tools)
            assert set(f.outcomes) == {"ok"}


async def stall(f, times=1):
    (replica,) = f.replicas.values()
    for _ in range(times):
        stream = asyncio.create_task(f.ask(f.gateways[-1], max_tokens=60))
        await asyncio.sleep(0.2)
        table, clock = replica.engine.dispatcher.table, replica.engine.dispatcher.clock
        replica.engine.paused_until = now() + 0.1 + clock.latest_grace(table) / 1e6
        await stream


def grace_of(f):
    dispatcher = next(iter(f.replicas.values())).engine.dispatcher
    return dispatcher.clock.grace(dispatcher.table, dispatcher.clock.end) / dispatcher.table.grace


async def test_a_level_outlives_the_engine_the_gateway_and_both_at_once():
    async with fleet(1, 1, QUIET) as f:
        await stall(f, 17)
        assert (before := grace_of(f)) > 4
        await f.crash("main@10.0.0.1", 5)
        await asyncio.sleep(30)
        await f.ask(f.gateways[0])
        assert grace_of(f) == pytest.approx(before, rel=0.1)
        f.replicas["main@10.0.0.1"].start()
        await f._stacks.pop(id(f.gateways.pop())).aclose()
        await f.start_gateway()
        await f.ask(f.gateways[0])
        assert grace_of(f) == pytest.approx(before, rel=0.1)


async def test_status_ready_and_the_log_say_why_tenants_wait_longer_and_a_new_allowance_ends_that(caplog):
    async with fleet(1, 1, QUIET) as f:
        (gateway,) = f.gateways

        async def ready():
            await asyncio.sleep(1)
            response = await MemoryTransport(AdminApp(gateway.runtime)).request("GET", "/ready", {}, silence=5)
            return response.status, json.loads(await response.body())

        await stall(f, 3)
        assert await ready() == (200, {"status": "ok"})
        await stall(f, 13)
        status, body = await ready()
        cause = (status_of(gateway.runtime)).replicas[0].controls["degraded"]
        assert status == 200 and "stalls have added" in body["reasons"]["main@10.0.0.1"] and "ms to the hold" in cause
        assert [each.fields["backoff"] for each in caplog.records if each.msg == "engine_stall"][-1] > 2
        await gateway.reload(document(stall_allowance_bits=4000))
        await asyncio.sleep(1)
        await f.ask(gateway)
        assert await ready() == (200, {"status": "ok"})


async def test_a_crash_loop_is_bounded_and_service_comes_back_after_it():
    with slow_polls(2):
        async with fleet(1, 1, QUIET) as f:
            began = now()
            for _ in range(30):
                stream = asyncio.create_task(f.ask(f.gateways[0], max_tokens=500))
                await asyncio.sleep(1)
                await f.crash("main@10.0.0.1", 20)
                await asyncio.gather(stream, asyncio.sleep(40))
            lasted = now() - began
            assert 10 < f.events()["outage"] < 25 and not any("budget" in code for code in f.outcomes)
            while not await f.ask(f.gateways[0]):
                await asyncio.sleep(30)
            assert now() < began + 2 * lasted and await f.ask(f.gateways[0]) < 0.3


async def test_replicas_and_gateways_that_come_and_go_refuse_nobody():
    with slow_polls(2):
        async with fleet(2, 6, QUIET) as f:
            everyone = set(f.addresses)
            for number in range(12):
                f.addresses = everyone if number % 2 else set(sorted(everyone)[:2])
                await asyncio.sleep(5)
                await f.restart_gateway() if number % 4 == 0 else None
                await asyncio.gather(*(f.ask(each, who, str(number)) for each in f.gateways for who in ("t0", "s0")))
            assert set(f.outcomes) == {"ok"} and not f.events()


@pytest.mark.parametrize("seconds", [5.5, 8.5, 9.5])
async def test_a_long_stall_is_no_outage_although_the_engine_then_waits_for_its_clock(seconds):
    async with fleet(1, 1, QUIET) as f:
        stream = asyncio.create_task(f.ask(f.gateways[0], max_tokens=200))
        await asyncio.sleep(0.5)
        f.replicas["main@10.0.0.1"].engine.paused_until = now() + seconds
        await stream
        assert f.outcomes == {"ok": 1} and f.events() == {"stall": 1}


async def test_a_reply_goes_on_through_stalls_while_the_store_is_away():
    async def away(*_):
        raise StoreError("it is away")

    async with fleet(1, 1, QUIET) as f:
        began, stream = now(), asyncio.create_task(f.ask(f.gateways[0], max_tokens=2000))
        await asyncio.sleep(1)
        f.store.draw = f.store.report_credit = away
        for _ in range(4):
            f.replicas["main@10.0.0.1"].engine.paused_until = now() + 0.5
            await asyncio.sleep(2)
        await stream
        assert f.outcomes == {"ok": 1} and f.events() == {"stall": 4} and now() < began + 25
        del f.store.draw, f.store.report_credit


@pytest.mark.parametrize("processes", [1, 3])
async def test_requests_wait_for_bits_that_are_only_reserved_and_do_not_slip_for_it(processes):
    async with fleet(processes, 1, QUIET, leakage_budget_bits=500) as f:
        await asyncio.gather(*(f.ask(each, text=str(n), max_tokens=20) for n in range(40) for each in f.gateways))
        assert f.outcomes == {"ok": 40 * processes}
        assert not any(each.state("t0").events["slips"] for each in f.gateways)


async def test_a_burst_of_reservations_is_not_restored_as_spent_after_the_store_loses_its_data():
    async with fleet(1, 1, QUIET, leakage_budget_bits=1000) as f:
        await asyncio.gather(*(f.ask(f.gateways[0], text=str(number), max_tokens=20) for number in range(25)))
        await asyncio.sleep(2)
        assert f.gateways[0].account("t0", "leakage").highest.used < 30_000


async def test_corrections_of_the_clock_put_no_new_gateway_out_of_service():
    async with fleet(1, 1, QUIET) as f:
        for _ in range(16):
            f.replicas["main@10.0.0.1"].engine._epoch += 0.05
            await asyncio.sleep(20)
        assert f.events()["offset"] > 2 * plan_of(document()).backends[0].backoffs[1].free
        await f.restart_gateway()
        assert await f.ask(f.gateways[0], "s0")


async def test_an_outage_that_a_poll_finds_during_a_probe_lasts_for_its_delay():
    async with fleet(1, 1, QUIET) as f:
        stream = asyncio.create_task(f.ask(f.gateways[0], max_tokens=5000))
        await asyncio.sleep(1)
        relay = f.gateways[0].runtime.fleet.current["main@10.0.0.1"].controls[-1].playouts[0]
        for _ in range(16):
            relay.levels.outages.record(relay.levels.now)

        async def probe():
            relay.count("another scheduler", 0, 0)
            return "another scheduler"

        relay._probe = probe
        relay.suspect(next(iter(relay._replies)))
        await asyncio.gather(stream, asyncio.sleep(60))
        assert relay.is_down and f.events()["outage"] == 1


async def test_the_pool_is_served_at_once_when_the_gateways_clock_is_too_far_ahead():
    async with world(shares_policy(), main=engine(epoch=EPOCH - 45)) as w:
        reply = await w.send("prober", chat())
        assert reply.status == 200 and reply.ended - reply.sent < 1
        assert (await w.send("victim", chat())).status == 503
