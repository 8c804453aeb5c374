from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from partywall.cli.options import Rate, fraction


def analyze(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="trials.jsonl, the JSON of Gu et al., or a CSV.")],
    alpha: Annotated[float | None, Option(callback=fraction, help="[default: the run's own, or 0.001]")] = None,
    out: Annotated[Path | None, Option(help="Also write the report to this folder.")] = None,
    resolution: Annotated[float | None, Option(callback=fraction, help="[default: the run's own, or 0.35]")] = None,
    rate: Rate = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column that is no observable. May be repeated.")
    ] = None,
) -> None:
    """Judge recorded trials. Exits as audit does."""
    from partywall.audit.record.recordings import open_recording
    from partywall.report.publishing import publish_recording

    record = open_recording(file, ignore or [])
    record.override(alpha=alpha, resolution=resolution, query_rate=rate)
    raise typer.Exit(publish_recording(record, out))
