"""Two runs side by side: leak and latency, before and after."""

from rich.console import Console
from rich.text import Text

from partywall.audit.verdict import phrases
from partywall.audit.verdict.findings import ChannelFinding, Report
from partywall.report import wording
from partywall.report.terminal import say, table, verdict_text


def print_comparison(console: Console, runs: dict[str, Report]) -> None:
    """The first run is the one that the others' latency is compared with."""
    for caution in dict.fromkeys(caution for report in runs.values() for caution in wording.cautions(report)):
        say(console, caution, "yellow")
    rows = table("channel", "run", "verdict", "bits a query", "trials", "latency")
    findings = {label: {finding.name: finding for finding in report.channels} for label, report in runs.items()}
    for name in dict.fromkeys(name for channels in findings.values() for name in channels):
        baseline = next(iter(findings.values())).get(name)
        for position, (label, channels) in enumerate(findings.items()):
            start = Text(wording.printable("" if position else name), "bold"), Text(wording.printable(label))
            if finding := channels.get(name):
                latency = _latency(finding, baseline if position else None)
                rows.add_row(
                    *start, verdict_text(finding.verdict), wording.figures(finding), str(finding.trials), latency
                )
            else:
                rows.add_row(*start, "not tested")
    console.print(rows)
    for label, report in runs.items():
        if any(finding.these_keys_only for finding in report.channels):
            say(console, f"{label}: {phrases.KEYS_ONLY}")
        if report.run.same_credentials:
            say(console, f"{label}: {phrases.ONE_TENANT}")


def _latency(finding: ChannelFinding, baseline: ChannelFinding | None) -> str:
    text = wording.duration(finding.median_seconds)
    if baseline and baseline.median_seconds and finding.median_seconds:
        text += f" x{finding.median_seconds / baseline.median_seconds:.1f}"
    return text
