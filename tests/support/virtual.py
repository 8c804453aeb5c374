"""Virtual time and an in-memory network, so that logic is tested exactly and without waiting."""

import asyncio
import contextlib
import selectors
import time
from unittest import mock

from partywall.net import clock, joining
from partywall.net.clock import now, sleep_until
from partywall.net.exchange import Exchange
from partywall.net.response import ConnectError, NetworkError, NetworkTimeout, Response


class _Selector(selectors.SelectSelector):
    time = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: everything waits, and no timer is set"
        self.time += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector())

    def time(self):
        return self._selector.time

    def spend(self, seconds):
        """As if the running code took that long."""
        self._selector.time += seconds


def _loop_time():
    loop = asyncio.get_running_loop()
    return loop.time() if isinstance(loop, VirtualLoop) else time.monotonic()


async def _without_a_thread(function, *arguments):
    """Virtual time would run on while a thread works."""
    return function(*arguments)


def run(work):
    with (
        mock.patch.object(clock, "source", _loop_time),
        mock.patch.object(joining, "to_thread", _without_a_thread),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        return runner.run(work)


class _Outlet:
    """A client that reads everything at once, on a connection that no cap counts."""

    unread = 0

    def __init__(self, response, silence):
        self.response, self._silence, self._timer = response, silence, None
        self._rearm()

    def _rearm(self):
        if self._timer:
            self._timer.cancel()
        if not self.response.finished:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._silence, self.response.fail, NetworkTimeout("silence"))

    def respond(self, status, headers, *body):
        self.response.begin(status, dict(headers), now())
        self.end(b"".join(body))

    def start(self, headers, data=b""):
        self.response.begin(200, dict(headers), now())
        self.write(data)

    def write(self, data):
        if data:
            self.response.append(data, now())
        self._rearm()

    def end(self, data=b""):
        self.write(data)
        self.response.finish(now())
        self._rearm()

    def corked(self):
        return contextlib.nullcontext()

    def when_flushed(self, callback):
        callback()

    def abort(self):
        # As on a socket, the hang-up is reported later and not inside this call.
        asyncio.get_running_loop().call_soon(self.response.fail, NetworkError("the connection closed"))

    def belongs_to(self, owner, most, is_apart):
        return True


class MemoryTransport:
    """Carries requests to an application, and keeps what was sent."""

    def __init__(self, app):
        self.app = app
        self.sent = []
        self.down = False
        self._tasks = set()

    async def request(self, method, path, headers, body=b"", *, silence, pool=None, not_before=0.0):
        await sleep_until(not_before)
        if self.down:
            raise ConnectError("cannot connect", refused=True)
        body = body if isinstance(body, bytes) else b"".join(body)
        self.sent.append((path, dict(headers), body))
        response = Response(lambda: exchange.hang_up())
        exchange = Exchange(method, path, dict(headers), _Outlet(response, silence), 1 << 30, "127.0.0.1")
        exchange.add_body(body)
        exchange.end_body()
        task = asyncio.create_task(self.app(exchange))
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._ended(task, response))
        try:
            await response.started()
        except asyncio.CancelledError:
            response.close()
            raise
        return response

    def _ended(self, task, response):
        self._tasks.discard(task)
        response.fail(NetworkError("the connection closed"))
        if not task.cancelled():
            task.result()

    def kill(self):
        """As when the application's process dies."""
        self.down = True
        for task in self._tasks:
            task.cancel()

    def close(self):
        pass
