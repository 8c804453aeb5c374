"""Turn a pacer's steps into writes of one size, ending on a rounded count."""

from collections.abc import Callable, Mapping
from functools import partial

from partywall.gateway.refusal import Refusal
from partywall.gateway.release.buffer import ReplyBuffer
from partywall.isolation.pacing import Step
from partywall.net.exchange import EVENT_STREAM, JSON, Outlet
from partywall.policy.rules import Timing
from partywall.wire.shape import encode
from partywall.wire.sse import filler

# A plain reply is padded as if its tokens were long, so that its size follows their number alone.
_ENVELOPE_BYTES = 512
_BYTES_PER_TOKEN = 12

Write = Callable[[], None]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Framer:
    def __init__(
        self, outlet: Outlet, headers: Mapping[str, str], buffer: ReplyBuffer, timing: Timing, streamed: bool
    ) -> None:
        self._outlet, self._headers, self._buffer, self._streamed = outlet, headers, buffer, streamed
        self._size, self._round = timing.frame_bytes, timing.round_frames
        self._pending = bytearray()
        self._startable = self._sealed = False
        self._last_event = b""
        self._error: Refusal | None = None
        self.final = self.ended = False
        self.frames_sent = 0
        self.status = 200

    def accept(self, step: Step) -> None:
        if step.content is not None:
            self._pending += step.content
            self._startable = True
        self.final, self._error = step.final, step.error
        if step.error:
            self._last_event = self._buffer.error_frame(step.error)
        elif step.final and self._streamed:
            ending, self._last_event = self._buffer.take_ending()
            self._pending += ending

    def compose(self, frame: int, may_start: bool, may_end: bool) -> Write | None:
        """This frame's write, if it has one. The caller makes it before composing the next."""
        if not self._streamed or (self._error and not self.frames_sent):
            if self.final and may_end and (frame + 1) % self._round == 0:
                return self._whole_reply()
        elif self._startable and (self.frames_sent or may_start):
            if self.final and may_end and not self._sealed:
                self._seal()
            return self._next_frame()
        return None

    def _seal(self) -> None:
        """The last event goes at the very end, since clients hang up as soon as they read it."""
        size = len(self._pending) + len(self._last_event)
        frames = _round_up(self.frames_sent + max(1, -(-size // self._size)), self._round) - self.frames_sent
        self._pending += filler(frames * self._size - size) + self._last_event
        self._sealed = True

    def _next_frame(self) -> Write:
        data = bytes(self._pending[: self._size])
        del self._pending[: self._size]
        data += filler(self._size - len(data))
        self.ended = self._sealed and not self._pending
        self.frames_sent += 1
        if self.frames_sent == 1:
            return partial(self._open, {**EVENT_STREAM, **self._headers}, data)
        return partial(self._outlet.end if self.ended else self._outlet.write, data)

    def _open(self, headers: Mapping[str, str], data: bytes) -> None:
        self._outlet.start(headers, data)
        if self.ended:
            self._outlet.end()

    def _whole_reply(self) -> Write:
        body, tokens = self._buffer.body, self._buffer.tokens
        if error := self._error:
            self.status, tokens = error.status, 0
            body = encode(self._buffer.dialect.error(error.status, error.code, error.message))
        size = _round_up(max(len(body), _ENVELOPE_BYTES + _BYTES_PER_TOKEN * tokens), self._size * self._round)
        headers = {**JSON, "cache-control": "no-transform", **self._headers}
        self.ended = True
        return partial(self._outlet.respond, self.status, headers, body.ljust(size))
