"""One suite for both stores, against the real things."""

import asyncio
import sqlite3
import threading

import pytest
import trustme
from valkey import Valkey

from partywall.gateway.store import valkey_epoch
from partywall.gateway.store.interface import Balance, Draw, StoreError
from partywall.gateway.store.sqlite import SqliteStore
from partywall.gateway.store.valkey import ValkeyStore
from tests.support.processes import eventually
from tools.servers import free_port, valkey

NOW = 1_800_000_000.123456


@pytest.fixture(autouse=True)
def short_recoveries(monkeypatch):
    monkeypatch.setattr(valkey_epoch, "RECOVERY_SECONDS", 0.05)


@pytest.fixture(params=["sqlite", "valkey", "valkey cluster"])
def make_store(request, tmp_path):
    if request.param == "sqlite":
        yield lambda: SqliteStore(tmp_path / "store.db")
        return
    request.getfixturevalue("needs_valkey")
    clustered = "cluster" in request.param
    with valkey(tmp_path, *(["--cluster-enabled", "yes", "--cluster-port", free_port()] * clustered)) as server:
        if clustered:
            client = Valkey(port=server.port, host="127.0.0.1")
            client.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
            eventually(lambda: client.cluster("INFO")["cluster_state"] == "ok")
        yield lambda: ValkeyStore(f"redis://127.0.0.1:{server.port}")


def with_store(make_store, work=None):
    async def scenario():
        store = make_store()
        try:
            await store.open(serving=True)
            return await work(store) if work else None
        finally:
            await store.close()

    return asyncio.run(scenario())


def test_accounts(make_store):
    async def first(store):
        grants = await asyncio.gather(*(store.draw(Draw("a", 3, 10, 60, NOW)) for _ in range(20)))
        assert sum(granted for granted, _ in grants) == 10
        await store.give_back("a", 2, NOW + 60)
        await store.give_back("a", 5, NOW)
        return await store.secret()

    async def reopened(store):
        assert await store.balances(["a", "b"]) == [Balance(8, NOW + 60), Balance()]
        assert await store.draw(Draw("a", 9, 10, 1, NOW - 10**6)) == (2, Balance(10, int(NOW) - 10**6 + 61))
        assert await store.draw(Draw("a", 9, 10, 60, NOW + 1)) == (0, Balance(10, NOW + 60))
        assert await store.draw(Draw("a", 9, 10, 60, NOW + 60)) == (9, Balance(9, NOW + 60 + 60))
        await store.reset("a", NOW + 61)
        assert (await store.draw(Draw("a", 10**12, 10**12, 60, NOW + 62, Balance(9, NOW + 120))))[0] == 10**12
        assert (await store.draw(Draw("lost", 9, 10, 60, NOW, Balance(7, NOW + 5))))[0] == 3
        for used in (4, 2):
            await store.restore({"gone": Balance(used, NOW + 5)})
        assert await store.balances(["gone"]) == [Balance(4, NOW + 5)]
        return await store.secret()

    assert with_store(make_store, first) == with_store(make_store, reopened)


def test_a_period_that_began_under_a_clock_a_year_ahead_ends_one_period_after_the_clock_is_right(make_store):
    async def grants(store):
        times = NOW + 365 * 86_400, NOW, NOW + 59, NOW + 61
        return [(await store.draw(Draw("a", 10, 10, 60, time)))[0] for time in times]

    assert with_store(make_store, grants) == [10, 0, 0, 10]


def test_leases(make_store):
    async def work(store):
        leases = store.leases()

        def take(tag):
            return leases.take("p", range(2), tag, verified=True)

        one, two = [await take(tag) for tag in "ab"]
        waiting, quitter = (asyncio.create_task(take(tag)) for tag in "cd")
        await asyncio.sleep(0.05)
        assert (waiting.done(), one.previous_tag, one.index != two.index) == (False, "", True)
        quitter.cancel()
        await store.heartbeat("same")
        assert leases.still_held(one)
        leases.leave(two, "b")
        handed_over = await waiting
        assert (handed_over.index, handed_over.previous_tag) == (two.index, "b")
        leases.leave(one, "a")
        assert (await take("a")).previous_tag == "a"
        leases.leave(handed_over)
        assert (await take("c")).previous_tag == ""

    with_store(make_store, work)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b"garbage" * 999), "not a database"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 16384), "corrupt|malformed"),
        (lambda path: path.write_bytes(b""), "missing or empty"),
        (lambda path: path.unlink(), "missing or empty"),
        (lambda path: sqlite3.connect(path).execute("PRAGMA user_version = 2"), "format 1"),
    ],
)
def test_a_damaged_file_is_an_error_and_never_a_fresh_budget(tmp_path, damage, cause):
    path = tmp_path / "store.db"
    with_store(lambda: SqliteStore(path))
    damage(path)
    for _ in range(2):
        with pytest.raises(StoreError, match=cause):
            with_store(lambda: SqliteStore(path))


def test_a_full_disk_grants_nothing(tmp_path):
    async def work(store):
        store._db.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StoreError, match="disk is full"):
            await store.draw(Draw("a" * 20_000, 1, 10, 60, NOW))

    with_store(lambda: SqliteStore(tmp_path / "store.db"), work)


def test_replicas_with_other_windows_are_refused(needs_valkey, tmp_path):
    with valkey(tmp_path) as server:
        url = f"redis://127.0.0.1:{server.port}"

        async def work(store):
            await store.heartbeat("these windows")
            with pytest.raises(StoreError, match="other windows"):
                await asyncio.to_thread(with_store, lambda: ValkeyStore(url), lambda other: other.heartbeat("those"))

        with_store(lambda: ValkeyStore(url), work)


def test_tls_and_passwords(needs_valkey, tmp_path):
    authority, port, pem = trustme.CA(), free_port(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    flags = ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"]
    with valkey(tmp_path, *flags, "--requirepass", "hunter2"):
        url = f"rediss://:hunter2@127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem"
        assert len(with_store(lambda: ValkeyStore(url), lambda store: store.secret())) == 32
        for bad, cause in ((url.replace("hunter2", "hunter3"), "password"), (url.partition("?")[0], "cannot use")):
            with pytest.raises(StoreError, match=cause) as caught:
                with_store(lambda bad=bad: ValkeyStore(bad))
            assert "hunter" not in str(caught.value)


def test_a_store_that_went_back_to_a_snapshot_is_noticed(needs_valkey, tmp_path):
    with valkey(tmp_path) as server:
        client, key = Valkey(port=server.port, host="127.0.0.1"), "partywall:{replicas}"

        async def work(store):
            beats = [await store.heartbeat("same")]
            snapshot = client.dump(key)
            await asyncio.sleep(0.01)
            beats.append(await store.heartbeat("same"))
            client.restore(key, 0, snapshot, replace=True)
            return [beat.data_lost for beat in (*beats, await store.heartbeat("same"))]

        assert with_store(lambda: ValkeyStore(f"redis://127.0.0.1:{server.port}"), work) == [False, False, True]


def test_draws_that_queue_up_share_a_commit_and_one_given_up_on_charges_nothing(tmp_path):
    async def work(store):
        statements, disk_is_free = [], threading.Event()
        store._db.set_trace_callback(statements.append)
        store._thread.submit(disk_is_free.wait)
        given_up, *draws = (asyncio.create_task(store.draw(Draw(f"t{i}", i + 1, 99, 60, NOW))) for i in range(50))
        await asyncio.sleep(0)
        given_up.cancel()
        await asyncio.wait([given_up])
        disk_is_free.set()
        assert [granted for granted, _ in await asyncio.gather(*draws)] == list(range(2, 51))
        assert statements.count("COMMIT") == 1
        assert await store.balances(["t0", "t1"]) == [Balance(), Balance(2, NOW + 60)]

    with_store(lambda: SqliteStore(tmp_path / "store.db"), work)
