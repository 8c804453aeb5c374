"""Read a trace of requests, from any file whose columns give a time and two counts of tokens."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, groupby, islice, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from partywall.cost.trace_columns import Columns, Logged, parse_columns
from partywall.cost.trace_rows import rows_of
from partywall.errors import UserError
from partywall.textfile import read_lines

PREFIX_TOKENS = 512
"""Each id in a request's `prefix` stands for this many tokens of its prompt."""
_TIME_UNITS = {"s": 1.0, "ms": 1e-3, "ns": 1e-9}
_BATCH, _MOST_REQUESTS = 5000, 1_000_000
_LONGEST_SECONDS = 400 * 86400
_OPEN_SESSIONS, _CACHE_ROUNDING = 200, 128


class Request(NamedTuple):
    time: float
    """The time is in seconds from the trace's first request."""
    tenant: str
    """The tenant is empty if the trace names none."""
    prompt: int
    output: int
    prefix: tuple[int, ...] = ()
    """Equal ids stand for the same text, with the same text before it."""
    session: int = 0
    """The turns of one conversation have the same number. 0 means that the request is in no conversation."""


class Trace(NamedTuple):
    requests: list[Request]
    notes: list[str]


class Layout(NamedTuple):
    """This holds `--columns`, and `--time-unit` in seconds. What is not given is inferred from the file."""

    columns: Mapping[str, str] = {}
    time_unit: float | None = None


AS_FOUND = Layout()


def parse_layout(columns: str | None, time_unit: str | None) -> Layout:
    if time_unit and time_unit not in _TIME_UNITS:
        raise UserError(f"--time-unit takes one of {', '.join(_TIME_UNITS)}")
    return Layout(parse_columns(columns), _TIME_UNITS.get(time_unit or ""))


def read_trace(
    path: Path, layout: Layout = AS_FOUND, seconds: float | None = None, tenants: Collection[str] = ()
) -> Trace:
    """Only the earliest `seconds` are kept. With no tenant column, a user named in `tenants` is the tenant."""
    if path.is_char_device():
        raise UserError(f"{path} is a device, and not a file")
    columns, kept, left_out, unit = Columns(layout.columns, tenants), list[Logged](), Counter[str](), layout.time_unit
    found = _read(path, columns)
    while batch := list(islice(found, max(_BATCH, len(kept)))):
        left_out.update(each for each in batch if isinstance(each, str))
        kept = sorted([*kept, *(each for each in batch if isinstance(each, Logged))])
        if kept and (unit := unit or _unit_of(kept)) and seconds:
            end = bisect_right(kept, kept[0].time + seconds / unit, key=lambda each: each.time)
            left_out["come after --seconds"] += len(kept) - end
            del kept[end:]
        if len(kept) + (0 if path.is_file() else left_out.total()) > _MOST_REQUESTS:
            raise UserError(f"{path} has over {_MOST_REQUESTS:,} requests; save it as a file, and pass --seconds")
    if columns.missing and (kept or left_out):
        names = " or ".join(layout.columns.get(role) or role for role in sorted(columns.missing))
        how = "as in --columns time=NAME,prompt=NAME,output=NAME,tenant=NAME (the gateway's log needs --access-log)"
        raise UserError(f"{path}: no column is named {names}; name the file's own, {how}")
    left_out["repeat or sum up other rows"] = len(kept) - len(kept := _once_each(kept, columns.parents))
    notes = [f"{count:,} rows {reason}, and were left out." for reason, count in left_out.items() if count]
    notes += [f"The column {name[:80]} was not read; see --columns." for name in sorted(columns.unread)[:5]]
    if not (kept and unit):
        raise UserError(" ".join([f"{path} has no requests.", *notes]))
    if (kept[-1].time - (first := kept[0].time)) * unit > _LONGEST_SECONDS:
        raise UserError(f"{path} spans more than 400 days; check its times, or pass --time-unit")
    if is_apart := columns.cache_is_apart:
        notes.append("Its prompt column is taken to leave out the cache columns, so they were added to it.")
    kept = [
        each._replace(time=(each.time - first) * unit, prompt=each.prompt + is_apart * each.unplaced) for each in kept
    ]
    return Trace(_spread(list(_with_prefixes(kept))), notes)


def _read(path: Path, columns: Columns) -> Iterator[Logged | str]:
    try:
        for place, row in rows_of(read_lines(path), columns.needed_as):
            try:
                yield columns.read(row)
            except (ValueError, TypeError, OverflowError) as error:
                raise UserError(f"{path}, {place}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, {error}") from None


def _once_each(rows: list[Logged], parents: dict[str, str]) -> list[Logged]:
    """Drop repeated rows, since exports overlap, and outer spans, which repeat the tokens of the spans inside."""
    outer = set()
    for name in (each.id for each in rows):
        while (name := parents.get(name, "")) and name not in outer:
            outer.add(name)
    return [each for n, each in enumerate(rows) if each.id not in outer and not (n and each.id and each == rows[n - 1])]


def _with_prefixes(rows: list[Logged]) -> Iterator[Request]:
    """Gives a follow-up the prefix of the turn that it continues, so that it finds what a cache has kept of that.

    That turn is the conversation's latest whose prompt is not longer, or with no conversation the latest whose length
    matches the cached count. Cached tokens that continue no turn are taken for the tenant's common system prompt.
    """
    ids, has_counts = PREFIX_TOKENS // (_block_of(rows) or PREFIX_TOKENS), any(each.cached for each in rows)
    latest = defaultdict[tuple[str, str], list[Request]](list)
    for number, (time, tenant, prompt, output, prefix, conversation, cached, *_) in enumerate(rows, 1):
        if prefix or not (conversation or has_counts):
            prefix = prefix if ids == 1 else tuple(accumulate(prefix, lambda a, b: hash((a, b))))[ids - 1 :: ids]
            # Two blocks identify a session, since the first is often a system prompt that all requests have.
            yield Request(time, tenant, prompt, output, prefix, hash(prefix[:2]) if len(prefix) > 1 else 0)
            continue
        turns, blocks, session = latest[tenant, conversation], range(prompt // PREFIX_TOKENS), number
        prefix = tuple(hash((-1, block)) for block in blocks[: cached // PREFIX_TOKENS])
        for turn in reversed(turns):
            was_cached = cached and -_CACHE_ROUNDING < cached - turn.prompt <= turn.output
            if turn.prompt <= prompt and (conversation or was_cached):
                prefix, session = turn.prefix[: (cached if has_counts else prompt) // PREFIX_TOKENS], turn.session
                turns.remove(turn)
                break
        prefix += tuple(hash((number, block)) for block in blocks[len(prefix) :])
        turns[:] = *turns[-_OPEN_SESSIONS:], Request(time, tenant, prompt, output, prefix, session)
        yield turns[-1]


def _unit_of(requests: list[Logged]) -> float:
    """Infer the unit, in seconds: from a Unix time's size, or from Mooncake's whole milliseconds and large blocks."""
    if requests[0].time > 1e11:
        return float(1000 ** -round(math.log(requests[0].time / 1e9, 1000)))
    is_mooncake = _block_of(requests) == PREFIX_TOKENS and all(each.time.is_integer() for each in requests)
    return 1e-3 if is_mooncake and requests[0].time < 1e9 else 1.0


def _block_of(requests: list[Logged]) -> int | None:
    """Returns the tokens that each prefix id stands for: the least power of two with which the ids cover a prompt."""
    sizes = [each.prompt / len(each.prefix) for each in requests if each.prefix]
    return min(PREFIX_TOKENS, 1 << max(0, math.ceil(math.log2(median(sizes)) - 0.1))) if sizes else None


def _spread(requests: list[Request]) -> list[Request]:
    """Where a coarse clock gave most requests the time of another, they are spread evenly up to its next reading."""
    groups = [list(group) for _, group in groupby(requests, lambda request: request.time)]
    if not 1 < len(groups) < len(requests) / 2:
        return requests
    step = median(later[0].time - earlier[0].time for earlier, later in pairwise(groups))
    return sorted(
        each._replace(time=each.time + step * i / len(group)) for group in groups for i, each in enumerate(group)
    )
