"""What to do about a report's findings: worst first, and each thing once."""

import msgspec

from partywall.audit.verdict import phrases, severity
from partywall.audit.verdict.findings import Fix, Report, Severity


def fixes(report: Report) -> list[Fix]:
    merged: dict[str, Fix] = {}
    for fix in sorted(_one_for_each_finding(report), key=lambda fix: severity.rank(fix.severity)):
        if earlier := merged.get(fix.action):
            earlier.findings.extend(fix.findings)
        else:
            merged[fix.action] = fix
    return [_without_repeats(fix, list(merged)) for fix in merged.values()]


def _one_for_each_finding(report: Report) -> list[Fix]:
    found = [Fix("critical", phrases.ECHO_REMEDY, [phrases.ECHO_NAME])] if report.canary_echoed else []
    found += [Fix(finding.severity, finding.remedy, [finding.name]) for finding in report.channels if finding.remedy]
    paths: dict[Severity, list[str]] = {}
    for route in report.open_routes or ():
        paths.setdefault(route.severity, []).append(route.path)
    return found + [Fix(level, route_remedy(level, group), group) for level, group in paths.items()]


def route_remedy(level: Severity, paths: list[str]) -> str:
    action = f"Block {phrases.listed(paths)} at the proxy, and let tenants reach the engine only through it."
    return f"{action} Then replace the engine's API keys." if level == "critical" else action


def _without_repeats(fix: Fix, actions: list[str]) -> Fix:
    """Where a remedy ends with the whole of another, refer to that one by its number instead."""
    for number, other in enumerate(actions, 1):
        if fix.action.endswith(f" {other}"):
            return msgspec.structs.replace(fix, action=f"{fix.action.removesuffix(other)}Apply fix {number}.")
    return fix
