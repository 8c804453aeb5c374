"""Turn a pacer's steps into padded writes."""

from collections.abc import Callable, Mapping
from functools import partial

from partywall.controls.pacing.core.pacer import Step
from partywall.controls.padding.buffer import ReplyBuffer
from partywall.controls.padding.core import Frame, Padder
from partywall.gateway.refusal import Refusal
from partywall.net.exchange import EVENT_STREAM, JSON, Outlet

Write = Callable[[], None]
# nginx ignores `no-transform`, but leaves alone a reply that already names an encoding.
_AS_IT_IS = {"content-encoding": "identity", "x-accel-buffering": "no"}


class Framer:
    def __init__(
        self, outlet: Outlet, headers: Mapping[str, str], buffer: ReplyBuffer, padder: Padder, streamed: bool
    ) -> None:
        self._outlet, self._headers, self._buffer, self._padder = outlet, headers, buffer, padder
        self._streamed = streamed
        self._startable = False
        self._last_event = b""
        self.error: Refusal | None = None
        self.final = self.ended = False

    def accept(self, step: Step, error: Refusal | None) -> None:
        if step.units is not None:
            self._padder.add(self._buffer.take(step.units))
            self._startable = True
        self.final, self.error = step.final, error
        if error:
            self._last_event = self._buffer.error_frame(error)
        elif step.final and self._streamed:
            ending, self._last_event = self._buffer.take_ending()
            self._padder.add(ending)

    def compose(self, frame: int, may_start: bool, may_end: bool) -> Write | None:
        """Returns this frame's write, if it has one. The caller must make the write before composing the next."""
        padder = self._padder
        if not self._streamed or (self.error and not padder.frames):
            return self._whole_reply() if self.final and may_end and padder.may_send_whole(frame) else None
        if not (self._startable and (padder.frames or may_start)):
            return None
        if self.final and may_end and not padder.sealed:
            padder.seal(self._last_event)
        padded = padder.next_frame()
        self.ended = padded.last
        if padded.first:
            return partial(self._open, {**EVENT_STREAM, **_AS_IT_IS, **self._headers}, padded)
        return partial(self._outlet.end if padded.last else self._outlet.write, padded.data)

    def _open(self, headers: Mapping[str, str], frame: Frame) -> None:
        with self._outlet.corked():
            self._outlet.start(headers, frame.data)
            if frame.last:
                self._outlet.end()

    def _whole_reply(self) -> Write:
        status, body, tokens = 200, self._buffer.body, self._buffer.tokens
        headers = {**JSON, "cache-control": "no-transform", **_AS_IT_IS, **self._headers}
        if error := self.error:
            status, body, tokens = error.status, error.body(self._buffer.dialect), 0
            headers |= error.headers
        padding = b" " * (self._padder.whole_size(len(body), tokens) - len(body))
        self.ended = True
        return partial(self._outlet.respond, status, headers, body, padding)
