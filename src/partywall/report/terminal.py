"""The verdicts, in plain words."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from partywall.audit.verdict.findings import Report, Verdict
from partywall.report import wording

_STYLES: dict[Verdict, str] = {"leak": "bold red", "none_detected": "bold green", "inconclusive": "bold yellow"}
_LEAST_NAME_WIDTH, _OTHER_COLUMNS_WIDTH = 20, 60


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


def print_report(console: Console, report: Report, has_a_page: bool = False) -> None:
    """With `has_a_page`, the output keeps to a screenful, since report.html has the rest."""
    console.print()
    rows = table("test", "verdict", "bits a query", "trials", "seen in")
    # A shape's name can be longer than a line. It is folded, or it would push the verdicts off the screen.
    longest = max([len("test"), *(len(finding.name) for finding in report.channels)])
    rows.columns[0].width = min(longest, max(_LEAST_NAME_WIDTH, console.width - _OTHER_COLUMNS_WIDTH))
    rows.columns[1].no_wrap = rows.columns[2].no_wrap = rows.columns[3].no_wrap = True
    for finding in report.channels:
        teller = next((item.name for item in finding.observables if item.leaks_alone), "")
        cells = (wording.figures(finding), str(finding.trials), Text(wording.printable(teller)))
        rows.add_row(Text(wording.printable(finding.name)), verdict_text(finding.verdict), *cells)
    console.print(rows)
    console.print()
    _say_unwrapped(console, report.summary)
    for caution in wording.cautions(report):
        _say_unwrapped(console, caution, "yellow")
    for finding in report.channels:
        if finding.verdict == "inconclusive" or not has_a_page:
            sentences = [finding.summary, *wording.details(finding), wording.exposure(finding, report) or ""]
            _say_unwrapped(console, f"{finding.name}: {' '.join(sentences)}")
    if report.fixes:
        console.print()
        say(console, "What to do, worst first", "bold")
    for number, fix in enumerate(report.fixes, 1):
        _say_unwrapped(console, f"{number}. [{fix.severity}] {', '.join(fix.findings)}: {fix.action}")
    if not has_a_page:
        _say_unwrapped(console, f"Not tested: {' '.join(report.limits)}")
    console.print()
    worst = f" (worst severity: {report.severity})" if report.severity != "none" else ""
    console.print(Text.assemble(("Verdict: ", "bold"), verdict_text(report.verdict), worst))


def _say_unwrapped(console: Console, text: str, style: str = "") -> None:
    """Outside a terminal a paragraph stays on one line, so that it can be searched for in a log."""
    console.print(Text(wording.printable(text), style), soft_wrap=not console.is_terminal)
