"""Open any file that `analyze` reads, as a record."""

import platform
from pathlib import Path

import msgspec

from partywall import __version__
from partywall.audit.record import FORMAT, Record, Run, Setup, Trial, parse_record
from partywall.audit.settings import Settings
from partywall.audit.table import Table, parse_table
from partywall.errors import UserError
from partywall.textfile import read_text


class _GuProbe(msgspec.Struct):
    sent_timestamp: float
    client_time: float | None
    server_time: float | None = None


class _GuRun(msgspec.Struct):
    cache_hit: list[_GuProbe]
    cache_miss: list[_GuProbe]


def open_recording(path: Path) -> Record:
    text = read_text(path)
    try:
        if not text.strip():
            raise UserError("the file is empty")
        if not text.lstrip().startswith(("{", "[")):
            return _imported(path, "recording", parse_table(text))
        if '"cache_hit"' in text or '"type"' not in text:
            return _imported(path, "cache", _parse_gu(text))
        return parse_record(text)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _parse_gu(text: str) -> Table:
    try:
        run = msgspec.json.decode(text, type=_GuRun)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"not trials.jsonl, nor a recording in the format of Gu et al.: {error}") from None
    probes = [(probe, secret) for secret, arm in enumerate((run.cache_miss, run.cache_hit)) for probe in arm]
    probes.sort(key=lambda pair: pair[0].sent_timestamp)
    columns = {name: [getattr(probe, name) for probe, _ in probes] for name in ("client_time", "server_time")}
    filled = {name: column for name, column in columns.items() if any(value is not None for value in column)}
    if not (filled and run.cache_hit and run.cache_miss):
        raise UserError("cache_hit and cache_miss must each list timed probes")
    return Table([secret for _, secret in probes], filled, ("miss", "hit"), [])


def _imported(path: Path, channel: str, table: Table) -> Record:
    notes = [
        "Recorded elsewhere: no control shows that the experiment could have found a leak.",
        *table.notes,
    ]
    run = Run(
        FORMAT,
        __version__,
        platform.python_version(),
        "",
        path.name,
        Settings((channel,)),
        [channel],
        imported=True,
        notes=notes,
    )
    record = Record(run)
    remedy = "Run `partywall audit` on the server for the remedy that suits its engine."
    question = f"whether a trial's secret was {table.arms[0]} or {table.arms[1]}"
    record.add(Setup(channel, question, table.arms, "recorded observer", list(table.columns), {}, remedy))
    for index, (secret, *values) in enumerate(zip(table.secrets, *table.columns.values(), strict=True)):
        observation = dict(zip(table.columns, values, strict=True))
        record.add(Trial(channel, index, secret, observation, served=any(value is not None for value in values)))
    return record
