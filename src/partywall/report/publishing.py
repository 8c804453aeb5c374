"""Judge a record, write its report and say so."""

from pathlib import Path

from rich.console import Console

from partywall.audit.record.trials import Record
from partywall.audit.verdict.findings import EXIT_STATUS
from partywall.audit.verdict.judging import judge
from partywall.report.files import open_trials, write_report
from partywall.report.terminal import print_report, say


def publish(record: Record, folder: Path | None) -> int:
    """Returns the exit status."""
    report, console = judge(record), Console()
    # The files come first, since printing ends the process if the output's reader has gone.
    try:
        if folder:
            write_report(folder, report)
    finally:
        print_report(console, report, has_a_page=bool(folder))
    if folder:
        say(console, f"Report: {folder / 'report.html'}")
    return EXIT_STATUS[report.verdict]


def publish_recording(record: Record, folder: Path | None) -> int:
    if folder:
        with open_trials(folder) as file:
            record.write_to(file)
    return publish(record, folder)
