"""The chart's example, and Helm to render it."""

import json
import subprocess
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from tests.support.shares import FOLLOWING
from tools.fetch import HELM

DEPLOY = Path(__file__).parents[2] / "deploy/helm"
CHART = DEPLOY / "partywall"
TEAMS = "clinic", "legal", "payroll", "blog"
SECRET = {"PARTYWALL_SECRET": "a secret of sixteen characters", "PARTYWALL_STORE_PASSWORD": "pass/word@with #signs"}
SECRET |= {f"{team.upper()}_KEY": f"{team}-key" for team in TEAMS}


def read(name):
    return YAML(typ="safe").load(DEPLOY / name)


def calibrated():
    """The example's policy, with what the Job would add."""
    policy = read("policy.yaml")
    policy["backends"][1]["ticks"] = FOLLOWING | {"kv_tokens": 65536}
    return policy


def values_for(policy=None, **changes):
    """The example's values. Each change replaces a whole section."""
    policy = calibrated() if policy is None else policy
    return read("example.yaml") | {"policy": policy if isinstance(policy, str) else json.dumps(policy)} | changes


def helm(*arguments, values, env=None):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(values), file=file, flush=True)
        return subprocess.run([HELM, *arguments, "-f", file.name], env=env, capture_output=True, text=True)


def render(values, *flags):
    """The objects, by kind and name."""
    done = helm("template", "partywall", CHART, *flags, values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, YAML(typ="safe").load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def templates(objects):
    """The template of each kind of pod, by its workload's name."""
    return {name: each["spec"]["template"] for (_, name), each in objects.items() if "template" in each.get("spec", ())}
