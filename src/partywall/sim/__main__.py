"""`python -m partywall.sim --port N`: the simulated engine, on loopback."""

import argparse
import asyncio
import contextlib

import uvloop

from partywall.net.server import Server
from partywall.sim.app import SimApp


async def _serve(port: int) -> None:
    await Server(SimApp()).listen("127.0.0.1", port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(_serve(parser.parse_args().port))
