"""A detached job's life on the disk: its inputs, the points that it can go back to, its results."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Mapping

import structlog

from kernq.errors import Error, Reason
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.batch import Batch
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.checkpoints import Checkpoints
from kernqd.daemon.jobs.exchange import Exchange, Extent
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.kept import KeptBuffers
from kernqd.daemon.jobs.spooled_buffers import SpooledBuffers
from kernqd.daemon.state import DiskError, in_thread, on_disk
from kernqd.daemon.state.archive import DamagedError, Part, read_part
from kernqd.daemon.state.results import StoredArray, allocate
from kernqd.daemon.state.stores import Stores
from kernqd.daemon.state.unfinished import JobFolder, Manifest, StoredBuffer, StoredProgram
from kernqd.daemon.workers.worker import Worker

MOST_SETBACKS = 8
"""How often a job may be cut off without reaching a checkpoint. It may itself be the cause."""

_MOST_CRASHES = 1  # The first may have been the doing of an earlier kernel in the same worker.
_LOST_RESULT = (
    "The job is detached, but it writes only to buffers that go with their client, so its result "
    "will be lost. Keep them first, with buffer.keep(name), or pass arrays."
)

log = structlog.get_logger()


class Spool:
    def __init__(
        self, job: Job, batch: Batch, folder: JobFolder, stores: Stores, kept: KeptBuffers
    ) -> None:
        """A `folder` that has a manifest is that of a job which an earlier daemon accepted."""
        self._job, self._batch, self._script, self._folder = job, batch, batch.script, folder
        self._stores, self._kept = stores, kept
        self._checkpoints = Checkpoints(job, folder, stores.space)
        self._resumed = folder.manifest is not None
        self._inputs: dict[int, Part] = folder.manifest.inputs if folder.manifest else {}
        self._outputs: dict[int, StoredArray] | None = None
        self.buffers = SpooledBuffers(job, batch, folder, stores.history)
        self._saved_at = 0.0  # the job's device time at the latest point that it can go back to
        self._crashes, self._delay = 0, 0.0
        self._dead_worker: Worker | None = None  # the last whose end it has gone back for
        self._succeeded = self._tidied = False
        self._cut_off_by = "a restart of the daemon" * self._resumed
        if self._resumed:
            self.buffers.back(kept)

    @property
    def can_resume(self) -> bool:
        return self._job.detached and self._folder.can_resume

    async def accept(self, exchange: Exchange) -> None:
        """Once this returns, the job needs neither its client nor this daemon any more."""
        job, folder, arrays = self._job, self._folder, self._script.arrays
        if self._outputs is None:
            await self._set_room_aside()
        if job.detached:
            if self._script.device.supply.trouble:
                await asyncio.sleep(self._delay)
            return
        files = await folder.create({i: a.layout.size for i, a in enumerate(arrays) if a.upload})
        extents = [Extent(index, 0, file.size, file) for index, file in files.items()]
        await exchange.wait(exchange.ask(events.Upload, extents))
        self._inputs = {index: await folder.settle_input(index) for index in files}
        if why := self._why_unsafe():
            self.buffers.give_up_safety(why)
        else:
            self.buffers.back(self._kept)
            await folder.describe(self._manifest())
            await self.buffers.save_first_contents()
        await self._stores.history.commit(job.record()._replace(detached=True))
        job.detached = True
        warning = _LOST_RESULT if self._loses_its_result() else ""
        job.meter.warn([warning] if warning else [])
        job.emit(events.Queued(job.device, warning))

    async def load(self) -> None:
        """Fill its memory as it was at the latest point that the disk has."""
        job, batch, written = self._job, self._batch, self._script.written
        position = await self._checkpoints.restore(batch)
        try:
            for index, part in self._inputs.items():
                if not (position and index in written):
                    await batch.arrays[index].overwrite(read_part(self._folder.input(index), part))
            if self._cut_off_by and not position:
                await self.buffers.restore_first_contents()
        except DamagedError:
            raise Error(
                Reason.BUFFER_LOST,
                "The job's inputs are damaged on the daemon's disk.\nSubmit it again, and ask the "
                "admin to check the disk under state_dir.",
            ) from None
        self.buffers.catch_up()
        if self._cut_off_by:
            job.go_back(position)
            self._saved_at = job.meter.ticket.charged
            point = f"its checkpoint at {position.fraction:.0%}" if position else "its inputs"
            job.meter.note([f"After {self._cut_off_by}, the job went on from {point}."])
            log.info(
                "job resumed",
                job=job.id,
                fraction=job.meter.fraction,
                device_seconds=self._saved_at,
            )

    def is_due(self, checkpoint_seconds: float) -> bool:
        return self._job.meter.ticket.charged - self._saved_at >= checkpoint_seconds

    async def checkpoint(self, run: int) -> None:
        """Return once the paused run may go on."""
        self._saved_at = self._job.meter.ticket.charged
        if self._folder.manifest and not (self._batch.plan.tilings or self._script.uses_variables):
            await self._checkpoints.take(self._batch, run)

    async def suspend(self) -> None:
        """Return once the next daemon has all that this one can leave for it."""
        await self._checkpoints.settle()
        await self._folder.count_setbacks(0)
        self._job.suspended = True

    def may_go_back(self, error: Error, bystander: bool) -> bool:
        """Tell whether to stage the job again. A `bystander` saw another job kill its worker."""
        if error.details.get("unfit"):
            return self._checkpoints.reject_latest(error.message)
        if not self.can_resume:
            return False
        worker = getattr(self._batch, "worker", None)
        if worker and not worker.alive and worker is not self._dead_worker:
            self._dead_worker = worker
            if not (bystander or worker.killed_from_outside or self._may_crash_again(error)):
                return False
        elif error.reason is Reason.UNAVAILABLE and self._script.device.supply.trouble:
            bystander, self._delay = False, max(1.0, 2 * self._delay)
        elif error.reason is not Reason.COMPILER_CRASHED or not self._may_crash_again(error):
            return False
        self._folder.setbacks += not bystander
        if self._folder.setbacks > MOST_SETBACKS:
            return False
        for program in self._script.programs.values():
            program.forget_lost_state()
        self._cut_off_by = "the end of its worker" * self.buffers.has_turn or self._cut_off_by
        self.buffers.fall_behind()
        return True

    async def finish(self, report: events.Report, outputs: Mapping[int, Buffer]) -> events.Finished:
        """Return once the results would outlast a crash. Until then the job can still go back."""
        job, arrays = self._job, self._script.arrays
        assert self._outputs is not None
        for index, buffer in outputs.items():
            if index in self._inputs:
                await self._allocate_beside_input(index, self._outputs[index])
            async with contextlib.aclosing(buffer.contents()) as chunks:
                await self._outputs[index].write(0, chunks)
        await self.buffers.save_results(report)
        await self._checkpoints.settle()
        self._forget_space()
        await self._stores.results.keep(job.user.key, job.id, outputs.keys(), job.events.output())
        stored = [
            events.Stored(index, array.name, array.layout, array.description)
            for index, array in enumerate(arrays)
            if index in outputs
        ]
        finished = events.Finished.of_stored(job.id, report, stored)
        job.recorded = True  # No other record of it may come after this one.
        record = job.record(finished, time.time())
        committing = asyncio.ensure_future(self._stores.history.commit(record))
        while not committing.done():
            with contextlib.suppress(asyncio.CancelledError):  # It is too late to cancel.
                await asyncio.wait([committing])
        self._succeeded = job.recorded = not committing.exception()
        committing.result()
        return finished

    def abandon(self) -> None:
        """The job has failed. Call this before later work gets at its buffers."""
        self.buffers.abandon()
        self._folder.revoke()

    def tidy(self) -> None:
        """The job has ended, and nothing of it is running any more."""
        if self._tidied:
            return
        self._tidied = True
        self.buffers.catch_up()
        self._forget_space()
        if self._outputs is not None and not self._succeeded:
            self._stores.results.fail(self._job.user.key, self._job.id, self._job.events.output())
        self.buffers.let_go()
        self._deleting = asyncio.create_task(self._delete())

    def _may_crash_again(self, error: Error) -> bool:
        self._crashes += 1
        certain = error.reason in (Reason.WATCHDOG, Reason.MEMORY_LIMIT)
        return self._crashes <= _MOST_CRASHES and not (certain or "assertion" in error.details)

    async def _delete(self) -> None:
        await self._checkpoints.drop_all()
        await in_thread(self._folder.delete)

    async def _set_room_aside(self) -> None:
        """An array that goes both ways counts once: its input goes when its result comes."""
        job, stores, arrays = self._job, self._stores, dict(enumerate(self._script.arrays))
        await stores.history.ask(lambda database: None)  # Only then is the state folder ours.
        user, quota = job.user.key, job.user.quotas.result_space
        outputs = {i: a.layout.size for i, a in arrays.items() if a.download}
        inputs = sum(a.layout.size for a in arrays.values() if a.upload and not a.download)
        if not self._resumed:
            needed = inputs + sum(outputs.values())
            stores.space.check(user, needed, quota, "The job's arrays need")
        stores.space.hold(user, self, inputs)
        self._outputs = {}
        self._outputs = await stores.results.create(user, job.id, outputs, quota)
        for index, file in self._outputs.items():
            if not arrays[index].upload:
                await on_disk(allocate, file)

    async def _allocate_beside_input(self, index: int, output: StoredArray) -> None:
        """On a full disk the result takes the input's place, and the way back is given up."""
        try:
            await on_disk(allocate, output)
        except DiskError:
            await on_disk(self._folder.input(index).replace, output.path)

    def _forget_space(self) -> None:
        self._stores.space.hold(self._job.user.key, self, 0)
        self._checkpoints.forget_space()

    def _why_unsafe(self) -> str:
        script = self._script
        changed = any(program.uses > 1 for program in script.programs.values())
        if (changed and script.uses_variables) or any(b.is_variable for b in script.buffers):
            return "It starts from global variables of its program, which cannot be saved."
        if script.uses_variables:
            self._job.meter.note(["The job has no checkpoints: its program has global variables."])
        return ""

    def _loses_its_result(self) -> bool:
        written = [
            b for slot, b in self._script.buffer_slots().items() if slot in self._script.written
        ]
        kept = any(buffer.kept for buffer in written)
        return bool(written) and not (kept or self._outputs)

    def _manifest(self) -> Manifest:
        script, backings = self._script, self.buffers.backings
        buffers = {
            id: StoredBuffer(backing.files.key, slot in script.written)
            for id, (slot, backing) in zip(script.buffer_ids, backings.items(), strict=True)
        }
        return Manifest(
            self._batch.request.message,
            {id: StoredProgram(p.source, p.checked) for id, p in script.programs.items()},
            buffers,
            self._inputs,
            self.buffers.follows_client(),
            self.buffers.awaited_jobs(),
        )
