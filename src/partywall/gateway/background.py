"""Tasks that nobody awaits. The loop holds them only weakly, and would hide their failures."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from partywall.gateway.events import log

_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task = asyncio.get_running_loop().create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("task_crashed", exc_info=error)
