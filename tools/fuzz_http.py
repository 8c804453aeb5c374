"""Coverage-guided fuzzing of the HTTP layer: `python -m tools.fuzz_http server|client -max_total_time=180`.

It needs `atheris`. Nothing may raise or leak, and how the bytes are split must not change what is read.
"""

import sys

import atheris

with atheris.instrument_imports(include=["partywall"]):
    from tests.net.harness import cut, fetch, serve
    from tests.support.virtual import run

# llhttp is not instrumented, so the fuzzer could not find these by itself.
FRAMING = [
    b"\r\n",
    b"\r\n\r\n",
    b"content-length: 0\r\n",
    b"content-length: 3\r\n",
    b"content-length: 20000\r\n",
    b"content-length: ",
    b"transfer-encoding: chunked\r\n",
    b"transfer-encoding: chunked\r\n\r\n",
    b"transfer-encoding: gzip\r\n",
    b"connection: close\r\n",
    b"connection: keep-alive\r\n",
    b"connection: upgrade\r\nupgrade: h2c\r\n",
    b"x: y\r\n",
    b"3\r\nabc\r\n",
    b"4;x=y\r\n\r\n\r\n\r\n",
    b"4e20\r\n",
    b"0\r\n",
    b"0\r\n\r\n",
    b"x" * 20000,
    b"x" * 130,
]
REQUESTS = [
    *FRAMING,
    b"GET / HTTP/1.1\r\n",
    b"GET / HTTP/1.1\r\n\r\n",
    b"POST /s HTTP/1.1\r\n",
    b"POST / HTTP/1.0\r\n",
    b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n",
    b"HEAD /s HTTP/1.1\r\n",
    b"CONNECT a:1 HTTP/1.1\r\n",
    b"PRI * HTTP/2.0\r\n\r\nSM",
    b"GET /",
    b"expect: 100-continue\r\n",
]
REPLIES = [
    *FRAMING,
    b"HTTP/1.1 200 OK\r\n",
    b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n",
    b"HTTP/1.0 200 OK\r\n",
    b"HTTP/1.1 204 No Content\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\n",
    b"HTTP/1.1 101 Switching Protocols\r\n",
    b"HTTP/1.1 ",
    b"server: llama.cpp\r\n",
]


def spell(data, words):
    """The first bytes say where to cut. Of the rest, a high one stands for a word and a low one for itself."""
    text = b"".join(words[byte % len(words)] if byte > 127 else bytes([byte]) for byte in data[4:])
    return text, cut(text, [*data[:2], *(-byte for byte in data[2:4])])


def server(data):
    text, pieces = spell(data, REQUESTS)
    half_close = len(data) % 2
    assert run(serve([text], half_close))[0] == run(serve(pieces, half_close))[0]


def client(data):
    text, pieces = spell(data, REPLIES)
    assert run(fetch([text])) == run(fetch(pieces))


if __name__ == "__main__":
    target = {"server": server, "client": client}[sys.argv.pop(1)]
    atheris.Setup([*sys.argv, "-max_len=64"], target)
    atheris.Fuzz()
