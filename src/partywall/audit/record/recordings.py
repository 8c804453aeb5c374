"""Open any file that `analyze` reads, as a record."""

import json
import platform
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from partywall import __version__
from partywall.audit.record.derived import DIFFERENCES, NEXT_TRIAL
from partywall.audit.record.table import Table, parse_table
from partywall.audit.record.trials import FORMAT, Record, Run, Setup, Trial, parse_record
from partywall.audit.settings import Settings
from partywall.errors import UserError
from partywall.textfile import read_text

# Shuffled labels allow only a weaker bound than the audit's own coin flips do.
IMPORTED_RESOLUTION = 0.35
_RECORD_LINE = re.compile(r'^ *\{.*"type"\s*:\s*"(run|experiment|trial|stop|surface|offered)"', re.MULTILINE)


class _GuProbe(msgspec.Struct):
    sent_timestamp: float
    client_time: float | None
    server_time: float | None = None


class _GuConfig(msgspec.Struct):
    n_samples: int = 0


class _GuRun(msgspec.Struct):
    cache_hit: list[_GuProbe]
    cache_miss: list[_GuProbe]
    config: _GuConfig | None = None


_GU_PARTS = {*_GuRun.__struct_fields__, "victim", "stats", "args"}
_GU_SIZES = {"n_prompt_tokens", "n_completion_tokens"}


def open_recording(path: Path, ignore: Iterable[str] = ()) -> Record:
    """`ignore` names the columns that the user declares to be no observables."""
    text, ignored = read_text(path), list(dict.fromkeys(ignore))
    try:
        if not text.strip():
            raise UserError("the file is empty")
        if _RECORD_LINE.search(text):
            if ignored:
                raise UserError("trials.jsonl lists its own observables; leave out --ignore")
            return parse_record(text)
        if text.lstrip().startswith(("{", "[")):
            return _imported(path, "cache", _parse_gu(text, ignored), ignored)
        return _imported(path, "recording", parse_table(text, ignored), ignored)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _parse_gu(text: str, ignored: list[str]) -> Table:
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=lambda _: None)
        run = msgspec.convert(document, _GuRun)
    except (ValueError, RecursionError) as error:
        raise UserError(f"not trials.jsonl, nor a recording in the format of Gu et al.: {error}") from None
    fields = {name for arm in ("cache_hit", "cache_miss") for probe in document[arm] for name in probe}
    extra = (fields - {*_GuProbe.__struct_fields__, *_GU_SIZES}) | (document.keys() - _GU_PARTS)
    timings = ("client_time", "server_time")
    if unknown := set(ignored) - extra - set(timings):
        raise UserError(f"cannot ignore {min(unknown)!r}; the choices are {[*timings, *sorted(extra)]}")
    notes = [f"The field {name!r} gives a request's size, and was not judged." for name in sorted(fields & _GU_SIZES)]
    unread = [
        f"The field {name!r} is not in the format of Gu et al. Use a CSV to judge it, or pass --ignore {name!r}."
        for name in sorted(extra - set(ignored))
    ]
    if run.config and min(len(run.cache_hit), len(run.cache_miss)) < run.config.n_samples:
        unread.append(f"Probes are missing: config.n_samples promises {run.config.n_samples} hits and as many misses.")
    probes = [(probe, secret) for secret, arm in enumerate((run.cache_miss, run.cache_hit)) for probe in arm]
    probes.sort(key=lambda pair: pair[0].sent_timestamp)
    columns = {name: [getattr(probe, name) for probe, _ in probes] for name in timings if name not in ignored}
    filled = {name: column for name, column in columns.items() if any(value is not None for value in column)}
    if not (filled and run.cache_hit and run.cache_miss):
        raise UserError("cache_hit and cache_miss must each list timed probes")
    return Table([secret for _, secret in probes], filled, ("miss", "hit"), notes, unread)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON reader would keep only the last value of a repeated name."""
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise UserError(f"{name!r} is given twice in one object; keep one")
        members[name] = value
    return members


def _imported(path: Path, channel: str, table: Table, ignored: list[str]) -> Record:
    notes = [
        "Recorded elsewhere: no control shows that the experiment could have found a leak.",
        *(f"The column {name!r} was left out by --ignore." for name in ignored),
        *table.notes,
    ]
    run = Run(
        FORMAT,
        __version__,
        platform.python_version(),
        "",
        path.name,
        Settings((channel,), resolution=IMPORTED_RESOLUTION),
        [channel],
        imported=True,
        notes=notes,
        unread=table.unread,
        screens=[f"{channel}/{way}" for way in (NEXT_TRIAL, DIFFERENCES)[: len(table.columns)]],
    )
    record = Record(run)
    remedy = "Run `partywall audit` on the server for the remedy that suits its engine."
    question = f"whether a trial's secret was {table.arms[0]} or {table.arms[1]}"
    record.add(Setup(channel, question, table.arms, "recorded observer", list(table.columns), {}, remedy))
    for index, (secret, *values) in enumerate(zip(table.secrets, *table.columns.values(), strict=True)):
        observation = dict(zip(table.columns, values, strict=True))
        record.add(Trial(channel, index, secret, observation, served=any(value is not None for value in values)))
    return record
