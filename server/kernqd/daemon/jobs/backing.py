"""The copy on disk from which a buffer comes back after its worker, or the daemon, has ended."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Iterator

import structlog

from kernq.errors import Error, Reason
from kernqd.core.ordering import Use
from kernqd.daemon.jobs.buffers import Buffer, until_ready
from kernqd.daemon.state import DiskError, in_thread
from kernqd.daemon.state.archive import DamagedError
from kernqd.daemon.state.buffers import CONTENTS, BufferFiles, Label
from kernqd.daemon.state.space import Space
from kernqd.daemon.workers.device import Tenant
from kernqd.daemon.workers.worker import Worker

_QUIET_SECONDS = 1.0
_QUIET_SAVES = 10  # So saving delays a buffer's users by a tenth at most.
_RETRY_SECONDS = 10.0

log = structlog.get_logger()

unsaved: set[Backing] = set()
"""The kept buffers whose latest contents are only in a worker."""

pointed_at: set[Backing] = set()
"""Those whose address a kernel may have stored, so that a job can write one without naming it."""


class Backing:
    """A kept buffer has one until it is freed, and any other while a detached job uses it.

    A detached job's writes count as a change only when it ends. Until then the saved contents are
    what it started from, and its checkpoints hold the rest.
    """

    def __init__(self, buffer: Buffer, tenant: Tenant, files: BufferFiles, space: Space) -> None:
        self.tenant, self.files, self.label = tenant, files, files.label
        self.current = files.marked_current
        """The saved contents are the latest."""
        self.behind = not (self.current or buffer.placed)
        """Later contents were lost, and the saved ones have taken their place."""
        self.jobs: dict[Use, str] = {}
        """The places of the detached jobs that use it, each with the job's id."""
        self.clients: Counter[object] = Counter()
        """Those that have it open, if it is kept."""
        self.caught_up = asyncio.Event()
        """Is clear while a detached job that was cut off has yet to put its own writes back."""
        self.caught_up.set()
        self._cut_off: Use | None = None
        self.on_end: Callable[[], object] = lambda: None
        self._space = space
        self._lock = asyncio.Lock()
        self._marking: asyncio.Task[None] | None = None
        self._filled = buffer.placed
        self.changed_at, self.retry_at, self._save_seconds = time.monotonic(), 0.0, 0.0
        self.buffer: Buffer = buffer
        buffer.backing = self
        self._count_space(bool(files.data))
        if buffer.exposed:
            self.expose()

    @property
    def resident(self) -> bool:
        return self._filled and self.buffer.placed

    @property
    def lost(self) -> bool:
        """Its worker has ended with changes that were not saved."""
        return not (self.current or self.behind or self.resident)

    def check(self, buffer: Buffer) -> None:
        if buffer is self.buffer and not self.lost:
            return
        if not self.label:
            raise buffer.worker.lost()
        what = f"The latest changes to the kept buffer {self.label.name!r} were"
        raise self.with_cure(buffer.worker.lost(what))

    def with_cure(self, loss: Error) -> Error:
        """What has been saved under a name need not be sent again after a worker's death."""
        if not (label := self.files.label):
            return loss
        cure = f"Open it again for what it held when it was last saved: buffer({label.name!r})."
        return Error(loss.reason, f"{loss.message.splitlines()[0]}\n{cure}", **loss.details)

    def expose(self) -> None:
        pointed_at.add(self)

    def writers_before(self, use: Use) -> Iterator[Use]:
        """Yield the unfinished uses that may write to it ahead of this one, oldest first."""
        for earlier, writes in self.buffer.timeline.uses.items():
            if earlier is use:
                return
            if writes:
                yield earlier

    def fall_behind(self, job: Use) -> None:
        self._cut_off = job
        self.caught_up.clear()

    def catch_up(self, job: Use) -> None:
        if job is self._cut_off:
            self._cut_off = None
            self.caught_up.set()

    def is_ready(self, writes: bool) -> bool:
        saved = self.current or self.behind or self.files.marked_current
        return self.resident and not (writes and saved)

    async def prepare(self, writes: bool) -> None:
        """Make the buffer ready for a use whose turn has come."""
        async with self._lock:
            self.buffer.check_alive()
            if not self.resident:
                await self._load()
            if writes:
                await self.files.mark_changed()
                self._note_change()

    async def fill(self, contents: AsyncGenerator[bytes]) -> None:
        """Put it back as a detached job, which has the turn to write, once had it."""
        async with self._lock:
            await self._fill(contents)
            self.current, self.behind = True, False
            unsaved.discard(self)

    async def save(self, again: bool = False) -> None:
        """Bring the disk up to date, or raise `DiskError`. The caller has a turn."""
        async with self._lock:
            buffer, files, began = self.buffer, self.files, time.monotonic()
            buffer.check_alive()
            if again or not (self.current or self.behind):
                self._count_space(True, check=not files.data)
                try:
                    await files.save(buffer.layout, buffer.device.info.id, buffer.contents())
                finally:
                    self._count_space(bool(files.data))
                self._save_seconds = time.monotonic() - began
            self.current, self.behind = True, False
            unsaved.discard(self)
            if not files.marked_current:
                await files.mark_current()

    async def try_to_save(self, wait: bool) -> None:
        """Save it, if need be after a `wait` for its writers. A failed disk is tried again later.

        A job must not wait, since one of the writers may be waiting for that job.
        """
        buffer = self.buffer
        use = Use({buffer.timeline: False})
        try:
            if wait:
                await until_ready(use)
            if use.ready and self in unsaved:
                with buffer.held():
                    await self.save()
        except DiskError as error:
            self.retry_at = time.monotonic() + _RETRY_SECONDS
            log.warning("buffer not saved", user=self.tenant.user.name, why=error.message)
        except Error:
            unsaved.discard(self)  # It has been lost or freed, and its next user will hear so.
        finally:
            use.end()

    def is_due(self, since: float, least: float = _QUIET_SECONDS) -> bool:
        """Tell whether it is unsaved, and that moment is long enough ago to be worth a save."""
        now, patience = time.monotonic(), max(least, _QUIET_SAVES * self._save_seconds)
        return self in unsaved and now - since > patience and now > self.retry_at

    def changed_by_job(self) -> asyncio.Future[None]:
        """A detached job that has written to it is ending, and it has not been saved since."""

        async def mark() -> None:
            async with self._lock:
                if not self.current:
                    with contextlib.suppress(DiskError):
                        await self.files.mark_changed()

        if self.resident:
            self._note_change()
        return asyncio.ensure_future(mark())

    def changed_by_pointer(self) -> None:
        """A job that had no turn at it may have written to it, even while it was being saved."""

        async def mark() -> None:
            async with self._lock:
                self._marking = None
                if self.resident and not self.jobs:
                    self._note_change()
                    with contextlib.suppress(DiskError):
                        await self.files.mark_changed()

        self.buffer.touched = time.monotonic()
        if not self._marking and (self._lock.locked() or not self.is_ready(writes=True)):
            self._marking = asyncio.create_task(mark())
        self._note_change()

    async def evict(self) -> None:
        """Give back its device memory, if that loses nothing."""
        async with self._lock:
            if (self.current or self.behind) and self.resident and not self.buffer.uses:
                self._filled = False
                await asyncio.shield(self.buffer.vacate())

    async def reopen(self) -> None:
        """Go back to the saved contents if the latest are lost. Earlier users still hear of it."""
        if self.lost:
            async with self._lock:
                if self.lost:
                    self.buffer = Buffer(self.buffer.device, None, 0, self.buffer.layout)
                    self.buffer.backing, self.behind = self, True
                    unsaved.discard(self)

    async def name(self, label: Label) -> None:
        """Make it a kept buffer, on the disk too."""
        try:
            self.label = label
            if not self.current:
                async with self.buffer.turn(writes=False):
                    await self.save()
            async with self._lock:
                await self.files.name(label)
        except BaseException:
            self.label = None
            raise
        if not self.current:
            unsaved.add(self)

    async def forget_name(self) -> None:
        async with self._lock:
            await self.files.forget_name()
        self.label = None
        unsaved.discard(self)

    def close(self, client: object) -> None:
        self.clients -= Counter([client])

    def end_if_unneeded(self) -> None:
        buffer = self.buffer
        if self.label or self.jobs or buffer.backing is not self:
            return
        if not self.resident:
            if buffer.uses:
                return
            buffer.drop(Reason.BUFFER_LOST, "The buffer was lost with its worker. Send it again.")
        buffer.backing = None
        pointed_at.discard(self)
        unsaved.discard(self)
        self._count_space(False)
        self.on_end()
        self._deleting = asyncio.create_task(self._delete())

    async def _delete(self) -> None:
        async with self._lock:
            self._count_space(False)
            await in_thread(self.files.delete)

    def _note_change(self) -> None:
        if self.current or self.behind:
            self.changed_at = time.monotonic()
        self.current = self.behind = False
        if self.label:
            unsaved.add(self)

    def _count_space(self, taken: bool, check: bool = False) -> None:
        user, size = self.tenant.user, self.buffer.layout.size
        if check:
            self._space.check(user.key, size, user.quotas.result_space, "The buffer needs")
        self._space.hold(user.key, self, size * taken)

    async def _load(self) -> None:
        try:
            if not (data := self.files.data):
                raise DamagedError
            await self._fill(data.read(CONTENTS))
        except DamagedError:
            which = f"kept buffer {self.label.name!r}" if self.label else "buffer"
            raise Error(
                Reason.BUFFER_LOST,
                f"The {which} is damaged on the daemon's disk.\nFree it and send the data again, "
                "and ask the admin to check the disk under state_dir.",
            ) from None

    async def _fill(self, contents: AsyncGenerator[bytes]) -> None:
        self._filled = False
        if not self.buffer.placed:
            await self.buffer.place(self.tenant, zeros=False)
        await self.buffer.overwrite(contents)
        self._filled = True


def note_indirect_writes(worker: Worker) -> None:
    """A job that follows stored pointers has run in this worker."""
    for backing in pointed_at:
        buffer = backing.buffer
        if buffer.exposed and backing.resident and buffer.worker is worker and not backing.jobs:
            backing.changed_by_pointer()


def at_risk(
    worker: Worker, used: Collection[Buffer], client: object, is_repeat: bool
) -> list[Backing]:
    """List the kept buffers to save before a launch that does not use them, lest it crash.

    A loop would crawl if it paid for that on every turn. So a client that has a buffer open may
    repeat launches that this worker has already survived.
    """
    now = time.monotonic()
    return [
        backing
        for backing in unsaved
        if backing.resident
        and backing.buffer.worker is worker
        and backing.buffer not in used
        and not (is_repeat and client in backing.clients)
        and now > backing.retry_at
    ]
