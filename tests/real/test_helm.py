"""The chart, as Helm renders it."""

import json

import pytest

from tests.deploy.chart import CHART, DEPLOY, calibrated, helm, read, render, templates, values_for
from tests.support.world import plan_of

pytestmark = pytest.mark.usefixtures("needs_helm")
STOCK = {"model": "stock", "helm-release-name": "vllm", "environment": "test"}
LLM_D = {"llm-d.ai/guide": "optimized-baseline", "llm-d.ai/model": "Qwen3-32B", "llm-d.ai/role": "decode"}
OWN = {"tenant": "clinic", "from": [{"podSelector": {"matchLabels": {"app": "front"}}}]}


@pytest.fixture(scope="module")
def chart(needs_helm):
    return render(values_for())


def selects(selector, labels):
    listed = all(labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", ()))
    return listed and selector.get("matchLabels", {}).items() <= labels.items()


def reaches(objects, source, target, port, namespace=None):
    """Whether the network policies let a pod with the labels `source` in. `namespace` is its own, if that differs."""

    def admits(peer):
        if "namespaceSelector" in peer:
            return selects(peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace})
        return not namespace and selects(peer["podSelector"], source)

    policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    rules = [rule for policy in policies if selects(policy["podSelector"], target) for rule in policy["ingress"]]
    return not rules or any(
        ("from" not in rule or any(map(admits, rule["from"]))) and {"port": port} in rule.get("ports", [{"port": port}])
        for rule in rules
    )


def edited(stock=None, private=None, blog=None, **top):
    policy = calibrated() | top
    policy["backends"][0] |= stock or {}
    policy["backends"][1] |= private or {}
    policy["tenants"][3] |= blog or {}
    return policy


def test_each_port_is_open_only_to_those_that_need_it():
    objects = render(values_for(calibration={"enabled": True}))
    pods = {name: each["metadata"]["labels"] for name, each in templates(objects).items()}
    pods |= {"stock": STOCK, "tenant": {"app": "tenant"}}

    def visitors(target, port):
        near = {name for name, labels in pods.items() if reaches(objects, labels, pods[target], port)}
        return near | {
            f"{name}/" for name in ("clinic", "monitoring") if reaches(objects, {}, pods[target], port, name)
        }

    ours = {"partywall", "partywall-clinic", "partywall-calibration-1"}
    assert visitors("partywall-private", 8000) == visitors("partywall-private", 8001) == ours
    assert visitors("stock", 8000) == ours | {"stock"}
    assert visitors("partywall-clinic", 8400) == {"clinic/"} and "tenant" in visitors("partywall", 8400)
    for gateway in ("partywall", "partywall-clinic"):
        assert visitors(f"{gateway}-store", 6379) == {gateway} and visitors(gateway, 9400) == {"monitoring/"}
        assert objects["Deployment", gateway]["spec"]["replicas"] == 0


def test_llm_ds_labels_select_its_pods():
    engines = {"labels": {"llm-d.ai/guide": "optimized-baseline"}, "modelLabel": "llm-d.ai/model"}
    policy = edited(stock={"url": "http://partywall-qwen3-32b.models.svc:8000"})
    objects = render(values_for(policy, engines=engines | {"models": ["Qwen3-32B"]}), "--namespace", "models")
    assert objects["Service", "partywall-qwen3-32b"]["spec"]["selector"].items() <= LLM_D.items()
    assert not reaches(objects, {"app": "tenant"}, LLM_D, 8000)


def test_beside_an_existing_gateway_the_stock_replicas_are_left_alone():
    policy = calibrated()
    del policy["backends"][0], policy["tenants"][3]
    assert reaches(render(values_for(policy, engines={})), {"app": "router"}, STOCK, 8000)
    assert len(plan_of(policy).tenants) == 3


def test_gateways_agree_on_the_shares_and_each_key_opens_only_one(chart):
    own, common = (
        plan_of(json.loads(chart["ConfigMap", f"{name}-policy"]["data"]["policy.yaml"]))
        for name in ("partywall-clinic", "partywall")
    )
    assert own.backends[1].table == common.backends[1].table == plan_of(calibrated()).backends[1].table
    admitted = [[name for name, each in plan.tenants.items() if each.config.keys] for plan in (own, common)]
    assert admitted == [["clinic"], ["legal", "payroll", "blog"]]


@pytest.mark.parametrize(
    ("key", "replaces_pods"), [({"file": "/etc/partywall-secret/NEW_KEY"}, False), ({"env": "NEW_KEY"}, True)]
)
def test_a_new_key_replaces_the_gateways_only_if_a_reload_cannot_read_it(chart, key, replaces_pods):
    after = render(values_for(edited(blog={"keys": [key]})))
    changed = {kind for kind, name in chart if chart[kind, name] != after[kind, name]}
    assert changed == {"ConfigMap", *["Deployment"] * replaces_pods}


def test_an_existing_store_and_the_usual_settings_reach_the_pods():
    url, placing = "rediss://partywall@cache.example:6380/2", {"nodeSelector": {"pool": "cpu"}}
    values = values_for(store={"existing": url}, imagePullSecrets=[{"name": "pull"}], **placing)
    pods = {name: each["spec"] for name, each in templates(render(values)).items()}
    assert "partywall-store" not in pods and "partywall-clinic-store" in pods
    assert {"name": "PARTYWALL_STORE", "value": url} in pods["partywall"]["containers"][0]["env"]
    assert all(pod["imagePullSecrets"] == [{"name": "pull"}] for pod in pods.values())
    assert {name for name, pod in pods.items() if "nodeSelector" in pod} == {"partywall", "partywall-clinic"}


def test_no_pod_is_killed_before_its_replies_have_had_their_time(chart):
    stock = read("production-stack-drain.yaml")["spec"]["template"]
    (model,) = read("production-stack.yaml")["servingEngineSpec"]["modelSpec"]
    stock["spec"]["containers"][0]["args"] = model["vllmConfig"]["extraArgs"]
    pods = templates(chart)
    for pod in (stock["spec"], pods["partywall-private"]["spec"], pods["partywall"]["spec"]):
        (container,) = pod["containers"]
        words = "=".join(container["args"]).split("=")
        drain = int(words[words.index("--drain-seconds" if "serve" in words else "--shutdown-timeout") + 1])
        assert (
            drain
            and container["lifecycle"]["preStop"]["sleep"]["seconds"] + drain < pod["terminationGracePeriodSeconds"]
        )


def test_the_private_replica_can_have_cores_of_its_own_and_every_deployment_has_a_budget(chart):
    resources = templates(chart)["partywall-private"]["spec"]["containers"][0]["resources"]
    assert resources["requests"] == resources["limits"] and isinstance(resources["limits"]["cpu"], int)
    for name in (name for kind, name in chart if kind == "Deployment"):
        assert chart["PodDisruptionBudget", name]["spec"]["selector"] == chart["Deployment", name]["spec"]["selector"]


def test_prometheus_is_told_of_every_gateway(chart):
    operated = render(values_for(), "--api-versions", "monitoring.coreos.com/v1/PodMonitor")
    monitor = operated["PodMonitor", "partywall"]["spec"]
    found = [
        name for name, pod in templates(operated).items() if selects(monitor["selector"], pod["metadata"]["labels"])
    ]
    assert found == ["partywall", "partywall-clinic"] and monitor["podMetricsEndpoints"][0]["port"] == "admin"
    assert all(templates(chart)[name]["metadata"]["annotations"]["prometheus.io/port"] == "9400" for name in found)


MISTAKES = {
    "--set-file policy": {"policy": ""},
    "--reset-then-reuse-values": {"privateReplica": None},
    "not valid YAML": {"policy": "a: ["},
    "has no `ticks` yet": {"policy": (DEPLOY / "policy.yaml").read_text()},
    "engines.labels must select": {"engines": {"models": ["stock"]}},
    "engines.models must list": {"engines": {"labels": {"a": "b"}}},
    "would not be guarded": {"engines": {"labels": {"model": "other"}, "models": ["stock"]}},
    "no network policy would guard the backend stock": {"policy": edited(stock={"url": "http://partywall-stok:8000"})},
    "must have the port 8000": {"policy": edited(stock={"url": "http://partywall-stock"})},
    "needs `control": {"policy": edited(private={"control": "partywall-private:9"})},
    "needs `discover: dns`": {"policy": edited(private={"discover": None})},
    "set store.existing": {"policy": edited(store="partywall.db")},
    "mounted in /etc/partywall-secret": {"policy": edited(blog={"keys": [{"file": "blog.key"}]})},
    "with its password in the Secret": {"store": {"existing": "redis://:password@cache"}},
    "two gateways have the store": {
        "store": {"existing": "redis://cache"},
        "ownGateways": [OWN | {"existingStore": "redis://cache"}],
    },
    "cpus must be 12 or more": {"privateReplica": {"model": "m", "gpus": 4}},
    "two Services would be named partywall-clinic": {"ownGateways": [OWN, OWN]},
    "ownGateways names blog": {"ownGateways": [OWN | {"tenant": "blog"}]},
    "known by keys alone": {"policy": edited(identity={"jwt": {"issuer": "a", "audience": "b"}})},
    "needs `sensitive_tenants: shares`": {"policy": edited(serving_isolation_policy={})},
    "ownGateways needs vLLM": {"policy": edited(stock={"engine": "llama.cpp"})},
    "missing property 'from'": {"ownGateways": [{"tenant": "clinic"}]},
    "'lables' not allowed": {"engines": {"lables": {"a": "b"}}},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_does_not_render_and_is_named(cause):
    done = helm("template", "partywall", CHART, values=values_for(**MISTAKES[cause]))
    assert done.returncode and cause in done.stderr, done.stderr


def test_a_backend_can_be_declared_to_be_elsewhere_and_one_gateway_gets_the_policy_as_written():
    values = values_for(edited(stock={"url": "http://far:80"}), engines={"elsewhere": ["stock"]}, ownGateways=[])
    assert render(values)["ConfigMap", "partywall-policy"]["data"]["policy.yaml"] == values["policy"]
