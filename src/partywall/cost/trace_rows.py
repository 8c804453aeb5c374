"""The rows of a trace file, whatever its form: a table, JSON lines, a JSON list, or a JSON object of columns."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, product
from typing import Any

Row = tuple[str, dict[str, Any]]
"""Where it stands, and its cells by their columns' names."""
_TOP_LINES = 20


def plain_name(cell: str) -> str:
    return re.sub(r"[^a-z]", "", cell.lower())


def rows_of(lines: Iterable[str], known: Collection[str]) -> Iterator[Row]:
    """`known` are plain names by which a table's header is found. Raises `ValueError`, which names the line."""
    rest = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    top = dict(islice(rest, _TOP_LINES))
    if not any(line.lstrip().startswith(("{", "[{")) or line.strip() == "[" for line in top.values()):
        return _table(top, rest, known)
    first = next(iter(top.values())).strip()
    if len(top) > 1 and first.startswith("{") and first.endswith("}"):
        return _json_lines(chain(top.items(), rest))
    # One document can only be read whole.
    whole = top | dict(rest)
    try:
        return _document(json.loads("\n".join(whole.values())))
    except (json.JSONDecodeError, RecursionError):
        return _json_lines(whole.items())


def _document(document: Any) -> Iterator[Row]:
    if isinstance(document, dict):
        columns = {name: cells for name, cells in document.items() if isinstance(cells, list) and name != "hash_ids"}
        count = max(map(len, columns.values()), default=0)
        columns = {name: cells for name, cells in columns.items() if len(cells) == count}
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        document = rows if len(columns) > 2 else [document]
    for number, row in enumerate(document, 1):
        yield _as_row(f"{'line' if len(document) == 1 else 'entry'} {number}", row)


def _json_lines(lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
    for number, line in lines:
        try:
            row = json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too deep")
            raise ValueError(f"line {number}: not valid JSON ({cause}); mend it or delete it") from None
        yield _as_row(f"line {number}", row)


def _as_row(place: str, row: Any) -> Row:
    if not isinstance(row, dict):
        raise ValueError(f"{place}: it is not a JSON object")
    return place, row


def _table(lines: dict[int, str], rest: Iterable[tuple[int, str]], known: Collection[str]) -> Iterator[Row]:
    def named(candidate: tuple[int, str]) -> int:
        return sum(plain_name(cell) in known for cell in _cells(candidate[0], lines[candidate[0]], candidate[1]))

    # The header is the line near the top that names most columns. What is above it is a title.
    top, delimiter = max(product(lines, ",;\t|"), key=named, default=(1, ","))
    header = _cells(top, lines.get(top, ""), delimiter)
    if repeated := [name for name in header if plain_name(name) in known and header.count(name) > 1]:
        raise ValueError(f"line {top}: two columns are named {repeated[0]}")
    yield f"line {top}", dict.fromkeys(header)
    needed = max((place for place, name in enumerate(header) if plain_name(name) in known), default=0)
    for number, line in chain(lines.items(), rest):
        # With the space, since a spreadsheet's errors start with # too.
        if number <= top or line.lstrip().startswith(("# ", "```")):
            continue
        if (row := _cells(number, line, delimiter)) == header or not any(row):
            continue
        if len(row) <= needed or any(row[len(header) :]):
            raise ValueError(f"line {number}: it has {len(row)} cells, and the header has {len(header)}")
        yield f"line {number}", dict(zip(header, row, strict=False))


def _cells(number: int, line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise ValueError(f"line {number}: {error}") from None
    return [cell.strip().strip("\ufeff\u200b") for cell in row]
