"""`deploy/litellm` with the real program, before the gateway and the simulated engine. Needs LITELLM_HOME."""

import json
import shutil
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from ruamel.yaml import YAML

from tools.benchmarks.harness import audit, key_of, policy_file, program, read_metrics
from tools.servers import free_port, gateway, running

PROOF = {"PARTYWALL_PROOF": "a proof of thirty-two characters or more"}
# In place of LiteLLM's database of keys and teams.
TEAMS = """
from litellm.proxy._types import UserAPIKeyAuth

async def of_key(request, api_key):
    team = api_key.partition("-")[0]
    return UserAPIKeyAuth(api_key=api_key, team_alias=None if team == "nobody" else team)
"""


def post(server, who, http_headers=None, **fields):
    body = {"model": "main", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 4, **fields}
    headers = {"authorization": f"Bearer {key_of(who)}", "content-type": "application/json", **(http_headers or {})}
    request = urllib.request.Request(f"{server.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def check(proxy, admin):
    def served():
        metrics = read_metrics(admin)
        return [metrics.get(f'partywall_requests_total{{outcome="ok",tenant="{name}"}}', 0) for name in names]

    names, claim = ("victim", "prober"), {"X-Partywall-Tenant": "victim"}
    assert [post(proxy, who)[0] for who in (*names, "nobody")] == [200, 200, 403] and served() == [1, 1]
    for attempt in ({"headers": claim}, {"extra_headers": claim}, {"extra_body": {"extra_headers": claim}}):
        post(proxy, "prober", **attempt)
    post(proxy, "prober", claim, default_headers=claim)
    assert served()[0] == 1, "a client named its own tenant"
    status, body = post(proxy, "prober", api_base="http://127.0.0.1:1")
    assert status >= 400 and PROOF["PARTYWALL_PROOF"].encode() not in body
    print("identity holds; a padded reply of 4,096 bytes reaches the client as", len(post(proxy, "victim")[1]))
    flags = ("--model", "main", "--max-replicas", 1, "--prompt-tokens", 2000, "--no-surface", "--resolution", 0.35)
    audit("LiteLLM, one team", proxy.url, "cache", *flags, env={"PARTYWALL_VICTIM_KEY": "prober-another-key"})
    audit("LiteLLM, two teams", proxy.url, "cache", *flags, env={"PARTYWALL_VICTIM_KEY": key_of("other")})


def main():
    engine_port, admin, port = free_port(), free_port(), free_port()
    tenants = [{"name": name, "sensitive": name == "victim"} for name in ("victim", "prober", "other")]
    rules = {"scheduling": {"sensitive_tenants": "shared"}}
    with (
        running([sys.executable, "-m", "partywall.sim", "--port", engine_port], engine_port, "/health") as engine,
        policy_file(engine, "vllm", rules, tenants=tenants, models={"main": "simulated"}, canary_kb=2) as path,
        tempfile.TemporaryDirectory() as folder,
    ):
        identity = {"identity": {"trusted_header": {"proof": {"env": "PARTYWALL_PROOF"}}}}
        path.write_text(json.dumps(json.loads(path.read_text()) | identity))
        shutil.copytree(Path(__file__).parents[2] / "deploy/litellm", folder, dirs_exist_ok=True)
        (Path(folder) / "teams.py").write_text(TEAMS)
        with gateway(path, "--admin-port", admin, env=PROOF, patience=300) as server:
            file = Path(folder) / "config.yaml"
            config = YAML(typ="safe").load(file.read_text().replace("8400", str(server.port)))
            config["general_settings"]["custom_auth"] = "teams.of_key"
            file.write_text(json.dumps(config))
            command = [program("LITELLM", "litellm"), "--config", file, "--host", "127.0.0.1", "--port", port]
            env = PROOF | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": f"sk-{key_of('master')}"}
            with running(command, port, "/health/liveliness", env=env, patience=400) as proxy:
                check(proxy, admin)


if __name__ == "__main__":
    main()
