"""JUnit XML. Inconclusive is an error, not a skip, so that CI cannot take it for a pass."""

from xml.etree import ElementTree

from partywall.audit.findings import Report
from partywall.report import wording

_ELEMENTS = {"leak": "failure", "inconclusive": "error"}


def render_junit(report: Report) -> bytes:
    cases = [
        (f.name, f.verdict, f.summary, f"{wording.bits(f.bits)} bits a query. {f.remedy}") for f in report.channels
    ]
    if report.canary_echoed:
        cases.append(("canary-echo", "leak", wording.ECHO, ""))
    verdicts = [case[1] for case in cases]
    counts = {"tests": len(cases), "failures": verdicts.count("leak"), "errors": verdicts.count("inconclusive")}
    root = ElementTree.Element("testsuites")
    title = "partywall (simulated engine)" if report.simulated else "partywall"
    suite = ElementTree.SubElement(root, "testsuite", {name: str(n) for name, n in counts.items()}, name=title)
    for name, verdict, summary, detail in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="partywall", name=wording.printable(name))
        if verdict in _ELEMENTS:
            ElementTree.SubElement(case, _ELEMENTS[verdict], type=verdict, message=wording.printable(summary))
        ElementTree.SubElement(case, "system-out").text = wording.printable(f"{summary} {detail}")
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
