"""The commands that start servers of their own. Only what does not hang on a quiet machine is asserted."""

import json

from ruamel.yaml import YAML

from tests.support.processes import partywall, write_policy
from tests.support.world import PACED, WINDOWS, merged, plan_of, policy


def test_the_demo_tells_the_whole_story(tmp_path):
    done = partywall("demo", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    bare, partitioned, shares = (
        json.loads((tmp_path / run / "report.json").read_text()) for run in ("bare", "partitioned", "shares")
    )
    assert bare["simulated"] and partitioned["simulated"] and shares["simulated"]
    assert bare["channels"][0]["verdict"] == "leak"
    assert partitioned["channels"][0]["bits"]["lower"] < bare["channels"][0]["bits"]["lower"]
    assert shares["channels"][0]["trials"] >= 40
    assert "partition" in done.stdout.partition("bare engine")[2] and "not tested" not in done.stdout


def test_calibrate_prints_times_that_a_policy_takes(sim_url, tmp_path):
    done = partywall("calibrate", write_policy(tmp_path, policy(PACED), sim_url), "--requests", 20)
    proposed = YAML(typ="safe").load(done.stdout)["serving_isolation_policy"]
    # A simulated step takes 2 ms or more.
    assert (
        plan_of(policy(merged(WINDOWS, **proposed), sensitive=True)).tenants["victim"].rules.timing.per_token >= 0.002
    )


def test_cost_measures_every_control(sim_url, tmp_path):
    path = write_policy(
        tmp_path, policy(merged(WINDOWS, scheduling={"window": "400ms", "shared_window": "400ms"})), sim_url
    )
    done = partywall("cost", path, "--seconds", 0.5, "--max-trials", 3, "--output-tokens", 8, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "cost.json").read_text())["controls"]
    assert [(row["control"], row["batching"]["trials"]) for row in rows] == [
        (name, 3) for name in ("partition", "noise", "pacing", "windows")
    ]
    assert (tmp_path / "cost.html").read_text().count("<circle") == 8
