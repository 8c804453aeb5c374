"""What users store, in format 1. Every later release must open these files whole, so never edit them.

The trials and the report come from an audit of llama.cpp with caching off.
"""

import asyncio
import contextlib
import shlex
import sqlite3
from pathlib import Path

from ruamel.yaml import YAML
from valkey import Valkey

from devtools.servers import valkey
from partywall.audit.record.recordings import open_recording
from partywall.audit.verdict.judging import judge
from partywall.gateway.ledger.statement import statement
from partywall.policy.loading import load_policy
from partywall.report.files import read_report
from tests.support.world import chat, plan_of, world

FOLDER = Path(__file__).parent / "data/format-1"
POLICY = YAML(typ="safe").load(FOLDER / "policy.yaml")
USED = {
    ("blog", "rate"): 7,
    ("blog", "requests"): 99,
    ("blog", "tokens"): 1234,
    ("blog", "leakage"): 2.5,
    ("main", "overruns"): 13,
}
BLOGS_SALT = "09c27a1a6c6854696a6a7f025a9d91b4781217fef2779da05251ec1d0f3e9b6f"


def restore_sqlite(folder):
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as db:
        db.executescript((FOLDER / "store.sql").read_text())


def used(plan):
    entries = asyncio.run(statement(plan, None, reset=False))
    return {(entry.holder, entry.kind): entry.used for entry in entries if entry.used}


def test_trials_open_to_the_verdict_of_their_report():
    (stored,), (judged,) = read_report(FOLDER).channels, judge(open_recording(FOLDER / "trials.jsonl")).channels
    assert (stored.verdict, stored.trials, stored.controls) == (judged.verdict, judged.trials, judged.controls)
    assert (stored.verdict, stored.trials) == ("inconclusive", 40)


def test_the_policy_means_what_it_did():
    plan = load_policy(FOLDER / "policy.yaml")
    assert [(t.name, t.lanes, t.padded) for t in plan.tenants.values()] == [("clinic", 4, True), ("blog", 2, False)]
    assert (plan.backends[0].turns, plan.backends[0].guard) == ((("", 15), ("clinic", 5)), 0.1)


def test_the_sqlite_ledger_keeps_every_account(tmp_path):
    restore_sqlite(tmp_path)
    assert used(plan_of(POLICY, tmp_path)) == USED


def test_the_valkey_ledger_keeps_every_account(needs_valkey, tmp_path):
    with valkey(tmp_path) as server, Valkey(host="127.0.0.1", port=server.port) as client:
        for command in (FOLDER / "store.valkey").read_text().splitlines():
            client.execute_command(*shlex.split(command))
        assert used(plan_of(POLICY | {"store": f"redis://127.0.0.1:{server.port}"})) == USED


async def test_a_gateway_goes_on_with_the_same_salt_and_what_is_left_of_the_quota(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINIC_KEY", "the-key-of-the-clinic")
    restore_sqlite(tmp_path)
    async with world(POLICY, tmp_path) as w:
        assert [(await w.send("blog", chat())).status for _ in range(2)] == [200, 429]
        assert [request["cache_salt"] for request in w.received()] == [BLOGS_SALT]
