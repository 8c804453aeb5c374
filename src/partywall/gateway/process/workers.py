"""Several processes on one port. Each is a replica like any other, so they need a shared store."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from dataclasses import replace

from partywall.errors import UserError
from partywall.gateway.process.service import Options, serve
from partywall.gateway.store.choice import is_shared
from partywall.policy.loading import load_policy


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
        sys.exit(2)


def serve_with_workers(options: Options, count: int) -> int:
    """If one worker ends, all do, and whatever supervises the gateway starts it again."""
    if not is_shared(load_policy(options.policy)):
        raise UserError("several workers need a redis:// store, to share lanes, slots and windows")
    if not options.port:
        raise UserError("several workers need a fixed --port")
    workers = []
    for i in range(count):
        own = replace(options, share_port=True, admin_port=options.admin_port and options.admin_port + i)
        workers.append(multiprocessing.get_context("spawn").Process(target=_work, args=(own,)))
        workers[-1].start()

    def forward(number: int, _: object = None) -> None:
        for worker in workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, forward)
    multiprocessing.connection.wait([worker.sentinel for worker in workers])
    forward(signal.SIGTERM)
    for worker in workers:
        worker.join()
    return 2 if any(worker.exitcode for worker in workers) else 0
