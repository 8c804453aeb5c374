"""Several processes on one port. Each is a replica like any other, so they need a shared store."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from multiprocessing.process import BaseProcess

from partywall.errors import UserError
from partywall.gateway.events import warn
from partywall.gateway.process.logs import start_logging
from partywall.gateway.process.service import Options, serve
from partywall.gateway.store.choice import is_shared
from partywall.policy.loading import load_policy

_CANNOT_START = 2
_RESTART_SECONDS = 0.5


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _work(options: Options) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        serve(options)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_CANNOT_START)


class _Workers:
    def __init__(self, options: Options, count: int) -> None:
        self._options = options
        self._stopping = False
        self._running = {number: self._start(number) for number in range(count)}

    def run(self) -> int:
        """A worker that ends is started again, for as long as any other is serving."""
        for forwarded in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(forwarded, self._forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        while not self._stopping:
            multiprocessing.connection.wait([worker.sentinel for worker in self._running.values()])
            time.sleep(0 if self._stopping else _RESTART_SECONDS)
            ended = {number: worker for number, worker in self._running.items() if not worker.is_alive()}
            if [worker.exitcode for worker in ended.values()] == [_CANNOT_START] * len(self._running):
                return _CANNOT_START
            for number, worker in ended.items() if not self._stopping else ():
                warn("worker_ended", worker=number, cause=_cause(worker.exitcode or 0), action="starting another")
                self._running[number] = self._start(number)
        self._forward(signal.SIGTERM)
        for worker in self._running.values():
            worker.join()
        return 0

    def _start(self, number: int) -> BaseProcess:
        options = self._options
        own = replace(options, share_port=True, admin_port=options.admin_port and options.admin_port + number)
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(own,))
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        worker.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return worker

    def _forward(self, number: int, _: object = None) -> None:
        self._stopping = self._stopping or number != signal.SIGHUP
        for worker in self._running.values():
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)


def _cause(exit_code: int) -> str:
    return f"killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exit status {exit_code}"


def serve_with_workers(options: Options, count: int) -> int:
    if not is_shared(load_policy(options.policy)):
        raise UserError("several workers need a redis:// store, to share lanes, slots and windows")
    if not options.port:
        raise UserError("several workers need a fixed --port")
    writer = start_logging(verbose=False)
    try:
        return _Workers(options, count).run()
    finally:
        writer.stop()
