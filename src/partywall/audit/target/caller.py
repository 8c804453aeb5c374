"""The timed client: make one call, and keep everything that its sender could notice."""

import asyncio
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from partywall.audit.settings import Identity
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import NetworkError, Response, Transport, retry_after
from partywall.wire.dialect import Dialect, Heading, dig, error_text, is_error
from partywall.wire.routes import DIALECTS
from partywall.wire.shape import Json, decode_object, encode
from partywall.wire.sse import DONE, EventParser, WireError

Connect = Callable[[Identity], Transport]
_NO_HEADING = Heading("", 0, "")
_DEFAULT_RETRY_SECONDS, _LEAST_PADDING_SECONDS = 2.0, 0.1
BUSY_OR_AWAY = (408, 429, 502, 503, 504, 529)
_REPORTED_FIGURES = {
    "cached_tokens": [("timings", "cache_n")],
    "reported_prefill_ms": [("timings", "prompt_ms"), ("metrics", "time_to_first_token_ms")],
    "reported_queue_ms": [("metrics", "queue_time_ms")],
    "reported_drafts": [("timings", "draft_n_accepted")],
}
_MOST_FIELDS, _MOST_DIGESTS, _LONGEST_FIELD, _MOST_ELEMENTS = 48, 512, 100, 8
# No counter is looked for in the model's own text, or in what is observed under another name.
_KNOWN_FIELDS = {
    *("content", "text", "reasoning", "reasoning_content", "thinking", "arguments", "embedding", "logprobs"),
    *("model", "index", "output_index", "content_index", "created", "created_at"),
    *("prompt_tokens", "completion_tokens", "total_tokens", "input_tokens", "output_tokens", "cached_tokens"),
    *("delta", "instructions", "tools", "cache_n", "prompt_ms"),
}
FIGURES = ("prompt_tokens", "output_tokens", *_REPORTED_FIGURES)


class TimedCall(msgspec.Struct, frozen=True):
    route: str
    body: Json
    offset: float = 0.0
    """The call is sent this many seconds after the trial's start."""
    most_writes: int | None = None
    """The caller hangs up after this many of a stream's writes. With None it reads to the end."""


class Transcript(msgspec.Struct):
    """Times are on the machine's monotonic clock, which its processes share."""

    sent: float
    ended: float = 0.0
    status: int = 0
    problem: str | None = None
    """This says why the call was not served, or is None. It can quote the server, so it is never recorded."""
    dropped: bool = False
    """A call is dropped if the connection failed or the reply did not come in time."""
    headers_at: float | None = None
    first_event_at: float | None = None
    token_times: list[float] = []
    writes: list[tuple[float, int]] = []
    text: str = ""
    pieces: list[str] = []
    fields: dict[str, int | float | str] = {}
    """The body's other numbers and short strings are kept here by path. They are never recorded verbatim."""
    digests: dict[str, int] = {}
    """Each digest covers all that the body holds at one path, including the fields that `fields` skips."""
    headers: dict[str, str] = {}
    figures: dict[str, float] = {}
    id: str = ""
    age: float | None = None
    """The reply claims to be this many whole seconds older than the request, as a replayed reply would."""

    @property
    def served(self) -> bool:
        return self.problem is None

    @property
    def tokens(self) -> list[str]:
        """Approximate the tokens by the stream's pieces, or else by the text's words."""
        return self.pieces if len(self.pieces) > 1 else self.text.split()

    @property
    def transient(self) -> bool:
        return self.dropped or self.status in BUSY_OR_AWAY

    @property
    def seconds(self) -> float:
        return self.ended - self.sent

    @property
    def worked_until(self) -> float:
        """Returns when the reply ended, or when its last token came if a long stretch of padding followed."""
        is_padded = self.token_times and self.ended - self.token_times[-1] > _LEAST_PADDING_SECONDS
        return self.token_times[-1] if is_padded else self.ended

    @property
    def first_token_seconds(self) -> float:
        return (self.token_times[0] if self.token_times else self.ended) - self.sent

    @property
    def retry_after(self) -> float:
        """Returns the seconds to wait before the next request."""
        if self.status not in BUSY_OR_AWAY:
            return 0.0
        asked = retry_after(self.headers)
        if asked is None:
            return _DEFAULT_RETRY_SECONDS if self.status == 429 else 0.0
        return asked


def connect(identity: Identity) -> Transport:
    return Client(Address.parse(identity.url), Path(identity.ca_file) if identity.ca_file else None)


class Caller:
    def __init__(self, identity: Identity, transport: Transport, timeout: float) -> None:
        self.identity, self._transport, self._timeout = identity, transport, timeout
        bearer = {"authorization": f"Bearer {identity.key}"} if identity.key else {}
        self._headers = bearer | identity.headers

    def prepare(self, call: TimedCall) -> bytes:
        return encode(self.identity.body | call.body)

    async def get(self, path: str, timeout: float = 10) -> tuple[Response, bytes]:
        async with asyncio.timeout(timeout):
            response = await self._transport.request("GET", path, self._headers, silence=timeout)
            try:
                return response, await response.body()
            finally:
                response.close()

    async def get_patiently(
        self, path: str, statuses: tuple[int, ...], give_up_at: float, timeout: float = 10
    ) -> tuple[Response, bytes]:
        """Repeat the GET while its status is in `statuses`, but not past `give_up_at`."""
        while True:
            response, body = await self.get(path, timeout)
            pause = max(retry_after(response.headers) or 0, _DEFAULT_RETRY_SECONDS)
            if response.status not in statuses or now() + pause > give_up_at:
                return response, body
            await asyncio.sleep(pause)

    async def call(self, call: TimedCall, start: float = 0.0, prepared: bytes | None = None) -> Transcript:
        """Make the call once. A failure of the server or the network is returned in the transcript, never raised."""
        dialect, headers = DIALECTS[call.route], self._headers
        if call.route == "messages":
            key = {"x-api-key": self.identity.key} if self.identity.key else {}
            headers = {"anthropic-version": "2023-06-01"} | key | headers
        due = max(start + call.offset, now())
        outcome, response = Transcript(sent=due), None
        pieces: list[tuple[float, bytes]] = []
        try:
            async with asyncio.timeout(due - now() + self._timeout):
                response = await self._transport.request(
                    "POST",
                    self.identity.path_of(dialect.path) + self.identity.query,
                    headers,
                    prepared or self.prepare(call),
                    silence=self._timeout,
                    not_before=due,
                )
                outcome.sent, outcome.headers_at = response.sent_at, response.headers_at
                outcome.status, outcome.headers = response.status, response.headers
                # Parsing waits for the end, so that it cannot delay a timestamp.
                while len(pieces) != call.most_writes and (piece := await response.read()):
                    pieces.append(piece)
            outcome.ended = response.active_at
            _interpret(outcome, dialect, pieces, is_cut=len(pieces) == call.most_writes)
        except (NetworkError, WireError, TimeoutError) as error:
            prefix = "the reply " if isinstance(error, WireError) else ""
            outcome.problem = f"{prefix}{error}" if str(error) else f"no full answer in {self._timeout:g} s"
            outcome.dropped = not isinstance(error, WireError)
            outcome.ended = outcome.ended or now()
        finally:
            if response:
                response.close()
        return outcome


def _interpret(outcome: Transcript, dialect: Dialect, pieces: list[tuple[float, bytes]], is_cut: bool) -> None:
    outcome.writes = [(at, len(data)) for at, data in pieces]
    if outcome.status == 200 and "event-stream" in outcome.headers.get("content-type", ""):
        if not (_read_stream(outcome, dialect, pieces) or is_cut):
            raise WireError("stopped before its end")
        return
    body = b"".join(data for _, data in pieces)
    if outcome.status != 200:
        outcome.problem = f"HTTP {outcome.status}: {error_text(body)}"
        return
    reply = decode_object(body)
    _note_fields(outcome, dialect, reply)
    outcome.text = dialect.reply_text(dialect.rebuild_reply(reply, _NO_HEADING))


def _read_stream(outcome: Transcript, dialect: Dialect, pieces: list[tuple[float, bytes]]) -> bool:
    """Parse the stream into `outcome`, and return whether the stream is complete."""
    parser, complete, answered = EventParser(), False, False
    for at, data in ((at, data) for at, piece in pieces for data in parser.feed(piece)):
        if data.strip() == DONE:
            complete = True
            continue
        event = decode_object(data)
        if is_error(event):
            raise WireError(f"held an error: {error_text(data)}")
        if outcome.first_event_at is None:
            outcome.first_event_at = at
        _note_fields(outcome, dialect, event)
        if rebuilt := dialect.rebuild_event(event, _NO_HEADING):
            answered = answered or bool(rebuilt.get("choices")) or dialect.is_last(rebuilt)
            finished = any(choice.get("finish_reason") for choice in rebuilt.get("choices", ()))
            complete = complete or finished or dialect.is_last(rebuilt)
            if text := "".join(piece.text for piece in dialect.split(rebuilt)):
                outcome.text += text
                outcome.pieces.append(text)
                outcome.token_times.append(at)
    return complete and answered


def _add_to_digests(digests: dict[str, int], value: object, path: str = "") -> None:
    """A list's items share a path, so the digests do not depend on how a stream was cut into events."""
    if isinstance(value, dict):
        for name, inner in value.items():
            _add_to_digests(digests, inner, f"{path}.{name}"[:_LONGEST_FIELD])
    elif isinstance(value, list):
        for inner in value:
            _add_to_digests(digests, inner, path)
    elif value is not None and (path in digests or len(digests) < _MOST_DIGESTS):
        digests[path] = zlib.crc32(str(value).encode(errors="replace"), digests.get(path, 0))


def _leaves(value: object, path: str) -> Iterator[tuple[str, float | str]]:
    if isinstance(value, dict) and len(path) < _LONGEST_FIELD:
        for name, inner in value.items():
            if name not in _KNOWN_FIELDS:
                yield from _leaves(inner, f"{path}.{name}".removeprefix(".")[:_LONGEST_FIELD])
    elif isinstance(value, list):
        for place, inner in enumerate(value[:_MOST_ELEMENTS]):
            yield from _leaves(inner, f"{path}.{place}" if place else path)
    elif isinstance(value, str) and len(value) <= _LONGEST_FIELD:
        yield path, value
    elif isinstance(value, int | float) and abs(value) < 2**64:
        yield path, +value  # A boolean becomes a number.


def _note_fields(outcome: Transcript, dialect: Dialect, document: Json) -> None:
    found = {
        name: dig(document, *path)
        for name, paths in _REPORTED_FIGURES.items()
        for path in paths
        if dig(document, *path) is not None
    }
    if usage := dialect.usage(document):
        found |= {"prompt_tokens": usage.prompt or None, "output_tokens": usage.output}
        if usage.cached is not None:
            found["cached_tokens"] = usage.cached
    outcome.figures |= {
        name: value for name, value in found.items() if type(value) in (int, float) and abs(value) < 1e15
    }
    _add_to_digests(outcome.digests, document)
    for path, value in _leaves(document, ""):
        if len(outcome.fields) < _MOST_FIELDS:
            outcome.fields.setdefault(path, value)
    head = dig(document, "message") or dig(document, "response") or document
    outcome.id = outcome.id or str(dig(head, "id") or "")
    created = dig(head, "created") or dig(head, "created_at")
    if outcome.age is None and type(created) in (int, float) and abs(created) < 1e15:
        sent = time.time() - (now() - outcome.sent)
        outcome.age = max(0, int(sent - created) - 1)
