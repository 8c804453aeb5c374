"""The rows of a trace file, whatever its form: a table, JSON lines, or one JSON document."""

import contextlib
import csv
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, product
from typing import Any

Cells = dict[str, Any]
"""A row's cells are keyed by their columns' names. A nested field has a dotted name."""
Roles = Callable[[str], str | None]
"""This function returns the role of a column's name, or None unless a request needs that role."""
_TOP_LINES, _LONGEST_HEADER = 20, 20_000
csv.field_size_limit(1 << 27)  # A cell may hold a whole prompt.


def rows_of(lines: Iterator[str], role_of: Roles) -> Iterator[tuple[str, Cells]]:
    """Gives each row with its place in the file. Raises `ValueError`, which names the line."""
    top = list(islice(lines, _TOP_LINES))
    starts = [line[:_LONGEST_HEADER] for line in top]

    def named(candidate: tuple[int, str]) -> int:
        header = next(csv.reader(starts[candidate[0] :], delimiter=candidate[1]))
        return len({role_of(name) for name in header} - {None})

    # A table's header is the line near the top that names most columns. What is above it is a title.
    title, delimiter = max(product(range(len(top)), ",;\t|"), key=named, default=(0, ","))
    first = next((line.strip() for line in top if line.strip()), "")
    if not any(line.strip().startswith(("{", "[{")) or line.strip() == "[" for line in (first, *top[: title + 1])):
        return _table(chain(top[title:], lines), title, delimiter, role_of)
    if not (first.startswith("{") and first.endswith("}")):
        top += lines  # One document can only be read whole.
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            return ((f"entry {n}", row) for n, row in enumerate(_records(json.loads("\n".join(top)), role_of), 1))
    return _json_lines(chain(top, lines), role_of)


def _json_lines(lines: Iterable[str], role_of: Roles) -> Iterator[tuple[str, Cells]]:
    for number, line in enumerate(lines, 1):
        try:
            rows = list(_records(json.loads(line), role_of)) if line.strip() else []
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too deep")
            raise ValueError(f"line {number}: not valid JSON ({cause}); mend it or delete it") from None
        yield from ((f"line {number}" + f", entry {n}" * (len(rows) > 1), row) for n, row in enumerate(rows, 1))


def _records(node: Any, role_of: Roles) -> Iterator[Cells]:
    """An object with no time of its own is a wrapper. Its longest lists hold the rows, or are the columns."""
    cells = _flat(node) if isinstance(node, dict) else {"": node}
    lists = {name: value for name, value in cells.items() if isinstance(value, list)}
    if not lists or any(role_of(name) == "time" for name in cells.keys() - lists.keys()):
        yield cells
        return
    length = max(map(len, lists.values()))
    columns = {name: value for name, value in lists.items() if len(value) == length}
    shared = {name: value for name, value in cells.items() if name.startswith("resource.")}
    for row in zip(*columns.values(), strict=True):
        if len(columns) > 2:
            yield dict(zip(columns, row, strict=True))
        else:
            yield from (shared | each for inner in row for each in _records(inner, role_of))


def _flat(node: Cells, path: str = "") -> Cells:
    cells = {}
    for name, value in node.items():
        if isinstance(value, str) and value.startswith('{"'):
            with contextlib.suppress(json.JSONDecodeError, RecursionError):
                value = json.loads(value)
        match value:
            case [{"key": _, "value": _}, *_]:  # OpenTelemetry's attributes.
                value = {each.get("key"): each.get("value") for each in value if isinstance(each, dict)}
            case {"stringValue": inner} | {"intValue": inner} | {"doubleValue": inner}:
                value = inner
        cells.update(_flat(value, f"{path}{name}.") if isinstance(value, dict) else {f"{path}{name}": value})
    return cells


def _table(lines: Iterable[str], title: int, delimiter: str, role_of: Roles) -> Iterator[tuple[str, Cells]]:
    # The reader is strict, or a quote that is never closed would swallow the rest of the file.
    reader = csv.reader(
        (f"{line.strip(' ')}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows, number = ([cell.strip().strip("\ufeff\u200b") for cell in row] for row in reader), title + 1
    try:
        header = next(rows, [])
        if repeated := [name for name in header if role_of(name) and header.count(name) > 1]:
            raise csv.Error(f"two columns are named {repeated[0]}")
        needed = max((place for place, name in enumerate(header) if role_of(name)), default=0)
        while (number := title + reader.line_num + 1) and (row := next(rows, None)) is not None:
            # A comment needs the space after its #, since a spreadsheet's errors start with # too.
            if any(row) and row != header and not row[0].startswith(("# ", "```")):
                if len(row) <= needed or any(row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
                yield f"line {number}", _flat(dict(zip(header, row, strict=False)))
    except csv.Error as error:
        raise ValueError(f"line {number}: {error}") from None
