"""Real gateways, Valkey and llama.cpp, with faults."""

import contextlib
import json

from tests.support.processes import eventually, post, write_policy
from tests.support.world import backend, chat, policy
from tools.faults import Node, fault_run, problems
from tools.servers import ISOLATING, gateway, llama


def test_a_short_fault_run(needs_llama, needs_valkey):
    result = fault_run(seed=0, faults=5)
    assert not problems(result), result


def test_a_restored_snapshot_gives_no_tenant_the_cache_of_another(needs_llama, needs_valkey, tmp_path):
    def cached(who, text):
        replies = []
        eventually(lambda: replies.append(post(server.url, who, chat(text * 30))) or replies[-1][0] == 200)
        return json.loads(replies[-1][2])["usage"]["prompt_tokens_details"]["cached_tokens"]

    with llama("-np", 1, *ISOLATING) as engine, contextlib.closing(Node(tmp_path)) as store:
        document = policy(
            {"caching": {"show_cache_counters": True}},
            backends=[backend(engine="llama.cpp", slots=1)],
            store=f"redis://127.0.0.1:{store.port}",
        )
        with gateway(write_policy(tmp_path, document, engine.url)) as server:
            cached("prober", "its own words ")
            eventually(lambda: store.command("HGET", store.command("KEYS", "*seats:engine:*")[0], 0).startswith(b"|"))
            snapshot = store.snapshot()
            cached("victim", "a secret ")
            store.restart(snapshot)
            assert [cached("prober", "a secret ") > 0 for _ in range(2)] == [False, True]
