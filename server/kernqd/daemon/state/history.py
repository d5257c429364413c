"""Writes the history in batches, on a thread of its own, so that no job waits for the disk."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

import structlog

from kernq.errors import Error
from kernqd.daemon.state import disk_trouble
from kernqd.daemon.state.database import Database, JobRecord

Result = TypeVar("Result")

_BATCH_SECONDS = 0.05
_RETRY_SECONDS = 2.0
_MAX_UNWRITTEN = 20_000

log = structlog.get_logger()


class Recorded(Protocol):
    def record(self) -> JobRecord: ...


class History:
    """While the disk fails, jobs go on, and their records wait in memory."""

    def __init__(self, state_dir: Path, survey: Callable[[Database], None]) -> None:
        """`survey` settles what the last daemon left, on the history's thread, before all else."""
        self.failing = False
        self.on_open: Callable[[], None] | None = None
        """Called once the state folder is ours, which may be long after the start."""
        self._folder, self._survey = state_dir, survey
        self._thread = ThreadPoolExecutor(1, "history")
        self._changed: dict[Recorded, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        # These belong to the thread.
        self._database: Database | None = None
        self._lock: int | None = None
        self._unwritten: dict[tuple[str, str], JobRecord] = {}

    async def open(self) -> None:
        """If it cannot be, it is tried again whenever it is needed."""
        with contextlib.suppress(Error):
            await self.ask(lambda database: None)

    def note(self, job: Recorded) -> None:
        """Write the job soon, as it stands then."""
        self._changed[job] = None
        if self._timer is None:
            delay = _RETRY_SECONDS if self.failing else _BATCH_SECONDS
            self._timer = asyncio.get_running_loop().call_later(delay, self._flush)

    async def commit(self, record: JobRecord) -> None:
        """Return once this is on the disk itself, or raise `UNAVAILABLE`."""
        await self.ask(lambda database: database.save([record], durable=True))

    async def ask(self, query: Callable[[Database], Result]) -> Result:
        """Run a query that sees all that has been noted, or raise `UNAVAILABLE`."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, self._work, self._take(), query)
        finally:
            if self._database and self.on_open:
                on_open, self.on_open = self.on_open, None
                on_open()

    async def find(self, id: str, user_key: str | None) -> JobRecord | None:
        """A full disk still gives what it has: deleting results is how users make room."""
        try:
            return await self.ask(lambda database: database.find(id, user_key))
        except Error:
            loop = asyncio.get_running_loop()
            if record := await loop.run_in_executor(self._thread, self._written, id, user_key):
                return record
            raise

    async def close(self) -> None:
        with contextlib.suppress(Error):
            await self.ask(Database.close)
        self._thread.shutdown()

    def _flush(self) -> None:
        self._thread.submit(self._work, self._take(), lambda database: None)

    def _take(self) -> list[JobRecord]:
        if self._timer:
            self._timer.cancel()
        changed, self._changed, self._timer = self._changed, {}, None
        return [job.record() for job in changed]

    def _work(self, records: list[JobRecord], query: Callable[[Database], Result]) -> Result:
        for record in records:
            key = (record.user_key, record.id)
            if len(self._unwritten) < _MAX_UNWRITTEN or key in self._unwritten:
                self._unwritten[key] = record
        try:
            database = self._database = self._database or self._open()
            if self._unwritten:
                database.save(list(self._unwritten.values()))
                self._unwritten.clear()
            result = query(database)
        except (sqlite3.Error, OSError) as error:
            if not self.failing:
                log.error("history not written", folder=str(self._folder), why=str(error))
            self.failing = True
            raise disk_trouble("keep its job history", error) from None
        self.failing = False
        return result

    def _written(self, id: str, user_key: str | None) -> JobRecord | None:
        with contextlib.suppress(sqlite3.Error):
            if self._database and (record := self._database.find(id, user_key)):
                return self._unwritten.get((record.user_key, id), record)
        return None

    def _open(self) -> Database:
        if self._lock is None:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self._folder / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(lock)
                raise OSError("another daemon is using the same state_dir") from None
            self._lock = lock
        database = Database(self._folder / "history.db")
        try:
            self._survey(database)
        except BaseException:
            database.close()
            raise
        return database
