"""Coverage-guided fuzzing of the project's parsers: `python -m tools.fuzz TARGET -max_total_time=300`.

It needs `atheris`. Each target may fail only in the way that its callers handle.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["partywall"]):
    from partywall.audit.record.recordings import open_recording
    from partywall.audit.verdict.judging import judge
    from partywall.controls.padding.buffer import ReplyBuffer
    from partywall.controls.windows.continuation import is_plain_text
    from partywall.errors import UserError
    from partywall.gateway.refusal import Refusal
    from partywall.gateway.request.parsing import rebuilt
    from partywall.wire.dialect import Heading
    from partywall.wire.overrides import FieldRules
    from partywall.wire.routes import DIALECTS
    from partywall.wire.shape import Kinds, Using
    from partywall.wire.sse import EventParser, WireError

SCRATCH = Path(tempfile.mkdtemp()) / "recording"
STAMP = Heading("id", 0, "model")
ODD_VALUES = [
    None,
    True,
    -1,
    10**30,
    0.5,
    "",
    "data:",
    "assistant",
    [],
    {},
    [None],
    [[]],
    "response.x.delta",
    "text_delta",
]
CELLS = [
    "secret",
    "t",
    "timestamp",
    "trial",
    "0",
    "1",
    "hit",
    "1e400",
    "1,5",
    "1.234,5",
    "5 ms",
    "NA",
    "#",
    '"',
    ",",
    ";",
    "\n",
    "\n",
]


def shaped(source, shape, depth=0):
    """Mostly what `shape` allows, so that the code behind the allowlist is reached too."""
    if depth > 6 or source.ConsumeIntInRange(0, 7) == 7 or shape is None:
        return source.PickValueInList(ODD_VALUES)
    if isinstance(shape, (Using, Kinds)):
        return shaped(source, shape.shape if isinstance(shape, Using) else set(shape.passed), depth)
    if isinstance(shape, (tuple, set)):
        option = source.PickValueInList(sorted(shape) if isinstance(shape, set) else list(shape))
        return option if isinstance(option, str) else shaped(source, option, depth)
    count = source.ConsumeIntInRange(0, 4)
    if isinstance(shape, dict) and shape:
        names = [source.PickValueInList(list(shape)) for _ in range(count)]
        return {name: shaped(source, shape[name], depth + 1) for name in names}
    if isinstance(shape, list):
        return [shaped(source, shape[0], depth + 1) for _ in range(count)]
    return source.PickValueInList([value for value in ODD_VALUES if type(value) is shape] or ODD_VALUES)


def sse(data):
    cut, whole, split = len(data) // 3, EventParser(), EventParser()
    assert whole.feed(data) == [
        event for part in (data[:cut], data[cut : cut + 1], data[cut + 1 :]) for event in split.feed(part)
    ]


def request(data):
    source = atheris.FuzzedDataProvider(data)
    dialect = source.PickValueInList(list(DIALECTS.values()))
    body = shaped(source, dialect.request_shape)
    if isinstance(body, dict) and dialect.prompt_field:
        body = body | {dialect.prompt_field: shaped(source, dialect.request_shape[dialect.prompt_field])}
    with contextlib.suppress(Refusal):
        parsed = rebuilt(json.dumps(body).encode(), dialect, FieldRules())
        assert not {"cache_salt", "id_slot", "cache_prompt", "priority"} & parsed.request.keys()
        is_plain_text(parsed.request)
        if dialect.name in ("chat", "completions") and "moves_prefix" not in parsed.features:
            dialect.prefix_prompt(parsed.request, "prefix")


def reply(data):
    source = atheris.FuzzedDataProvider(data)
    dialect = source.PickValueInList([dialect for dialect in DIALECTS.values() if dialect.limit_field])
    shape = dialect.event_shape | {"response": dialect.reply_shape, "message": dialect.reply_shape}
    with contextlib.suppress(WireError):
        buffer, events = ReplyBuffer(dialect, STAMP, 3), []
        for event in (shaped(source, shape) for _ in range(3)):
            if isinstance(event, dict) and (dialect.usage(event), kept := dialect.rebuild_event(event, STAMP))[1]:
                events.append(kept)
                buffer.add(kept)
        buffer.finish(None)
        buffer.take(buffer.units), buffer.take_ending()
        if dialect.name != "messages":
            dialect.assemble(events, STAMP)
        if isinstance(whole := shaped(source, dialect.reply_shape), dict):
            dialect.reply_text(dialect.rebuild_reply(whole, STAMP))


def recording(data):
    text = "secret,t\n" + "".join(CELLS[byte % len(CELLS)] + "," * (byte > 127) for byte in data[1:])
    SCRATCH.write_bytes(text.encode() if data[:1] < b"\x80" else data[1:])
    with contextlib.suppress(UserError):
        judge(open_recording(SCRATCH))


if __name__ == "__main__":
    atheris.Setup(sys.argv, {target.__name__: target for target in (sse, request, reply, recording)}[sys.argv.pop(1)])
    atheris.Fuzz()
