"""The page for a security review."""

import json

import pytest
from playwright.sync_api import sync_playwright

from partywall.audit.verdict.judging import judge
from partywall.gateway.quota.statement import StatementLine
from partywall.report.check.shares import most_it_can_learn
from partywall.report.files import write_report
from partywall.report.review import contradictions, write_review
from tests.report.records import record
from tests.support.processes import partywall
from tests.support.shares import shares_policy
from tests.support.world import plan_of, policy

PASSED = {"cache": "pass", "batching": "pass", "arrival": "pass"}


@pytest.mark.parametrize(
    ("document", "leak", "contradicted"),
    [
        (shares_policy(), "arrival", ["batching, arrival, priority"]),
        (shares_policy(), "cache/image+plain", ["media cache"]),
        (shares_policy(), "arrival/sampled-text", ["random stream"]),
        (policy(), "arrival", []),
        (policy(), "cache/system", ["cache"]),
    ],
)
def test_a_leak_contradicts_only_a_policy_that_claims_its_channel(document, leak, contradicted):
    assert contradictions(plan_of(document), judge(record({leak: "leak"}))) == contradicted


@pytest.mark.parametrize(
    ("kinds", "status"), [(PASSED, 0), (PASSED | {"cache": "leak"}, 1), (PASSED | {"cache": "short"}, 3)]
)
def test_the_command_writes_one_page_with_no_key_and_makes_no_store(kinds, status, tmp_path):
    (path := tmp_path / "policy.yaml").write_text(json.dumps(document := shares_policy()))
    write_report(tmp_path, judge(record(kinds)))
    done = partywall("check", path, "--audit", tmp_path, "--out", tmp_path / "review")
    (page,) = (each.read_text() for each in (tmp_path / "review").iterdir())
    assert (done.returncode, "contradicts the policy" in page) == (status, status == 1), done.stderr
    assert ("cache: No leak was seen, but" in page) == (status == 3)
    assert not any(tenant["keys"][0]["sha256"][:12] in page for tenant in document["tenants"])
    assert "the store could not be read" in page and not list(tmp_path.glob("*.db"))


@pytest.mark.parametrize("width", [340, 1280])
def test_the_page_in_a_browser(tmp_path, chromium, width):
    report = judge(record(PASSED, notes=["<script>window.owned = 1</script>"]))
    accounts = [StatementLine("prober", "leakage", 12.5, 0, 10_000, "proved", 60)]
    path = write_review(tmp_path, plan_of(shares_policy()), report, accounts)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True)
        page.goto(path.as_uri())
        text, ceilings = page.inner_text("body"), page.inner_text("#ceilings")
        assert page.evaluate("[window.owned, document.documentElement.scrollWidth]") == [None, width]
        browser.close()
    assert "victim runs on the engine named “main”, with other, prober, mate" in text and "12.5" in ceilings
    whole = most_it_can_learn(plan_of(shares_policy()).tenants["prober"]).split()[0]
    assert f"or {whole} with the delays below" in ceilings
    assert "eviction" in text.partition("these channels are open:")[2].partition(".")[0]
    assert all(words in text for words in ("<script>window.owned", "not tried", "none detected", "control ports"))
