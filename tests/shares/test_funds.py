"""A balance can refuse a request, so it must not show when a sensitive tenant sends or ends one."""

import asyncio

import pytest

from partywall.controls.core.prices import millibits
from partywall.controls.shares.core.prices import QUIET_PERIOD_BITS
from partywall.controls.shares.funds import RETIREMENT_SECONDS, Funds
from partywall.gateway.store.interface import StoreError
from partywall.net.clock import now, sleep_until
from tests.support.backends import resolver
from tests.support.shares import engine, shares_policy, until_the_last_reply
from tests.support.virtual import run
from tests.support.world import InlineStore, chat, world

OLD, NEW = "10.0.0.1", "10.0.0.2"


def replicas(names, folder=None, **metering):
    document = shares_policy(main={"discover": "dns"}, metering=metering)
    engines = {f"main@{address}": engine(cache_blocks=4096) for address in (OLD, NEW)}
    return world(document, folder, look_up=resolver(names), **engines)


def common_account(w):
    return w.backend(f"main@{NEW}").controls[-1].funds.common.account


async def balances(w, times):
    """All that decides whether the prober is refused."""
    seen, common = [], common_account(w)
    for time in times:
        await sleep_until(time)
        seen.append((common.used, round(common.seconds_left, 3), w.account("prober", "leakage").remaining))
    return seen


def open_periods_on_demand(monkeypatch):
    keep, prepare = Funds.keep, Funds.prepare

    async def opening(funds, *arguments):
        keeping = asyncio.create_task(keep(funds))
        await prepare(funds, *arguments)
        keeping.cancel()

    monkeypatch.setattr(Funds, "keep", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(Funds, "prepare", opening)


@pytest.mark.parametrize("is_leaky", [False, True])
def test_a_sensitive_tenants_first_request_in_a_period_changes_no_balance_of_others(is_leaky, monkeypatch):
    async def seen(sends_at):
        async with replicas({"main": {OLD, NEW}}, leakage_period="60s") as w:
            watching = asyncio.create_task(balances(w, range(1040, 1090)))
            for time in sends_at:
                await sleep_until(time)
                assert (await w.send("victim", chat())).status == 200
            return await watching

    if is_leaky:
        open_periods_on_demand(monkeypatch)
    assert (run(seen([])) != run(seen([1045, 1075]))) == is_leaky


def test_after_a_failure_of_the_store_a_sensitive_tenants_request_does_not_begin_the_period():
    async def seen(after):
        async with replicas({"main": {NEW}}, leakage_period="60s") as w:
            end, draw = now() + common_account(w).seconds_left, w.runtime._store.draw

            async def failing(wanted):
                if abs(now() - end) < 0.05:
                    raise StoreError("it is away")
                return await draw(wanted)

            w.runtime._store.draw = failing
            await sleep_until(end + after)
            assert (await w.send("victim", chat())).status == 200
            return await balances(w, [end + 10])

    assert run(seen(0.1)) == run(seen(0.3)) == run(seen(2))


def test_a_sensitive_tenants_slip_does_not_end_the_reply_of_a_tenant_that_is_spent():
    async def probers_end(hang_up_after):
        async with replicas(names := {"main": {OLD}}, leakage_budget_bits=600) as w:
            await sleep_until(1040)
            prober = asyncio.create_task(w.send("prober", chat(max_tokens=2000, stream=True)))
            await asyncio.sleep(0.1)
            names["main"] = {NEW}  # Whose bits in hand are more than this small budget has left.
            await w.send("victim", chat(max_tokens=2000, stream=True), hang_up_after=hang_up_after)
            assert w.state("victim").events["slips"]
            assert (await w.send("mate", chat())).json["error"]["code"] == "stall_budget_spent"
            return round((await prober).ended, 3)

    assert run(probers_end(5)) == run(probers_end(8))


async def test_a_replica_that_keeps_coming_back_pays_for_the_period_once():
    async with replicas(names := {"main": {NEW}}) as w:
        before = common_account(w).used
        for addresses in [{OLD, NEW}, {NEW}] * 5:
            names["main"] = addresses
            await asyncio.sleep(2)
        await asyncio.sleep(RETIREMENT_SECONDS + 2)
        assert common_account(w).used - before == millibits(QUIET_PERIOD_BITS)


async def while_a_replica_is_replaced(victims_tokens, times):
    async with replicas(names := {"main": {OLD}}) as w:
        await sleep_until(1040)
        assert (await w.send("prober", chat())).status == 200
        victim = asyncio.create_task(w.send("victim", chat(max_tokens=victims_tokens, stream=True)))
        await sleep_until(1041)
        names["main"] = {NEW}
        await sleep_until(times[0])
        seen = await balances(w, times)
        assert b"error" not in (await victim).body
        return seen


@pytest.mark.parametrize("is_leaky", [False, True])
def test_a_replica_that_has_left_does_not_show_when_its_last_reply_ends(is_leaky, monkeypatch):
    if is_leaky:
        monkeypatch.setattr(Funds, "_outlast_replies", until_the_last_reply)
    short, long = (run(while_a_replica_is_replaced(tokens, range(1044, 1110))) for tokens in (4, 3000))
    assert (short != long) == is_leaky


@pytest.mark.parametrize(("seconds", "decisions"), [(RETIREMENT_SECONDS, 0), (5, 1)])
def test_bits_in_hand_come_back_but_for_the_price_of_a_reply_that_outlasts_the_wait(seconds, decisions, monkeypatch):
    monkeypatch.setattr("partywall.controls.shares.funds.RETIREMENT_SECONDS", seconds)
    (held, _, own), (later, _, _) = run(while_a_replica_is_replaced(3000, [1044, 1110]))
    assert held - later == pytest.approx((4 - decisions) * 29_000, rel=0.05)
    assert own > 0.6 * 10_000_000 - 100


async def test_a_gateway_that_stops_gives_back_what_it_had_in_hand(tmp_path):
    async with replicas(names := {"main": {OLD}}, tmp_path) as w:
        names["main"] = {NEW}
        await asyncio.sleep(5)
        common = common_account(w)
        spent = common.limit - common.unspent
        assert common.used > spent + 8 * 25_000
    await (store := InlineStore(tmp_path / "store.db")).open(serving=False)
    assert (await store.balances([common.name]))[0].used == spent
    await store.close()
