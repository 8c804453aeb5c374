"""`partywall serve` as an operator runs it."""

import asyncio
import json
import re
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import trustme

from devtools.servers import free_port, gateway
from partywall.net.exchange import EVENT_STREAM
from tests.support.processes import eventually, partywall, post, serving, write_policy
from tests.support.scripted import Scripted, frame
from tests.support.world import chat, policy, tenant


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


def test_tls(sim_url, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    path = write_policy(tmp_path, policy(tls={"certificate": "tls.pem", "key": "tls.pem"}), sim_url)
    with gateway(path, ready_path=None) as server:
        eventually(lambda: post(server.url.replace("http", "https"), "victim", chat(), context=trust)[0] == 200)
        assert post(server.url, "victim", chat())[0] == 0
