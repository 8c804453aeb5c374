"""One page for a security review: the policy's claims beside what an audit measured and what the store has counted."""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from partywall.audit.verdict.findings import ChannelFinding, Report
from partywall.errors import UserError
from partywall.gateway.quota.statement import StatementLine
from partywall.policy.plan import Plan
from partywall.policy.values import format_duration
from partywall.report import wording
from partywall.report.check.assessment import assess
from partywall.report.check.channels import CHANNELS
from partywall.report.check.shares import stall_allowance
from partywall.report.html import TEMPLATES

# A screen tries these channels, which have no test in the default audit, by sending these features.
_SCREENED_BY = {"grammar cache": {"schema", "forced-tool"}, "media cache": {"image", "audio", "file"}}


class Measured(NamedTuple):
    findings: list[ChannelFinding]
    is_screened: bool

    @property
    def leaks(self) -> bool:
        return any(finding.verdict == "leak" for finding in self.findings)


def measured(report: Report | None) -> dict[str, Measured]:
    """Returns the audit's findings for each of the policy's channels. A sham run has none."""
    findings = report.channels if report and not report.run.settings.sham else []
    sent = {name for each in (report.shapes if report else ()) if each.state == "screened" for name in each.sent}
    return {
        name: Measured(
            [each for each in findings if _channel_of(each) == name], bool(sent & _SCREENED_BY.get(name, set()))
        )
        for name in CHANNELS
    }


def contradictions(plan: Plan, report: Report | None) -> list[str]:
    """Returns the channels where the audit found a leak, although the policy protects a sensitive tenant there."""
    tenants = [each for each in assess(plan) if each.tenant.sensitive] or assess(plan)
    found = measured(report)
    return [
        name for name in CHANNELS if found[name].leaks and any(each.channels[name][0] != "open" for each in tenants)
    ]


def write_review(folder: Path, plan: Plan, report: Report | None, accounts: list[StatementLine] | str) -> Path:
    """If the store could not be read, `accounts` is a string that says why."""
    assessments = assess(plan)
    ordinary = [each.channels for each in assessments if not each.tenant.sensitive]
    page = TEMPLATES.get_template("review.html").render(
        plan=plan,
        assessments=[each for each in assessments if each.tenant.sensitive],
        open_for_the_rest=[name for name in CHANNELS if any(channels[name][0] == "open" for channels in ordinary)],
        stall_allowance=stall_allowance,
        channels=CHANNELS,
        report=report,
        measured=measured(report),
        contradictions=contradictions(plan, report),
        spent=None if isinstance(accounts, str) else {(each.holder, each.kind): each.used for each in accounts},
        unread=accounts if isinstance(accounts, str) else "",
        written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        wording=wording,
        duration=format_duration,
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "review.html").write_bytes(page.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    return folder / "review.html"


def _channel_of(finding: ChannelFinding) -> str | None:
    if _SCREENED_BY["media cache"].intersection(finding.variant.split("+")) and finding.channel == "cache":
        return "media cache"
    rows = (name for key in (finding.name, finding.channel) for name, row in CHANNELS.items() if key in row.audits)
    return next(rows, None)
