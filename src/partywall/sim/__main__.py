"""`python -m partywall.sim --port N`: the simulated engine, on loopback."""

import argparse
import asyncio
import contextlib
import os
import time

import uvloop

from partywall.controls.core.plugin import SECRET_VARIABLE
from partywall.net.clock import now
from partywall.net.server import Server
from partywall.sim.app import SimApp
from partywall.sim.shares import SchedulerSettings


async def _serve(host: str, port: int, shares: bool) -> None:
    scheduler = SchedulerSettings(os.environ[SECRET_VARIABLE].encode(), time.time() - now()) if shares else None
    await Server(SimApp(scheduler=scheduler)).listen(host, port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--shares", action="store_true", help="Simulate shares, with `control` on the same port.")
    arguments = parser.parse_args()
    if arguments.shares and SECRET_VARIABLE not in os.environ:
        parser.error(f"--shares needs {SECRET_VARIABLE}")
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(_serve(arguments.host, arguments.port, arguments.shares))
