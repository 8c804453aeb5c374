"""The audit's helper processes: the victim, and background load. Each ends when its input closes."""

import asyncio
import contextlib
import os
import random
import secrets
import sys
from collections.abc import AsyncIterator

import msgspec
import uvloop

from partywall.audit.settings import Identity
from partywall.audit.target.caller import Caller, TimedCall, connect
from partywall.audit.trial.victim import Act, LocalVictim, Script
from partywall.errors import UserError
from partywall.net.clock import now
from partywall.net.server import Server
from partywall.sim.app import SimApp
from partywall.sim.engine import SimSettings
from partywall.wire.words import random_text

_LINE_LIMIT = 1 << 28
_NICENESS = 10
_LOAD_PAUSE = 0.05


class Brief(msgspec.Struct, frozen=True):
    """A worker's instructions are sent over a pipe, so that the key appears in no command line."""

    identity: Identity
    timeout: float
    sham: bool = False
    load: int = 0
    call: TimedCall | None = None
    """The background load sends this call, with a new prompt each time."""


class WorkerProcess:
    """This implements `Victim` by passing each call to a worker process."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def ask(self, message: object) -> bytes:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(msgspec.json.encode(message) + b"\n")
        if not (line := await self._process.stdout.readline()):
            raise UserError("the audit's helper process ended unexpectedly")
        return line

    async def begin(self, script: Script) -> int:
        return int(await self.ask(script))

    async def reveal(self, number: int) -> Act:
        return msgspec.json.decode(await self.ask(number), type=Act)


@contextlib.asynccontextmanager
async def spawn(brief: Brief) -> AsyncIterator[WorkerProcess]:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        __name__,
        stdin=pipe,
        stdout=pipe,
        limit=_LINE_LIMIT,
        start_new_session=True,
    )
    try:
        worker = WorkerProcess(process)
        await worker.ask(brief)
        yield worker
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _keep_busy(caller: Caller, call: TimedCall) -> None:
    rng = random.Random()
    while True:
        messages = [{"role": "user", "content": random_text(rng, rng.randint(16, 256))}]
        outcome = await caller.call(TimedCall(call.route, call.body | {"messages": messages}), now())
        await asyncio.sleep(outcome.retry_after + (rng.expovariate(1 / _LOAD_PAUSE) if outcome.served else 1))


def _answer(message: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


async def _main() -> None:
    # Where cores are shared, the victim's work must not hold up the prober's timestamps.
    os.nice(_NICENESS)
    orders = asyncio.StreamReader(_LINE_LIMIT)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    brief = msgspec.json.decode(await orders.readline(), type=Brief)
    identity = brief.identity
    if brief.sham:
        sink = Server(SimApp(SimSettings(cache="off", context=1 << 30)))
        identity = Identity(f"http://127.0.0.1:{await sink.listen('127.0.0.1', 0)}")
    caller = Caller(identity, connect(identity), brief.timeout)
    victim = LocalVictim(caller, lambda: secrets.randbits(1))
    load = [asyncio.create_task(_keep_busy(caller, brief.call)) for _ in range(brief.load) if brief.call]
    _answer(None)
    while line := await orders.readline():
        order = msgspec.json.decode(line, type=Script | int)
        _answer(await (victim.reveal(order) if isinstance(order, int) else victim.begin(order)))
    for task in load:
        task.cancel()


if __name__ == "__main__":
    uvloop.run(_main())
