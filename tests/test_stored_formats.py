"""What users store, in format 1. Every later release must open these files whole, so never edit them.

The trials and the report come from an audit of llama.cpp with caching off. The files of shares and of costs come from
the simulated engine: `calibrate --write` wrote the ticks, and the gateway then served eight requests. The files whose
names begin with `stalls` are from commit 2a5347c, whose gateway served the same eight requests.
"""

import asyncio
import contextlib
import json
import shlex
import sqlite3
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from valkey import Valkey

from partywall.audit.record.recordings import open_recording
from partywall.audit.verdict.judging import judge
from partywall.controls.shares.core.step_cost import StepCost
from partywall.gateway.quota.statement import statement
from partywall.policy.loading import load_policy
from partywall.report.files import read_report
from tests.support.processes import partywall, write_policy
from tests.support.shares import SECRET, engine, shares_policy
from tests.support.world import chat, merged, plan_of, policy, world
from tools.servers import valkey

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
SHARES_POLICY = YAML(typ="safe").load(FOLDER / "shares-policy.yaml")
SHARES_USED = {
    (name, kind): amount
    for name, amounts in {"clinic": (3, 3, 45, 0.045), "blog": (5, 5, 75, 0.075)}.items()
    for kind, amount in zip(("rate", "requests", "tokens", "leakage"), amounts, strict=True)
}
SHARES_STORED_AT = 1_798_518_400.0
STALLS_POLICY = YAML(typ="safe").load(FOLDER / "stalls-policy.yaml") | {"store": "store.db"}
STALLS_STORED_AT = 1_798_731_930.0
STALLS_USED = {key: amount for key, amount in SHARES_USED.items() if key[1] in ("requests", "leakage")}


def restore_sqlite(folder, dump="store.sql"):
    with contextlib.closing(sqlite3.connect(folder / "store.db")) as db:
        db.executescript((FOLDER / dump).read_text())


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
    rules = merged(POLICY["serving_isolation_policy"], caching={"reuse_across_turns": True})
    async with world(POLICY | {"serving_isolation_policy": rules}, tmp_path) as w:
        assert [(await w.send("blog", chat())).status for _ in range(2)] == [200, 429]
        assert [request["cache_salt"] for request in w.received()] == [BLOGS_SALT]


def test_the_policy_with_ticks_means_what_it_did():
    (backend,) = load_policy(FOLDER / "shares-policy.yaml").backends
    table, ticks = backend.table, backend.config.ticks
    assert (table.tick, table.cost) == (24_000, StepCost(2.442, 0, 0.04637, 0.3202, 0, 0.0004043))
    assert {name: share.fraction for name, share in backend.shares.items()} == {"clinic": 0.25}
    times = ticks.hold, ticks.allowance, ticks.allowance_per_kb, ticks.grammar_allowance
    assert times == pytest.approx((0.333, 0.023, 0.000015, 0.021))
    sizes = ticks.kv_tokens, ticks.context_tokens, ticks.sequences, ticks.step_tokens, ticks.margin
    assert sizes == (65_536, 8192, 64, 2048, 1.052)


def test_the_ledger_of_a_gateway_with_shares_keeps_every_account(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: SHARES_STORED_AT)
    restore_sqlite(tmp_path, "shares-store.sql")
    assert used(plan_of(SHARES_POLICY, tmp_path)) == SHARES_USED


async def test_the_policy_with_ticks_serves_on_from_its_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())
    restore_sqlite(tmp_path, "shares-store.sql")
    main = engine(epoch=SHARES_STORED_AT, cache_blocks=4096)
    async with world(SHARES_POLICY, tmp_path, SHARES_STORED_AT, main=main) as w:
        for name, left in (("clinic", 57), ("blog", 55)):
            assert [(await w.send(name, chat())).status for _ in range(left + 1)] == [200] * left + [429]
            assert not w.state(name).events["slips"]


def fields(value, path=""):
    """Every path in a JSON document, with its type. The items of a list share a path."""
    inner = value.items() if isinstance(value, dict) else [("[]", v) for v in value] if isinstance(value, list) else ()
    return {(path, type(value).__name__)}.union(*(fields(each, f"{path}.{key}") for key, each in inner))


def lost_fields(stored, folder):
    then, today = (fields(json.loads(path.read_text())) for path in (FOLDER / stored, folder / "cost.json"))
    # A null says that the field was there, and nothing of its type.
    return then - today - {(path, "NoneType") for path, _ in today}


def test_the_cost_of_a_trace_has_every_field_that_it_had(tmp_path):
    path, trace = write_policy(tmp_path, shares_policy(ticks=None)), FOLDER / "trace.csv"
    done = partywall("cost", path, "--trace", trace, "--simulate", "h100-8b", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert not lost_fields("cost-with-trace.json", tmp_path)


def test_the_cost_without_a_trace_has_every_field_that_it_had(sim_url, tmp_path):
    path, sizes = write_policy(tmp_path, policy(), sim_url), ("--seconds", 0.5, "--output-tokens", 8)
    # Enough trials that both secrets are drawn, without which some figures are null.
    done = partywall("cost", path, *sizes, "--controls", "partition", "--max-trials", 24, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert not lost_fields("cost-without-trace.json", tmp_path)


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
def test_the_ledger_of_a_release_that_paid_for_stalls_keeps_every_tenants_account(
    store, request, tmp_path, monkeypatch
):
    """That release also kept accounts of stalls, which nothing reads now."""
    monkeypatch.setattr("time.time", lambda: STALLS_STORED_AT)
    if store == "sqlite":
        restore_sqlite(tmp_path, "stalls-store.sql")
        assert used(plan_of(STALLS_POLICY, tmp_path)) == STALLS_USED
        return
    request.getfixturevalue("needs_valkey")
    with valkey(tmp_path) as server, Valkey(host="127.0.0.1", port=server.port) as client:
        for command in (FOLDER / "stalls-store.valkey").read_text().splitlines():
            client.execute_command(*shlex.split(command))
        assert used(plan_of(STALLS_POLICY | {"store": f"redis://127.0.0.1:{server.port}"})) == STALLS_USED


async def test_the_policy_of_that_release_serves_on_from_its_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())
    restore_sqlite(tmp_path, "stalls-store.sql")
    async with world(STALLS_POLICY, tmp_path, STALLS_STORED_AT, main=engine(epoch=STALLS_STORED_AT)) as w:
        assert [(await w.send("blog", chat())).status for _ in range(6)] == [200] * 5 + [429]
        assert (await w.send("clinic", chat())).status == 200
