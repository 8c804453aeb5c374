"""The output folder."""

import dataclasses
import itertools
import shutil
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from partywall.audit.record.trials import FORMAT
from partywall.audit.verdict.conclusion import conclude, with_credentials_noted
from partywall.audit.verdict.findings import Report
from partywall.errors import UserError
from partywall.report.document import render_json
from partywall.report.html import render_html
from partywall.report.junit import render_junit
from partywall.report.metrics import write_metrics
from partywall.report.sarif import render_sarif
from partywall.textfile import read_text
from partywall.wire.shape import Json

_TRIALS = "trials.jsonl"
_METRICS = "report.prom"
_RENDERERS = {
    "report.json": render_json,
    "report.html": render_html,
    "junit.xml": render_junit,
    "report.sarif": render_sarif,
}


class _Versioned(msgspec.Struct):
    format: int


def open_trials(folder: Path) -> BinaryIO:
    """Start a run in `folder`. An earlier run there moves to `earlier-N`, so nothing is overwritten."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if earlier := [folder / name for name in (_TRIALS, *_RENDERERS) if (folder / name).exists()]:
            aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            # A collector may read the metrics file at any time, so it stays until the next result replaces it.
            if (folder / _METRICS).exists():
                shutil.copy2(folder / _METRICS, aside)
        return (folder / _TRIALS).open("xb")
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None


def write_report(folder: Path, report: Report) -> None:
    try:
        for name, render in _RENDERERS.items():
            (folder / name).write_bytes(render(report))
        write_metrics(folder / _METRICS, report)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None


def read_report(path: Path) -> Report:
    """`path` is a `report.json` or its folder."""
    path = path / "report.json" if path.is_dir() else path
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) != FORMAT:
            raise UserError(f"{path} has format {version}, which this version does not read; upgrade Partywall")
        return _completed(msgspec.json.decode(text, type=Report), msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not a Partywall report: {error}") from None


def _completed(report: Report, stored: Json) -> Report:
    """Give an older report the fields that it lacks. Its `upper` was the bound that `advantage` is now."""
    channels = [
        finding
        if "advantage" in written["bits"]
        else msgspec.structs.replace(finding, bits=dataclasses.replace(finding.bits, advantage=finding.bits.upper))
        for finding, written in zip(report.channels, stored["channels"], strict=True)
    ]
    report = msgspec.structs.replace(report, channels=channels, run=with_credentials_noted(report.run))
    return report if report.summary else conclude(report)


def report_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Report)}
