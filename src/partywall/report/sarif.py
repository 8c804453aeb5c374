"""SARIF 2.1.0, for code-scanning dashboards."""

import json
import re

from partywall.audit.findings import Report
from partywall.report import wording
from partywall.wire.shape import Json

_LEVELS = {"leak": "error", "inconclusive": "warning"}
_TAGS = ["security", "external/cwe/cwe-208", "external/cwe/cwe-385"]


def render_sarif(report: Report) -> bytes:
    results = [
        _result(report, f.channel, f.name, _LEVELS[f.verdict], f"{wording.VERDICTS[f.verdict]}: {f.summary} {f.remedy}")
        for f in report.channels
        if f.verdict in _LEVELS
    ]
    if report.canary_echoed:
        results.append(_result(report, "canary-echo", "canary-echo", "error", wording.ECHO))
    for route in report.open_routes or ():
        results.append(_result(report, "open-route", route.path, "warning", f"{route.path} shows {route.shows}."))
    rules = [
        {"id": rule, "shortDescription": {"text": f"Cross-tenant channel: {rule}"}, "properties": {"tags": _TAGS}}
        for rule in dict.fromkeys(result["ruleId"] for result in results)
    ]
    driver = {"name": "Partywall", "version": report.run.partywall, "rules": rules}
    run = {"tool": {"driver": driver}, "results": results, "properties": {"simulated": report.simulated}}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2).encode()


def _result(report: Report, rule: str, subject: str, level: str, message: str) -> Json:
    # In SARIF, square brackets make links.
    text = re.sub(r"([\[\]\\])", r"\\\1", f"{wording.SIMULATED} {message}" if report.simulated else message)
    location = {
        "physicalLocation": {"artifactLocation": {"uri": "report.json"}, "region": {"startLine": 1}},
        "logicalLocations": [{"name": subject, "fullyQualifiedName": f"{report.run.target} {subject}"}],
    }
    return {
        "ruleId": rule,
        "level": level,
        "message": {"text": text},
        "locations": [location],
        "partialFingerprints": {"subject/v1": f"{report.run.target} {subject}"},
    }
