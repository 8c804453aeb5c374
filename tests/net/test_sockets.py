"""What depends on the kernel and on the event loop, over loopback."""

import asyncio
import contextlib
import errno
import os
import select
import socket
import ssl
import sys

import pytest
import trustme
import uvloop

from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.client_connection import ClientConnection
from partywall.net.dialing import explain
from partywall.net.exchange import JSON
from partywall.net.limits import ConnectionLimits
from partywall.net.response import ConnectError, NetworkError
from partywall.net.server import Server

GET = b"GET / HTTP/1.1\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"


@pytest.fixture(params=[asyncio, uvloop], ids=["asyncio", "uvloop"])
def run(request):
    return lambda work: request.param.run(asyncio.wait_for(work, 60))


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context, tmp_path / "ca.pem"


async def echo(exchange):
    exchange.outlet.respond(200, JSON, await exchange.body())


@contextlib.asynccontextmanager
async def listening(app=echo, context=None, **limits):
    server = Server(app, ConnectionLimits(**limits))
    try:
        yield await server.listen("127.0.0.1", 0, context)
    finally:
        await server.drain(0)


def client_of(port, scheme="http", ca_file=None):
    return contextlib.closing(Client(Address.parse(f"{scheme}://127.0.0.1:{port}"), ca_file))


async def send_and_half_close(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(data)
        writer.write_eof()
        return await reader.read()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_large_bodies_go_both_ways(run, tls, scheme):
    parts = [b"[", os.urandom(6_000_000), b"]"]

    async def scenario():
        async with listening(context=tls[0] if scheme == "https" else None) as port:
            with client_of(port, scheme, tls[1]) as client:
                for headers in ({}, {"connection": "close"}):
                    response = await client.request("POST", "/", headers, parts, silence=30, pool="")
                    await asyncio.sleep(0.05)
                    assert await response.size() == 6_000_002 and not response.finished
                    assert await response.body() == b"".join(parts)

    run(scenario())


@pytest.mark.parametrize("count", [1, 3000])
def test_a_pipeline_of_any_length_is_served_after_a_half_close(run, count):
    async def app(exchange):
        await asyncio.sleep(0.05 * (count == 1))
        await echo(exchange)

    async def scenario():
        async with listening(app, half_close_seconds=30) as port:
            return await send_and_half_close(port, GET * count)

    assert run(scenario()).count(b"200 OK") == count


def test_a_client_that_left_at_once_is_found_out(run, monkeypatch):
    monkeypatch.setattr("partywall.net.server._SWEEP_SECONDS", 0.01)

    async def scenario():
        gone = asyncio.Event()

        async def app(exchange):
            exchange.on_hang_up = gone.set
            await gone.wait()

        async with listening(app, half_close_seconds=30, probe_seconds=0.05) as port:
            with socket.create_connection(("127.0.0.1", port)) as sock:
                sock.sendall(GET)
            await gone.wait()

    run(scenario())


def test_stalled_handshakes_lock_nobody_out(run, tls):
    async def scenario():
        async with listening(context=tls[0], anonymous=4, head_seconds=600) as port:
            stalled = [await asyncio.open_connection("127.0.0.1", port) for _ in range(12)]
            with client_of(port, "https", tls[1]) as client:
                assert (await client.request("GET", "/", {}, silence=30)).status == 200
            for reader, _ in stalled[:8]:
                assert await reader.read() == b""
            for _, writer in stalled:
                writer.close()

    run(scenario())


def test_running_out_of_descriptors_only_delays_the_listener(run, monkeypatch):
    accept, attempts = socket.socket.accept, []

    def exhausted(sock):
        attempts.append(asyncio.get_running_loop().time())
        if len(attempts) < 3:
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(sock)

    async def scenario():
        async with listening(half_close_seconds=30) as port:
            return await send_and_half_close(port, GET)

    monkeypatch.setattr(socket.socket, "accept", exhausted)
    assert b"200 OK" in run(scenario())
    assert attempts[2] - attempts[0] > 0.15


@pytest.mark.parametrize("when", ["after reading", "while idle", "as it is written"])
def test_a_post_is_sent_again_only_if_it_cannot_have_been_read(run, when, monkeypatch):
    if when == "as it is written":
        if sys.platform != "linux":
            pytest.skip("SIOCOUTQ is Linux's")
        monkeypatch.setattr(ClientConnection, "is_stale", False)
    read, peers = [], []

    async def engine(listener):
        loop = asyncio.get_running_loop()
        while True:
            peers.append(peer := (await loop.sock_accept(listener))[0])
            read.append(await loop.sock_recv(peer, 1000))
            peer.sendall(OK)
            if when == "after reading":
                read.append(await loop.sock_recv(peer, 1000))
                peer.close()

    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as listener, client_of(listener.getsockname()[1]) as client:
            listener.setblocking(False)
            task = asyncio.create_task(engine(listener))
            await client.request("POST", "/", {}, b"one", silence=30, pool="")
            if when != "after reading":
                # Blocking, so that the FIN has come and the loop has not seen it.
                peers[0].close()
                select.select([client._pools[""][0].socket.get_extra_info("socket").fileno()], [], [], 30)
            try:
                return (await client.request("POST", "/", {}, b"two", silence=30, pool="")).status
            except NetworkError:
                return None
            finally:
                task.cancel()
                await asyncio.wait([task])
                for peer in peers:
                    peer.close()

    assert run(scenario()) == (None if when == "after reading" else 200)
    assert [request[-3:] for request in read] == [b"one", b"two"]


def test_a_closed_port_is_a_refusal(run):
    async def scenario(port):
        with client_of(port) as client, pytest.raises(ConnectError) as caught:
            await client.request("GET", "/", {}, silence=30)
        return caught.value.refused, caught.value.local

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert run(scenario(unused.getsockname()[1])) == (True, False)


@pytest.mark.parametrize(
    ("failures", "refused", "local"),
    [
        ({"::1": errno.ECONNREFUSED, "127.0.0.1": errno.ECONNREFUSED}, True, False),
        ({"::1": errno.EADDRNOTAVAIL, "127.0.0.1": errno.ECONNREFUSED}, True, False),
        ({"192.0.2.1": errno.EHOSTUNREACH, "192.0.2.2": errno.ECONNREFUSED}, False, False),
        ({"127.0.0.1": errno.EADDRNOTAVAIL}, False, True),
        ({"::1": errno.EMFILE}, False, True),
    ],
)
def test_whose_fault_a_failed_connect_is(failures, refused, local):
    error = explain([(host, OSError(number, "failed")) for host, number in failures.items()])
    assert (error.refused, error.local) == (refused, local)
