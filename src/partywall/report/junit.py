"""JUnit XML. Inconclusive is an error, not a skip, so that CI cannot take it for a pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

from partywall.audit.verdict import phrases
from partywall.audit.verdict.findings import Report
from partywall.report import wording

# An open route is a skip: it stands out from the passes, and like the exit status it fails nothing.
_ELEMENTS = {"leak": "failure", "inconclusive": "error", "open_route": "skipped"}


@dataclass(frozen=True)
class _Case:
    name: str
    outcome: str
    message: str
    detail: str


def render_junit(report: Report) -> bytes:
    cases = list(_cases(report))
    outcomes = [case.outcome for case in cases]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="partywall (simulated engine)" if report.simulated else "partywall",
        tests=str(len(cases)),
        failures=str(outcomes.count("leak")),
        errors=str(outcomes.count("inconclusive")),
        skipped=str(outcomes.count("open_route")),
    )
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname="partywall", name=wording.printable(case.name))
        if case.outcome in _ELEMENTS:
            ElementTree.SubElement(
                element, _ELEMENTS[case.outcome], type=case.outcome, message=wording.printable(case.message)
            )
        ElementTree.SubElement(element, "system-out").text = wording.printable(f"{case.message} {case.detail}")
    overview = " ".join([report.summary, *wording.cautions(report)])
    ElementTree.SubElement(suite, "system-out").text = wording.printable(overview)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document


def _cases(report: Report) -> Iterator[_Case]:
    for finding in report.channels:
        figures = f"Bits a query: {wording.figures(finding)}. Severity: {finding.severity}."
        detail = " ".join([*wording.details(finding), figures, finding.remedy]).strip()
        yield _Case(finding.name, finding.verdict, finding.summary, detail)
    for each in report.shapes:
        if each.state == "open":
            yield _Case(each.name, "inconclusive", "This screen reached no answer.", each.ruled_out)
    if report.canary_echoed:
        yield _Case(phrases.ECHO_NAME, "leak", phrases.ECHO, f"Severity: critical. {phrases.ECHO_REMEDY}")
    for route in report.open_routes or ():
        yield _Case(f"open-route {route.path}", "open_route", wording.route(route), f"Severity: {route.severity}.")
