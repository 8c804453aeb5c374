from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from partywall.cli.options import PolicyFile


def check(
    policy: PolicyFile,
    tenant: Annotated[str | None, Option(help="Show only this tenant.")] = None,
    running: Annotated[
        Path | None, Option(help="The policy in force now: say whether a reload can replace it.")
    ] = None,
    audit: Annotated[
        Path | None,
        Option(metavar="DIR", help="An audit's folder. Exits with 1 if it contradicts the policy, 3 if inconclusive."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write one HTML page for a security review.")] = None,
) -> None:
    """Validate a policy, and say for each tenant what is closed, bounded or open. Contacts no engine."""
    from rich.console import Console

    from partywall.policy.loading import load_policy
    from partywall.report.policy import print_assessment, print_restart_advice
    from partywall.report.terminal import say

    console, plan = Console(), load_policy(policy)
    print_assessment(console, plan, tenant)
    if not audit:
        say(console, "Confirm it with `partywall audit`.")
    print_restart_advice(console, plan, load_policy(running) if running else None)
    if not (audit or out):
        return
    import uvloop

    from partywall.audit.verdict.findings import EXIT_STATUS
    from partywall.gateway.quota.statement import statement_or_reason
    from partywall.report.files import read_report
    from partywall.report.review import contradictions, write_review

    report = read_report(audit) if audit else None
    if report:
        say(console, f"The audit: {report.summary}")
    if out:
        say(console, f"Review: {write_review(out, plan, report, uvloop.run(statement_or_reason(plan)))}")
    if leaks := contradictions(plan, report):
        say(console, f"The audit contradicts the policy. It found a leak in: {'; '.join(leaks)}.", "bold red")
        raise Exit(EXIT_STATUS["leak"])
    if report and "inconclusive" in (report.verdict, *(finding.verdict for finding in report.channels)):
        raise Exit(EXIT_STATUS["inconclusive"])
