"""The job history and the usage that it adds up to, in SQLite. Every call blocks."""

from __future__ import annotations

import sqlite3
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from kernqd.settings import SettingsError

# Each script takes the schema from the version that is its index to the next.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        user_key TEXT NOT NULL, id TEXT NOT NULL, user TEXT NOT NULL, state TEXT NOT NULL,
        device TEXT NOT NULL, kernel TEXT NOT NULL, detached INTEGER NOT NULL,
        submitted REAL NOT NULL, ended REAL, fraction REAL NOT NULL, device_seconds REAL NOT NULL,
        reason TEXT NOT NULL, outcome TEXT NOT NULL,
        UNIQUE (id, user_key)
    );
    CREATE INDEX jobs_by_end ON jobs (ended);
    CREATE TABLE usage (
        user_key TEXT NOT NULL, day INTEGER NOT NULL, user TEXT NOT NULL, jobs INTEGER NOT NULL,
        failed_jobs INTEGER NOT NULL, device_seconds REAL NOT NULL,
        PRIMARY KEY (user_key, day)
    ) WITHOUT ROWID;
    """,
    "CREATE INDEX jobs_by_user ON jobs (user_key, ended);",
)

DAY = 86400

_KEPT_JOBS = 250_000  # for each user: a loop of small jobs makes that many in minutes
# A job counts once more for each KiB of its text, so that long errors cannot fill the disk.
_WEIGHT = "1 + (length(kernel) + length(outcome)) / 1024"
_FAILURE_WEIGHT = 64  # about the most


class JobRecord(NamedTuple):
    user_key: str
    id: str
    user: str
    state: str
    device: str
    kernel: str
    detached: bool
    submitted: float
    ended: float | None
    fraction: float
    device_seconds: float
    reason: str
    outcome: str  # JSON; empty if it did not end by itself


class UsageRecord(NamedTuple):
    user_key: str
    user: str
    jobs: int = 0
    failed_jobs: int = 0
    device_seconds: float = 0.0


class Database:
    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._db = db = sqlite3.connect(path, timeout=2)
        try:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise SettingsError(
                    f"{path}, in state_dir, has format {version}, from a newer kernq."
                )
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
        except BaseException:
            db.close()
            raise

    def interrupt_unfinished(
        self, now: float, spared: Container[tuple[str, str]] = ()
    ) -> list[JobRecord]:
        """End the jobs that a daemon left, and return those that are `spared`, oldest first."""
        going_on, ended = [], []
        for job in self._jobs("ended IS NULL ORDER BY submitted"):
            if job.detached and (job.user_key, job.id) in spared:
                going_on.append(job)
            else:
                ended.append(job._replace(ended=now, state="interrupted", reason="UNAVAILABLE"))
        self.save(ended)
        return going_on

    def save(self, jobs: Sequence[JobRecord], durable: bool = False) -> None:
        """Each job must come here only once after it has ended, since that adds to the usage."""
        usage: dict[tuple[str, int, str], tuple[int, int, float]] = {}
        for job in jobs:
            if job.ended is not None:
                key = (job.user_key, int(job.ended // DAY), job.user)
                count, failed, seconds = usage.get(key, (0, 0, 0.0))
                usage[key] = (count + 1, failed + bool(job.reason), seconds + job.device_seconds)
        if durable:
            self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self._db as db:
                db.executemany(
                    f"REPLACE INTO jobs VALUES ({', '.join('?' * len(JobRecord._fields))})", jobs
                )
                db.executemany(
                    "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
                    "jobs = jobs + excluded.jobs, "
                    "failed_jobs = failed_jobs + excluded.failed_jobs, "
                    "device_seconds = device_seconds + excluded.device_seconds",
                    [key + totals for key, totals in usage.items()],
                )
        finally:
            if durable:
                self._db.execute("PRAGMA synchronous = NORMAL")

    def find(self, id: str, user_key: str | None) -> JobRecord | None:
        found = self._jobs("id = ?1 AND (?2 IS NULL OR user_key = ?2)", id, user_key)
        return found[0] if found else None

    def latest(self, user_key: str | None, count: int) -> list[JobRecord]:
        """List ended jobs, without their outcomes."""
        columns = ", ".join(JobRecord._fields[:-1])
        whose = "" if user_key is None else "AND user_key = ?1"  # An OR would bar the index.
        query = (
            f"SELECT {columns}, '' FROM jobs WHERE ended IS NOT NULL {whose} "
            "ORDER BY ended DESC LIMIT ?2"
        )
        return [JobRecord(*row) for row in self._db.execute(query, (user_key, count))]

    def usage(self, since: float) -> list[UsageRecord]:
        query = (
            "SELECT user_key, max(user), sum(jobs), sum(failed_jobs), sum(device_seconds) "
            "FROM usage WHERE day >= ? GROUP BY user_key"
        )
        return [UsageRecord(*row) for row in self._db.execute(query, (since // DAY,))]

    def forget(self, before: float, detached_before: float, keep: int = _KEPT_JOBS) -> None:
        """Delete old jobs, and all but each user's latest. Those that may have results stay."""
        delete = "DELETE FROM jobs WHERE (NOT detached OR ended < ?1) AND ended "
        surplus = (
            f"<= (SELECT ended FROM (SELECT ended, sum({_WEIGHT}) OVER (ORDER BY ended DESC) AS n "
            "FROM jobs WHERE user_key = ?2) WHERE n > ?3 ORDER BY ended DESC LIMIT 1) "
            "AND user_key = ?2"
        )
        busy = [
            usage.user_key
            for usage in self.usage(0)
            if usage.jobs + _FAILURE_WEIGHT * usage.failed_jobs > keep
        ]
        with self._db as db:
            db.execute(delete + "< ?2", (detached_before, before))
            db.executemany(delete + surplus, [(detached_before, key, keep) for key in busy])

    def close(self) -> None:
        self._db.close()

    def _jobs(self, where: str, *values: object) -> list[JobRecord]:
        rows = self._db.execute(f"SELECT * FROM jobs WHERE {where}", values)
        return [JobRecord(*row) for row in rows]
