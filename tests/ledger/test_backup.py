"""Backing up and restoring the SQLite store, as docs/operations.md describes it."""

import shutil

from tests.support.processes import partywall, post, write_policy
from tests.support.world import chat, policy, tenant
from tools.servers import gateway


def limited(store):
    return policy({"metering": {"per_tenant_query_quota": {"requests": 6}}}, tenants=[tenant("victim")], store=store)


def admitted(server, count):
    return [post(server.url, "victim", chat())[0] for _ in range(count)].count(200)


def test_a_restore_refills_only_what_was_spent_after_the_backup(sim_url, tmp_path):
    path, backup, copy = write_policy(tmp_path, limited("store.db"), sim_url), tmp_path / "backup", tmp_path / "copy"
    with gateway(path) as server:
        assert admitted(server, 3) == 3
        assert "with 1 account." in partywall("backup", path, backup).stdout
        shutil.copy(tmp_path / "store.db", copy)
        assert admitted(server, 9) == 3
        kept, again = backup.read_bytes(), partywall("backup", path, backup)
        assert (again.returncode, "never overwrites" in again.stderr, backup.read_bytes()) == (2, True, kept)
        server.process.kill()
    assert (backup.stat().st_mode & 0o777, list(tmp_path.glob("backup?*"))) == (0o600, [])
    for source in (backup, copy):
        for log in tmp_path.glob("store.db-*"):
            log.unlink()
        shutil.copy(source, tmp_path / "store.db")
        with gateway(path) as server:
            # One more had been drawn ahead.
            assert admitted(server, 9) == 2


def test_what_cannot_be_backed_up_leaves_no_file(tmp_path):
    for store, cause in (("store.db", "no store"), ("redis://127.0.0.1:1", "valkey-cli --rdb")):
        result = partywall("backup", write_policy(tmp_path, limited(store)), tmp_path / "backup")
        assert (result.returncode, cause in result.stderr, (tmp_path / "backup").exists()) == (2, True, False)
