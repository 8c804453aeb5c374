"""Server-sent events.

Invariant: the events depend on the bytes alone, never on how they were split. Data stays bytes until
an event is whole, so a character split across reads is safe. Comments are never events.
"""

MAX_EVENT_BYTES = 16 << 20
DONE = b"[DONE]"
_CR = ord("\r")
_BOM = b"\xef\xbb\xbf"


class WireError(Exception):
    """The peer's bytes are not what the protocol allows. The message never quotes them."""


class EventParser:
    """Yields each event's data. Every dialect repeats the event's name inside its data."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        is_one_event = chunk[:6] == b"data: " and chunk[-2:] == b"\n\n" and chunk.count(b"\n") == 2
        if is_one_event and not (self._size or self._first_line or _CR in chunk) and len(chunk) <= MAX_EVENT_BYTES:
            self._after_cr = False
            return [chunk[6:-2]]
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk[-1:] == b"\r"
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            self._size -= sum(map(len, self._partial))
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial = []
        if lines and self._first_line:
            lines[0], self._first_line = lines[0].removeprefix(_BOM), False
        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append(b"\n".join(self._data))
                    self._data, self._size = [], 0
            elif line.startswith(b"data:") or line == b"data":
                self._data.append(line[5:].removeprefix(b" "))
                self._grow(len(line))
        if rest:
            self._partial.append(rest)
            self._grow(len(rest))
        return events

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_EVENT_BYTES:
            raise WireError(f"an event is larger than {MAX_EVENT_BYTES >> 20} MB")
