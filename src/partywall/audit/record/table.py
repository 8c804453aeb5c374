"""Read trials from CSV. Every row or column that is left out is reported."""

import csv
import re
import unicodedata
from datetime import datetime
from itertools import pairwise, product
from typing import Any, NamedTuple

from partywall.audit.record.cells import ABSENT, YES_NO, read_column
from partywall.errors import UserError

_ORDERING = ("sent_timestamp", "sent_at", "timestamp", "trial", "index")
_REMARK = re.compile(r"#(?!n/a)|```|((grand |sub)?total|sum|mean|average|median)\b", re.IGNORECASE)


class Table(NamedTuple):
    secrets: list[int]
    columns: dict[str, list[float | None]]
    arms: tuple[str, str]
    notes: list[str]
    unread: list[str]


def parse_table(text: str, ignore: list[str]) -> Table:
    notes: list[str] = []
    unread: list[str] = []
    header, rows = _trial_rows(text.split("\n"), notes, unread)
    columns: dict[str, dict[int, str]] = {}
    for at, name in enumerate(header):
        name = f"{name} ({at + 1})" if name in columns else name or f"column {at + 1}"
        columns[name] = {line: row[at] for line, row in rows.items()}
    labels = columns.pop(next(name for name in header if _key(name) == "secret"))
    if len({_secret(label) for label in labels.values()}) < 2:
        raise UserError("there are no trials, or all have the same secret; both values are needed")
    for name in ignore:
        if columns.pop(name, None) is None:
            raise UserError(f"cannot ignore {name!r}; the columns are {list(columns)}")
    lines = _in_order(columns, unread) or list(rows)
    observed = {}
    for name, cells in columns.items():
        # Pandas and R number the rows in a first column with no name.
        counts = name == "column 1" and {str(n) for n in range(1, len(rows))} <= set(cells.values())
        if counts or _key(name) in ("id", "row", "unnamed:_0", *_ORDERING):
            notes.append(f"The column {name!r} labels the trials, and was not judged.")
        elif values := read_column(name, {line: cells[line] for line in lines}):
            observed[name] = values
        elif any(cells.values()):
            unread.append(f"The column {name!r} could not be read. Make it numbers, or pass --ignore {name!r}.")
    if not observed:
        raise UserError("no column beside secret holds numbers, durations, or yes and no")
    arms = ("miss", "hit") if labels[lines[0]].lower() in ("hit", "miss") else ("0", "1")
    return Table([_secret(labels[line]) or 0 for line in lines], observed, arms, notes, unread)


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("\u200b", "").replace("\ufeff", "")
    return cell.strip().removeprefix('="').strip("'\"")


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.lower())


def _secret(cell: str) -> int | None:
    return {"0": 0, "1": 1, **YES_NO}.get(re.sub(r"[.,]0+$", "", cell.lower()))


def _split(lines: list[str], delimiter: str, first: int = 1) -> dict[int, list[str]]:
    """Returns each row's cells, keyed by the line on which the row starts."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows, line = {}, first
    try:
        for row in reader:
            rows[line], line = [_clean(cell) for cell in row], first + reader.line_num
    except csv.Error as error:
        raise UserError(f"line {line}: {error}; is a quotation mark left open?") from None
    return rows


def _is_value(cell: str) -> bool:
    return bool(re.match(r"[-+.]?\d", cell)) or cell.lower() in {*ABSENT, *YES_NO} - {"", "-"}


def _trial_rows(lines: list[str], notes: list[str], unread: list[str]) -> tuple[list[str], dict[int, list[str]]]:
    for top, delimiter in product(range(1, min(len(lines), 200) + 1), ",;\t|"):
        header = _split([lines[top - 1]], delimiter, top)[top]
        if len(header) > 1 and (keys := list(map(_key, header))).count("secret") == 1:
            break
    else:
        raise UserError("no header line has one column named secret beside other columns")
    at, padding = keys.index("secret"), [""] * len(header)

    def like_a_trial(line: int) -> bool:
        cells = _split([lines[line - 1].lstrip("# ")], delimiter, line)[line] + padding
        return _secret(cells[at]) is not None and sum(map(_is_value, cells)) > 1

    body = _split(lines[top:], delimiter, top + 1)
    for start, end in pairwise([*body, len(lines) + 1]):
        if any(map(like_a_trial, range(start + 1, end))):
            raise UserError(f"line {start}: a quotation mark swallows the trials below; close or remove it")
    rows, skipped = {}, [line for line in range(1, top) if lines[line - 1].strip(delimiter + " ")]
    for line, cells in body.items():
        if _secret(secret := (cells + padding)[at]) is not None:
            if any(cells[len(header) :]):
                raise UserError(f"line {line} has more cells than the header; quote cells that hold the delimiter")
            rows[line] = cells + padding
        elif any(map(_is_value, cells)) and not _REMARK.match(next(filter(None, cells))):
            raise UserError(f"line {line}: the secret is {secret[:40]!r}; it must be 0, 1, hit or miss")
        elif any(cells) and cells != header:
            skipped.append(line)
    if short := [line for line in rows if len(body[line]) < len(header)]:
        notes.append(f"Rows cut short: {len(short)}, from line {short[0]}. Their missing cells count as absent.")
    first, last = min(rows, default=0), max(rows, default=0)
    for line in skipped:
        # A lone word at the end may be a trial that a crash cut short.
        if first < line < last or like_a_trial(line) or (line == len(lines) and lines[-1].isalpha()):
            unread.append(f"Line {line} was left out, and may be a trial. Restore it or delete it.")
        else:
            notes.append(f"Line {line} is not a trial, and was left out.")
    return header, rows


def _in_order(columns: dict[str, dict[int, str]], unread: list[str]) -> list[int]:
    """Returns the line numbers sorted by time sent, or else by trial number, or [] if no column orders them."""
    for name in (name for key in _ORDERING for name in columns if _key(name) == key):
        cells = columns[name]
        try:
            order: list[Any] = read_column(name, cells) or [datetime.fromisoformat(cell) for cell in cells.values()]
            ordered = sorted(zip(order, cells, strict=True))  # An absent cell raises TypeError.
        except (UserError, ValueError, TypeError):
            unread.append(f"The column {name!r} cannot order the trials. Use numbers or ISO 8601, or --ignore it.")
            continue
        if _key(name) not in ("trial", "index") or len(set(order)) == len(order):
            return [line for _, line in ordered]
    return []
