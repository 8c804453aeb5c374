"""Read a trace of requests: Azure's or a plain CSV, Mooncake's JSON lines, or the gateway's access log."""

import csv
import json
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby, pairwise, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from partywall.errors import UserError
from partywall.textfile import read_text

PREFIX_TOKENS = 512
"""Mooncake has an id for each so many tokens of a prompt."""
_COLUMNS = {
    "time": ("time", "timestamp", "arrived", "arrival", "seconds", "times"),
    "tenant": ("tenant", "team"),
    "prompt tokens": ("prompttokens", "contexttokens", "inputtokens", "inputlength", "prompt"),
    "output tokens": ("outputtokens", "generatedtokens", "completiontokens", "outputlength", "output"),
}
_TOP_LINES = 20
_MOST_TOKENS = 10**9
_LONGEST_SECONDS = 400 * 86400
_COUNT = re.compile(r"(\d{1,3}(?:[, '\u00a0\u202f]\d{3})+|\d+)(?:\.0+)?")


class Request(NamedTuple):
    time: float
    """Seconds from the trace's first request."""
    tenant: str
    """Empty if the trace names none."""
    prompt: int
    output: int
    prefix: tuple[int, ...] = ()
    """Equal ids in the same place are the same text."""


class Trace(NamedTuple):
    requests: list[Request]
    uncounted: int = 0
    """Lines of an access log with no token counts: refusals, hang-ups and routes that make no text."""


def read_trace(path: Path) -> Trace:
    lines = {number: line for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
    is_json = any(line.lstrip().startswith("{") for line in list(lines.values())[:_TOP_LINES])
    try:
        found = list(_json_lines(lines) if is_json else _rows(lines))
    except ValueError as error:
        raise UserError(f"{path}, {error}") from None
    requests = sorted(request for request in found if request)
    if not requests:
        raise UserError(f"{path} has no requests; of the gateway's log, only lines from --access-log count")
    first = requests[0].time
    if requests[-1].time - first > _LONGEST_SECONDS:
        raise UserError(f"{path} spans more than 400 days; give its times in seconds, or as ISO 8601")
    requests = [request._replace(time=request.time - first) for request in requests]
    return Trace(_spread(requests), found.count(None))


def _json_lines(lines: dict[int, str]) -> Iterator[Request | None]:
    for number, line in lines.items():
        try:
            fields = json.loads(line)
            if not isinstance(fields, dict):
                raise ValueError("it is not a JSON object")
            if fields.get("event", "request") == "request":
                yield _from_json(fields)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: not valid JSON ({error.msg}); mend it or delete it") from None
        except KeyError as error:
            raise ValueError(f"line {number}: it has no {error.args[0]}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"line {number}: {error}") from None


def _from_json(line: dict[str, Any]) -> Request | None:
    if "event" not in line:
        prefix = tuple(map(int, line.get("hash_ids") or ()))
        counts = _count(line["input_length"], "input_length"), _count(line["output_length"], "output_length")
        return Request(_seconds(line["timestamp"]) / 1000, str(line.get("tenant", "")), *counts, prefix)
    if not line.get("output_tokens"):
        return None
    counts = _count(line["prompt_tokens"], "prompt_tokens"), _count(line["output_tokens"], "output_tokens")
    return Request(_seconds(line["arrived"]), str(line["tenant"]), *counts)


def _rows(lines: dict[int, str]) -> Iterator[Request]:
    top, delimiter = _heading(lines)
    header = _cells(top, lines.get(top, ""), delimiter)
    places = _places(header, top)
    for number, line in lines.items():
        # With the space, since a spreadsheet's errors start with # too.
        if number <= top or line.lstrip().startswith(("# ", "```")):
            continue
        if (row := _cells(number, line, delimiter)) == header or not any(row):
            continue
        if len(row) <= max(places.values()) or any(row[len(header) :]):
            raise ValueError(f"line {number}: it has {len(row)} cells, and the header has {len(header)}")
        try:
            prompt, output = (_count(row[places[name]], name) for name in ("prompt tokens", "output tokens"))
            tenant = row[places["tenant"]] if "tenant" in places else ""
            yield Request(_seconds(row[places["time"]]), tenant, prompt, output)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None


def _heading(lines: dict[int, str]) -> tuple[int, str]:
    """The line near the top that names most columns, and its delimiter. What is above it is a title."""

    def named(candidate: tuple[int, str]) -> int:
        cells = _cells(candidate[0], lines[candidate[0]], candidate[1])
        return sum(_name(cell) in spellings for cell in cells for spellings in _COLUMNS.values())

    return max(product(list(lines)[:_TOP_LINES], ",;\t|"), key=named, default=(1, ","))


def _cells(number: int, line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error as error:
        raise ValueError(f"line {number}: {error}") from None
    return [cell.strip().strip("\ufeff\u200b") for cell in row]


def _name(cell: str) -> str:
    return re.sub(r"[^a-z]", "", cell.lower())


def _places(header: list[str], line: int) -> dict[str, int]:
    names, places = list(map(_name, header)), {}
    for column, spellings in _COLUMNS.items():
        found = [place for place, name in enumerate(names) if name in spellings]
        if len(found) > 1:
            raise ValueError(f"line {line}: {' and '.join(header[place] for place in found)} could each be {column}")
        if found:
            places[column] = found[0]
        elif column != "tenant":
            raise ValueError(f"line {line}: no column is named {column}; the header must name {', '.join(_COLUMNS)}")
    return places


def _count(value: object, name: str) -> int:
    text = str(value)
    if re.fullmatch(r"\d(\.\d+)?E\+?0?\d", text, re.IGNORECASE):
        text = f"{float(text):.6f}"
    match = _COUNT.fullmatch(text)
    if not match or (count := int(re.sub(r"\D", "", match[1]))) > _MOST_TOKENS:
        raise ValueError(f"{name} is {str(value)[:40]!r}; it must be a whole number")
    return max(1, count)


def _seconds(value: object) -> float:
    text = str(value)
    try:
        if re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", text, re.IGNORECASE):
            seconds = float(text.replace(",", "."))
        else:
            moment = datetime.fromisoformat(text)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError(f"the time is {text[:40]!r}; it must be seconds, or ISO 8601 such as 2026-01-31 12:00:00.5")
    return seconds


def _spread(requests: list[Request]) -> list[Request]:
    """Where a coarse clock gave most requests the time of another, they are spread evenly up to its next reading."""
    groups = [list(group) for _, group in groupby(requests, lambda request: request.time)]
    if not 1 < len(groups) < len(requests) / 2:
        return requests
    step = median(later[0].time - earlier[0].time for earlier, later in pairwise(groups))
    return sorted(
        each._replace(time=each.time + step * i / len(group)) for group in groups for i, each in enumerate(group)
    )
