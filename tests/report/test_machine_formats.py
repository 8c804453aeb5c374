import json
import re
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest
from prometheus_client.parser import text_string_to_metric_families

from partywall.audit.verdict.judging import judge
from partywall.report import publishing
from partywall.report.files import open_trials, write_report
from partywall.report.junit import render_junit
from partywall.report.sarif import render_sarif
from tests.report.records import ROUTES, STARTED, record

HOSTILE = 'x"} 1\nforged 1\n      "channel": [link](http://x) \\ \u2028\x1b[2J'
KINDS = {"cache/chat": "leak", "arrival": "pass", "cache/bystander": "short", "batching": "leak"}


def samples(folder):
    families = text_string_to_metric_families((folder / "report.prom").read_text())
    return [sample for family in families for sample in family.samples]


def fingerprints(report):
    results = json.loads(render_sarif(report))["runs"][0]["results"]
    return [result["partialFingerprints"]["primaryLocationLineHash"] for result in results]


def test_each_sarif_result_points_at_its_own_line(tmp_path):
    write_report(tmp_path, judge(record(KINDS, routes=ROUTES, echoed=True, target=HOSTILE, notes=[HOSTILE])))
    lines = (tmp_path / "report.json").read_text().split("\n")
    (run,) = json.loads((tmp_path / "report.sarif").read_text())["runs"]
    regions = [result["locations"][0]["physicalLocation"]["region"] for result in run["results"]]
    assert [lines[r["startLine"] - 1][r["startColumn"] - 1 : r["endColumn"] - 1] for r in regions] == [
        '"channel": "cache"',
        '"channel": "cache"',
        '"channel": "batching"',
        '"canary_echoed": true',
        *(f'"path": "{route.path}"' for route in ROUTES),
    ]
    assert '"bystander"' in lines[regions[1]["endLine"]]
    rules = run["tool"]["driver"]["rules"]
    scores = {rule["id"]: float(rule["properties"]["security-severity"]) for rule in rules}
    assert scores["open-route"] == scores["canary-echo"] > 9 > scores["cache"] >= 7 > scores["batching"] >= 4
    assert all(rule["name"] and rule["help"]["text"] and rule["fullDescription"]["text"] for rule in rules)


def test_fingerprints_differ_and_outlast_a_change_of_lines():
    before = fingerprints(judge(record(KINDS, routes=ROUTES)))
    after = fingerprints(judge(record(KINDS | {"cache/chat": "pass"}, routes=ROUTES)))
    assert len(set(before)) == 6
    assert after == before[1:]


def test_junit_lists_open_routes_without_failing():
    suite = ElementTree.fromstring(render_junit(judge(record({"cache": "pass"}, routes=ROUTES))))[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "0", "0", "3"]
    assert "Severity: critical" in suite.find("testcase[@name='open-route /server_info']/system-out").text


def test_metrics_carry_the_verdicts_and_the_time_of_the_trials(tmp_path):
    write_report(tmp_path, judge(record(KINDS, target=HOSTILE)))
    found = samples(tmp_path)
    set_verdicts = [s.labels for s in found if "verdict" in s.labels and s.value]
    assert {labels.get("experiment"): labels["verdict"] for labels in set_verdicts} == {
        None: "leak",
        "cache/chat": "leak",
        "arrival": "none_detected",
        "cache/bystander": "inconclusive",
        "batching": "leak",
    }
    assert [s.value for s in found if "timestamp" in s.name] == [datetime.fromisoformat(STARTED).timestamp()]
    assert all(sample.name.startswith("partywall_audit_") for sample in found)
    alerted = set(re.findall(r"partywall_audit_\w+", Path("deploy/audit/alerts.yaml").read_text()))
    assert alerted <= {sample.name for sample in found}


def test_the_last_metrics_stay_while_the_next_run_goes(tmp_path):
    write_report(tmp_path, judge(record({"cache": "leak"})))
    last = samples(tmp_path)
    open_trials(tmp_path).close()
    assert not (tmp_path / "report.json").exists()
    assert samples(tmp_path) == samples(tmp_path / "earlier-1") == last


def test_the_files_are_written_even_if_nobody_reads_the_terminal(tmp_path, monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(publishing, "print_report", closed)
    with pytest.raises(BrokenPipeError):
        publishing.publish(record({"cache": "leak"}), tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "leak"
