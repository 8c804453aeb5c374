"""A real API server takes what the chart renders. There is no kubelet, so no pod runs."""

import contextlib
import json
import subprocess
import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.deploy.chart import CHART, DEPLOY, SECRET, calibrated, helm, read, render, templates, values_for
from tools.fetch import API_SERVER, ETCD, KUBECTL
from tools.servers import free_port, running

RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
STOCK = {"model": "stock", "helm-release-name": "vllm"}


def kubectl(environment, *arguments, objects=()):
    given = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
    return subprocess.run([KUBECTL, *arguments], env=environment, input=given, capture_output=True, text=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which kubectl and Helm use it."""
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

    environment = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(etcd, store, "/health"))
        process = stack.enter_context(running(api, port, None, patience=200)).process
        while kubectl(environment, "get", "namespace", "default").returncode:
            assert process.poll() is None
            time.sleep(0.5)
        yield environment


def core(kind, name, labels=None, **rest):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels or {}}, **rest}


def stock_pod():
    """It has what production-stack's template takes from our values."""
    ours = read("production-stack.yaml")["servingEngineSpec"]
    container = {"name": "vllm", "image": "vllm", "securityContext": ours["containerSecurityContext"]}
    return {"securityContext": ours["securityContext"], "containers": [container]}


class Namespace:
    """It enforces the `restricted` standard, and has the Secret and one stock replica."""

    def __init__(self, cluster, name):
        self._cluster, self._name = cluster, name
        objects = [core("Namespace", name, RESTRICTED), core("ServiceAccount", "default")]
        objects += [core("Secret", "partywall", stringData=SECRET), core("Pod", "stock", STOCK, spec=stock_pod())]
        succeeds(self.kubectl("create", "-f", "-", objects=objects))

    def kubectl(self, *arguments, objects=()):
        return kubectl(self._cluster, "--namespace", self._name, *arguments, objects=objects)

    def install(self, values):
        command = "upgrade", "--install", "partywall", CHART, "--namespace", self._name
        return helm(*command, values=values, env=self._cluster)

    def objects(self):
        listed = succeeds(self.kubectl("get", "deployment,statefulset,job,configmap", "-o", "json"))
        return {(each["kind"], each["metadata"]["name"]): each for each in json.loads(listed)["items"]}


def succeeds(done):
    assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
    return done.stdout


def test_the_example_is_calibrated_served_and_edited_under_the_restricted_standard(cluster):
    space = Namespace(cluster, "example")
    first = values_for((DEPLOY / "policy.yaml").read_text(), calibration={"enabled": True})
    assert "job/partywall-calibration-1 -c policy" in succeeds(space.install(first))

    # The standard is enforced on pods, and there is no controller here to make them.
    workloads = templates(space.objects())
    pods = [core("Pod", name, spec=each["spec"]) for name, each in workloads.items()]
    for pod in (each["spec"] for each in pods if each["metadata"]["name"].endswith("-store")):
        pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    assert succeeds(space.kubectl("create", "--dry-run=server", "-f", "-", objects=pods)).count("created") == 6
    del pods[0]["spec"]["securityContext"]
    assert "violates PodSecurity" in space.kubectl("create", "--dry-run=server", "-f", "-", objects=pods[:1]).stderr

    succeeds(space.install(values_for()))
    before, policy = space.objects(), calibrated()
    assert before["Deployment", "partywall"]["spec"]["replicas"] == 2 and "Job" not in {kind for kind, _ in before}
    policy["serving_isolation_policy"]["scheduling"]["share"] = "30%"
    succeeds(space.install(values_for(policy)))
    after = space.objects()
    assert "30%" in after["ConfigMap", "partywall-policy"]["data"]["policy.yaml"]
    assert templates(after) == templates(before)
    succeeds(space.install(values_for(strategy="Recreate", calibration={"enabled": True})))
    assert ("Job", "partywall-calibration-4") in space.objects()


def test_what_only_the_cluster_can_show_to_be_wrong_installs_nothing(cluster):
    space, policy = Namespace(cluster, "wrong"), calibrated()
    engines = {"labels": {"helm-release-name": "vllm", "app": "other"}, "models": ["stock"]}
    assert "no pod in the namespace wrong has the labels" in space.install(values_for(engines=engines)).stderr
    policy["tenants"][3]["keys"] = [{"file": "/etc/partywall-secret/NEW_KEY"}]
    assert "the Secret partywall needs the entry NEW_KEY" in space.install(values_for(policy)).stderr
    assert not templates(space.objects())
    succeeds(space.install(values_for(engines=engines | {"mayBeAbsent": True})))


def test_the_patch_for_production_stack_keeps_the_rest_of_its_pods(cluster):
    space, deployment = Namespace(cluster, "patched"), render(values_for())["Deployment", "partywall-private"]
    deployment["spec"]["template"]["spec"] = stock_pod()
    deployment["spec"]["strategy"] = read("production-stack.yaml")["servingEngineSpec"]["strategy"]
    succeeds(space.kubectl("create", "-f", "-", objects=[deployment]))
    patch = "--patch-file", DEPLOY / "production-stack-drain.yaml"
    pod = json.loads(succeeds(space.kubectl("patch", "deployment", "partywall-private", *patch, "-o", "json")))
    (container,) = pod["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "vllm" and "preStop" in container["lifecycle"]
