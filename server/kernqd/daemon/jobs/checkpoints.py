"""A detached job's checkpoints: its memory and its position, from one moment of a pause."""

from __future__ import annotations

import asyncio
import zlib
from pathlib import Path

import structlog
from msgspec import json

from kernqd.daemon.jobs.batch import Batch
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.state import DiskError, on_disk
from kernqd.daemon.state.archive import Archive, DamagedError, Draft
from kernqd.daemon.state.space import Space
from kernqd.daemon.state.unfinished import RUN, JobFolder, Position
from kernqd.protocol import plan
from kernqd.protocol.work import unfit

_SKIPPED = "A checkpoint was not written."

log = structlog.get_logger()


class Checkpoints:
    """The latest two are kept. Only the slots that the job may write are in them."""

    def __init__(self, job: Job, folder: JobFolder, space: Space) -> None:
        self._job, self._folder, self._space = job, folder, space
        self._lock = asyncio.Lock()  # held from a checkpoint's first byte until it is on the disk
        self._sealing: asyncio.Task[None] | None = None
        self._count_space()

    async def take(self, batch: Batch, run: int) -> None:
        """Return once the paused run may go on. The checkpoint is safe only after `settle`."""
        await self._lock.acquire()
        draft, memory = Draft(self._folder.next_checkpoint()), batch.worker.memory
        sealing = state = None
        try:
            written = {slot: b for slot, b in _slots(batch).items() if slot in batch.script.written}
            for buffer in written.values() if batch.script.follows_pointers else ():
                if await memory.holds_pointers(buffer.handle):
                    self._skip("Its arrays hold pointers, which another worker could not follow.")
                    return
            state, state_size = await memory.save_run(run)
            await self._make_room(state_size + sum(b.layout.size for b in written.values()))
            await draft.add(RUN, memory.read(state, 0, state_size))
            for slot, buffer in written.items():
                await draft.add(str(slot), buffer.contents())
            position = self._position(batch)
            sealing = self._sealing = asyncio.create_task(self._seal(draft, position))
        except DiskError as error:
            self._skip(error.message)
        finally:
            if state:
                memory.free(state)
            if not sealing:
                await self._finish(draft)

    async def settle(self) -> None:
        """Wait for the checkpoint that is being written, if any."""
        async with self._lock:
            pass

    async def restore(self, batch: Batch) -> Position | None:
        """Put the latest in place. If that raises `unfit`, the job must be staged afresh."""
        await self.settle()
        if not (path := self._latest):
            return None
        slots, memory = _slots(batch), batch.worker.memory
        try:
            archive = await on_disk(lambda: Archive.open(path, Position))
            if RUN not in archive.parts or archive.head.geometry != _geometry(batch):
                raise unfit("its launches are cut into other groups now")
            if not all(str(slot) in archive.parts for slot in batch.script.written):
                raise unfit("its kernels write other arrays now")
            for name in archive.parts.keys() - {RUN}:
                buffer = slots[int(name)]
                fill = buffer.backing.fill if buffer.backing else buffer.overwrite
                await fill(archive.read(name))
            batch.state = await memory.stage_run(archive.parts[RUN].size)
            await memory.write(batch.state, 0, archive.read(RUN))
        except DamagedError:
            raise unfit("it is damaged") from None
        return archive.head

    def reject_latest(self, why: str) -> bool:
        """See that it is never tried again, and tell whether there was one."""
        if path := self._latest:
            self._job.meter.note([f"A checkpoint was not used, because {why[:200]}."])
            log.warning("checkpoint not used", job=self._job.id, why=why)
            self._folder.drop_checkpoint(path)
            self._count_space()
        return path is not None

    async def drop_all(self) -> None:
        async with self._lock:
            await asyncio.gather(*map(self._folder.drop_checkpoint, list(self._folder.checkpoints)))
            self._count_space()

    def forget_space(self) -> None:
        """The job is ending, and its folder is about to go."""
        self._space.hold(self._folder.user, self, 0)

    @property
    def _latest(self) -> Path | None:
        return next(reversed(self._folder.checkpoints), None)

    async def _make_room(self, size: int) -> None:
        """The latest makes way too, if the quota has room for only one."""
        user, kept = self._job.user, self._folder.checkpoints
        for path in list(kept):
            spare = user.quotas.result_space - self._space.used(user.key)
            if path != self._latest or spare < size <= spare + kept[path]:
                await self._folder.drop_checkpoint(path)
                self._count_space()
        self._space.check(user.key, size, user.quotas.result_space, "It needs")
        self._count_space(size)

    def _position(self, batch: Batch) -> Position:
        meter = self._job.meter
        return Position(
            meter.fraction,
            meter.ticket.charged,
            self._job.events.output(),
            list(meter.notes),
            list(meter.warnings),
            _geometry(batch),
        )

    async def _seal(self, draft: Draft, position: Position) -> None:
        try:
            archive = await draft.seal(position)
            self._folder.checkpoints[archive.path] = archive.size
            await self._folder.count_setbacks(0)
            log.info("checkpoint", job=self._job.id, fraction=position.fraction, size=archive.size)
        except DiskError as error:
            self._skip(error.message)
        finally:
            await self._finish(draft)

    async def _finish(self, draft: Draft) -> None:
        try:
            await draft.discard()
        finally:
            self._count_space()
            self._lock.release()

    def _skip(self, why: str) -> None:
        why = why.replace("\n", " ")
        log.warning("checkpoint not written", job=self._job.id, why=why)
        if not any(note.startswith(_SKIPPED) for note in self._job.meter.notes):
            self._job.meter.note([f"{_SKIPPED} {why}"])

    def _count_space(self, more: int = 0) -> None:
        self._space.hold(self._folder.user, self, sum(self._folder.checkpoints.values()) + more)


def _slots(batch: Batch) -> dict[int, Buffer]:
    return batch.arrays | batch.script.buffer_slots()


def _geometry(batch: Batch) -> int:
    shapes = (step.geometry for step in batch.plan.steps if isinstance(step, plan.Launch))
    return zlib.crc32(json.encode([(shape.groups, shape.local_size) for shape in shapes]))
