"""Both ends of the HTTP layer on a scripted socket, for property tests and for the fuzzer. Runs in virtual time."""

import asyncio
import itertools
import weakref

from partywall.net.client_connection import ClientConnection
from partywall.net.clock import now
from partywall.net.connection import Connection
from partywall.net.exchange import EVENT_STREAM, JSON, BodyError
from partywall.net.limits import ConnectionLimits
from partywall.net.response import NetworkError
from partywall.net.server import Server

SMALL = ConnectionLimits(head_bytes=400, headers=8, body_bytes=40_000, linger_seconds=1, idle_seconds=1, head_seconds=1)


class Wire(asyncio.Transport):
    """A transport. The peer takes `room` bytes, and more when told to."""

    def __init__(self, protocol, room=1 << 60):
        super().__init__({"socket": self})
        self.protocol, self.room = protocol, room
        self.taken, self.held, self.writes = bytearray(), bytearray(), []
        self.paused = self.closing = self.closed = False
        protocol.connection_made(self)

    async def deliver(self, data):
        """Returns what the other side would not read."""
        while data and not self.closing:
            if self.paused:
                await asyncio.sleep(1e-6)
                if self.paused:
                    break
            elif isinstance(self.protocol, asyncio.BufferedProtocol):
                buffer = self.protocol.get_buffer(-1)
                count = min(len(buffer), len(data))
                buffer[:count], data = data[:count], data[count:]
                self.protocol.buffer_updated(count)
            else:
                piece, data = data[:200_000], data[200_000:]
                self.protocol.data_received(piece)
        return data

    def eof(self):
        if not self.closing and not self.protocol.eof_received():
            self.close()

    def take(self, count):
        self.room += count
        if self.held:
            self._flush()
            if not self.held:
                self.protocol.resume_writing()

    def write(self, data):
        self.writes.append(len(data))
        was_stalled = bool(self.held)
        self.held += data
        self._flush()
        if self.held and not was_stalled:
            self.protocol.pause_writing()

    def _flush(self):
        count = min(self.room, len(self.held))
        self.taken += self.held[:count]
        del self.held[:count]
        self.room -= count

    def close(self):
        assert not self.held, "closed with bytes unsent"
        self.abort()

    def abort(self):
        if not self.closing:
            self.closing = True
            asyncio.get_running_loop().call_soon(self._lose)

    def _lose(self):
        protocol, self.protocol, self.closed = self.protocol, None, True
        self.held.clear()
        protocol.connection_lost(None)

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def is_closing(self):
        return self.closing

    def get_write_buffer_size(self):
        return len(self.held)

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def can_write_eof(self):
        return False

    def fileno(self):
        return -1


class _Socket:
    error = 0

    def getsockopt(self, level, name):
        return self.error

    def shutdown(self, how):
        pass


def attach(server, peer="127.0.0.1", room=1 << 60):
    sock = _Socket()
    connection = Connection(server.site, sock, peer)
    server.site.table.admit(connection, peer)
    server.site.connections.add(connection)
    wire = Wire(connection, room)
    wire.socket = sock
    return wire


async def sweep(server, seconds):
    for _ in range(round(seconds * 2)):
        await asyncio.sleep(0.5)
        server.site.table.close_excess(now())
        for connection in list(server.site.connections):
            connection.enforce_deadlines(now())
    await settle()


async def settle():
    await asyncio.sleep(1e-6)


def _watch_for_crashes():
    crashes = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: crashes.append(context))
    return crashes


def cut(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges) if end > start]


async def serve(pieces, half_close=True):
    """The requests whose bodies the application read, the bytes sent back, and a weak reference to the
    connection. Fails on a crash or a leak.
    """
    seen, crashes = [], _watch_for_crashes()

    async def app(exchange):
        try:
            bound = await exchange.size()
            body = await exchange.body()
            assert len(body) <= bound
            seen.append((exchange.method, exchange.path, exchange.headers, body))
            if exchange.path.endswith("s"):
                exchange.outlet.start(EVENT_STREAM, exchange.path.encode("latin-1"))
                exchange.outlet.end(body)
            else:
                exchange.outlet.respond(200, JSON, exchange.path.encode("latin-1"), body)
        except BodyError as error:
            exchange.outlet.respond(error.status, JSON)
        except Exception as error:
            crashes.append(error)

    server = Server(app, SMALL)
    wire = attach(server)
    connection = weakref.ref(wire.protocol)
    for piece in pieces:
        assert not await wire.deliver(piece) or wire.closing, "it stopped reading for good"
        await settle()
    if half_close:
        wire.eof()
    for _ in range(4):
        await asyncio.sleep(61)
        await sweep(server, 0.5 * (not wire.closed))
    assert not crashes, crashes
    assert wire.closed and not server.site.connections and not len(server.site.table)
    assert len(asyncio.all_tasks()) == 1
    return seen, bytes(wire.taken), connection


async def fetch(pieces):
    """(status, headers, body), or None if the reply is broken. Fails on a crash or a leak."""
    crashes, connection = _watch_for_crashes(), ClientConnection()
    connection.idle = []
    wire = Wire(connection)
    response = connection.send([b"GET / HTTP/1.1\r\n\r\n"], 0, 5)

    async def read():
        try:
            await response.started()
            bound = await response.size()
            body = await response.body()
        except NetworkError:
            return None
        assert len(body) <= bound
        return response.status, response.headers, body

    reader = asyncio.create_task(read())
    for piece in pieces:
        assert not await wire.deliver(piece) or wire.closing, "it stopped reading for good"
        await settle()
    wire.eof()
    result = await reader
    await settle()
    assert not crashes, crashes
    assert wire.closed and not connection.idle
    return result
