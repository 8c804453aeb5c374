"""The chart, as Helm renders it."""

import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from devtools.fetch import HELM

DEPLOY = Path(__file__).parents[2] / "deploy/helm"
POLICY = (DEPLOY / "policy.yaml").read_text()


def render(*flags):
    command = [HELM, "template", "partywall", DEPLOY / "partywall", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    objects = filter(None, YAML(typ="safe").load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}, done.stderr


@pytest.fixture(scope="module")
def chart(needs_helm):
    return render("--set-file", f"policy={DEPLOY / 'policy.yaml'}")[0]


def selects(labels, pod):
    return labels.items() <= pod.items()


def test_only_the_gateway_and_other_ranks_reach_production_stacks_engines(chart):
    gateway = chart["Deployment", "partywall"]["spec"]["template"]["metadata"]["labels"]
    rules = chart["NetworkPolicy", "partywall-engines"]["spec"]
    (peers,) = ([each["podSelector"]["matchLabels"] for each in rule["from"]] for rule in rules["ingress"])
    for model in YAML(typ="safe").load(DEPLOY / "production-stack.yaml")["servingEngineSpec"]["modelSpec"]:
        # The labels that production-stack's deployment-vllm-multi.yaml always gives a pod.
        engine = {"model": model["name"], "helm-release-name": "vllm"}
        assert selects(rules["podSelector"]["matchLabels"], engine)
        assert chart["Service", f"partywall-{model['name']}"]["spec"]["selector"] == engine
        admitted = [any(selects(peer, pod) for peer in peers) for pod in (gateway, engine, {"app": "tenant"})]
        assert admitted == [True, True, False]


def test_a_policy_edit_changes_no_pod(chart, tmp_path):
    (path := tmp_path / "policy.yaml").write_text(POLICY.replace("20%", "30%"))
    edited = render("--set-file", f"policy={path}")[0]
    assert chart["ConfigMap", "partywall-policy"]["data"]["policy.yaml"] == POLICY
    assert [key for key in chart if chart[key] != edited[key]] == [("ConfigMap", "partywall-policy")]


def test_it_does_not_render_without_a_policy(chart):
    assert "--set-file policy" in render()[1]
