"""Rebuild an engine's stream as its bytes arrive."""

from collections.abc import Callable
from dataclasses import replace

from partywall.gateway.engine.errors import refusal_inside
from partywall.gateway.engine.ticket import Add, Progress, Sink, Ticket
from partywall.wire.dialect import Usage, is_error
from partywall.wire.repeats import Repeat, repeat_of
from partywall.wire.shape import Json, decode_object
from partywall.wire.sse import DONE, EventParser


class StreamReader:
    def __init__(self, ticket: Ticket, progress: Progress, sink: Sink, add: Add, on_first: Callable[[], None]) -> None:
        self._ticket, self._progress, self._sink, self._add = ticket, progress, sink, add
        self._forward = sink.forward if sink.takes_frames and add == sink.add else None
        self._on_first = on_first
        self._parser = EventParser()
        self._repeat: Repeat | None = None
        self._rebuilt_in_a_row = 0
        self._produced = False
        self.ended = self.failed = False
        """These are set only when the engine itself reports the end or an error."""
        self.usage: Usage | None = None

    def feed(self, written: bytes) -> None:
        for data in self._parser.feed(written):
            if self._forward and self._repeat and (frame := self._repeat.frame(data)):
                self._rebuilt_in_a_row = 0
                self._forward(frame)
            elif self._sink.own_events and data.startswith(self._sink.own_events):
                self._sink.read_own_event(data)
            elif data[:1] != b"{" and data.strip() in (DONE, b""):
                self.ended = self.ended or bool(data.strip() and self._ticket.dialect.terminator and self._produced)
            else:
                self._rebuild(data)
        self._progress.received(len(written), not self._ticket.streamed)

    def _rebuild(self, data: bytes) -> None:
        ticket, dialect, event = self._ticket, self._ticket.dialect, decode_object(data)
        if is_error(event):
            self.failed = True
            raise replace(refusal_inside(data), did_no_work=False) if self._produced else refusal_inside(data)
        if not self._produced:
            self._produced = True
            self._on_first()
        is_uncounted = self.usage and not self.usage.prompt
        if usage := dialect.usage(event):
            self.usage = _merged(self.usage, usage)
        if (rebuilt := dialect.rebuild_event(event, ticket.heading)) and _is_wanted(ticket, rebuilt):
            if is_uncounted and usage and rebuilt.get("type") == "message_delta":
                # This engine counts the prompt only at the end, where the count is otherwise left out.
                rebuilt["usage"] = {"input_tokens": usage.prompt} | rebuilt.get("usage", {})
            self._add(rebuilt)
            self.ended = self.ended or dialect.is_last(rebuilt)
            self._rebuilt_in_a_row += 1
            # Look for a repeat after 2, 4, 8 and so on events, so that a stream with none pays little for the search.
            if self._forward and self._rebuilt_in_a_row > 1 and self._rebuilt_in_a_row.bit_count() == 1:
                self._repeat = repeat_of(data, rebuilt, dialect, ticket.heading) or self._repeat


def _merged(earlier: Usage | None, later: Usage) -> Usage:
    if earlier is None:
        return later
    return Usage(
        max(earlier.prompt, later.prompt), later.output, earlier.cached if later.cached is None else later.cached
    )


def _is_wanted(ticket: Ticket, event: Json) -> bool:
    """Usage is always asked of the engine, and passed on in a stream only if the client asked too."""
    if ticket.wants_usage or not ticket.streamed or "choices" not in event:
        return True
    event.pop("usage", None)
    return bool(event["choices"])
