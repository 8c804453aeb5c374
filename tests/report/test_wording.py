import json
import re
from pathlib import Path

import pytest

from partywall.audit.channels import CHANNELS
from partywall.audit.settings import trials_to_rule_out
from partywall.audit.verdict.judging import judge
from partywall.audit.verdict.phrases import TOPICS
from partywall.leakage import Bits
from partywall.report import wording
from partywall.report.files import read_report, write_report
from tests.report.records import ROUTES, readings, record

KEYS_ONLY = "covers these two keys only"


def test_a_long_name_leaves_room_for_the_verdicts():
    long = "cache/structured_outputs+repeat_penalty+top_n_sigma+reasoning_budget_tokens+stream_reasoning"
    terminal, _ = readings(judge(record({"arrival": "pass", long: "leak"})))
    assert re.search(r"arrival none detected \S+ \(\S+ to \S+\) 700 cache/\S+ LEAK \S+ \(\S+ to 1.00\) 60 ", terminal)


def test_fixes_come_first_worst_first_and_once():
    kinds = {"batching": "leak", "priority": "short", "arrival": "leak", "cache": "leak"}
    report = judge(record(kinds, routes=ROUTES, echoed=True))
    assert [(fix.severity, fix.findings) for fix in report.fixes] == [
        ("critical", ["canary-echo"]),
        ("critical", ["/server_info"]),
        ("high", ["cache"]),
        ("medium", ["batching", "arrival"]),
        ("medium", ["/metrics"]),
        ("low", ["/props"]),
        ("unknown", ["priority"]),
    ]
    for text in readings(report):
        places = [text.index(words) for words in ("A leak was found in 3 of 4", "Close cache", "Mask the")]
        assert places == sorted(places)


def test_an_open_route_has_a_severity_but_leaves_the_verdict():
    report = judge(record({"cache": "pass"}, routes=ROUTES))
    assert (report.verdict, report.severity) == ("none_detected", "critical")
    assert "worst severity: critical" in report.summary


@pytest.mark.parametrize(
    ("other", "narrow"),
    [({"batching": "leak"}, False), ({"batching": "pass"}, True), ({"grammar/schema": "leak"}, True)],
)
def test_a_pass_covers_two_keys_unless_they_met(other, narrow):
    report = judge(record({"cache": "pass"} | other))
    assert report.channels[0].these_keys_only == narrow
    assert [KEYS_ONLY in text for text in (report.summary, *readings(report))] == [narrow] * 3


@pytest.mark.parametrize(
    "run",
    [
        {"same_credentials": True},
        {"notes": ["The victim and the prober had the same credentials, so the server saw one tenant."]},
    ],
)
def test_one_set_of_credentials_shows_nothing_about_co_tenants(run):
    for text in readings(judge(record({"cache": "leak", "arrival": "pass"}, **run))):
        assert "co-tenant can tell" not in text
        assert "another tenant used cache" not in text
        assert KEYS_ONLY not in text
        assert "isolation between tenants was not tested" in text


def test_unread_rows_forbid_a_pass_but_not_a_leak():
    report = judge(record({"cache": "pass", "arrival": "leak"}, unread=["Line 7 has no secret."]))
    assert [finding.verdict for finding in report.channels] == ["inconclusive", "leak"]
    assert all("Line 7 has no secret." in text for text in readings(report))


@pytest.mark.parametrize(("stop", "pace"), [("the trial cap was reached", 0), ("the time cap was reached", 30)])
def test_a_capped_run_names_the_caps_that_would_do(stop, pace):
    (finding,) = judge(record({"cache": "short"}, stop=stop, settings={"max_trials": 20, "max_seconds": 600})).channels
    trials, seconds = map(int, re.search(r"--max-trials (\d+) --max-seconds (\d+)", finding.remedy).groups())
    assert trials >= trials_to_rule_out(0.35)
    assert max(600, trials * pace) <= seconds <= 600 + 2 * trials * pace


def test_a_bound_is_never_worded_as_an_extraction():
    report = judge(record({"cache": "pass", "arrival": "short"}))
    assert [finding.exposure.queries_to_learn for finding in report.channels] == [None, None]
    assert not any("32-bit" in text or "an hour" in text for text in readings(report))
    assert all("not a demonstrated attack" in text for text in readings(judge(record({"cache": "leak"}))))


def test_a_field_with_no_noise_has_no_separation():
    (observable,) = judge(record({"cache": "leak"})).channels[0].observables
    assert (observable.medians, observable.separation) == ((0, 349), None)


def test_what_was_not_tested_leaves_out_what_was():
    limits = " ".join(judge(record({"grammar/schema": "leak"}, copies=8)).limits)
    assert "grammar" not in limits
    assert "cache (whether" in limits
    assert "up to 16" in limits
    assert TOPICS.keys() >= CHANNELS.keys()


def test_figures_keep_their_digits_and_bounds_round_outwards():
    assert wording.bits(Bits(0, 0, 0.0031)) == "0.00 (0.00 to 0.004)"
    assert wording.bits(Bits(0.2, 0.119, 0.341)) == "0.20 (0.11 to 0.35)"
    assert wording.bits(Bits(0, 0, 0.07)) == "0.00 (0.00 to 0.070)"
    assert wording.value("bystander_end", 0.087) == "87 ms"
    assert wording.duration(0.9999) == "1 s"


def test_a_stored_report_gains_what_it_lacks(tmp_path):
    assert read_report(Path("tests/data/format-1")).fixes[0].findings == ["/slots"]
    write_report(tmp_path, judge(record({"cache": "pass"})))
    stored = json.loads((tmp_path / "report.json").read_text())
    stored["channels"][0]["bits"] = {"estimate": 0, "lower": 0, "upper": 0.3}
    (tmp_path / "report.json").write_text(json.dumps(stored))
    assert read_report(tmp_path).channels[0].bits.advantage == 0.3
