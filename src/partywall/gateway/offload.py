"""Run heavy work in a child process.

A thread would not do: decoding 40 MB of JSON is one call that holds the interpreter's lock throughout, and
every tenant's frames would wait for it. Large data crosses as bare bytes, which a thread moves without the lock.
"""

import asyncio
import contextlib
import os
import resource
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Work = Callable[..., tuple[T, bytes]]
"""Work is a module-level function that takes data and small arguments, and returns a small result and more data."""

ALWAYS_LIGHT_BYTES = 32 << 10
LIGHT_BYTES = 512 << 10
_LIGHT_VALUES = 4000
_CHILD_BYTES = 512 << 20
_NICENESS = 10


class OffloadError(Exception):
    """The child ran out of memory, or could not be started."""


def is_light(document: bytes) -> bool:
    """Returns whether this JSON can be rebuilt in about a millisecond. Long strings are cheap; many values are not."""
    size = len(document)
    return size <= ALWAYS_LIGHT_BYTES or (size <= LIGHT_BYTES and document.count(b",") <= _LIGHT_VALUES)


class Offloader(Protocol):
    async def run(self, owner: str, work: Work[T], data: bytes, *arguments: object) -> tuple[T, bytes]: ...
    def keep_apart(self, owners: Collection[str]) -> None: ...
    def close(self) -> None: ...


class InProcess:
    """This runs the work on the event loop, which suits a tool that has no frames to keep on time."""

    async def run(self, owner: str, work: Work[T], data: bytes, *arguments: object) -> tuple[T, bytes]:
        return work(data, *arguments)

    def keep_apart(self, owners: Collection[str]) -> None:
        """No work queues here, so there is nothing to keep apart."""

    def close(self) -> None:
        """There is no child process to close."""


class ChildProcesses:
    """Each owner that is kept apart has a child process of its own, and all the others share one."""

    def __init__(self) -> None:
        self._common, self._apart = ChildProcess(), dict[str, ChildProcess]()

    async def run(self, owner: str, work: Work[T], data: bytes, *arguments: object) -> tuple[T, bytes]:
        return await self._apart.get(owner, self._common).run(owner, work, data, *arguments)

    def keep_apart(self, owners: Collection[str]) -> None:
        """An owner stays apart once it has been, since its earlier requests may still be running."""
        self._apart |= {owner: ChildProcess() for owner in owners if owner not in self._apart}

    def close(self) -> None:
        for child in (self._common, *self._apart.values()):
            child.close()


class ChildProcess:
    """The child starts at first use, and again after it dies. Owners take turns, so none waits behind a backlog."""

    def __init__(self, most_bytes: int | None = _CHILD_BYTES) -> None:
        self._most_bytes = most_bytes or resource.RLIM_INFINITY
        self._thread = ThreadPoolExecutor(1, "offload")
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._child: subprocess.Popen[bytes] | None = None
        self._pipe: Connection | None = None

    async def run(self, owner: str, work: Work[T], data: bytes, *arguments: object) -> tuple[T, bytes]:
        async with self._turns[owner]:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, work, data, arguments)

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self._thread.submit(self._stop)
        self._thread.shutdown(wait=False)

    def _ask(self, work: Work[T], data: bytes, arguments: tuple[object, ...]) -> tuple[T, bytes]:
        try:
            pipe = self._pipe if self._pipe and self._child and self._child.poll() is None else self._start()
            pipe.send((work, arguments))
            pipe.send_bytes(data)
            result, error = pipe.recv()
            output = pipe.recv_bytes()
        except (OSError, EOFError):
            self._stop()
            raise OffloadError from None
        if error:
            raise error
        return result, output

    def _start(self) -> Connection:
        self._stop()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, "-P", "-m", __name__, str(self._most_bytes)]
            # The child has its own process group, so that signals meant for the gateway do not end it. It stays in
            # our session, since Linux shares a core equally between sessions, whatever their niceness.
            self._child = subprocess.Popen(command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL, process_group=0)
            self._pipe = Connection(ours.detach())
        return self._pipe

    def _stop(self) -> None:
        if self._pipe:
            self._pipe.close()
        if self._child:
            self._child.kill()
            self._child.wait()
        self._pipe = self._child = None


def _serve_one(pipe: Connection) -> None:
    work, arguments = pipe.recv()
    answer: tuple[Any, Exception | None]
    try:
        result, output = work(pipe.recv_bytes(), *arguments)
        answer = result, None
    except MemoryError:
        raise
    except Exception as error:
        answer, output = (None, error), b""
    pipe.send(answer)
    pipe.send_bytes(output)


def _serve(most_bytes: int) -> None:
    os.nice(_NICENESS)
    # JSON can take 30 times its size once decoded. Then this process dies, and not the gateway.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
        Path("/proc/self/oom_score_adj").write_text("1000")
    with Connection(sys.stdin.fileno()) as pipe, contextlib.suppress(EOFError):
        while True:
            _serve_one(pipe)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
