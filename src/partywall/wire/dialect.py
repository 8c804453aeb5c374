"""What the API dialects have in common."""

from collections.abc import Hashable, Iterator
from typing import Any, ClassVar

from msgspec import Struct

from partywall.wire.shape import Json, Notes, ShapeError, encode, object_or_empty, rebuild

# Each input of a batch is a sequence of its own in the engine.
BYTES_PER_EXTRA_INPUT = 256
CONTEXT_EXCEEDED = "context_length_exceeded"


class Usage(Struct, frozen=True):
    prompt: int
    """This counts all prompt tokens, cached or not."""
    output: int
    cached: int | None


class Piece(Struct, frozen=True, gc=False):
    """A piece is text for the stream that `channel` names or, if that is None, a whole event that has no text."""

    channel: Hashable
    text: str = ""
    event: Json | None = None


class Heading(Struct, frozen=True):
    """The gateway, and not the engine, sets these fields of a reply."""

    id: str
    created: int
    model: str
    show_cache_counters: bool = False


class Dialect:
    name: ClassVar[str]
    path: ClassVar[str]
    id_prefix: ClassVar[str] = ""
    prompt_field: ClassVar[str]
    other_prompt_field: ClassVar[str] = ""
    limit_field: ClassVar[str | None] = None
    """This field caps the output tokens. It is None on a route that generates nothing."""
    request_shape: ClassVar[Json]
    reply_shape: ClassVar[Json]
    event_shape: ClassVar[Json]
    terminator: ClassVar[bytes] = b""
    runs_model: ClassVar[bool] = True
    """This is false for a route that uses no cache, and so needs no partition."""
    aliases: ClassVar[tuple[str, ...]] = ()
    fewest_tokens: ClassVar[int] = 1

    def rebuild_request(self, body: Json, shape: Json, notes: Notes) -> Json:
        """`shape` is `request_shape`, with any decisions of the policy's own."""
        if None in body.values():
            body = {name: value for name, value in body.items() if value is not None}
        request = rebuild(body, shape, notes)
        if self.prompt_field and request.get(self.prompt_field, request.get(self.other_prompt_field)) in (None, []):
            raise ShapeError("is required", self.prompt_field)
        return request

    def size(self, request: Json) -> int:
        """Returns the bytes that the request counts towards `max_prompt_kb`."""
        return len(encode(request))

    def choices(self, request: Json) -> int:
        """Returns how many texts the engine would generate."""
        return 1

    def prefix_prompt(self, request: Json, prefix: str) -> None:
        """Put `prefix` before everything that the caller wrote."""
        raise NotImplementedError

    def simple_request(self, prompt: str, max_tokens: int) -> Json:
        return {self.prompt_field: prompt} | ({self.limit_field: max_tokens} if self.limit_field else {})

    def rebuild_reply(self, reply: Json, heading: Heading) -> Json:
        return rebuild(reply, self.reply_shape)

    def rebuild_event(self, event: Json, heading: Heading) -> Json | None:
        raise NotImplementedError

    def usage(self, document: Json) -> Usage | None:
        """Returns the token counts in a reply or an event as the engine sent it, or None if it has none."""
        usage = document.get("usage")
        if type(usage) is not dict:
            return None
        cached = dig(usage, "prompt_tokens_details", "cached_tokens")
        return Usage(count(usage.get("prompt_tokens")) or 0, count(usage.get("completion_tokens")) or 0, count(cached))

    def reply_text(self, reply: Json) -> str:
        return ""

    def split(self, event: Json) -> Iterator[Piece]:
        """Take a rebuilt event apart, so that its text can be cut anew."""
        raise NotImplementedError

    def text_event(self, channel: Any, text: str, heading: Heading) -> Json:
        """Build the event that carries `text` on `channel`. This is the inverse of `split`."""
        raise NotImplementedError

    def assemble(self, events: list[Json], heading: Heading) -> Json:
        """Build the unstreamed reply from a stream's rebuilt events."""
        raise NotImplementedError

    def is_last(self, event: Json) -> bool:
        """Returns whether this event ends a stream, in dialects that have no `[DONE]`."""
        return False

    def frame(self, event: Json, position: int) -> bytes:
        return b"data: %b\n\n" % encode(event)

    def error(
        self, status: int, code: str, message: str, field: str | None = None, details: Json | None = None
    ) -> Json:
        """`details` are fields of the engine's own error, and replace the gateway's."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": field, "code": code, **(details or {})}}

    def error_event(self, status: int, code: str, message: str, details: Json | None = None) -> Json:
        return self.error(status, code, message, details=details)


def is_error(document: Json) -> bool:
    says_so = document.get("type") in ("error", "response.failed") or document.get("object") == "error"
    return says_so or bool(document.get("error"))


def error_text(body: bytes) -> str:
    """Returns the server's own message from an error reply. It may quote the request."""
    document = object_or_empty(body)
    document = dig(document, "response") if dig(document, "response", "error") else document
    message = dig(document, "error", "message") or document.get("error") or document.get("message")
    return str(message or body[:4000].decode(errors="replace"))


def named_frame(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def dig(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value


def objects(value: Any) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 40 else None
