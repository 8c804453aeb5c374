"""SARIF 2.1.0, with the properties that GitHub's code scanning needs."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from partywall.audit.verdict import phrases, severity
from partywall.audit.verdict.findings import Report, Severity
from partywall.audit.verdict.fixes import route_remedy
from partywall.report import wording
from partywall.report.document import regions, render_json
from partywall.wire.shape import Json

_OPEN_ROUTE = "open-route"
# Each score lies within GitHub's band of the same name. A test with no answer ranks below every real finding.
_SCORES: dict[Severity, str] = {"critical": "9.5", "high": "7.5", "medium": "5.0", "low": "3.0", "unknown": "1.0"}
_DISCLOSURE_TAGS = ["security", "external/cwe/cwe-200"]
_CHANNEL_TAGS = ["security", "external/cwe/cwe-208", "external/cwe/cwe-385"]
_HELP = (
    "The alert's message gives its own severity and its fix. report.html, from the same run, has the evidence and "
    "explains the terms. An inconclusive result is a test with no answer: it is neither a leak nor a pass."
)


@dataclass(frozen=True)
class _Alert:
    rule: str
    subject: str
    severity: Severity
    level: str
    message: str
    region: Json


def render_sarif(report: Report) -> bytes:
    alerts = list(_alerts(report))
    rules = [
        _rule(rule, severity.worst(alert.severity for alert in alerts if alert.rule == rule))
        for rule in dict.fromkeys(alert.rule for alert in alerts)
    ]
    run = {
        "tool": {"driver": {"name": "Partywall", "version": report.run.partywall, "rules": rules}},
        "results": [_result(report, alert) for alert in alerts],
        "columnKind": "utf16CodeUnits",
        "properties": {"simulated": report.simulated, "summary": report.summary},
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2).encode()


def _alerts(report: Report) -> Iterator[_Alert]:
    document = render_json(report)
    for finding, region in zip(report.channels, regions(document, "channels", "channel"), strict=True):
        if finding.verdict != "none_detected":
            level = "error" if finding.verdict == "leak" else "warning"
            message = f"{wording.VERDICTS[finding.verdict]} in {finding.name}: {finding.summary} {finding.remedy}"
            if report.run.same_credentials:
                message += f" {phrases.ONE_TENANT}"
            yield _Alert(finding.channel, finding.name, finding.severity, level, message, region)
    if report.canary_echoed:
        (region,) = regions(document, "canary_echoed")
        message = f"{phrases.ECHO} {phrases.ECHO_REMEDY}"
        yield _Alert(phrases.ECHO_NAME, phrases.ECHO_NAME, "critical", "error", message, region)
    for route, region in zip(report.open_routes or (), regions(document, "open_routes", "path"), strict=True):
        level = "error" if route.severity in ("critical", "high") else "warning"
        message = f"{wording.route(route)} {route_remedy(route.severity, [route.path])}"
        yield _Alert(_OPEN_ROUTE, route.path, route.severity, level, message, region)


def _rule(rule: str, worst: Severity) -> Json:
    """GitHub reads a severity only from the rule, so each rule takes that of its worst result."""
    title, description, tags = _describe(rule)
    return {
        "id": rule,
        "name": "".join(word.capitalize() for word in rule.split("-"))[:255],
        "shortDescription": {"text": title},
        "fullDescription": {"text": description},
        "help": {"text": f"{description} {_HELP}"},
        "properties": {"tags": tags, "security-severity": _SCORES[worst]},
    }


def _describe(rule: str) -> tuple[str, str, list[str]]:
    if rule == phrases.ECHO_NAME:
        return "One tenant's text reached another", phrases.ECHO, _DISCLOSURE_TAGS
    if rule == _OPEN_ROUTE:
        description = "A caller can reach a route of the model server that is meant for its operators."
        return "A route for operators is open", description, _DISCLOSURE_TAGS
    topic = phrases.TOPICS.get(rule, "which of two cases occurred")
    description = f"Tests whether the timing, size or fields of a model server's replies give away {topic}."
    return f"Side channel: {topic}", description, _CHANNEL_TAGS


def _result(report: Report, alert: _Alert) -> Json:
    message = f"{alert.message} Severity: {alert.severity}."
    if report.simulated:
        message = f"{wording.SIMULATED} {message}"
    identity = f"{report.run.target} {alert.subject}"
    # The fingerprint covers only the rule, target and subject, so an alert stays the same when figures and lines move.
    digest = hashlib.sha256(f"{alert.rule} {identity}".encode()).hexdigest()
    location = {
        "physicalLocation": {"artifactLocation": {"uri": "report.json"}, "region": alert.region},
        "logicalLocations": [{"name": alert.subject, "fullyQualifiedName": identity}],
    }
    return {
        "ruleId": alert.rule,
        "level": alert.level,
        # In SARIF, square brackets make links.
        "message": {"text": re.sub(r"([\[\]\\])", r"\\\1", wording.printable(message))},
        "locations": [location],
        "partialFingerprints": {"primaryLocationLineHash": f"{digest[:16]}:1", "subject/v1": identity},
        "properties": {"severity": alert.severity},
    }
