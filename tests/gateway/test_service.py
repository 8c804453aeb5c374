"""`partywall serve` as an operator runs it."""

import asyncio
import contextlib
import json
import os
import re
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from partywall.net.exchange import EVENT_STREAM
from tests.support.processes import eventually, partywall, post, serving, write_policy
from tests.support.scripted import Scripted, frame
from tests.support.world import WINDOWS, chat, merged, policy, tenant
from tools.servers import PARTYWALL, free_port, gateway, valkey


def test_init_check_serve_and_budget(sim_url, tmp_path):
    key = re.search(r"alpha: (\S+)", partywall("init", sim_url, cwd=tmp_path).stdout)[1]
    path, admin = tmp_path / "policy.yaml", free_port()
    assert key not in path.read_text()
    assert "File exists" in partywall("init", sim_url, cwd=tmp_path).stderr
    assert "OPEN" in partywall("check", path).stdout
    with gateway(path, "--admin-port", admin, "--access-log") as server:
        assert post(server.url, None, chat("a private prompt"), key=key)[0] == 200
        assert post(server.url, None, None, "/metrics", key=key)[0] == 404
        metrics = post(f"http://127.0.0.1:{admin}", None, None, "/metrics")[2].decode()
        assert 'partywall_requests_total{outcome="ok",tenant="alpha"} 1.0' in metrics
        assert "another gateway" in partywall("serve", path, "--port", 0).stderr
        eventually(lambda: '"request"' in server.output())
        log = server.output()
    assert all(json.loads(line)["event"] for line in log.splitlines())
    assert not re.search(rf"private prompt|{key}|[0-9a-f]{{32}}", log)
    assert re.search(r"alpha +requests +1 ", partywall("budget", path).stdout)
    assert re.search(r"alpha +requests +0 ", partywall("budget", path, "alpha", "--reset").stdout)
    assert "redis://" in partywall("serve", path, "--workers", 2).stderr


def test_reload_and_drain_drop_no_stream(tmp_path):
    started, release = threading.Event(), threading.Event()

    async def held(exchange, body):
        exchange.outlet.start(EVENT_STREAM, frame({"choices": [{"delta": {"content": "a"}}]}))
        started.set()
        await asyncio.to_thread(release.wait, 60)
        exchange.outlet.end(b"data: [DONE]\n\n")

    with (
        serving(Scripted(held)) as engine,
        gateway(path := write_policy(tmp_path, policy(), engine)) as server,
        ThreadPoolExecutor() as pool,
    ):
        stream = pool.submit(post, server.url, "victim", chat("scripted", stream=True))
        assert started.wait(60)
        path.write_text("tenants: [")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reload_failed" in server.output())
        assert post(server.url, "prober", chat())[0] == 200
        write_policy(tmp_path, policy(tenants=[tenant("victim"), tenant("new")]), engine)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: '"reloaded"' in server.output())
        assert [post(server.url, who, chat())[0] for who in ("prober", "new")] == [401, 200]
        server.process.terminate()
        eventually(lambda: post(server.url, None, None, "/health")[0] == 0)
        release.set()
        assert stream.result()[2].endswith(b"[DONE]\n\n")
        assert server.process.wait(60) == 0


def test_a_reload_that_needs_a_restart_still_revokes_and_says_so(sim_url, tmp_path):
    (tmp_path / "old").mkdir()
    running, admin = write_policy(tmp_path / "old", policy(), sim_url), free_port()
    with gateway(path := write_policy(tmp_path, policy(), sim_url), "--admin-port", admin) as server:
        write_policy(tmp_path, policy(tenants=[tenant("prober"), tenant("new", sensitive=True)]), sim_url)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reload_failed" in server.output())
        assert [post(server.url, who, chat())[0] for who in ("victim", "prober")] == [401, 200]
        metrics = post(f"http://127.0.0.1:{admin}", None, None, "/metrics")[2].decode()
    families = {family.name: family.samples for family in text_string_to_metric_families(metrics)}
    assert len(families) == metrics.count("# TYPE")
    assert families["partywall_reload_failed"][0].value == 1
    assert "Needs a restart: the windows differ" in partywall("check", path, "--running", running).stdout
    assert "is enough" in partywall("check", running, "--running", running).stdout


def test_workers_outlive_an_early_sighup_and_the_death_of_one(needs_valkey, sim_url, tmp_path):
    def workers():
        children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        return [int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    with valkey(tmp_path) as store, (log := tmp_path / "log").open("w") as output:
        path, port = write_policy(tmp_path, policy(store=f"redis://127.0.0.1:{store.port}"), sim_url), free_port()
        parent = subprocess.Popen([*PARTYWALL, "serve", path, "--workers", "2", "--port", str(port)], stderr=output)
        try:
            eventually(lambda: len(workers()) == 2)
            parent.send_signal(signal.SIGHUP)
            eventually(lambda: log.read_text().count('"reloaded"') == 2)
            os.kill(workers()[0], signal.SIGKILL)
            eventually(lambda: log.read_text().count('"listening"') == 3)
            eventually(lambda: post(f"http://127.0.0.1:{port}", "victim", chat())[0] == 200)
            assert "killed by SIGKILL" in log.read_text()
        finally:
            parent.terminate()
        assert parent.wait(60) == 0


def test_tls(sim_url, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    path = write_policy(tmp_path, policy(tls={"certificate": "tls.pem", "key": "tls.pem"}), sim_url)
    with gateway(path, ready_path=None) as server:
        eventually(lambda: post(server.url.replace("http", "https"), "victim", chat(), context=trust)[0] == 200)
        assert post(server.url, "victim", chat())[0] == 0


@pytest.mark.parametrize("store", ["sqlite", "valkey"])
def test_budget_shows_what_was_used_apart_from_what_was_drawn_ahead(store, sim_url, tmp_path, request):
    document, env = policy(WINDOWS, sensitive=True), {}
    with contextlib.ExitStack() as stack:
        if store == "valkey":
            request.getfixturevalue("needs_valkey")
            env = {"PARTYWALL_STORE_PASSWORD": "a/b@c#d"}
            document["store"] = (
                f"redis://127.0.0.1:{stack.enter_context(valkey(tmp_path, '--requirepass', 'a/b@c#d')).port}"
            )
        document["serving_isolation_policy"] = merged(WINDOWS, scheduling={"window": "2s", "shared_window": "2s"})
        path = write_policy(tmp_path, document, sim_url)

        def budget():
            entries = json.loads(partywall("budget", path, "--json", env=env).stdout)
            return {(each["holder"], each["kind"]): (each["used"], each["drawn_ahead"]) for each in entries}

        with gateway(path, env=env, patience=200) as server:
            assert post(server.url, "prober", chat())[0] == 200
            eventually(lambda: budget()["prober", "requests"] == (1, 1000))
            overruns = server.output().count("window_overrun")
            assert overruns or (budget()["main", "overruns"][0] == 0 and next(iter(budget())) == ("prober", "requests"))
        assert budget()["prober", "requests"] == (1, 0)


def test_a_watched_policy_is_reloaded_and_status_shows_it(sim_url, tmp_path):
    path, admin = write_policy(tmp_path, policy(), sim_url), free_port()
    with gateway(path, "--watch", "--admin-port", admin) as server:
        write_policy(tmp_path, policy(tenants=[tenant("victim"), tenant("new"), tenant("third")]), sim_url)
        eventually(lambda: '"reloaded"' in server.output())
        assert post(server.url, "new", chat())[0] == 200
        assert "3 ordinary tenants" in partywall("status", path, "--admin-port", admin).stdout
    stopped = partywall("status", path, "--admin-port", admin, "--json")
    assert stopped.returncode == 2 and "--admin-port" in stopped.stderr
