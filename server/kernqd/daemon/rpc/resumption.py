"""Takes up the detached jobs that the last daemon left, from the requests that it stored."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from kernq.errors import Error, Reason
from kernq.v1 import job_pb2
from kernqd.core.ordering import Use
from kernqd.daemon.compiling.compiler import Compiler
from kernqd.daemon.jobs.backing import Backing
from kernqd.daemon.jobs.batch import Batch, Numbering
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.jobs.registry import Jobs
from kernqd.daemon.jobs.script import CheckedScript
from kernqd.daemon.jobs.script_cache import Prepared
from kernqd.daemon.jobs.spool import MOST_SETBACKS
from kernqd.daemon.rpc import decode
from kernqd.daemon.state import in_thread
from kernqd.daemon.state.database import JobRecord
from kernqd.daemon.state.unfinished import JobFolder
from kernqd.daemon.users import User, Users
from kernqd.daemon.workers.device import SharedDevice
from kernqd.settings import Quotas


def take_up(jobs: Jobs, users: Users, devices: Sequence[SharedDevice], compiler: Compiler) -> None:
    """Call this when the state folder becomes ours, before any client can get at what it holds."""
    stores = jobs.stores
    stores.results.load()
    jobs.kept.take_up(users.find, devices)
    for record, folder in stores.left_jobs:
        own = [device for device in devices if device.info.id == record.device]
        _Resumption(jobs, record, folder, users.find(record.user_key), own or devices, compiler)
    jobs.kept.drop_nameless()


class _Resumption:
    """Stands in for a job's runner, and keeps its place in line, while its programs build."""

    def __init__(
        self,
        jobs: Jobs,
        record: JobRecord,
        folder: JobFolder,
        user: User | None,
        devices: Sequence[SharedDevice],
        compiler: Compiler,
    ) -> None:
        assert folder.manifest
        self._jobs, self._folder, self._manifest = jobs, folder, folder.manifest
        self._user_is_known, self._was_running = user is not None, record.state == "running"
        user = user or User(record.user_key, record.user, Quotas())
        self._job, self._holdings = jobs.readmit(record, user), Holdings(user, devices)
        self._backings: dict[Backing, bool] = {}
        for id, stored in self._manifest.buffers.items():
            if backing := jobs.kept.by_key(user, stored.key):
                self._backings[backing] = self._backings.get(backing) or stored.written
                self._holdings.buffers[id] = backing.buffer
        self._use = Use({b.buffer.timeline: writes for b, writes in self._backings.items()})
        for backing, writes in self._backings.items():
            if writes and folder.begun:
                backing.fall_behind(self._use)
            backing.buffer.hold()
            backing.jobs[self._use] = record.id
        self._task = asyncio.create_task(self._admit(compiler))
        self._job.on_stop, self._job.on_suspend = lambda error, _: self._fail(error), self._suspend

    async def _admit(self, compiler: Compiler) -> None:
        job, holdings = self._job, self._holdings
        try:
            await self._check()
            await self._jobs.results.delete(job.user.key, job.id)  # It had all but ended.
            for id, stored in self._manifest.programs.items():
                program = await Program.compile(compiler, job.user, stored.source, holdings.devices)
                holdings.programs[id], program.checked = program, stored.checked
            message = job_pb2.JobRequest.FromString(self._manifest.request)
            request = decode.request(message)
            script = await decode.script(message, lambda id: holdings.buffer(id).layout)
            await (checked := CheckedScript(script, holdings)).check()
            checked.check_fit(request)
            numbering = Numbering(0, len(request.order))
            batch = Batch(Prepared(checked), request, None, numbering, self._use)
        except Error as error:
            text = f"The job could not go on after a restart of the daemon. {error.message}"
            self._fail(Error(error.reason, text, **error.details))
        else:
            self._jobs.start(job, batch, holdings, self._folder)
            self._let_go()

    async def _check(self) -> None:
        if not self._user_is_known:
            raise Error(Reason.UNAUTHENTICATED, "Its user has been removed.")
        if self._holdings.buffers.keys() != self._manifest.buffers.keys():
            raise Error(Reason.BUFFER_LOST, "One of its buffers was not saved.\nSubmit it again.")
        await self._folder.count_setbacks(self._folder.setbacks + self._was_running)
        if self._folder.setbacks > MOST_SETBACKS:
            raise Error(
                Reason.UNAVAILABLE,
                f"It was cut off {self._folder.setbacks} times without reaching a checkpoint, "
                "and may be the cause.\nAsk the admin to look at the daemon's log.",
            )

    def _suspend(self) -> bool:
        self._task.cancel()
        self._job.suspended = True
        return True

    def _fail(self, error: Error) -> None:
        self._task.cancel()
        self._folder.revoke()
        in_thread(self._folder.delete)
        self._use.end(failed_job=self._job.id)
        for backing in self._backings:
            backing.jobs.pop(self._use, None)
            backing.catch_up(self._use)
        self._let_go()
        self._job.end(error)

    def _let_go(self) -> None:
        for id in list(self._holdings.programs):
            self._holdings.drop_program(id)
        for backing in self._backings:
            backing.buffer.let_go()
