"""Turn a CSV column into numbers."""

import math
import re
from contextlib import suppress
from datetime import timedelta

from pydantic import TypeAdapter

from partywall.errors import UserError

YES_NO = {"miss": 0, "hit": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
ABSENT = {"", "-", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "timeout", "timed out", "error", "failed"}
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}
_NUMBER = re.compile(r"([-+]?(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?(?:e[-+]?\d+)?)(%|[mun\u03bc]?s)?")
# Pydantic alone would take 01:30 for hours and minutes.
_DURATION = re.compile(r"(\d+ days?,? )?\d+:\d\d:\d\d.*|P.*")
_TIMEDELTA = TypeAdapter(timedelta)


def read_column(name: str, cells: dict[int, str]) -> list[float | None] | None:
    """Parse cells that are keyed by line number. An absent cell gives None, and so does a whole column of text."""
    present = {line: cell for line, cell in cells.items() if cell.lower() not in ABSENT}
    # One decimal mark has to suit the whole column.
    by_mark = [{line: read for line, cell in present.items() if (read := _read(cell, mark))} for mark in ".,"]
    best = max(by_mark, key=len)
    if len(best) * 20 <= len(present):
        return None
    first = min(best)
    for line, cell in present.items():
        if line not in best or best[line][1] != best[first][1]:
            raise UserError(f"line {line}: {cell[:40]!r} in {name!r} is unlike {cells[first]!r}; use one form and unit")
    if by_mark[0].keys() == by_mark[1].keys():
        # Two readings that differ only in scale give the same verdict.
        scales = {round(by_mark[1][line][0] / value, 6): line for line, (value, _) in best.items() if value}
        if len(scales) > 1:
            line = next(line for scale, line in scales.items() if scale != 1)
            raise UserError(f"line {line}: {cells[line]!r} in {name!r} is ambiguous; use no thousands separators")
    return [best[line][0] if line in best else None for line in cells]


def _read(cell: str, decimal_mark: str) -> tuple[float, str] | None:
    """Returns the value and its unit ("time" for seconds, "%" or ""), or None if the cell cannot be read."""
    if cell.lower() in YES_NO:
        return YES_NO[cell.lower()], ""
    text = re.sub(r"[\s'\u2019]", "", cell.lower()).replace("\u2212", "-")
    text = text.translate(str.maketrans(",.", ".,")) if decimal_mark == "," else text
    with suppress(ValueError):
        if _DURATION.fullmatch(cell):
            return _TIMEDELTA.validate_python(cell).total_seconds(), "time"
        if (match := _NUMBER.fullmatch(text)) and math.isfinite(value := float(match[1].replace(",", ""))):
            unit = match[2] or ""
            return (value * _SECONDS[unit], "time") if unit in _SECONDS else (value, unit)
    return None
