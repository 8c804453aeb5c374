"""A real API server takes what the chart renders. There is no kubelet, so no pod runs."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from devtools.fetch import API_SERVER, ETCD, HELM, KUBECTL
from devtools.servers import free_port, running

DEPLOY = Path(__file__).parents[2] / "deploy/helm"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs kubectl or helm against it."""
    folder, store, peer, port = tmp_path_factory.mktemp("cluster"), free_port(), free_port(), free_port()
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (key := folder / "key.pem").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*pem))
    (folder / "tokens.csv").write_text("a-token,admin,1,system:masters\n")
    store_url, server = f"http://127.0.0.1:{store}", f"https://127.0.0.1:{port}"
    config = {
        "clusters": [{"name": "test", "cluster": {"server": server, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": "a-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    etcd = [ETCD, "--data-dir", folder / "etcd", "--listen-peer-urls", f"http://127.0.0.1:{peer}"]
    etcd += ["--listen-client-urls", store_url, "--advertise-client-urls", store_url]
    api = [API_SERVER, "--etcd-servers", store_url, "--cert-dir", folder, "--token-auth-file", folder / "tokens.csv"]
    api += ["--bind-address", "127.0.0.1", "--secure-port", port, "--service-cluster-ip-range", "10.96.0.0/24"]
    api += ["--advertise-address", "127.0.0.1", "--endpoint-reconciler-type", "none"]
    api += ["--service-account-key-file", key, "--service-account-signing-key-file", key]
    api += ["--service-account-issuer", server]

    def run(program, *arguments):
        environment = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
        return subprocess.run([program, *map(str, arguments)], env=environment, capture_output=True, text=True)

    with contextlib.ExitStack() as stack:
        stack.enter_context(running(etcd, store, "/health"))
        process = stack.enter_context(running(api, port, None, patience=200)).process
        while run(KUBECTL, "get", "namespace", "default").returncode:
            assert process.poll() is None
            time.sleep(0.5)
        yield run


def test_the_chart_installs_and_a_policy_edit_rolls_no_pod(cluster, tmp_path):
    def install(policy):
        done = cluster(HELM, "upgrade", "--install", "partywall", DEPLOY / "partywall", f"--set-file=policy={policy}")
        assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
        listed = cluster(KUBECTL, "get", "deployment,statefulset,networkpolicy,configmap", "-o", "json")
        return {(each["kind"], each["metadata"]["name"]): each for each in json.loads(listed.stdout)["items"]}

    before = install(DEPLOY / "policy.yaml")
    (edited := tmp_path / "policy.yaml").write_text((DEPLOY / "policy.yaml").read_text().replace("20%", "30%"))
    after = install(edited)
    assert sum(kind == "NetworkPolicy" for kind, _ in before) == 3
    assert "30%" in after["ConfigMap", "partywall-policy"]["data"]["policy.yaml"]
    assert after["Deployment", "partywall"]["metadata"]["generation"] == 1


def test_the_api_server_refuses_a_chart_that_is_wrong(cluster):
    flags = f"--set-file=policy={DEPLOY / 'policy.yaml'}", "--set=engines.port=70000"
    done = cluster(HELM, "install", "wrong", DEPLOY / "partywall", *flags)
    assert done.returncode and "70000" in done.stderr
