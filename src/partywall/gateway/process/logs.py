"""One JSON object a line, written off the event loop."""

import json
import logging
import queue
import sys
import traceback
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

from partywall.gateway.events import log

_MOST_WAITING = 10_000


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # Another library's message may quote a request.
            "event": record.msg if record.name == log.name else f"{record.name}_message",
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's message may quote a request, so only its type and its stack are logged.
            frames = traceback.extract_tb(error.__traceback__)
            line |= {"error": type(error).__name__, "at": [f"{frame.filename}:{frame.lineno}" for frame in frames]}
        return json.dumps(line, default=str)


class _DroppingHandler(QueueHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record. The queue is full because nobody reads the log, and that must not stall requests."""


def start_logging(verbose: bool) -> QueueListener:
    waiting: queue.Queue[logging.LogRecord] = queue.Queue(_MOST_WAITING)
    handler = _DroppingHandler(waiting)
    handler.setFormatter(JsonFormatter())
    logging.getLogger().addHandler(handler)
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    listener = QueueListener(waiting, logging.StreamHandler(sys.stderr))
    listener.start()
    return listener
