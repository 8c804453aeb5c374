"""The default store: one file, one gateway process."""

import asyncio
import fcntl
import json
import math
import os
import secrets
import sqlite3
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from partywall.gateway.store.interface import FORMAT, TIMEOUT_SECONDS, Balance, Draw, Heartbeat, StoreError
from partywall.gateway.store.leases import Leases, LocalLeases

T = TypeVar("T")
_OPEN_SECONDS = 30.0
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE accounts (name TEXT PRIMARY KEY, used INTEGER NOT NULL, ends_at REAL NOT NULL);
PRAGMA user_version = {FORMAT};
"""


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._thread = ThreadPoolExecutor(1, "store")
        self._db: sqlite3.Connection | None = None
        self._lock: int | None = None
        self._suspect = False
        self._queued: deque[tuple[Callable[[sqlite3.Connection], Any], Future[Any]]] = deque()

    async def open(self, serving: bool) -> None:
        await self._run(lambda: self._open(serving), _OPEN_SECONDS)

    async def secret(self) -> bytes:
        row = await self._transact(lambda db: db.execute("SELECT value FROM meta WHERE name = 'secret'").fetchone())
        if not row:
            raise StoreError(f"the store {self._path} has lost its secret; restore it from a backup")
        return bytes(row[0])

    async def draw(self, draw: Draw) -> tuple[int, Balance]:
        def grant(db: sqlite3.Connection) -> tuple[int, Balance]:
            used, ends_at = _read(db, draw.account) or draw.known
            key, time = f"period:{draw.account}", draw.now
            noted = db.execute("SELECT value FROM meta WHERE name = ?", (key,)).fetchone()
            length, displaced = earlier = json.loads(noted[0]) if noted else [0, 0]
            if length and ends_at > time + 2 * length:
                ends_at, displaced = math.ceil(time + length), max(ends_at, displaced)
            elif ends_at <= time < displaced <= time + length:
                ends_at, displaced = displaced, 0
            elif ends_at <= time:
                used, ends_at, length, displaced = 0, time + draw.period, draw.period, 0
            if [length, displaced] != earlier:
                db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, json.dumps([length, displaced])))
            granted = max(0, min(draw.wanted, draw.limit - used))
            return granted, _write(db, draw.account, Balance(used + granted, ends_at))

        return await self._transact(grant)

    async def give_back(self, account: str, amount: int, ends_at: float) -> None:
        statement = "UPDATE accounts SET used = max(0, used - ?) WHERE name = ? AND ends_at = ?"
        await self._transact(lambda db: db.execute(statement, (amount, account, ends_at)).rowcount)

    async def restore(self, known: dict[str, Balance]) -> None:
        def raise_to_known(db: sqlite3.Connection) -> None:
            for account, seen in known.items():
                stored = _read(db, account) or seen
                _write(db, account, Balance(max(stored.used, seen.used), max(stored.ends_at, seen.ends_at)))

        await self._transact(raise_to_known)

    async def balances(self, accounts: list[str]) -> list[Balance]:
        return await self._transact(lambda db: [_read(db, account) or Balance() for account in accounts])

    async def report_credit(self, credit: dict[str, Balance]) -> None:
        rows = [(f"credit:{account}", json.dumps(balance)) for account, balance in credit.items()]
        await self._transact(lambda db: db.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", rows).rowcount)

    async def credit(self, accounts: list[str]) -> list[list[Balance]]:
        rows = dict(await self._transact(lambda db: db.execute("SELECT name, value FROM meta").fetchall()))
        return [[Balance(*json.loads(rows.get(f"credit:{account}", "[]")))] for account in accounts]

    async def reset(self, account: str, now: float) -> None:
        await self._transact(lambda db: _write(db, account, Balance(0, now)))

    async def heartbeat(self, fingerprint: str) -> Heartbeat:
        if self._suspect:
            beat = "INSERT OR REPLACE INTO meta VALUES ('heartbeat', randomblob(8))"
            await self._transact(lambda db: db.execute(beat).rowcount)
            self._suspect = False
        await self._run(self._check_still_there)
        return Heartbeat()

    def leases(self) -> Leases:
        return LocalLeases()

    async def close(self) -> None:
        try:
            if self._db:
                await self._run(self._db.close)
        finally:
            self._thread.shutdown(wait=False)
            if self._lock is not None:
                os.close(self._lock)
            self._db = self._lock = None

    def _open(self, serving: bool) -> None:
        path, marker = self._path, self._path.with_name(self._path.name + ".lock")
        if serving:
            self._lock = os.open(marker, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(
                    f"another gateway is using {path}; workers and replicas need a redis:// store"
                ) from None
        used_before = marker.exists() and marker.stat().st_size > 0
        if not (path.exists() and path.stat().st_size):
            if used_before:
                raise StoreError(
                    f"the store {path} is missing or empty; restore it, or delete {marker} to start afresh"
                )
            if not serving:
                raise StoreError(f"there is no store at {path} yet")
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        self._db = db = sqlite3.connect(
            path, timeout=TIMEOUT_SECONDS / 2, isolation_level=None, check_same_thread=False
        )
        if db.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it is corrupt")
        if serving and not used_before and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            db.executescript(_SCHEMA)
            db.execute("INSERT INTO meta VALUES ('secret', ?)", (secrets.token_bytes(32),))
            db.execute("COMMIT")
        if (version := db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
            raise StoreError(f"{path} is not a Partywall store of format {FORMAT} (it says {version})")
        db.execute("PRAGMA wal_checkpoint(PASSIVE)")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        # With every commit moved out of the log at once, the file alone has all the accounts.
        db.execute("PRAGMA wal_autocheckpoint = 1")
        self._inode = path.stat().st_ino
        if self._lock is not None:
            os.pwrite(self._lock, b"A store has been created beside this file.\n", 0)

    def _check_still_there(self) -> None:
        if self._path.stat().st_ino != self._inode:
            raise StoreError(f"the store {self._path} was replaced; restart the gateway")

    async def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Work that queues up shares one commit, so a crowd of tenants costs one wait for the disk."""
        outcome: Future[T] = Future()
        self._queued.append((work, outcome))

        def commit() -> T:
            if not outcome.done():
                self._commit_queued()
            return outcome.result()

        try:
            return await self._run(commit)
        finally:
            outcome.cancel()

    def _commit_queued(self) -> None:
        taken = [self._queued.popleft() for _ in range(len(self._queued))]
        batch = [(work, outcome) for work, outcome in taken if outcome.set_running_or_notify_cancel()]
        try:
            if self._db is None:
                raise StoreError("the store is closed")
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                results = [work(self._db) for work, _ in batch]
        except Exception as error:
            for _, outcome in batch:
                outcome.set_exception(error)
        else:
            for (_, outcome), result in zip(batch, results, strict=True):
                outcome.set_result(result)

    async def _run(self, work: Callable[[], T], seconds: float = TIMEOUT_SECONDS) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await self._off_loop(work)
        except (sqlite3.Error, OSError) as error:
            self._suspect = True
            cause = getattr(error, "strerror", None) or str(error) or "it does not answer"
            raise StoreError(f"cannot use the store {self._path}: {cause}") from None

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def _read(db: sqlite3.Connection, account: str) -> Balance | None:
    row = db.execute("SELECT used, ends_at FROM accounts WHERE name = ?", (account,)).fetchone()
    return Balance(*row) if row else None


def _write(db: sqlite3.Connection, account: str, balance: Balance) -> Balance:
    db.execute("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?)", (account, *balance))
    return balance
