"""Pad the sizes and counts that an observer of an encrypted reply can see.

Invariants: every frame of a stream has one size, and their number is a multiple of `round_frames`. A plain
reply's size is a multiple of as many frames, and follows its number of tokens unless they are very long.
"""

from typing import NamedTuple

# A plain reply is padded as if its tokens were long, so that its size follows their number alone.
_ENVELOPE_BYTES = 512
_BYTES_PER_TOKEN = 12


class Frame(NamedTuple):
    data: bytes
    first: bool
    last: bool


def filler(size: int) -> bytes:
    """Returns exactly `size` bytes that a reader of server-sent events skips, for use between events."""
    return b":" + b"." * (size - 2) + b"\n" if size > 1 else b"\n" * size


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Padder:
    def __init__(self, frame_bytes: int, round_frames: int) -> None:
        self._size, self._round = frame_bytes, round_frames
        self._pending = bytearray()
        self.sealed = False
        self.frames = 0

    def add(self, events: bytes) -> None:
        self._pending += events

    def seal(self, last_event: bytes) -> None:
        """The last event goes at the very end, since clients hang up as soon as they read it."""
        size = len(self._pending) + len(last_event)
        needed = max(1, -(-size // self._size))
        frames = _round_up(self.frames + needed, self._round) - self.frames
        self._pending += filler(frames * self._size - size) + last_event
        self.sealed = True

    def next_frame(self) -> Frame:
        data = bytes(self._pending[: self._size])
        del self._pending[: self._size]
        self.frames += 1
        return Frame(data + filler(self._size - len(data)), self.frames == 1, self.sealed and not self._pending)

    def may_send_whole(self, frame: int) -> bool:
        """A plain reply leaves at the frame at which a stream could have ended."""
        return (frame + 1) % self._round == 0

    def whole_size(self, body_bytes: int, tokens: int) -> int:
        return _round_up(max(body_bytes, _ENVELOPE_BYTES + _BYTES_PER_TOKEN * tokens), self._size * self._round)
