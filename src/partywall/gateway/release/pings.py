"""Keep a silent stream open with comments, so that a client or a proxy does not give up on a long wait.

Invariant: a ping's time depends only on the request's arrival and on earlier writes, so it shows nothing of the engine.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from partywall.net.clock import now
from partywall.net.exchange import EVENT_STREAM, Outlet
from partywall.wire.dialect import Dialect, dig
from partywall.wire.shape import decode_object

# The first ping is late, because an error can no longer have a status of its own once a ping has begun the reply.
_FIRST_SECONDS, _EVERY_SECONDS = 20.0, 10.0
_FRAMING_BYTES = 256
_PING = b": ping\n\n"


class PingedOutlet:
    """Implements `Outlet`, for a reply that was asked for as a stream."""

    def __init__(self, outlet: Outlet, dialect: Dialect, headers: Callable[[], dict[str, str]], arrived: float) -> None:
        self._outlet, self._dialect = outlet, dialect
        self._headers: Callable[[], dict[str, str]] | None = headers
        self._is_open = self._has_written = False
        self.corked = outlet.corked
        self._look_at(arrived + _FIRST_SECONDS)

    def stop(self) -> None:
        self._timer.cancel()
        self._headers = None

    def respond(self, status: int, headers: Mapping[str, str], *body: bytes) -> None:
        if not self._is_open:
            self._outlet.respond(status, headers, *body)
            return
        error = decode_object(body[0]).get("error")
        code, message = dig(error, "code") or dig(error, "type"), dig(error, "message")
        event = self._dialect.frame(self._dialect.error_event(status, str(code), str(message), None), 0)
        # The body may have been padded, so only its whole length may show. An event can hold the message twice.
        self._outlet.end(b":".ljust(2 * sum(map(len, body)) + _FRAMING_BYTES - len(event)) + b"\n\n" + event)

    def start(self, headers: Mapping[str, str], data: bytes = b"") -> None:
        self._outlet.write(data) if self._is_open else self._outlet.start(headers, data)
        self._is_open = self._has_written = True

    def write(self, data: bytes) -> None:
        self._has_written = True
        self._outlet.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outlet, name)

    def _look_at(self, time: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(time - now(), self._ping, time)

    def _ping(self, time: float) -> None:
        if self._headers and not self._has_written:
            # Padded frames may follow, which a proxy must not compress.
            self.start({**EVENT_STREAM, "content-encoding": "identity", **self._headers()}, _PING)
        self._has_written = False
        self._look_at(time + _EVERY_SECONDS)
