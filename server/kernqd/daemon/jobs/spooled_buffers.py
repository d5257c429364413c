"""The buffers of a detached job, which are saved so that it can begin again from them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable

import structlog
from msgspec.structs import replace

from kernq.errors import Error, Reason
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.backing import Backing
from kernqd.daemon.jobs.batch import Batch
from kernqd.daemon.jobs.buffers import Buffer, until_ready
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.kept import KeptBuffers
from kernqd.daemon.state import DiskError, on_disk
from kernqd.daemon.state.archive import Archive
from kernqd.daemon.state.buffers import CONTENTS, Saved
from kernqd.daemon.state.history import History
from kernqd.daemon.state.unfinished import JobFolder

_UNSAFE = "The job cannot outlast its worker or the daemon."
_LOOK_SECONDS = 0.25  # between two looks at the buffers of a job that waits

log = structlog.get_logger()


class SpooledBuffers:
    """Each buffer is saved as soon as no earlier work is to write to it."""

    def __init__(self, job: Job, batch: Batch, folder: JobFolder, history: History) -> None:
        self._job, self._batch, self._script, self._folder = job, batch, batch.script, folder
        self._history, self._resumed = history, folder.manifest is not None
        self.backings: dict[int, Backing] = {}  # by slot
        self.has_turn = False
        batch.use.damaged_by += folder.manifest.damaged_by if folder.manifest else ()
        self._unsaved: dict[int, Backing] = {}  # those that it has yet to save while it waits

    def back(self, kept: KeptBuffers) -> None:
        """Give each a place on the disk. Nothing is saved yet."""
        for slot, buffer in self._script.buffer_slots().items():
            backing = self.backings[slot] = kept.backing_of(buffer, self._script.tenant)
            backing.jobs[self._batch.use] = self._job.id
        self._unsaved = dict(self.backings)

    async def save_first_contents(self) -> None:
        await (self._begin() if self._batch.use.ready else self._save_while_waiting())

    async def await_turn(self) -> None:
        """Wait for the earlier uses of its buffers, and save each once nothing is to change it."""
        use = self._batch.use
        turn = asyncio.ensure_future(until_ready(use))
        try:
            while self._unsaved and not use.ready:
                await self._save_while_waiting()
                await asyncio.wait([turn], timeout=_LOOK_SECONDS)
            await turn
        finally:
            turn.cancel()

    async def take(self) -> None:
        """Bring them to the device, now that the job's turn at them has come."""
        folder = self._folder
        if self._resumed and not self.has_turn:
            await self._check_earlier_jobs()
            if not folder.begun and any(backing.behind for backing in self.backings.values()):
                raise _buffer_lost()
        if folder.manifest and not folder.begun:
            await self._begin()
        for slot, buffer in self._script.buffer_slots().items():
            await buffer.prepare(writes=slot in self._script.written and not folder.manifest)
        self.has_turn = True

    async def restore_first_contents(self) -> None:
        for slot, backing in self._written():
            await backing.fill(self._first_contents(slot))

    def fall_behind(self) -> None:
        for _, backing in self._written():
            backing.fall_behind(self._batch.use)

    def catch_up(self) -> None:
        for backing in self.backings.values():
            backing.catch_up(self._batch.use)

    async def save_results(self, report: events.Report) -> None:
        """Save those that it has written, if anything that outlasts the daemon will need them."""
        for slot, buffer in self._script.buffer_slots().items():
            if slot in self._script.written and (backing := buffer.backing):
                try:
                    if backing.label or backing.jobs.keys() - {self._batch.use}:
                        await backing.save(again=True)
                        continue
                except DiskError as error:
                    why = error.message.replace("\n", " ")
                    report.notes.append(f"A buffer has its results only on the device. {why}")
                await backing.changed_by_job()

    def abandon(self) -> None:
        """The job has failed, and what it has written so far stays."""
        for slot, buffer in self._script.buffer_slots().items() if self.has_turn else ():
            if slot in self._script.written and buffer.backing:
                buffer.backing.changed_by_job()

    def let_go(self) -> None:
        for backing in self.backings.values():
            backing.jobs.pop(self._batch.use, None)
            backing.end_if_unneeded()

    def awaited_jobs(self) -> tuple[str, ...]:
        """Name the detached jobs that are to write to them first."""
        use, backings = self._batch.use, self.backings.values()
        ids = (b.jobs.get(writer) for b in backings for writer in b.writers_before(use))
        return tuple(dict.fromkeys(filter(None, ids)))

    def follows_client(self) -> bool:
        """Tell whether it waits for a write that is of no detached job."""
        use, backings = self._batch.use, self.backings.values()
        return any(w not in b.jobs for b in backings for w in b.writers_before(use))

    def give_up_safety(self, why: str) -> None:
        """Let the job run with no way back, and say why in its report."""
        self._job.meter.note([f"{_UNSAFE} {why}".replace("\n", " ")])
        self._folder.revoke()
        self._unsaved.clear()

    def _written(self) -> list[tuple[int, Backing]]:
        """List those that it may have written since it saved them."""
        written = self._script.written if self._folder.begun else ()
        return [(slot, backing) for slot, backing in self.backings.items() if slot in written]

    async def _save_while_waiting(self) -> None:
        """If the disk has no room now, the job tries again when its turn comes."""
        use, folder = self._batch.use, self._folder
        final = [slot for slot, b in self._unsaved.items() if not any(b.writers_before(use))]
        now_free = not (folder.can_resume or self.follows_client())
        if not await self._check_pointers(self.backings[slot].buffer for slot in final):
            return
        try:
            for slot in final:
                if not (backing := self._unsaved[slot]).behind:
                    await backing.save()
                del self._unsaved[slot]
            if now_free:
                await self._amend_manifest()
                log.info("job saved", job=self._job.id)
        except DiskError as error:
            why = error.message.replace("\n", " ")
            self._job.meter.note([f"The job's buffers were not saved while it waited. {why}"])
            self._unsaved.clear()

    async def _amend_manifest(self) -> None:
        """No write of a client's is ahead of the job any more. Record which have failed."""
        if manifest := self._folder.manifest:
            failed = tuple(dict.fromkeys(self._batch.use.damaged_by))
            await self._folder.describe(replace(manifest, follows_client=False, damaged_by=failed))

    async def _check_earlier_jobs(self) -> None:
        """Learn from the history how those ended that it waited for under an earlier daemon."""
        manifest, use = self._folder.manifest, self._batch.use
        for id in manifest.awaits if manifest else ():
            if not (record := await self._history.find(id, self._job.user.key)):
                continue
            if record.reason in (Reason.UNAVAILABLE, Reason.BUFFER_LOST) and not self._folder.begun:
                raise Error(
                    Reason.UNAVAILABLE,
                    "The job could not go on after a restart of the daemon. It waited for job "
                    f"{id} to write its buffers, and that job was lost.\nSubmit both again.",
                )
            if record.reason and record.device_seconds:
                use.damaged_by.append(id)

    async def _begin(self) -> None:
        """Save its buffers as it finds them. If there is no room, it runs all the same."""
        links = {}
        if not await self._check_pointers(self._script.buffers):
            return
        try:
            for slot, backing in self.backings.items():
                writes = slot in self._script.written
                if writes or not backing.behind:  # Only a write ends the warning of older contents.
                    await backing.save()
                if writes and backing.files.data:
                    links[slot] = backing.files.data.path
            if self._batch.use.damaged_by:
                await self._amend_manifest()
            await self._folder.begin(links)
        except DiskError as error:
            self.give_up_safety(f"It has no checkpoint of its buffers. {error.message}")

    async def _check_pointers(self, buffers: Iterable[Buffer]) -> bool:
        """Tell whether these would serve in another worker. If not, it gives up its way back."""
        for buffer in buffers if self._script.follows_pointers else ():
            if buffer.placed and await buffer.worker.memory.holds_pointers(buffer.handle):
                self.give_up_safety(
                    "Its buffers hold pointers, which another worker could not follow."
                )
                return False
        return True

    async def _first_contents(self, slot: int) -> AsyncGenerator[bytes]:
        archive = await on_disk(Archive.open, self._folder.buffer(slot), Saved)
        async for chunk in archive.read(CONTENTS):
            yield chunk


def _buffer_lost() -> Error:
    return Error(
        Reason.BUFFER_LOST,
        "The daemon ended before the latest contents of one of the job's buffers were saved.\n"
        "Send the data again, and submit the job again.",
    )
