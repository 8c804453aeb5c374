"""The verdicts, in plain words."""

from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from partywall.audit.verdict import phrases
from partywall.audit.verdict.findings import ChannelFinding, Report, Verdict
from partywall.report import glossary, wording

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
    _print_verdict(console, report)
    say(console, report.summary)
    for caution in wording.cautions(report):
        say(console, caution, "yellow")
    if report.fixes:
        _heading(console, "What to do, worst first")
        steps = (
            (f"{n}.", f"[{f.severity}] {', '.join(f.findings)}: {f.action}") for n, f in enumerate(report.fixes, 1)
        )
        _print_items(console, steps)
    for finding in report.channels:
        _print_finding(console, finding, report)
    if report.shapes:
        _heading(console, "Other shapes, and what each screen ruled out")
        lines = (f"{each.name}{each.shape and f' ({each.shape})'}: {each.ruled_out}" for each in report.shapes)
        _print_items(console, (("-", line) for line in lines))
    if report.open_routes:
        _heading(console, "Open routes (they do not change the verdict)")
        _print_items(console, (("-", f"[{route.severity}] {wording.route(route)}") for route in report.open_routes))
    _heading(console, "What was not tested")
    _print_items(console, (("-", limit) for limit in report.limits))
    _heading(console, "Terms")
    _print_items(console, (("-", f"{term}: {glossary.TERMS[term]}") for term in glossary.ESSENTIAL), "dim")
    _print_items(console, [("-", f"Severity: {glossary.SCALE_IN_SHORT}")], "dim")
    # The top has scrolled away by now.
    console.print()
    _print_verdict(console, report)


def _print_verdict(console: Console, report: Report) -> None:
    worst = f" (worst severity: {report.severity})" if report.severity != "none" else ""
    console.print(Text.assemble(("Verdict: ", "bold"), verdict_text(report.verdict), worst))


def _heading(console: Console, text: str) -> None:
    console.print()
    say(console, text, "bold")


def _print_items(console: Console, items: Iterable[tuple[str, str]], style: str = "") -> None:
    """Each item is a marker and its text, which wraps clear of the marker."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for marker, text in items:
        grid.add_row(Text(marker, style), Text(wording.printable(text), style))
    console.print(grid)


def _print_finding(console: Console, finding: ChannelFinding, report: Report) -> None:
    name = (wording.printable(finding.name), "bold")
    console.print()
    console.print(Text.assemble(name, ": ", verdict_text(finding.verdict), f" (severity: {finding.severity})"))
    say(console, " ".join([finding.summary, *wording.details(finding)]), indent=2)
    if finding.trials:
        found = f", found at trial {finding.detected_at}" if finding.detected_at else ""
        trials = phrases.counted(finding.trials, "trial")
        say(console, f"{wording.bits(finding.bits)} bits a query, {trials}{found}.", indent=2)
    if tellers := [item for item in finding.observables if item.leaks_alone][:5]:
        rows = table("observable", "bits", *map(wording.printable, finding.arms))
        for item in tellers:
            medians = (wording.value(item.name, median) for median in item.medians)
            rows.add_row(Text(wording.printable(item.name)), phrases.nearest(item.bits), *medians)
        console.print(Padding(rows, (0, 0, 0, 4), expand=False))
    if exposure := wording.exposure(finding, report):
        say(console, f"Exposure: {exposure}", indent=2)
    if finding.remedy:
        say(console, f"Remedy: {wording.remedy(finding, report)}", indent=2)
