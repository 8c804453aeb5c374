"""What Valkey may have forgotten is taken at its worst."""

import asyncio
import contextlib
import random
import time

import pytest

from partywall.gateway.quota.account import Exhausted
from partywall.gateway.quota.ledger import Ledger
from partywall.gateway.quota.store_health import StoreHealth
from partywall.gateway.quota.terms import Terms
from partywall.gateway.store import valkey_epoch, valkey_leases
from partywall.gateway.store.interface import Balance, Draw, StoreError
from partywall.gateway.store.leases import LocalLeases
from partywall.gateway.store.valkey import ValkeyStore
from tools.faults import Endpoint, Node, Pair

DAY = 86400


@pytest.fixture
def node(needs_valkey, tmp_path, monkeypatch):
    monkeypatch.setattr(valkey_epoch, "RECOVERY_SECONDS", 0.05)
    with contextlib.closing(Node(tmp_path)) as node:
        node.url = f"redis://127.0.0.1:{node.port}"
        yield node


def on_replicas(url, work):
    """Runs `work` with one open store for each of its parameters."""

    async def scenario():
        stores = [ValkeyStore(url) for _ in range(work.__code__.co_argcount)]
        try:
            for store in stores:
                await store.open(serving=True)
                await store.heartbeat("same")
            async with asyncio.timeout(30):
                await work(*stores)
        finally:
            for store in stores:
                await store.close()

    asyncio.run(scenario())


def take_slot(store, tag):
    return store.leases().take("slots", range(1), tag, verified=True)


async def use_slot(store, tag):
    """Returns the tag that the slot had."""
    lease = await take_slot(store, tag)
    store.leases().leave(lease, tag)
    await asyncio.sleep(0.02)
    return lease.previous_tag


async def is_waiting(task):
    await asyncio.sleep(0.15)
    return not task.done()


@pytest.mark.parametrize("rollback", ["restart", "in place"])
def test_a_tag_from_a_snapshot_is_not_trusted(node, rollback):
    async def work(store):
        assert [await use_slot(store, tag) for tag in "aa"] == ["", "a"]
        snapshot = node.snapshot()
        keys = {key: node.command("DUMP", key) for key in node.command("KEYS", "*")}
        await use_slot(store, "b")
        if rollback == "restart":
            await asyncio.to_thread(node.restart, snapshot)
        else:
            for key, value in keys.items():
                node.command("RESTORE", key, 0, value, "REPLACE")
        assert [await use_slot(store, tag) for tag in "aa"] == ["", "a"]

    on_replicas(node.url, work)


def test_a_replica_that_starts_after_the_restore_does_not_trust_the_tag_either(node):
    async def before(store):
        await use_slot(store, "a")
        node.saved = node.snapshot()
        await use_slot(store, "b")

    async def after(store):
        assert await use_slot(store, "a") == ""

    on_replicas(node.url, before)
    node.restart(node.saved)
    on_replicas(node.url, after)


def test_without_info_no_tag_is_trusted(node, caplog):
    async def work(store):
        assert [await use_slot(store, tag) for tag in "aaa"] == [""] * 3

    node.command("ACL", "SETUSER", "default", "-info")
    on_replicas(node.url, work)
    assert [record.message for record in caplog.records] == ["store_denies_info"]


@pytest.mark.parametrize("eviction", ["allkeys-lru", "volatile-ttl"])
def test_a_store_that_may_evict_is_refused_and_afterwards_its_accounts_are_put_back(node, eviction):
    async def work(store):
        assert not (await store.heartbeat("same")).data_lost
        node.command("CONFIG", "SET", "maxmemory-policy", eviction)
        with pytest.raises(StoreError, match=f"{eviction}, to noeviction"):
            await store.heartbeat("same")
        node.command("CONFIG", "SET", "maxmemory-policy", "noeviction")
        assert (await store.heartbeat("same")).data_lost

    on_replicas(node.url, work)


@pytest.mark.parametrize("loss", [("FLUSHALL",), ("DEL", "partywall:{seats:slots}")])
def test_a_lost_lease_is_not_held_keeps_others_out_and_leaves_its_slot_cold(node, loss):
    async def work(holder, other):
        lease = await take_slot(holder, "a")
        assert holder.leases().still_held(lease)
        node.command(*loss)
        for _ in range(2):
            await holder.heartbeat("same")
            assert not holder.leases().still_held(lease)
        waiting = asyncio.create_task(take_slot(other, "a"))
        assert await is_waiting(waiting)
        holder.leases().leave(lease, "a")
        assert (await waiting).previous_tag == ""

    on_replicas(node.url, work)


def test_a_slot_that_had_two_holders_is_left_cold(node):
    async def work(first, second):
        lost = await take_slot(first, "a")
        node.command("DEL", "partywall:{seats:slots}")
        lease = await take_slot(second, "b")
        first.leases().leave(lost, "a")
        await asyncio.sleep(0.05)
        await second.heartbeat("same")
        second.leases().leave(lease, "b")
        assert await use_slot(second, "b") == ""

    on_replicas(node.url, work)


def test_a_lease_that_is_not_renewed_is_not_held(node, monkeypatch):
    async def work(store):
        lease = await take_slot(store, "a")
        later = valkey_leases.now() + valkey_leases.TRUSTED_SECONDS
        monkeypatch.setattr(valkey_leases, "now", lambda: later)
        assert not store.leases().still_held(lease)
        await store.heartbeat("same")
        assert store.leases().still_held(lease)

    on_replicas(node.url, work)


def test_a_holder_that_is_cut_off_stops_before_a_recovery_ends():
    assert valkey_leases.TRUSTED_SECONDS + 1 <= valkey_epoch.RECOVERY_SECONDS


def test_during_a_recovery_grants_wait_credit_serves_and_flags_read_as_raised(node, monkeypatch):
    async def work(store):
        leases, account = store.leases(), Ledger(store, time.time).account(Terms("a", 1000, DAY))
        await account.take(1)
        await leases.raise_flag("raised", 30)
        assert [await leases.flag_is_raised(flag) for flag in ("raised", "other")] == [True, False]
        monkeypatch.setattr(valkey_epoch, "RECOVERY_SECONDS", 60)
        node.command("FLUSHALL")
        grants = [asyncio.create_task(grant) for grant in (take_slot(store, "a"), account.take(50))]
        assert [await is_waiting(grant) for grant in grants] == [True, True]
        assert await leases.flag_is_raised("other")
        await account.take(1)
        await leases.take("lanes", range(1))
        await store.heartbeat("same")
        monkeypatch.setattr(valkey_epoch, "RECOVERY_SECONDS", 0.05)
        await asyncio.gather(*grants)
        assert [await leases.flag_is_raised(flag) for flag in ("raised", "other")] == [True, False]

    on_replicas(node.url, work)


def test_a_store_that_restarts_empty_refills_nothing_that_any_replica_had_seen(node, monkeypatch):
    async def work(quiet, busy):
        ledgers = [Ledger(store, time.time) for store in (quiet, busy)]
        first, second = (ledger.account(Terms("a", 1000, DAY)) for ledger in ledgers)
        for account in [first] + [second] * 989:
            await account.take(1)
        monkeypatch.undo()
        await asyncio.to_thread(node.restart)
        watchers = [
            asyncio.create_task(StoreHealth(store, ledger, time.time, "same", 2).watch())
            for store, ledger in zip((quiet, busy), ledgers, strict=True)
        ]
        admitted = 990
        with pytest.raises(Exhausted):
            while await first.take(1):
                admitted += 1
        for watcher in watchers:
            watcher.cancel()
        assert admitted == 1000

    on_replicas(node.url, work)


def test_the_accounts_of_ten_thousand_tenants_are_back_before_anything_is_granted(node, monkeypatch):
    async def work(restoring, other):
        known = {f"account {i}": Balance(10, time.time() + DAY) for i in range(40_000)}
        monkeypatch.setattr(valkey_epoch, "RECOVERY_SECONDS", 0.6)
        # It must have seen the latest count, or the other's first check could start a second epoch.
        await restoring.heartbeat("same")
        node.command("FLUSHALL")
        assert (await restoring.heartbeat("same")).data_lost
        _, (granted, _) = await asyncio.gather(
            restoring.restore(known), other.draw(Draw("account 39999", 1, 10, DAY, time.time()))
        )
        assert (granted, (await restoring.heartbeat("same")).data_lost) == (0, False)

    on_replicas(node.url, work)


def test_an_earlier_period_in_a_snapshot_does_not_count_against_this_one(node):
    async def work(store):
        await store.draw(Draw("a", 10, 10, DAY, time.time() - 1.5 * DAY))
        await store.restore({"a": (current := Balance(1, time.time() + DAY))})
        assert await store.balances(["a"]) == [current]

    on_replicas(node.url, work)


def test_a_replica_that_starts_on_a_wiped_store_gets_the_secret_of_the_running_ones(node, monkeypatch):
    async def work(running):
        monkeypatch.setattr(valkey_epoch, "RECOVERY_SECONDS", 0.6)
        node.command("FLUSHALL")
        opening = asyncio.create_task((newcomer := ValkeyStore(node.url)).open(serving=True))
        assert await is_waiting(opening)
        await running.heartbeat("same")
        await opening
        assert await newcomer.secret() == await running.secret()
        await newcomer.close()

    on_replicas(node.url, work)


def test_after_a_failover_one_call_fails_at_most(node, tmp_path):
    async def work(store):
        draw = Draw("a", 1, 10, DAY, time.time())
        await store.draw(draw)
        await asyncio.to_thread(pair.fail_over)
        with contextlib.suppress(StoreError):
            await store.heartbeat("same")
        assert (await store.heartbeat("same")).data_lost
        assert (await store.draw(draw))[1].used == 2

    with contextlib.closing(Pair(tmp_path)) as pair:
        on_replicas(pair.endpoint.url, work)


async def hand_overs(leases, seed, pause):
    """Which lane, and which tag, each taker gets from a seeded run of takes and leaves."""
    rng, takers, left = random.Random(seed), [], 0
    for step in range(80):
        # With three lanes and first come, first served, the oldest taker that has not left has a lane coming.
        if len(takers) > left and rng.random() < 0.5:
            leases.leave(await takers[left], f"end {step}")
            left += 1
        else:
            takers.append(asyncio.create_task(leases.take(f"lanes {seed}", range(3))))
        await asyncio.sleep(pause())
    for taker in takers[left:]:
        leases.leave(await taker, "last")
    return [(taker.result().index, taker.result().previous_tag) for taker in takers]


@pytest.mark.parametrize("latency", [0, 0.001, 0.007])
def test_lanes_are_handed_over_as_in_one_process_whatever_the_latency(node, latency):
    async def work(store):
        rng = random.Random(0)
        shared = [hand_overs(store.leases(), seed, lambda: rng.choice([0, 0, 0, 0.003])) for seed in range(5)]
        assert await asyncio.gather(*shared) == [await hand_overs(LocalLeases(), seed, lambda: 0) for seed in range(5)]

    with contextlib.closing(Endpoint(node.port, latency)) as endpoint:
        on_replicas(endpoint.url, work)


def test_waiters_are_served_in_order_across_replicas(node):
    async def work(busy, quiet):
        served = []

        async def use(number, store):
            lease = await store.leases().take("lanes", range(1))
            served.append(number)
            store.leases().leave(lease)

        held, users = await busy.leases().take("lanes", range(1)), []
        for number, store in enumerate([busy, quiet, busy, busy, quiet]):
            users.append(asyncio.create_task(use(number, store)))
            await asyncio.sleep(0.05)
        busy.leases().leave(held)
        await asyncio.gather(*users)
        assert served == [0, 1, 2, 3, 4]

    on_replicas(node.url, work)


def test_a_waiter_for_one_place_keeps_its_turn_among_another_replicas_waiters_for_any(node):
    async def work(busy, joining):
        held = [await busy.leases().take("slots", range(2)) for _ in range(2)]
        one = asyncio.create_task(joining.leases().take("slots", range(1, 2)))
        while not any(field.startswith(b"waits:") for field in node.command("HKEYS", "partywall:{seats:slots}")):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)
        later = asyncio.create_task(busy.leases().take("slots", range(2)))
        await asyncio.sleep(0)
        for lease in reversed(held):
            busy.leases().leave(lease)
        assert ((await later).index, (await one).index) == (0, 1)

    on_replicas(node.url, work)
