"""One HTTP request to an engine, and the rebuilding of what comes back."""

from collections.abc import Callable
from dataclasses import replace

from partywall.gateway.engine.adapters.adapter import Pin
from partywall.gateway.engine.errors import refusal_for, refusal_inside
from partywall.gateway.engine.stream import StreamReader
from partywall.gateway.engine.ticket import Add, CallState, Progress, Sink, Ticket
from partywall.gateway.offload import is_light
from partywall.net.clock import now
from partywall.net.response import ConnectError, Response
from partywall.wire.dialect import Dialect, Heading, Usage, is_error
from partywall.wire.shape import Json, decode_object, encode
from partywall.wire.sse import WireError

# These statuses mean that a proxy gave up, and the engine behind it may still be at work.
_FROM_A_PROXY = (502, 504)
_SMALL_REPLY_BYTES = 256 << 10
_RANK_HEADER = "x-data-parallel-rank"
Leave = Callable[["Call"], None]


class Call:
    def __init__(
        self, ticket: Ticket, progress: Progress, sink: Sink, add: Add | None, leave: "Leave | None" = None
    ) -> None:
        """With `add`, the reply is fetched as a stream and passed to it. `leave` frees the call's engine slot."""
        self._ticket, self._progress, self._sink, self._add, self._leave = ticket, progress, sink, add, leave
        self.produced = False
        self.may_be_working = False
        """This is true while the request may have reached the engine, and the engine has not said that it is over."""
        self.usage: Usage | None = None
        self.first_seconds = 0.0
        self.body = b""

    async def run(self, request: Json, pin: Pin | None, running: CallState) -> None:
        """`request` is changed in place, so it must be the caller's own copy."""
        ticket, engine = self._ticket, self._ticket.engine
        parts = await self._encode(request, pin)
        if ticket.tenant and (refusal := engine.refusal(ticket.dialect.name)):
            raise replace(refusal, was_sent=False)  # The route closed while this request waited.
        self._generating = running
        self._progress.enter("claiming" if pin else self._generating)
        self.may_be_working = True
        try:
            response = await engine.transport.request(
                "POST",
                ticket.dialect.path,
                engine.headers if ticket.rank is None else engine.headers | {_RANK_HEADER: str(ticket.rank)},
                parts,
                silence=engine.config.timeout + self._sink.more_silence,
                pool=_pool_of(ticket),
            )
        except ConnectError:
            self.may_be_working = False
            raise
        try:
            self._sink.read_headers(response.status, response.headers)
            if response.status != 200:
                self.may_be_working = response.status in _FROM_A_PROXY
                raise refusal_for(response.status, await _error_body(response))
            if ticket.is_public:
                engine.heard_at = response.headers_at
            await (self._read_stream(response, self._add) if self._add else self._read_whole(response))
        finally:
            response.close()

    async def _encode(self, request: Json, pin: Pin | None) -> bytes | tuple[bytes, bytes]:
        ticket, engine = self._ticket, self._ticket.engine
        engine.adapter.partition(request, ticket.dialect, ticket.salt, pin)
        if self._sink.engine_fields:
            request |= self._sink.engine_fields
        if engine.takes_seeds and ticket.dialect.limit_field:
            engine.adapter.seed(request, ticket.dialect, ticket.seed)
        if self._add:
            request["stream"] = True
            if ticket.dialect.terminator:
                request["stream_options"] = {"include_usage": True}
        salt_prompt = engine.adapter.prompt_salting(ticket.dialect, ticket.salt, ticket.has_media)
        if not ticket.bulk:
            if salt_prompt:
                salt_prompt(request)
            return encode(request)
        head, run = encode(request).removesuffix(b"}"), engine.offloader.run
        if salt_prompt:
            return (await run(ticket.tenant or "", _salted, ticket.bulk, head, salt_prompt))[1]
        return head, ticket.bulk

    async def _read_whole(self, response: Response) -> None:
        ticket = self._ticket
        if (size := await response.size()) > _SMALL_REPLY_BYTES:
            self._leave_early()
            await self._progress.make_room(size)
        data = await response.body()
        self.may_be_working, seconds = False, now() - response.sent_at
        if is_light(data):
            self.usage, self.body = _rebuilt(data, ticket.dialect, ticket.heading)
        else:
            self._leave_early()
            run = ticket.engine.offloader.run
            self.usage, self.body = await run(ticket.tenant or "", _rebuilt, data, ticket.dialect, ticket.heading)
        self.produced, self.first_seconds = True, seconds

    def _leave_early(self) -> None:
        """Free the slot once the engine is done, so that a wait in the gateway neither holds it nor overruns a turn."""
        self.may_be_working = False
        if self._leave:
            self._leave(self)

    async def _read_stream(self, response: Response, add: Add) -> None:
        def on_first() -> None:
            self.produced, self.first_seconds = True, now() - response.sent_at
            self._progress.enter(self._generating)

        reader = StreamReader(self._ticket, self._progress, self._sink, add, on_first)
        try:
            await response.deliver(reader.feed)
        finally:
            self.usage, self.may_be_working = reader.usage, not reader.failed
        if not reader.ended:
            raise WireError("the stream stopped before its end")
        self.may_be_working = False


def _pool_of(ticket: Ticket) -> str | None:
    """Returns the connection pool. A canary to several replicas gets none, as a balancer may route by connection."""
    is_new = not ticket.tenant and ticket.engine.check_size.replicas > 1
    return None if is_new else ticket.party or ticket.demand.turn


def _salted(bulk: bytes, head: bytes, salt_prompt: Callable[[Json], None]) -> tuple[None, bytes]:
    salt_prompt(request := decode_object(head + bulk))
    return None, encode(request)


def _rebuilt(data: bytes, dialect: Dialect, heading: Heading) -> tuple[Usage | None, bytes]:
    reply = decode_object(data)
    if is_error(reply):
        raise refusal_inside(data)
    return dialect.usage(reply), encode(dialect.rebuild_reply(reply, heading))


async def _error_body(response: Response) -> bytes:
    """A small error body is read whole, so that the connection can be used again."""
    if await response.size() <= _SMALL_REPLY_BYTES:
        return await response.body()
    first = await response.read()
    return first[1] if first else b""
