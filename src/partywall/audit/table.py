"""Read trials from CSV as people save it. What cannot be read for certain is an error, never a guess."""

import csv
import io
import math
import re
import unicodedata
from datetime import UTC, datetime
from typing import NamedTuple

from partywall.errors import UserError

Row = tuple[int, list[str]]

_DELIMITERS = ",;\t|"
_SECRETS = {"0": 0, "1": 1, "miss": 0, "hit": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_ABSENT = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "timeout", "timed out", "error", "failed"}
_SENT_COLUMNS = ("sent_timestamp", "sent_at", "timestamp")
_COUNTER_COLUMNS = ("trial", "index")
_LABEL_COLUMNS = {"", "id", "row", "unnamed:_0", *_SENT_COLUMNS, *_COUNTER_COLUMNS}
_SUMMARY_ROW = re.compile(r"(grand |sub)?total|sum|mean|average|median", re.IGNORECASE)
_UNITS = {"": 1.0, "%": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "\u03bcs": 1e-6}
_NUMBER = re.compile(r"([-+]?[\d.,]*\d[.,]?(?:e[-+]?\d+)?)(%|s|ms|us|\u03bcs)?", re.ASCII | re.IGNORECASE)
_NEARLY_A_NUMBER = re.compile(r"\W{0,3}\d[\d.,]{0,30} ?\D{0,12}")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}


class Table(NamedTuple):
    secrets: list[int]
    columns: dict[str, list[float | None]]
    arms: tuple[str, str]
    notes: list[str]


def parse_table(text: str) -> Table:
    header, rows = _find_table(text)
    keys = [_key(name) for name in header]
    if keys.count("secret") > 1:
        raise UserError("two columns are named secret")
    notes: list[str] = []
    secret_at = keys.index("secret")
    if rows and _is_units_row(rows[0][1]):
        rows = rows[1:]
    rows = [row for row in (_trial_row(row, keys, notes) for row in rows) if row]
    if not rows:
        raise UserError("there are no trials under the header")
    rows = _in_sending_order(rows, keys, notes)
    secrets = [_secret(number, cells[secret_at]) for number, cells in rows]
    if len(set(secrets)) < 2:
        raise UserError("every trial has the same secret; both values are needed")
    columns: dict[str, list[float | None]] = {}
    for position, name in enumerate(header):
        if position == secret_at or keys[position] in _LABEL_COLUMNS:
            continue
        if (values := _numbers(name, [(number, cells[position]) for number, cells in rows])) is None:
            notes.append(f"The column {name!r} is not numeric and was left out.")
        else:
            columns[f"{name} ({position + 1})" if name in columns else name] = values
    if not columns:
        raise UserError("no column beside secret holds numbers")
    worded = rows[0][1][secret_at].lower() in ("hit", "miss")
    return Table(secrets, columns, ("miss", "hit") if worded else ("0", "1"), notes)


def _clean(cell: str) -> str:
    cell = unicodedata.normalize("NFKC", cell).replace("\u200b", "").replace("\ufeff", "").strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.strip("'")


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.lower())


def _find_table(text: str) -> tuple[list[str], list[Row]]:
    """The header is the first line with a cell named secret; titles may stand above it."""
    lines = text.split("\n")
    try:
        for skipped, line in enumerate(lines[:200]):
            for delimiter in _DELIMITERS:
                header = [
                    _clean(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                ]
                if len(header) > 1 and "secret" in map(_key, header):
                    body = io.StringIO("\n".join(lines[skipped + 1 :]))
                    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=False)
                    rows = [(skipped + 1 + reader.line_num, [_clean(cell) for cell in row]) for row in reader]
                    return header, rows
    except csv.Error as error:
        raise UserError(f"not valid CSV: {error}") from None
    raise UserError("no header line has a column named secret beside other columns")


def _is_units_row(cells: list[str]) -> bool:
    return not any(cell.lower() in _SECRETS or re.search(r"\d", cell) for cell in cells)


def _trial_row(row: Row, keys: list[str], notes: list[str]) -> Row | None:
    number, cells = row
    filled = [cell for cell in cells if cell]
    if not filled or [_key(cell) for cell in cells] == keys:
        return None
    cells = cells + [""] * (len(keys) - len(cells))
    has_secret = _read_secret(cells[keys.index("secret")]) is not None
    if filled[0].startswith(("#", "```")) and not has_secret and filled[0].lower() not in _ABSENT:
        return None
    if any("\n" in cell and len(cell.splitlines()) > 20 for cell in cells):
        raise UserError(f"a quotation mark above line {number} is never closed")
    if any(cells[len(keys) :]):
        raise UserError(f"line {number} has more cells than the header; quote numbers that hold the delimiter")
    is_footer = len(filled) == 1 and cells[0] and " " in cells[0] and not re.match(r"(?i)\d|hit|miss", cells[0])
    if not has_secret and (is_footer or _SUMMARY_ROW.fullmatch(filled[0].rstrip(":"))):
        notes.append(f"Line {number} is a total or a note, and was left out.")
        return None
    return number, cells


def _read_secret(cell: str) -> int | None:
    return _SECRETS.get(re.sub(r"[.,]0+$", "", cell.lower()))


def _secret(number: int, cell: str) -> int:
    if (secret := _read_secret(cell)) is None:
        raise UserError(f"line {number}: the secret is {cell[:40]!r}; it must be 0, 1, hit or miss")
    return secret


def _in_sending_order(rows: list[Row], keys: list[str], notes: list[str]) -> list[Row]:
    """Sort by the time sent, or else by the trial's number."""
    for name in (name for name in (*_SENT_COLUMNS, *_COUNTER_COLUMNS) if name in keys):
        cells = [(number, row[keys.index(name)]) for number, row in rows]
        try:
            order = _numbers(name, cells) or [_instant(cell) for _, cell in cells]
        except (UserError, ValueError, OverflowError):
            order = [None]
        if None in order:
            notes.append(f"The column {name!r} could not be read, so it was not used to order the trials.")
        elif name in _SENT_COLUMNS or len(set(order)) == len(order):
            return [row for _, row in sorted(zip(order, rows, strict=True), key=lambda pair: pair[0] or 0)]
    return rows


def _instant(cell: str) -> float | None:
    moment = datetime.fromisoformat(cell)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _numbers(name: str, cells: list[tuple[int, str]]) -> list[float | None] | None:
    """None for a column of text. A column that mixes numbers and text is an error."""
    parts = {
        number: _NUMBER.fullmatch(re.sub(r"[\s'\u2019]", "", cell).replace("\u2212", "-"))
        for number, cell in cells
        if cell.lower() not in _ABSENT
    }
    found = [match for match in parts.values() if match]
    nearly = sum(bool(_NEARLY_A_NUMBER.fullmatch(cell)) for _, cell in cells)
    if len(found) * 20 <= len(parts) and nearly * 2 <= len(parts):
        return None
    mark = _decimal_mark(name, [match[1] for match in found])
    values: list[float | None] = []
    for number, cell in cells:
        value = _number(parts[number], mark) if number in parts else None
        if number in parts and value is None:
            raise UserError(f"line {number}: {cell[:40]!r} in the column {name!r} is not a number like the others")
        values.append(value)
    return values


def _decimal_mark(name: str, numbers: list[str]) -> str:
    """The first number that can be read in only one way decides for its column."""
    for text in numbers:
        if "," in text and "." in text:
            return max(",.", key=text.rfind)
        for mark, other in (",.", ".,"):
            if mark in text and (text.count(mark) > 1 or not _GROUPED[mark].fullmatch(text)):
                return other if text.count(mark) > 1 else mark
    commas = [text for text in numbers if "," in text]
    # If all have a comma, the two readings differ only in scale, which changes no verdict.
    if 0 < len(commas) < len(numbers):
        raise UserError(f"{commas[0]!r} in the column {name!r} is ambiguous; save it without thousands separators")
    return "," if commas else "."


def _number(match: re.Match[str] | None, mark: str) -> float | None:
    if match is None:
        return None
    text, separator = match[1], "," if mark == "." else "."
    if separator in text and not _GROUPED[separator].fullmatch(text):
        return None
    try:
        value = float(text.replace(separator, "").replace(mark, "."))
    except ValueError:
        return None
    return value * _UNITS[(match[2] or "").lower()] if math.isfinite(value) else None
