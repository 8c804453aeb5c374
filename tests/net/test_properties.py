import gc
import http.client
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.net.harness import cut, fetch, serve
from tests.support.virtual import run

pytestmark = pytest.mark.usefixtures("no_cycle_collector")
few = settings(max_examples=120)

PIECES = st.lists(st.binary(min_size=1, max_size=20) | st.sampled_from([b"\r\n\r\n", b"x" * 9000]), max_size=4)
POINTS = st.lists(st.integers(0, 300) | st.integers(-50, 40_000), max_size=12)
FRAMINGS = st.sampled_from(["length", "chunked", "trailer"])


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def framed(pieces, framing):
    if framing == "length":
        return b"content-length: %d\r\n\r\n%b" % (sum(map(len, pieces)), b"".join(pieces))
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return b"transfer-encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (chunks, b"x: y\r\n" * (framing == "trailer"))


@st.composite
def pipelines(draw):
    """The bytes, and each request's path and body."""
    data, expected = b"", []
    for index in range(draw(st.integers(1, 4))):
        path, pieces = f"/{index}{draw(st.sampled_from(['', 's']))}", draw(PIECES)
        extra = draw(st.sampled_from([b"", b"expect: 100-continue\r\n", b"connection: upgrade\r\nupgrade: h2c\r\n"]))
        data += b"POST %b HTTP/1.1\r\n%b%b" % (path.encode(), extra, framed(pieces, draw(FRAMINGS)))
        expected.append((path, b"".join(pieces)))
    return data, expected


@st.composite
def damaged(draw, valid):
    data = bytearray(draw(valid))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, min(len(data), 200)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4) | st.sampled_from([b"\n", b"9" * 500]))
    return bytes(data)


class _Stream(io.BytesIO):
    def makefile(self, mode):
        return self

    def close(self):
        pass


def bodies(output):
    """As the standard library's client reads them."""
    stream = _Stream(output)
    while stream.tell() < len(output):
        response = http.client.HTTPResponse(stream)
        response.begin()
        yield response.read()


@few
@given(pipelines(), POINTS, st.booleans())
def test_every_request_has_one_reply_in_order_however_it_is_split(pipeline, points, half_close):
    data, expected = pipeline
    seen, output, connection = run(serve(cut(data, points), half_close))
    assert [(path, body) for _, path, _, body in seen] == expected
    assert list(bodies(output)) == [path.encode() + body for path, body in expected]
    assert connection() is None


@few
@given(damaged(pipelines().map(lambda pipeline: pipeline[0])) | st.binary(), POINTS, st.booleans())
def test_the_server_reads_garbage_alike_however_it_is_split(data, points, half_close):
    assert run(serve([data], half_close))[0] == run(serve(cut(data, points), half_close))[0]


@few
@given(PIECES, FRAMINGS, st.booleans(), POINTS)
def test_a_reply_is_the_same_however_it_is_split(pieces, framing, interim, points):
    data = b"HTTP/1.1 100 Continue\r\n\r\n" * interim + b"HTTP/1.1 200 OK\r\n" + framed(pieces, framing)
    status, headers, body = run(fetch(cut(data, points)))
    assert (status, len(headers), body) == (200, 1, b"".join(pieces))
    assert run(fetch(cut(data[:-1], points))) is None


@few
@given(damaged(st.builds(framed, PIECES, FRAMINGS).map(b"HTTP/1.1 200 OK\r\n".__add__)) | st.binary(), POINTS)
def test_the_client_reads_garbage_alike_however_it_is_split(data, points):
    assert run(fetch([data])) == run(fetch(cut(data, points)))
