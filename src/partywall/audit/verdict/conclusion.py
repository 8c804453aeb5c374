"""What the verdicts add up to: severities, fixes, limits, and a summary for someone who reads nothing else."""

from msgspec.structs import replace

from partywall.audit.record.trials import Run
from partywall.audit.verdict import coverage, phrases, severity
from partywall.audit.verdict.findings import ChannelFinding, Report
from partywall.audit.verdict.fixes import fixes

_ONE_TENANT_NOTE = "had the same credentials"
_MOST_QUESTIONS = 4


def with_credentials_noted(run: Run) -> Run:
    """Set `same_credentials` for older records, which state it only in a note."""
    return replace(run, same_credentials=True) if any(_ONE_TENANT_NOTE in note for note in run.notes) else run


def conclude(report: Report) -> Report:
    """Add severities, fixes, limits and the summary. This needs no record, so it can complete a stored report."""
    run = report.run
    channels = [
        replace(
            finding,
            severity=severity.of_channel(finding, run),
            these_keys_only=coverage.covers_two_keys_only(finding, report),
        )
        for finding in report.channels
    ]
    routes = report.open_routes and [replace(r, severity=severity.of_route(r, run)) for r in report.open_routes]
    report = replace(report, channels=channels, open_routes=routes)
    todo = fixes(report)
    return replace(
        report,
        summary=" ".join(_summary(report)),
        severity=severity.worst([*(fix.severity for fix in todo), *(finding.severity for finding in channels)]),
        fixes=todo,
        limits=coverage.limits(report),
    )


def _summary(report: Report) -> list[str]:
    run = report.run
    leaks, passes, unsure = (
        [finding for finding in report.channels if finding.verdict == verdict]
        for verdict in ("leak", "none_detected", "inconclusive")
    )
    sentences = ["This was a sham run, which says nothing about the server."] if run.settings.sham else []
    if report.canary_echoed:
        sentences.append(phrases.ECHO)
    if leaks:
        sentences.append(f"A leak was found in {_share(leaks, report)}.")
        if not run.settings.sham:
            sentences += _what_leaks(leaks, run)
    if unsure:
        sentences.append(f"No answer was reached in {_share(unsure, report)}, which is not a pass.")
    if passes:
        bound = phrases.rounded_up(max(finding.bits.upper for finding in passes))
        sentences.append(f"No leak was detected in {_share(passes, report)}.")
        sentences.append(f"That is not proof of safety: up to {bound} bit a query could have gone unseen there.")
    if (passes or report.offered) and not run.settings.sham:
        sentences.append(coverage.reach(report))
    if unsettled := [each.name for each in report.shapes if each.state == "open"]:
        sentences.append(f"No answer was reached in screening {phrases.some_of(unsettled)}, which is not a pass.")
    if any(finding.these_keys_only for finding in passes):
        sentences.append(phrases.KEYS_ONLY)
    if run.same_credentials:
        sentences.append(phrases.ONE_TENANT)
    if report.open_routes:
        worst = severity.worst(route.severity for route in report.open_routes)
        count = phrases.counted(len(report.open_routes), "route")
        sentences.append(f"A caller can reach {count} meant for operators (worst severity: {worst}).")
    return sentences


def _share(findings: list[ChannelFinding], report: Report) -> str:
    names = phrases.listed(finding.name for finding in findings)
    if len(report.channels) == 1:
        return f"the only test ({names})"
    return f"{len(findings)} of {len(report.channels)} tests ({names})"


def _what_leaks(leaks: list[ChannelFinding], run: Run) -> list[str]:
    questions: dict[str, dict[str, None]] = {}
    coins = [finding for finding in leaks if finding.levels == 2]
    for finding in sorted(coins, key=lambda finding: severity.rank(finding.severity))[:_MOST_QUESTIONS]:
        questions.setdefault(phrases.observer(finding.observer, run), {})[finding.question] = None
    sentences = []
    for who, (first, *others) in questions.items():
        sentences.append(f"{who} can tell {first}.")
        if others:
            sentences.append(f"They can also tell {phrases.listed(others, last_join=', and ')}.")
    return sentences
