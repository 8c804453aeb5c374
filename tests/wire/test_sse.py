from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partywall.controls.padding.core import filler
from partywall.wire.sse import MAX_EVENT_BYTES, EventParser, WireError

fragments = st.sampled_from(
    [b"data:", b"data", b" ", b":", b"\n", b"\r", b"\r\n", b"\xef\xbb\xbf", "é東".encode(), b"id: 1"]
)


def parse(chunks):
    parser = EventParser()
    return [event for chunk in chunks for event in parser.feed(chunk)]


@given(st.lists(fragments, max_size=40).map(b"".join), st.lists(st.integers(0, 120)))
def test_any_split_gives_the_same_events(data, cuts):
    edges = [0, *sorted(cuts), 10**6]
    assert parse(data[a:b] for a, b in pairwise(edges)) == parse([data]) == parse(bytes([byte]) for byte in data)


@given(st.lists(st.lists(fragments, max_size=3).map(b"".join), max_size=8), st.data())
def test_writes_of_one_whole_event_are_read_like_any_other(parts, data):
    writes = [b"data: %b\n\n" % part if data.draw(st.booleans()) else part for part in parts]
    assert parse(writes) == parse(bytes([byte]) for byte in b"".join(writes))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_every_legal_framing(newline):
    data = b"\xef\xbb\xbfdata: a\n\n: ping\n\nevent: x\ndata:b\ndata:  c\n\ndata: unfinished\n".replace(b"\n", newline)
    assert parse([data]) == [b"a", b"b\n c"]


@pytest.mark.parametrize("size", range(6))
def test_filler_has_its_size_and_is_no_event(size):
    assert len(filler(size)) == size
    assert parse([b"data: a\n\n", filler(size), b"data: b\n\n"]) == [b"a", b"b"]


def test_a_megabyte_passes_and_an_endless_event_does_not():
    assert parse([b"data: ", *[b"x" * 1024] * 1024, b"\n\n"]) == [b"x" * (1 << 20)]
    with pytest.raises(WireError):
        parse([b"x" * (MAX_EVENT_BYTES // 2)] * 3)
