import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partywall.wire.dialect import Heading
from partywall.wire.repeats import repeat_of
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import decode_object

STAMP = Heading("ours", 1, "model")
EVENTS = {
    "text": ("chat", '{"id":"e","choices":[{"index":0,"delta":{"content":@},"logprobs":null}],"timings":{"n":1}}'),
    "call": ("chat", '{"choices":[{"index":0,"delta":{"tool_calls":[{"index":1,"function":{"arguments":@}}]}}]}'),
    "completion": ("completions", '{"choices": [{"text": @, "index": 0, "token_ids": null}]}'),
    "message": ("messages", '{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":@}}'),
}
PARTS = ['"', "\\", "a", "é", "\\u00e9", "\\ud83d", ",", ":", "}", "{", '"x":', "null", " ", "\n", '"usage":{}', "1"]
middles = st.text().map(json.dumps) | st.lists(st.sampled_from(PARTS), max_size=8).map(lambda p: '"' + "".join(p) + '"')


def learnt(route, event, text='" word"'):
    dialect, data = DIALECTS[route], event.replace("@", text).encode()
    return repeat_of(data, dialect.rebuild_event(decode_object(data), STAMP), dialect, STAMP)


@pytest.mark.parametrize("kind", EVENTS)
@given(middle=middles)
def test_a_repeat_gives_the_frame_that_rebuilding_would(kind, middle):
    route, event = EVENTS[kind]
    dialect, data, repeat = DIALECTS[route], event.replace("@", middle).encode(), learnt(route, event)
    assert repeat.frame(event.replace("@", '"other"').encode())
    if frame := repeat.frame(data):
        assert frame == dialect.frame(dialect.rebuild_event(decode_object(data), STAMP), 0)


@pytest.mark.parametrize("middle", ['"a","cached":"b"', '"a"},"finish_reason":"stop","x":{"y":"b"', "null", ""])
def test_nothing_but_one_string_may_differ(middle):
    route, event = EVENTS["text"]
    assert learnt(route, event).frame(event.replace("@", middle).encode()) is None


@pytest.mark.parametrize("old, new", [('"id":"e"', '"id":"f"'), ('"n":1', '"n":2')])
def test_an_event_that_differs_elsewhere_is_rebuilt(old, new):
    route, event = EVENTS["text"]
    assert learnt(route, event).frame(event.replace(old, new).replace("@", '"b"').encode()) is None


@pytest.mark.parametrize(
    "route, event",
    [
        ("chat", '{"choices":[{"delta":{"content":@},"finish_reason":"stop"}]}'),
        ("chat", '{"choices":[{"delta":{"content":@}}],"usage":{"completion_tokens":1}}'),
        ("chat", '{"choices":[{"delta":{"content":"\\u0020word"},"logprobs":{"token":@}}]}'),
        ("responses", '{"type":"response.output_text.delta","item_id":"i","output_index":0,"delta":@}'),
    ],
    ids=["ends", "counts", "the same string elsewhere", "numbered"],
)
def test_what_is_more_than_text_is_never_a_repeat(route, event):
    assert learnt(route, event) is None
