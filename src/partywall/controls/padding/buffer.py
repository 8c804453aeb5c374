"""Buffer an incoming reply, and cut it into units that are each released like one token.

Invariant: the units depend on what the reply says, never on how the engine chunked it. Either each
engine event is one token, or the text is cut anew by bytes.
"""

from collections import deque
from collections.abc import Hashable
from itertools import groupby

from partywall.controls.pacing.core.pacer import Failure
from partywall.gateway.engine.ticket import Ticket
from partywall.gateway.refusal import Refusal
from partywall.wire.dialect import Dialect, Heading, Piece
from partywall.wire.shape import Json


class ReplyBuffer:
    """Implements the pacer's `Reply`."""

    def __init__(self, dialect: Dialect, heading: Heading, unit_bytes: int | None) -> None:
        self.dialect, self._heading, self._unit_bytes = dialect, heading, unit_bytes
        self.units = 0
        self.complete = False
        self.failure: Failure | None = None
        self.tokens = 0
        self.body = b""
        """This holds the whole reply if it is not streamed."""
        self._ready: deque[Piece] = deque()
        """Each unit is one piece of text, after any events that lead up to it."""
        self._taken = 0
        self._channel: Hashable = None
        self._lead: list[Piece] = []
        self._short: Piece | None = None
        self._opening: Piece | None = None
        self._events = 0

    def add(self, event: Json) -> None:
        for piece in self.dialect.split(event):
            if piece.channel is not None:
                self._add_text(piece)
            elif piece != self._opening:  # Some engines repeat the role in every chunk.
                self._opening = self._opening or piece
                self._flush()
                self._lead.append(piece)

    def finish(self, tokens: int | None, body: bytes = b"") -> None:
        self._flush()
        self.complete, self.tokens, self.body = True, self.units if tokens is None else tokens, body

    def take(self, up_to: int) -> bytes:
        """Returns the events of the units not yet taken, until `up_to` units have been taken in all."""
        pieces = []
        while self._ready and self._taken < up_to:
            pieces.append(piece := self._ready.popleft())
            self._taken += piece.channel is not None
        return b"".join(self._encode(pieces))

    def take_ending(self) -> tuple[bytes, bytes]:
        """Returns the events after the last text, and separately the event at which a client stops reading."""
        frames = [b"", *self._encode(self._lead), *filter(None, [self.dialect.terminator])]
        return b"".join(frames[:-1]), frames[-1]

    def error_frame(self, refusal: Refusal) -> bytes:
        return self.dialect.frame(refusal.event(self.dialect), self._events)

    def _add_text(self, piece: Piece) -> None:
        if self._unit_bytes is None:
            self._push(piece)
            return
        if self._short and self._short.channel != piece.channel:
            self._flush()
        text, start, size = (self._short.text if self._short else "") + piece.text, 0, 0
        for end, character in enumerate(text, 1):
            size += len(character.encode())
            if size >= self._unit_bytes:
                self._push(Piece(piece.channel, text[start:end]))
                start, size = end, 0
        self._short = Piece(piece.channel, text[start:]) if size else None

    def _flush(self) -> None:
        if self._short:
            self._push(self._short)
            self._short = None

    def _push(self, piece: Piece) -> None:
        # A unit must leave nothing that the collector tracks, so equal channels are one object. A young collection
        # starts by allocations less frees, and buffers that free as fast as they fill would let it grow without bound.
        self._channel = self._channel if piece.channel == self._channel else piece.channel
        self._ready += [*self._lead, Piece(self._channel, piece.text)]
        self._lead = []
        self.units += 1

    def _encode(self, pieces: list[Piece]) -> list[bytes]:
        events: list[Json] = []
        for channel, run in groupby(pieces, lambda piece: piece.channel):
            if channel is None:
                events += [piece.event for piece in run if piece.event]
            else:
                events.append(self.dialect.text_event(channel, "".join(piece.text for piece in run), self._heading))
        self._events += len(events)
        return [
            self.dialect.frame(event, position) for position, event in enumerate(events, self._events - len(events))
        ]


def buffer_for(ticket: Ticket, bytes_per_token: int) -> ReplyBuffer:
    by_token = ticket.engine.adapter.one_token_per_event
    return ReplyBuffer(ticket.dialect, ticket.heading, None if by_token else bytes_per_token)
