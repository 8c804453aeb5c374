"""The plan, live progress and the verdicts, in plain words."""

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from partywall.audit.findings import ChannelFinding, Report, Verdict
from partywall.audit.record import Record, Setup
from partywall.audit.runner import Cost
from partywall.audit.settings import trials_to_rule_out
from partywall.leakage import SequentialTest
from partywall.report import wording

_STYLES: dict[Verdict, str] = {"leak": "bold red", "none_detected": "bold green", "inconclusive": "bold yellow"}
_TRIALS_TO_SIZE_A_LEAK = 75
_LOG_EVERY = 100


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


class TerminalProgress:
    def __init__(self, console: Console, brief: bool = False) -> None:
        self._console, self._brief = console, brief
        self._live = Live(console=console, transient=True, auto_refresh=False)

    def planned(self, record: Record) -> None:
        run = record.run
        self._settings = run.settings
        if not self._brief:
            engine = " ".join(filter(None, (run.engine, run.engine_version)))
            say(self._console, f"Auditing {run.target} (engine: {engine}, model: {run.model})", "bold")
            caps = f"{run.settings.max_trials:,} trials or {wording.duration(run.settings.max_seconds)}"
            say(
                self._console,
                f"Plan: {', '.join(run.experiments)}; alpha {run.settings.alpha:g}; each capped at {caps}.",
            )

    def prepared(self, setup: Setup, cost: Cost) -> None:
        if not self._brief:
            to_clear = trials_to_rule_out(self._settings.resolution)
            leak, clear = (
                f"{trials * cost.requests:,.0f} requests, {trials * cost.tokens:,.0f} tokens, "
                + wording.duration(trials * cost.seconds)
                for trials in (min(n, self._settings.max_trials) for n in (_TRIALS_TO_SIZE_A_LEAK, to_clear))
            )
            say(self._console, f"{setup.experiment}: about {leak} to size a clear leak; {clear} to rule one out.")
        if self._console.is_terminal:
            self._live.start()

    def advanced(self, name: str, test: SequentialTest) -> None:
        state = "leak found, sizing it" if test.detected_at else f"evidence {test.evidence:.1f} of {test.threshold:.1f}"
        if self._console.is_terminal:
            line = f"{name}: trial {test.trials}, {state}, bits {wording.bits(test.bits())}"
            self._live.update(Text(line), refresh=True)
        elif not self._brief and (test.trials % _LOG_EVERY == 0 or test.trials == test.detected_at):
            say(self._console, f"{name}: trial {test.trials}, {state}", "dim")

    def stopped(self, name: str, reason: str) -> None:
        self.close()
        if not self._brief:
            say(self._console, f"{name}: stopped, {reason}.", "dim")

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()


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
