from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(help="A report.json, or its folder.")]


def compare(before: Run, after: Run) -> None:
    """Show two runs side by side: leak and latency. Exits as the second run did."""
    from rich.console import Console

    from partywall.audit.verdict.findings import EXIT_STATUS
    from partywall.report.compare import print_comparison
    from partywall.report.files import read_report

    runs = {"before": read_report(before), "after": read_report(after)}
    print_comparison(Console(), runs)
    raise typer.Exit(EXIT_STATUS[runs["after"].verdict])
