"""Log an event. Callers pass names and numbers, never content."""

import logging

log = logging.getLogger("partywall")


def note(event: str, level: int = logging.INFO, **fields: object) -> None:
    log.log(level, event, extra={"fields": fields})


def warn(event: str, **fields: object) -> None:
    note(event, logging.WARNING, **fields)
