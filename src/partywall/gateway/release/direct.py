"""Release a reply as it comes, held back only by its tenant's own earlier replies."""

from partywall.gateway.engine.ticket import Answer
from partywall.gateway.refusal import Refusal
from partywall.gateway.release.interface import Ending, Recipient, Release, Schedule
from partywall.net.exchange import EVENT_STREAM, JSON
from partywall.wire.shape import Json


class Direct(Schedule):
    def start(self, to: Recipient, time: float) -> Release:
        return DirectRelease(to)


class DirectRelease(Release):
    takes_frames = True

    def __init__(self, recipient: Recipient) -> None:
        self._timer = recipient.timer
        self._to: Recipient | None = recipient
        self._dialect = recipient.ticket.dialect
        self._held: list[bytes] = []
        self._last = self._dialect.terminator
        self._events = 0
        self._started = False
        self._result: Answer | Refusal | None = None

    @property
    def is_holding(self) -> bool:
        return not self._started

    def add(self, event: Json) -> None:
        frame = self._dialect.frame(event, self._events)
        if not self._last and self._dialect.is_last(event):
            self._events += 1
            self._last = frame
        else:
            self.forward(frame)

    def forward(self, frame: bytes) -> None:
        self._events += 1
        if self._started and self._to:
            self._to.outlet.write(frame)
        else:
            self._held.append(frame)
            self._advance()

    def finish(self, answer: Answer) -> None:
        self._result = answer
        self._advance()

    def fail(self, refusal: Refusal) -> None:
        self._result = refusal
        self._advance()

    def stop(self) -> None:
        self._to = self._result = None

    def _advance(self) -> None:
        if not (to := self._to):
            return
        if self._held and to.place.may_start:
            to.outlet.start({**EVENT_STREAM, **to.headers}, b"".join(self._held))
            self._held, self._started = [], True
            to.place.start()
        if self._result is not None and to.place.may_end:
            self._end(to, self._result)
        elif self._held or self._result is not None:
            to.place.on_change = self._advance_soon

    def _advance_soon(self) -> None:
        self._timer.soon(self._catch_up)

    def _catch_up(self) -> None:
        if self._to:
            with self._to.outlet.corked():
                self._advance()

    def _end(self, to: Recipient, result: Answer | Refusal) -> None:
        dialect, outlet = self._dialect, to.outlet
        self.stop()
        if isinstance(result, Refusal) and self._started:
            outlet.end(dialect.frame(result.event(dialect), self._events))
        elif isinstance(result, Refusal):
            result.send(outlet, dialect, to.headers)
        elif result.body:
            outlet.respond(200, {**JSON, **to.headers}, result.body)
        else:
            if not self._started:
                outlet.start({**EVENT_STREAM, **to.headers})
            outlet.end(self._last)
        to.on_end(Ending(result if isinstance(result, Refusal) else None))
