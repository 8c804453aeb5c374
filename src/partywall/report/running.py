"""Run an audit in the terminal, so that however it ends its trials are judged."""

import asyncio
import contextlib
import signal
from pathlib import Path

import uvloop
from rich.console import Console

from partywall.audit.record.trials import Record
from partywall.audit.session import Audit
from partywall.audit.settings import Identity, Settings
from partywall.errors import UserError
from partywall.report.files import open_trials
from partywall.report.progress import TerminalProgress
from partywall.report.publishing import publish
from partywall.report.terminal import say


class _Interrupted(UserError):
    pass


async def run_into(folder: Path, audit: Audit, progress: TerminalProgress) -> Record:
    with contextlib.ExitStack() as stack:
        stack.callback(progress.close)
        return await audit.run(progress, lambda: stack.enter_context(open_trials(folder)))


def audit_and_report(identities: dict[str, Identity], settings: Settings, folder: Path) -> int:
    audit, console = Audit(identities, settings), Console()

    async def run() -> None:
        task = asyncio.create_task(run_into(folder, audit, TerminalProgress(console)))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        try:
            await task
        except asyncio.CancelledError:
            raise _Interrupted("the audit was interrupted") from None

    try:
        uvloop.run(run())
    except UserError as error:
        record = audit.record
        if not (record and (isinstance(error, _Interrupted) or any(map(record.trials.get, record.run.experiments)))):
            raise
        say(console, f"Stopped early: {error}. The trials so far are judged below.", "yellow")
    assert audit.record
    return publish(audit.record, folder)
