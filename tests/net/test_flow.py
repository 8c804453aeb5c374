"""Back-pressure, deadlines and caps, on scripted sockets in virtual time."""

import asyncio

import pytest

from partywall.net.client_connection import ClientConnection
from partywall.net.exchange import JSON, WINDOW_BYTES, BodyError
from partywall.net.limits import ConnectionLimits
from partywall.net.outbox import PIECE_BYTES
from partywall.net.response import MAX_REPLY_BYTES, NetworkTimeout
from partywall.net.server import Server
from tests.net.harness import Wire, attach, settle, sweep

GET = b"GET / HTTP/1.1\r\n\r\n"
CHUNKED = b"transfer-encoding: chunked\r\n\r\n"


class Held:
    """A server whose requests the test answers."""

    def __init__(self, **limits):
        self.exchanges = []
        self.server = Server(self._hold, ConnectionLimits(**limits))

    async def _hold(self, exchange):
        self.exchanges.append(exchange)
        await asyncio.Event().wait()

    async def ask(self, data=GET, **options):
        wire = attach(self.server, **options)
        wire.left = await wire.deliver(data)
        await settle()
        return wire, self.exchanges[-1]


async def test_a_body_stays_in_the_socket_until_it_is_asked_for():
    held = Held()
    head = b"POST / HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 3000000\r\n\r\n"
    wire, exchange = await held.ask(head + bytes(3_000_000))
    await sweep(held.server, 100)
    assert await exchange.size(1 << 30) == 3_000_000
    assert exchange.received <= 2 * WINDOW_BYTES and not wire.taken
    body = asyncio.create_task(exchange.body())
    await wire.deliver(wire.left)
    assert await body == bytes(3_000_000)
    assert wire.taken == b"HTTP/1.1 100 Continue\r\n\r\n"


@pytest.mark.parametrize(("sent", "bound"), [(100, 100), (40_000, 50_000)])
async def test_a_chunked_body_is_sized_by_its_first_window(sent, bound):
    wire, exchange = await Held().ask(b"POST / HTTP/1.1\r\n" + CHUNKED)
    size = asyncio.create_task(exchange.size(50_000))
    await settle()
    await wire.deliver(b"%x\r\n%b\r\n0\r\n\r\n" % (sent, bytes(sent)))
    assert await size == bound
    with pytest.raises(BodyError, match="larger"):
        await exchange.size(99)


async def test_a_steady_reader_gets_a_large_reply_in_pieces_and_only_then_the_next():
    held, flushed = Held(), []
    wire, exchange = await held.ask(GET * 2, room=0)
    exchange.outlet.respond(200, JSON, b"[", bytes(12_000_000), b"]")
    exchange.outlet.when_flushed(lambda: flushed.append(exchange.outlet.unread))
    while exchange.outlet.unread:
        assert len(held.exchanges) == 1 and not flushed and not wire.closing
        wire.take(100_000)
        await sweep(held.server, 1)
    assert wire.taken.endswith(b"]") and max(wire.writes) == PIECE_BYTES
    assert flushed == [0] and len(held.exchanges) == 2
    exchange.outlet.write(b"late"), exchange.outlet.abort()
    assert wire.taken.endswith(b"]") and not wire.closing


async def test_a_reader_that_stops_is_cut_off_and_its_bytes_are_released():
    held, flushed = Held(), []
    wire, exchange = await held.ask(room=1000)
    exchange.outlet.respond(200, JSON, bytes(1 << 20))
    exchange.outlet.when_flushed(lambda: flushed.append(exchange.outlet.unread))
    await sweep(held.server, 62)
    assert wire.closed and flushed == [0]


async def test_a_frame_is_one_immediate_write():
    wire, exchange = await Held().ask()
    exchange.outlet.start(JSON, b"a")
    exchange.outlet.write(b"b")
    assert len(wire.writes) == 2 and wire.taken.endswith(b"1\r\nb\r\n")


async def test_a_pipeline_waits_unparsed():
    held = Held()
    wire, _ = await held.ask(GET * 10_000)
    assert len(held.exchanges) == 1 and len(GET) * 10_000 - len(wire.left) <= 3 * WINDOW_BYTES


async def test_a_late_eof_is_a_hang_up_and_an_early_one_is_probed_once():
    held = Held()
    (early, waiting), (late, left) = await held.ask(), await held.ask()
    early.eof()
    await sweep(held.server, 5)
    late.eof()
    await settle()
    assert left.hung_up and not waiting.hung_up
    assert early.taken == b"HTTP/1.1 100 Continue\r\n\r\n"
    early.socket.error = 32
    await sweep(held.server, 0.5)
    assert waiting.hung_up


async def test_anonymous_connections_make_room_at_the_cost_of_the_address_with_most():
    server = Held(anonymous=5, anonymous_per_address=3).server
    quiet = attach(server, "192.0.2.1")
    flood = [attach(server, "192.0.2.2") for _ in range(5)]
    await sweep(server, 1)
    assert [wire.closing for wire in flood] == [True, True, False, False, False]
    others = [attach(server, f"192.0.2.{last}") for last in (3, 4)]
    await sweep(server, 1)
    assert [wire.closing for wire in flood] == [True, True, True, False, False]
    assert not any(wire.closing or wire.taken for wire in (quiet, *others))


async def test_few_anonymous_connections_hold_a_large_head():
    server = Held(anonymous_with_large_heads=2).server
    wires = [attach(server) for _ in range(3)]
    for wire in wires:
        await wire.deliver(b"GET / HTTP/1.1\r\nx: " + b"y" * 30_000)
    await sweep(server, 1)
    assert [wire.closing for wire in wires] == [True, False, False]


@pytest.mark.parametrize("head", [GET, b"GET / HTTP/1.1\r\nx: %b\r\n\r\n" % (b"y" * 30_000)], ids=["small", "large"])
@pytest.mark.parametrize(("uncounted_seconds", "is_seen"), [(1, False), (0, True)], ids=["default", "leaky twin"])
async def test_a_client_with_no_key_cannot_see_a_tenant_connect(head, uncounted_seconds, is_seen):
    held = Held(anonymous_per_address=8, anonymous_with_large_heads=8, uncounted_seconds=uncounted_seconds)
    silent = [(await held.ask(head))[0] for _ in range(8)]
    await sweep(held.server, 2)
    wire = attach(held.server)
    await sweep(held.server, 0.5)
    await wire.deliver(head)
    await settle()
    held.exchanges[-1].outlet.belongs_to("victim", 10)
    await sweep(held.server, 2)
    assert any(each.closing for each in silent) == is_seen


async def test_a_flood_of_new_connections_is_bounded_before_the_clock_counts_it():
    server = Held(anonymous=8).server
    wires = [attach(server) for _ in range(100)]
    assert 8 <= sum(not wire.closing for wire in wires) <= 16 and not wires[-1].closing


async def test_an_owner_pays_for_its_own_connections():
    held = Held()
    (first, one), (second, two), (third, three), (other, theirs) = [await held.ask() for _ in range(4)]
    assert theirs.outlet.belongs_to("b", 2)
    theirs.outlet.respond(200, JSON)
    assert [exchange.outlet.belongs_to("a", 2) for exchange in (one, two, three)] == [True, True, False]
    for exchange in (three, two, one):
        exchange.outlet.respond(200, JSON)
    assert b"connection: close" in third.taken
    assert (await held.ask())[1].outlet.belongs_to("a", 2)
    assert [wire.closing for wire in (first, second, third, other)] == [False, True, True, False]


@pytest.mark.parametrize("is_apart", [False, True])
async def test_a_full_process_closes_an_idle_connection_of_the_owner_with_most_unless_the_newcomer_is_apart(is_apart):
    held, wires = Held(connections=3), []
    for owner, idle in (("small", True), ("large", False), ("large", True)):
        wire, exchange = await held.ask()
        exchange.outlet.belongs_to(owner, 10)
        if idle:
            exchange.outlet.respond(200, JSON)
        wires.append(wire)
    wire, exchange = await held.ask()
    exchange.outlet.belongs_to("new", 10, is_apart)
    assert [each.closing for each in (*wires, wire)] == [False, False, not is_apart, False]


async def test_an_unread_response_pauses_its_peer_and_that_is_not_silence():
    connection = ClientConnection()
    wire = Wire(connection)
    response = connection.send([GET], 0, 5)
    left = await wire.deliver(b"HTTP/1.1 200 OK\r\n" + CHUNKED + b"ffffff\r\n" + bytes(2_000_000))
    await asyncio.sleep(60)
    assert await response.size() == MAX_REPLY_BYTES and len(left) > 1_500_000
    while wire.paused:
        await response.read()
    body = asyncio.create_task(response.body())
    assert not await wire.deliver(left)
    await asyncio.sleep(4.9)
    assert not body.done()
    with pytest.raises(NetworkTimeout):
        await body


@pytest.mark.parametrize("room", [0, 1 << 60], ids=["stalled", "reading"])
@pytest.mark.parametrize("size", [10, 3 * PIECE_BYTES], ids=["small", "large"])
async def test_corked_writes_arrive_whole_and_in_order(room, size):
    held, flushed = Held(), []
    wire, exchange = await held.ask(room=room)
    exchange.outlet.start(JSON, b"a")
    with exchange.outlet.corked():
        exchange.outlet.write(b"b" * size)
        assert len(wire.writes) == 1
        exchange.outlet.end(b"c")
        assert len(wire.writes) == (2 if room else 1)
        exchange.outlet.when_flushed(lambda: flushed.append(bytes(wire.taken)))
    wire.take(1 << 60)
    await sweep(held.server, 1)
    assert flushed[0].endswith(b"1\r\na\r\n%x\r\n%b\r\n1\r\nc\r\n0\r\n\r\n" % (size, b"b" * size))
    assert max(wire.writes) <= PIECE_BYTES
