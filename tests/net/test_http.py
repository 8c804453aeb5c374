import asyncio
import contextlib
import socket
import ssl
import threading

import pytest
import trustme

from partywall.errors import UserError
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.exchange import EVENT_STREAM, JSON, BodyError
from partywall.net.limits import ConnectionLimits
from partywall.net.response import NetworkError, NetworkTimeout
from tests.support.processes import serving


async def echo(exchange):
    try:
        exchange.outlet.respond(200, JSON, exchange.headers.get("x-late", "").encode() + await exchange.body())
    except BodyError as error:
        exchange.outlet.respond(error.status, JSON, b"")


def connect(url):
    return socket.create_connection(("127.0.0.1", Address.parse(url).port), 20)


def talk(data, **limits):
    with serving(echo, ConnectionLimits(**limits)) as url, connect(url) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


CLOSE = b"POST / HTTP/1.1\r\nconnection: close\r\n"


@pytest.mark.parametrize(
    ("data", "status", "ending"),
    [
        (CLOSE + b"content-length: 2\r\n\r\nhi", 200, b"hi"),
        (CLOSE + b"transfer-encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\nx-late: no\r\n\r\n", 200, b"\nhi"),
        (b"POST / HTTP/1.1\r\nconnection: upgrade, close\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\nhi", 200, b"hi"),
        (b"POST / HTTP/1.0\r\ncontent-length: 2\r\n\r\nhi", 200, b"hi"),
        (CLOSE + b"content-length: 2\r\ntransfer-encoding: chunked\r\n\r\n", 400, b"}"),
        (CLOSE + b"content-length: 2\r\ncontent-length: 3\r\n\r\n", 400, b"}"),
        (b"\x16\x03\x01 not http", 400, b"}"),
        (CLOSE + b"content-length: 2000\r\n\r\n", 413, b"\n"),
        (CLOSE + b"transfer-encoding: chunked\r\n\r\n500\r\n" + b"x" * 0x500 + b"\r\n", 413, b"\n"),
        (CLOSE + b"x: " + b"y" * 2000, 431, b"}"),
        (CLOSE + b"x: y\r\n" * 129 + b"\r\n", 431, b"}"),
        (b"GET /\r\n\r\n", 400, b"}"),
        (CLOSE + b"content-length: 9\r\n\r\nslow", 408, b"\n"),
    ],
)
def test_framing_and_limits(data, status, ending):
    answer = talk(data, body_bytes=1000, head_bytes=1000, body_seconds=0.2)
    assert answer.startswith(b"HTTP/1.1 %d" % status)
    assert answer.endswith(ending)


def test_pipelined_requests_are_answered_in_order():
    answer = talk(b"POST / HTTP/1.1\r\ncontent-length: 3\r\n\r\none" + CLOSE + b"content-length: 3\r\n\r\ntwo")
    assert answer.count(b"200 OK") == 2
    assert answer.index(b"one") < answer.index(b"two")


def test_slow_headers_and_idle_connections_are_closed():
    assert talk(b"GET / HT", head_seconds=0.1) == b""
    assert talk(b"GET / HTTP/1.1\r\n\r\n", idle_seconds=0.1).startswith(b"HTTP/1.1 200")


def test_a_client_that_does_not_read_is_cut_off():
    written, done = [], threading.Event()

    async def flood(exchange):
        exchange.outlet.start(EVENT_STREAM)
        while not exchange.hung_up and len(written) < 1000:
            exchange.outlet.write(bytes(1 << 16))
            written.append(1)
            await asyncio.sleep(0)
        done.set()

    with serving(flood, ConnectionLimits(unread_bytes=1 << 20)) as url, connect(url) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert done.wait(30)
    assert len(written) < 1000


@pytest.mark.parametrize(("pool", "sent", "answers"), [("shared", 3, 2), (None, 2, 1)])
def test_a_stale_connection_costs_no_request_and_no_canary_is_sent_twice(pool, sent, answers):
    requests = []

    async def drops_the_second(reader, writer):
        while await reader.read(1000):
            requests.append(1)
            if len(requests) == 2:
                break
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    async def scenario():
        server = await asyncio.start_server(drops_the_second, "127.0.0.1", 0)
        client = Client(Address.parse(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"))
        calls = (client.request("GET", "/", {}, silence=20, pool=pool) for _ in range(2))
        results = [(await asyncio.gather(call, return_exceptions=True))[0] for call in calls]
        client.close()
        server.close()
        await asyncio.sleep(0.05)
        return sum(not isinstance(result, NetworkError) for result in results)

    assert (asyncio.run(scenario()), len(requests)) == (answers, sent)


def test_silence_is_a_timeout():
    with serving(lambda exchange: asyncio.sleep(60)) as url, pytest.raises(NetworkTimeout):
        asyncio.run(Client(Address.parse(url)).request("GET", "/", {}, silence=0.05))


@pytest.mark.parametrize(("first", "pause"), [(600, 0), (0.5, 0), (0.5, 0.6)])
def test_silence_is_a_timeout_on_a_reused_connection_too(first, pause):
    async def app(exchange):
        await (asyncio.sleep(600) if exchange.path == "/silent" else echo(exchange))

    async def scenario(client):
        with contextlib.suppress(NetworkTimeout):
            await (await client.request("GET", "/", {}, silence=first, pool="")).body()
        await asyncio.sleep(pause)
        with pytest.raises(NetworkTimeout):
            await asyncio.wait_for(client.request("GET", "/silent", {}, silence=0.5, pool=""), 60)

    with serving(app) as url:
        asyncio.run(scenario(Client(Address.parse(url))))


def test_a_private_ca_is_trusted_only_when_named(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with serving(echo, tls=context) as url:
        assert (
            asyncio.run(Client(Address.parse(url), tmp_path / "ca.pem").request("GET", "/", {}, silence=20)).status
            == 200
        )
        with pytest.raises(NetworkError, match="not trusted"):
            asyncio.run(Client(Address.parse(url)).request("GET", "/", {}, silence=20))


def test_addresses():
    assert str(Address.parse(" http://[::1]:80/api/v1/ ")) == "http://[::1]:80/api"
    Address.parse("http://localhost:1").require_permission(authorized=False)
    Address.parse("http://engine.invalid").require_permission(authorized=True)
    for url in ("http://engine.invalid", "http://127.0.0.1.invalid"):
        with pytest.raises(UserError, match="--authorized"):
            Address.parse(url).require_permission(authorized=False)
    for url in ("localhost:80", "http://user:hunter2@host", "http://host:port", "http://ho st"):
        with pytest.raises(UserError, match="URL"):
            Address.parse(url)


def test_trailers_are_bounded_too():
    data = CLOSE + b"transfer-encoding: chunked\r\n\r\n0\r\nx: " + b"y" * (1 << 20)
    assert talk(data, head_bytes=1000).startswith(b"HTTP/1.1 431")
