import json
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import msgspec
import pytest
from playwright.sync_api import sync_playwright

from partywall.report.files import read_report, write_report
from tests.support.auditing import audit_sim

HOSTILE = '</title><script>window.owned = 1</script><img src=x onerror="window.owned = 1">\x1b[2J' + "w" * 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    report = audit_sim("cache,batching,speculation", {"cache": "off"})
    replace = msgspec.structs.replace
    first, *rest = report.channels
    report = replace(
        report,
        run=replace(report.run, model=HOSTILE, target=HOSTILE),
        channels=[replace(first, summary=HOSTILE), *rest],
    )
    write_report(folder := tmp_path_factory.mktemp("report"), report)
    assert read_report(folder) == report
    return folder


def test_the_report_fits_the_published_schema(folder):
    schema = json.loads(Path("docs/report.schema.json").read_text())
    report = json.loads((folder / "report.json").read_text())
    jsonschema.validate(report, schema)
    report["channels"][0]["verdict"] = "safe"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, schema)


def test_ci_formats_pass_only_what_was_ruled_out(folder):
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    assert {case.get("name"): case[0].tag for case in cases} == {
        "cache": "error",
        "batching": "failure",
        "speculation": "system-out",
        "open-route /metrics": "skipped",
    }
    results = json.loads((folder / "report.sarif").read_text())["runs"][0]["results"]
    assert {result["ruleId"]: result["level"] for result in results} == {
        "cache": "warning",
        "batching": "error",
        "open-route": "warning",
    }


@pytest.mark.parametrize("width", [340, 1280])
def test_the_page_in_a_browser(folder, chromium, width):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        # With its own policy bypassed, only escaping keeps the server's text from running.
        page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True)
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto((folder / "report.html").as_uri())
        page.click("#channel-2 summary")
        text = page.inner_text("body")
        assert page.evaluate("window.owned") is None
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("figure svg").count() == 6
        browser.close()
    assert len(fetched) == 1
    for words in (
        "<script>window.owned",
        "SIMULATED",
        "LEAK",
        "none detected",
        "first_token",
        "CWE-208",
        "cannot prove",
    ):
        assert words in text
