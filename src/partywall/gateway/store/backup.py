"""Copy the SQLite store while a gateway is using it."""

import contextlib
import os
import sqlite3
from pathlib import Path

from partywall.errors import UserError
from partywall.gateway.store.choice import is_shared, location
from partywall.gateway.store.sqlite import SqliteStore
from partywall.policy.plan import Plan


async def back_up(plan: Plan, target: Path) -> int:
    """Returns the number of accounts in the copy."""
    if is_shared(plan):
        raise UserError("this policy's store is Valkey or Redis; back it up with `valkey-cli --rdb FILE`")
    source = plan.folder / location(plan)
    store = SqliteStore(source)
    try:
        await store.open(serving=False)
    finally:
        await store.close()
    try:
        # The copy holds the secret behind every salt.
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        raise UserError(f"{target} exists, and a backup never overwrites; choose another name") from None
    try:
        return _copy(source, target)
    except BaseException as error:
        target.unlink()
        if isinstance(error, sqlite3.Error):
            raise UserError(f"cannot back up {source} to {target}: {error}") from None
        raise


def _copy(source: Path, target: Path) -> int:
    with (
        contextlib.closing(sqlite3.connect(source.resolve())) as live,
        contextlib.closing(sqlite3.connect(target.resolve())) as copy,
    ):
        live.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")
        return int(copy.execute("SELECT count(*) FROM accounts").fetchone()[0])
