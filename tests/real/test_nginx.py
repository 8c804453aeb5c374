"""The gateway behind real nginx, with gzip on everywhere else."""

import contextlib
import json
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from partywall.net.exchange import JSON
from partywall.sim.app import SimApp
from tests.support.processes import partywall, serving, write_policy
from tests.support.world import CHAT, FAST, chat, policy
from tools.servers import free_port, gateway, nginx

SHIPPED = (Path(__file__).parents[2] / "deploy/nginx.conf").read_text()
EXISTING = (Path(__file__).parents[2] / "deploy/nginx-existing.conf").read_text()
GZIP = "gzip on; gzip_types *; gzip_proxied any; gzip_min_length 0;"
CARELESS = "server { listen 127.0.0.1:8080; location / { proxy_pass http://127.0.0.1:8400; } }"
PROOF = "a proof of thirty-two characters or more"


@pytest.fixture(scope="module")
def behind(needs_nginx, tmp_path_factory):
    rules = {"scheduling": {"sensitive_tenants": "shared"}, "timing": FAST | {"pad_until": "reply"}}
    document = policy(rules, sensitive=True, identity={"trusted_header": {"proof": {"env": "PROOF"}}})
    with serving(SimApp()) as engine:
        path = write_policy(tmp_path_factory.mktemp("nginx"), document, engine)
        with gateway(path, env={"PROOF": PROOF}) as server:

            def start(directives):
                port = free_port()
                return nginx(GZIP + directives.replace(":8400", f":{server.port}").replace(":8080", f":{port}"), port)

            start.direct = server.url
            yield start


def post(url, body, **headers):
    request = urllib.request.Request(url + CHAT, json.dumps(body).encode(), {"accept-encoding": "gzip", **headers})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, response.headers, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.headers, b""


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("directives", [SHIPPED, CARELESS], ids=["shipped", "careless"])
def test_a_padded_reply_keeps_its_size(behind, directives, streamed):
    with behind(directives) as proxy:
        status, _, padded = post(proxy.url, chat(stream=streamed), authorization="Bearer victim-key")
        _, headers, _ = post(proxy.url, chat(), authorization="Bearer prober-key")
    assert status == 200 and padded[:1] in b"{d:" and len(padded) % 1024 == 0
    # The twin: this nginx does compress what is not padded.
    assert (headers["content-encoding"] == "gzip") == (directives == CARELESS)


def test_a_client_cannot_name_its_tenant_even_with_the_proof(behind):
    claim = {"x-partywall-proof": PROOF, "x-partywall-tenant": "victim"}
    with behind(SHIPPED) as proxy:
        assert [post(url, chat(), **claim)[0] for url in (behind.direct, proxy.url)] == [200, 401]


def test_the_audit_sees_the_partition_through_the_whole_chain(behind, tmp_path):
    def verdict(prober_key):
        flags = ("--channels", "cache", "--max-trials", 50, "--max-replicas", 1, "--prompt-tokens", 1000)
        keys = {"PARTYWALL_VICTIM_KEY": "prober-key", "PARTYWALL_PROBER_KEY": prober_key}
        done = partywall(
            "audit", proxy.url, *flags, "--no-screens", "--no-sizing", "--out", tmp_path / prober_key, env=keys
        )
        assert done.returncode != 2, done.stderr
        return json.loads((tmp_path / prober_key / "report.json").read_text())["channels"][0]["verdict"]

    with behind(SHIPPED) as proxy:
        assert verdict("prober-key") == "leak" != verdict("victim-key")


def test_an_existing_gateway_sends_only_the_sensitive_teams_to_partywall(behind, tmp_path):
    def named(name):
        async def app(exchange):
            exchange.outlet.respond(200, JSON, name.encode())

        return app

    teams = {"victim-key": "legal", "revoked-key": "payroll", "clinic-key": "clinic", "prober-key": "blog"}
    (keys := tmp_path / "keys.conf").write_text("".join(f'"Bearer {key}" {team};\n' for key, team in teams.items()))
    with contextlib.ExitStack() as stack:
        stock, own = (stack.enter_context(serving(named(name))) for name in ("stock", "own"))
        directives = EXISTING.replace("/etc/nginx/team-keys.conf", str(keys)).replace("8080", "127.0.0.1:8080")
        for name, url in (("vllm-router-service:80", stock), ("partywall-clinic:8400", own)):
            directives = directives.replace(name, url.removeprefix("http://"))
        proxy = stack.enter_context(behind(directives.replace("partywall:8400", "127.0.0.1:8400")))
        replies = {key: post(proxy.url, chat(), authorization=f"Bearer {key}") for key in (*teams, "unknown")}
        claim = {"x-partywall-proof": PROOF, "x-partywall-tenant": "victim", "authorization": "Bearer revoked-key"}
        assert post(proxy.url, chat(), **claim)[0] == 401
    assert [status for status, _, _ in replies.values()] == [200, 401, 200, 200, 401]
    assert (replies["prober-key"][2], replies["clinic-key"][2]) == (b"stock", b"own")
    assert b"choices" in (padded := replies["victim-key"][2]) and len(padded) % 1024 == 0
