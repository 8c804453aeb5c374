"""The verdicts, in plain words."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from partywall.audit.findings import ChannelFinding, Report, Verdict
from partywall.report import wording

_STYLES: dict[Verdict, str] = {"leak": "bold red", "none_detected": "bold green", "inconclusive": "bold yellow"}


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    line = Text(wording.printable(text), style)
    console.print(Padding(line, (0, 0, 0, indent), expand=False) if indent else line)


def verdict_text(verdict: Verdict) -> Text:
    return Text(wording.VERDICTS[verdict], _STYLES[verdict])


def table(*headings: str) -> Table:
    result = Table(box=None, pad_edge=False)
    for heading in headings:
        result.add_column(Text(heading), overflow="fold")
    return result


def print_report(console: Console, report: Report) -> None:
    console.print()
    for caution in wording.cautions(report):
        say(console, caution, "yellow")
    for finding in report.channels:
        _print_finding(console, finding)
    if report.open_routes:
        say(console, "The prober can reach routes that show shared state:", "bold")
        for route in report.open_routes:
            say(console, f"{route.path}{'' if route.needs_key else ' (no key needed)'}: {route.shows}", indent=2)
    if report.not_tested and not report.run.imported:
        say(console, f"Not tested: {', '.join(report.not_tested)}.", "dim")


def _print_finding(console: Console, finding: ChannelFinding) -> None:
    found = f", found at trial {finding.detected_at}" if finding.detected_at else ""
    figures = f"  {wording.bits(finding.bits)} bits a query, {finding.trials} trials{found}"
    console.print(
        Text.assemble((wording.printable(finding.name), "bold"), ": ", verdict_text(finding.verdict), figures)
    )
    say(console, finding.summary, indent=2)
    if tellers := [item for item in finding.observables if item.leaks_alone][:5]:
        rows = table("observable", "kind", "bits", *map(wording.printable, finding.arms))
        for item in tellers:
            medians = (wording.value(item.name, median) for median in item.medians)
            rows.add_row(Text(wording.printable(item.name)), item.kind, f"{item.bits:.2f}", *medians)
        console.print(Padding(rows, (0, 0, 0, 4), expand=False))
    for note in finding.notes:
        say(console, note, indent=2)
    if finding.exposure and finding.verdict != "inconclusive":
        say(console, f"Exposure: {wording.exposure(finding)}", indent=2)
    if finding.remedy:
        say(console, f"Remedy: {finding.remedy}", indent=2)
    console.print()
