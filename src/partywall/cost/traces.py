"""Read a trace of requests, from any file whose columns give a time and two counts of tokens."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import accumulate, groupby, islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from partywall.cost.trace_rows import Row, plain_name, rows_of
from partywall.errors import UserError
from partywall.textfile import read_lines

PREFIX_TOKENS = 512
"""A request has an id for each so many tokens of its prompt."""
TIME_UNITS = {"s": 1.0, "ms": 1e-3, "ns": 1e-9}
_COLUMNS = {
    "time": "time timestamp arrived arrival seconds times starttime starttimes",
    "tenant": "tenant team teamid",
    "prompt tokens": "prompttokens contexttokens inputtokens inputlength prompt requesttokens inputlens "
    "genaitokensinput",
    "output tokens": "outputtokens generatedtokens completiontokens outputlength output responsetokens outputlens "
    "genaitokensoutput",
}
_HOW_TO_NAME = "name the file's own columns, as in --columns time=NAME,prompt=NAME,output=NAME,tenant=NAME"
_BATCH, _MOST_REQUESTS = 5000, 1_000_000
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
    """Lines of a log with no token counts: refusals, hang-ups and routes that make no text."""
    later: int = 0


class Layout(NamedTuple):
    """What the user has said of the file."""

    columns: Mapping[str, str] = {}
    time_unit: str | None = None


AS_FOUND = Layout()


def parse_layout(columns: str | None, time_unit: str | None) -> Layout:
    if time_unit and time_unit not in TIME_UNITS:
        raise UserError(f"--time-unit takes one of {', '.join(TIME_UNITS)}")
    named = {}
    for pair in columns.split(",") if columns else ():
        role, _, name = pair.partition("=")
        found = [column for column, spellings in _COLUMNS.items() if plain_name(role) in spellings.split()]
        if not (found and name.strip()):
            raise UserError(f"--columns cannot read {pair!r}; {_HOW_TO_NAME}")
        named[found[0]] = name.strip()
    return Layout(named, time_unit)


def read_trace(path: Path, layout: Layout = AS_FOUND, seconds: float | None = None) -> Trace:
    """It keeps only the first `seconds`, wherever in the file they stand."""
    if path.is_char_device():
        raise UserError(f"{path} is a device, and not a file")
    known = {*" ".join(_COLUMNS.values()).split(), *map(plain_name, layout.columns.values())}
    found, requests = _requests(rows_of(read_lines(path), known), layout), list[Request]()
    rows, counted, unit = 0, 0, TIME_UNITS.get(layout.time_unit or "")
    try:
        while batch := list(islice(found, max(_BATCH, len(requests)))):
            rows, counted = rows + len(batch), counted + len(batch) - batch.count(None)
            requests = sorted([*requests, *filter(None, batch)])
            if requests and (unit := unit or _unit_of(requests)) and seconds:
                del requests[bisect_right(requests, requests[0].time + seconds / unit, key=lambda each: each.time) :]
            if (len(requests) if path.is_file() else rows) > _MOST_REQUESTS:
                raise UserError(f"{path} has over {_MOST_REQUESTS:,} requests; save it as a file, and pass --seconds")
    except ValueError as error:
        raise UserError(f"{path}, {error}") from None
    if not (requests and unit):
        raise UserError(f"{path} has no requests; of the gateway's log, only lines from --access-log count")
    first = requests[0].time
    if (requests[-1].time - first) * unit > _LONGEST_SECONDS:
        raise UserError(f"{path} spans more than 400 days; check its times, or pass --time-unit")
    requests = [request._replace(time=(request.time - first) * unit) for request in requests]
    return Trace(_spread(_in_common_blocks(requests)), rows - counted, counted - len(requests))


def _unit_of(requests: list[Request]) -> float:
    """A time of day shows its unit by its size. Mooncake counts whole milliseconds, and has large blocks."""
    if requests[0].time > 1e11:
        return float(1000 ** -round(math.log(requests[0].time / 1e9, 1000)))
    is_mooncake = _block_of(requests) == PREFIX_TOKENS and all(each.time.is_integer() for each in requests)
    return 1e-3 if is_mooncake and requests[0].time < 1e9 else 1.0


def _block_of(requests: list[Request]) -> int | None:
    """How many tokens each of the file's ids stands for: the least power of two with which the ids cover a prompt."""
    sizes = [each.prompt / len(each.prefix) for each in requests if each.prefix]
    return min(PREFIX_TOKENS, 1 << max(0, math.ceil(math.log2(median(sizes)) - 0.1))) if sizes else None


def _in_common_blocks(requests: list[Request]) -> list[Request]:
    if (ids := PREFIX_TOKENS // (_block_of(requests) or PREFIX_TOKENS)) == 1:
        return requests
    chains = (tuple(accumulate(each.prefix, lambda a, b: hash((a, b))))[ids - 1 :: ids] for each in requests)
    return [each._replace(prefix=chain) for each, chain in zip(requests, chains, strict=True)]


def _requests(rows: Iterable[Row], layout: Layout) -> Iterator[Request | None]:
    by_header: dict[tuple[str, ...], dict[str, str]] = {}
    for place, row in rows:
        try:
            if "event" in row and "level" in row and (row["event"] != "request" or not row.get("output_tokens")):
                yield from [None] * (row["event"] == "request")
                continue
            if (header := tuple(row)) not in by_header:
                by_header[header] = _names_in(header, layout)
            names = by_header[header]
            if row[names["output tokens"]] is not None:
                yield _request(row, names)
            elif any(value is not None for value in row.values()):
                yield None
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{place}: {error}") from None


def _request(row: dict[str, Any], names: dict[str, str]) -> Request:
    prompt, output = (_count(row[names[column]], column) for column in ("prompt tokens", "output tokens"))
    tenant = str(row[names["tenant"]] or "") if "tenant" in names else ""
    prefix = tuple(map(int, ids)) if isinstance(ids := row.get("hash_ids"), list) else ()
    return Request(_seconds(row[names["time"]]), tenant, prompt, output, prefix)


def _names_in(header: tuple[str, ...], layout: Layout) -> dict[str, str]:
    if "event" in header and "level" in header:
        # The gateway's own log also has the time at which a line was written, and a reply's seconds.
        header = tuple(name for name in header if name not in ("time", "seconds"))
    names = {}
    for column, spellings in _COLUMNS.items():
        asked = layout.columns.get(column)
        found = [name for name in header if (name == asked if asked else plain_name(name) in spellings.split())]
        if len(found) > 1:
            raise ValueError(f"{' and '.join(found)} could each be {column}; {_HOW_TO_NAME}")
        if found:
            names[column] = found[0]
        elif asked or column != "tenant":
            raise ValueError(f"no column is named {asked or column}; {_HOW_TO_NAME}")
    return names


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
