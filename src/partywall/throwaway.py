"""Throw-away servers on loopback, each in a process of its own, and audits against them."""

import asyncio
import contextlib
import functools
import json
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from rich.console import Console

from partywall.audit.session import Audit
from partywall.audit.settings import Identity, Settings
from partywall.audit.verdict.findings import Report
from partywall.audit.verdict.judging import judge
from partywall.errors import UserError
from partywall.net.address import Address
from partywall.net.client import Client
from partywall.net.clock import now
from partywall.net.response import NetworkError
from partywall.policy.keys import new_key
from partywall.report.files import write_report
from partywall.report.progress import TerminalProgress
from partywall.report.running import run_into
from partywall.wire.shape import Json

_START_SECONDS = 300
_CLOSED_FOR_GOOD = (b'"backend_closed"', b'"open_routes": []')


@functools.cache
def key_of(tenant: str) -> str:
    return new_key()


async def _answers(url: str, path: str) -> bool:
    try:
        response = await Client(Address.parse(url)).request("GET", path, {}, silence=5)
    except NetworkError:
        return False
    response.close()
    return response.status == 200


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextlib.asynccontextmanager
async def server(command: list[str], ready_path: str) -> AsyncIterator[str]:
    """Runs `command --port N`, and yields its URL once it is ready."""
    port = _free_port()
    url, deadline = f"http://127.0.0.1:{port}", now() + _START_SECONDS
    with tempfile.NamedTemporaryFile() as log:
        try:
            process = await asyncio.create_subprocess_exec(*command, "--port", str(port), stdout=log, stderr=log)
        except OSError as error:
            raise UserError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            while not await _answers(url, ready_path):
                output = Path(log.name).read_bytes()
                if process.returncode is not None or now() > deadline or any(map(output.count, _CLOSED_FOR_GOOD)):
                    lines = output.splitlines() or [b"it said nothing"]
                    last = ([line for line in lines if b'"cause"' in line] or lines)[-1]
                    raise UserError(f"a server did not start: {last.decode(errors='replace')}")
                await asyncio.sleep(0.1)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()


@contextlib.asynccontextmanager
async def gateway(document: Json) -> AsyncIterator[tuple[str, str]]:
    """Runs a gateway with this policy and a temporary store, and yields its URL and its admin URL."""
    with tempfile.TemporaryDirectory() as folder:
        policy, admin = Path(folder) / "policy.yaml", _free_port()
        policy.write_text(json.dumps(document))
        command = [sys.executable, "-P", "-m", "partywall", "serve", str(policy), "--drain-seconds", "2"]
        async with server([*command, "--admin-port", str(admin)], "/ready") as url:
            yield url, f"http://127.0.0.1:{admin}"


def identities(url: str, tenants: Sequence[str] = ("victim", "prober")) -> dict[str, Identity]:
    return {name: Identity(url, key_of(name)) for name in tenants}


async def audit(console: Console, url: str, settings: Settings, folder: Path, simulated: bool = False) -> Report:
    progress = TerminalProgress(console, brief=True)
    record = await run_into(folder, Audit(identities(url), settings, simulated=simulated), progress)
    write_report(folder, report := judge(record))
    return report
