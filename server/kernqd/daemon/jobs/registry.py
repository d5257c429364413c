"""All the daemon's jobs: taking them in, finding them, and keeping the record of them."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

import structlog

from kernq.errors import Error, Reason, invalid
from kernq.wire.units import counted
from kernqd.core.planning.request import malformed
from kernqd.daemon import limits
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.batch import Batch
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.kept import KeptBuffers
from kernqd.daemon.jobs.outcomes import read_outcome
from kernqd.daemon.jobs.runner import Runner
from kernqd.daemon.jobs.spool import Spool
from kernqd.daemon.state.database import JobRecord
from kernqd.daemon.state.results import gone
from kernqd.daemon.state.stores import Stores
from kernqd.daemon.state.unfinished import JobFolder
from kernqd.daemon.users import User
from kernqd.settings import Settings

Admit = Callable[[int], Awaitable[Batch]]
"""Reads and checks a batch, given the number of its job's steps that came before it."""

_LOG_SECONDS = 0.05

log = structlog.get_logger()


class Jobs:
    def __init__(self, settings: Settings, stores: Stores) -> None:
        self.stores, self.history, self.results = stores, stores.history, stores.results
        self.kept = KeptBuffers(stores, settings)
        self.unfinished: dict[tuple[str, str], Job] = {}
        self.closed: Error | None = None
        """Why no more are taken."""
        self.on_end: list[Callable[[Job], None]] = []
        self._settings = settings
        self._runners: dict[Job, Runner] = {}
        self._unlogged: list[Job] = []

    async def submit(
        self, id: str, admit: Admit, holdings: Holdings, *, on_credit: bool, dry_run: bool
    ) -> Job:
        """Start a job, or return one that has ended with its refusal. One id runs once."""
        user = holdings.user
        job = Job(id, user, self._on_change)
        job.recorded = job.unlisted = dry_run
        promised = on_credit and holdings.credit > 0
        holdings.credit -= promised
        check = self._check_open if promised else self._check_room
        try:
            user.count_request(promised)
            check(user, 0)
            batch = await admit(0)
        except Error as error:
            return self.unfinished.get((user.key, id)) or self._refuse(job, error)
        if twin := self.unfinished.get((user.key, id)):
            batch.close()
            return twin
        try:
            if self.results.has(user.key, id):
                raise invalid(f"The id {id} belongs to a detached job whose results are kept.")
            check(user, batch.weight)
        except Error as error:
            batch.close()
            return self._refuse(job, error)
        self._list(job)
        folder = self.stores.unfinished.new(user.key, id) if batch.request.detach else None
        self.start(job, batch, holdings, folder)
        return job

    def readmit(self, record: JobRecord, user: User) -> Job:
        """List a detached job that an earlier daemon left. Call `start`, or end it."""
        job = Job(record.id, user, self._on_change)
        job.device, job.kernel, job.submitted = record.device, record.kernel, record.submitted
        job.meter.fraction, job.meter.lost_seconds = record.fraction, record.device_seconds
        job.detached = job.released = True
        job.events = _later_log()
        job.emit(events.Queued(job.device))
        self._list(job)
        return job

    def start(self, job: Job, batch: Batch, holdings: Holdings, folder: JobFolder | None) -> None:
        """Only a detached job has a `folder`."""
        script, request = batch.script, batch.request
        job.device, job.quiet, job.owner = script.device.info.id, request.quiet, holdings
        job.chunked = request.chunked
        job.kernel = request.label or (script.entries[0].kernel.name if script.entries else "")
        job.weigh(batch.weight)
        spool = Spool(job, batch, folder, self.stores, self.kept) if folder else None
        runner = self._runners[job] = Runner(job, holdings, batch, spool, self._settings)
        self._on_change(job)
        if not spool:
            credit = 0 if job.quiet else job.user.credit()
            holdings.credit = max(holdings.credit, credit)
            job.emit(events.Queued(job.device, credit=credit))
        runner.submit(batch, request.last)

    async def extend(self, job: Job, number: int, last: bool, admit: Admit) -> None:
        """Give a queue its next batch. If that is refused, the queue fails once it gets there."""
        runner = self._runners.get(job)
        if not runner or runner.closed or number < runner.submitted:
            return
        batch: Batch | Error
        try:
            if number > runner.submitted:
                raise malformed(f"batch {number} came before batch {runner.submitted}")
            limits.BATCHES.check(len(runner.batches) + 1)
            batch = await admit(runner.steps)
            if job.ended or number != runner.submitted:
                batch.close()
                return
            try:
                if batch.order:
                    self._check_open(job.user, batch.weight)
            except Error:
                batch.close()
                raise
            job.weigh(batch.weight)
        except Error as error:
            batch, last = error.with_traceback(None), True
        runner.submit(batch, last)

    @property
    def busy(self) -> bool:
        """Some job has work to do. A queue that waits for its next command has none."""
        return not all(runner.idle or job.suspended for job, runner in self._runners.items())

    def suspend(self) -> list[Job]:
        """Have each job that can outlast the daemon make ready to. Return the others."""
        return [job for job in list(self.unfinished.values()) if not job.on_suspend()]

    async def watch(self, user: User, id: str) -> Job:
        """Return one of the user's jobs. A past or unknown one comes as its last events alone."""
        if job := self.unfinished.get((user.key, id)):
            return job
        past = Job(id, user, lambda job: None)
        past.events = _later_log()
        try:
            user.count_request()
            outcome, output = read_outcome(await self._past(id, user.key))
            if output := await self.results.printed(user.key, id) or output:
                past.emit(events.Output(output, replaces=True))
            kept = (
                isinstance(outcome, Error) or not outcome.stored or self.results.has(user.key, id)
            )
            past.end(outcome if kept else gone())
        except Error as error:
            past.end(error)
        return past

    async def cancel(self, user: User, id: str) -> None:
        own = self.unfinished.get((user.key, id))
        others = (job for job in self.unfinished.values() if user.admin and job.id == id)
        if job := own or next(others, None):
            by = "" if job.user is user else f" by the admin {user.name}"
            job.stop(Error(Reason.CANCELLED, f"The job was cancelled{by}."))
        else:
            await self._past(id, None if user.admin else user.key)

    async def delete_result(self, user: User, id: str) -> None:
        record = await self._past(id, None if user.admin else user.key)
        if record.ended is None:
            raise invalid("The job has not ended. Cancel it instead.")
        await self.results.delete(record.user_key, id)

    async def listing(self, user: User | None, ended: int) -> list[JobRecord]:
        """List everyone's if there is no `user`."""
        jobs = [job for job in self.unfinished.values() if not job.unlisted]
        live = [job.record() for job in jobs if user in (None, job.user)]
        key = user.key if user else None
        past = await self.history.ask(lambda database: database.latest(key, ended)) if ended else []
        listed = {(job.user_key, job.id) for job in live}
        return live + [job for job in past if (job.user_key, job.id) not in listed]

    def unrecorded_seconds(self) -> dict[str, float]:
        """Give each user's device time that the history's totals lack, until its jobs end."""
        seconds: dict[str, float] = defaultdict(float)
        for job in self.unfinished.values():
            if not job.recorded:
                seconds[job.user.key] += job.device_seconds
        return seconds

    def note_running(self) -> None:
        """Write down the device time used so far, so that a crash does not wipe it out."""
        for job in self.unfinished.values():
            if job.device_seconds and not job.recorded:
                self.history.note(job)

    async def _past(self, id: str, user_key: str | None) -> JobRecord:
        if record := await self.history.find(id, user_key):
            return record
        raise Error(Reason.NOT_FOUND, f"You have no job {id}. See kernq jobs.", missing="job")

    def _list(self, job: Job) -> None:
        self.unfinished[job.user.key, job.id] = job
        job.user.unfinished_jobs += 1

    def _refuse(self, job: Job, error: Error) -> Job:
        # Past the rate, refusals are not worth a row each. Nor may one replace a result's.
        job.recorded |= error.reason is Reason.QUEUE_FULL or self.results.has(job.user.key, job.id)
        job.end(error)
        return job

    def _check_open(self, user: User, footprint: int) -> None:
        if self.closed:
            raise Error(self.closed.reason, self.closed.message)
        limits.HELD_BYTES.check(user.held_bytes + footprint)

    def _check_room(self, user: User, footprint: int) -> None:
        self._check_open(user, footprint)
        if user.unfinished_jobs > (most := user.quotas.max_queued_jobs):
            raise Error(
                Reason.QUEUE_FULL,
                f"You have {counted(most, 'job')} waiting, which is all that max_queued_jobs "
                "allows.\nWait for one to end, use Client.map, or send many launches as the steps "
                "of one job.",
                limit=most,
            )

    def _on_change(self, job: Job) -> None:
        outcome, user = job.outcome, job.user
        if not job.recorded:
            self.history.note(job)
        if outcome is None:
            return
        if self.unfinished.get((user.key, job.id)) is job:
            del self.unfinished[user.key, job.id]
            self._runners.pop(job, None)
            user.unfinished_jobs -= 1
        if job.unlisted:
            return
        for callback in self.on_end:
            callback(job)
        self._unlogged.append(job)
        if len(self._unlogged) == 1:
            asyncio.get_running_loop().call_later(_LOG_SECONDS, self.flush_log)

    def flush_log(self) -> None:
        """Lines are written in a row, so that most jobs do not wait for one."""
        jobs, self._unlogged = self._unlogged, []
        for job in jobs:
            log.info(
                "job ended",
                job=job.id,
                user=job.user.name,
                result=job.outcome.reason if isinstance(job.outcome, Error) else "ok",
                device=job.device,
                kernel=job.kernel,
                seconds=round((job.ended or 0) - job.submitted, 6),
                device_seconds=round(job.device_seconds, 6),
            )


def _later_log() -> events.EventLog:
    """A client that has waited since an earlier log would take low numbers for old news."""
    return events.EventLog(after=time.time_ns() // 1000)
