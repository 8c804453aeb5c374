"""Pass on an event that differs from an earlier one only in its text, without rebuilding it.

Invariant: the frame is the one that rebuilding would have given. All bytes but one JSON string are those of an event
that was rebuilt, and a random text in that string's place was seen to come out as the event's text and nowhere else.
"""

import os

import msgspec

from partywall.wire.dialect import Dialect, Heading
from partywall.wire.shape import Json, decode_object, encode
from partywall.wire.sse import WireError

_decode_text = msgspec.json.Decoder(str).decode


class Repeat:
    __slots__ = ("_after", "_before", "_frame_after", "_frame_before")

    def __init__(self, event: list[bytes], frame: list[bytes]) -> None:
        """`event` and `frame` each hold the bytes before the text's JSON string, and the bytes after it."""
        (self._before, self._after), (self._frame_before, self._frame_after) = event, frame

    def frame(self, data: bytes) -> bytes | None:
        """Returns the frame for this event, or None if it differs from the earlier one in more than its text."""
        if not (data.startswith(self._before) and data.endswith(self._after)):
            return None
        try:
            text = _decode_text(data[len(self._before) : -len(self._after)])
        except ValueError:
            return None
        return self._frame_before + encode(text) + self._frame_after


def repeat_of(data: bytes, rebuilt: Json, dialect: Dialect, heading: Heading) -> Repeat | None:
    """Returns None unless the event holds one piece of text and no counts. `rebuilt` is what `data` became."""
    pieces = list(dialect.split(rebuilt))
    if len(pieces) != 1 or not pieces[0].text or len(around := data.split(encode(pieces[0].text))) != 2:
        return None
    text = os.urandom(16).hex()
    try:
        event = decode_object(encode(text).join(around))
        trial = dialect.rebuild_event(event, heading)
    except WireError:
        return None
    if not trial or dialect.usage(event) or [piece.text for piece in dialect.split(trial)] != [text]:
        return None
    frame = dialect.frame(trial, 0)
    is_numbered = frame != dialect.frame(trial, 1)
    return None if is_numbered or frame.count(encode(text)) != 1 else Repeat(around, frame.split(encode(text)))
