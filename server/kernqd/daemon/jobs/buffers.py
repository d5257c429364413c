"""Device memory that outlives a launch."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from kernq.errors import Error, Reason, invalid
from kernqd.core.ordering import Timeline, Use
from kernqd.core.planning.request import Layout
from kernqd.core.scheduling.claims import BufferClaim, Claim
from kernqd.daemon.workers.device import SharedDevice, Tenant
from kernqd.daemon.workers.windows import Window
from kernqd.daemon.workers.worker import Worker

if TYPE_CHECKING:
    from kernqd.daemon.jobs.backing import Backing


class Buffer:
    def __init__(
        self,
        device: SharedDevice,
        worker: Worker | None,
        handle: int,
        layout: Layout,
    ) -> None:
        """A job's array or a variable comes with its memory. Any other gets some from `place`."""
        self.device, self.handle, self.layout = device, handle, layout
        self.worker: Worker
        if worker:
            self.worker = worker
        self.backing: Backing | None = None
        self.touched = time.monotonic()
        self.timeline = Timeline()
        self.on_free: Callable[[], None] = lambda: None
        self.is_variable = self.addressed = False
        self.uses = 0
        self._claim: Claim | None = None
        self._gone: tuple[Reason, str] | None = None
        self.movable: BufferClaim | None = None
        """Its claim, if it is large enough to be worth moving off the device."""
        self.exposed = False
        """A kernel may have stored its address, or stored addresses in it."""

    @classmethod
    async def create(
        cls, tenant: Tenant, device: SharedDevice, layout: Layout, zeros: bool
    ) -> Buffer:
        buffer = cls(device, None, 0, layout)
        await buffer.place(tenant, zeros)
        return buffer

    @property
    def placed(self) -> bool:
        return bool(self.handle) and self.worker.alive

    @property
    def kept(self) -> Backing | None:
        return self.backing if self.backing and self.backing.label else None

    async def place(self, tenant: Tenant, zeros: bool) -> None:
        """Give it memory in the tenant's worker. It has none, or had some in a dead one."""
        self._give_back()
        device, layout = self.device, self.layout
        claim = device.buffer_claim(tenant, layout.size)
        try:
            with device.in_use(tenant):
                await device.lease(tenant)  # Its context counts first.
                await device.memory.reserve(claim := device.buffer_claim(tenant, layout.size))
                worker = (await device.lease(tenant)).worker
                grain = claim.grain if isinstance(claim, BufferClaim) and claim.keeps_address else 0
                self.handle = await worker.memory.allocate(layout.size, zeros, grain)
        except BaseException:
            device.memory.give_back(claim)
            raise
        self.worker, self._claim = worker, claim
        worker.when_dead(self._give_back)
        if isinstance(claim, BufferClaim):
            self.movable, claim.exposed = claim, self.exposed
            mover = partial(worker.memory.move, self.handle)
            device.memory.let_move(claim, mover, lambda: self.touched)

    def expose(self) -> None:
        self.exposed = True
        if self.backing:
            self.backing.expose()
        if self.movable:
            self.movable.exposed = True

    def vacate(self) -> asyncio.Future[Any]:
        """Give up its memory. The future is done once that is really back."""
        handle, self.handle = self.handle, 0
        if self._claim:
            self.device.ledger.fade(self._claim)
        freed = self.worker.memory.free(handle)
        freed.add_done_callback(lambda _: self._give_back())
        return freed

    async def expose_address(self) -> int:
        async with self.turn(writes=False):
            self.addressed = True
            if not (movable := self.movable):
                return await self.worker.memory.locate(self.handle)
            movable.exposed = True
            claim = Claim(movable.user, 0, movable.quota, lasting=False, needs=[movable])
            try:
                await self.device.memory.reserve(claim)
                return await self.worker.memory.locate(self.handle)
            finally:
                self.device.memory.give_back(claim)

    @property
    def version(self) -> int:
        return self.timeline.writes

    @property
    def is_being_written(self) -> bool:
        return any(self.timeline.uses.values())

    def check_alive(self) -> None:
        if self._gone and not self.uses:
            raise Error(*self._gone)
        if self.backing:
            self.backing.check(self)
        elif not self.worker.alive:
            raise self.worker.lost()

    @property
    def is_lost(self) -> bool:
        try:
            self.check_alive()
        except Error:
            return True
        return False

    async def prepare(self, writes: bool) -> None:
        """Make it ready for a use whose turn has come."""
        self.check_alive()
        if self.backing and not self.backing.is_ready(writes):
            await self.backing.prepare(writes)

    def hold(self) -> None:
        """Keep the memory from being freed, until `let_go`."""
        self.check_alive()
        self.uses += 1

    def let_go(self) -> None:
        self.uses -= 1
        self.touched = time.monotonic()
        self._free_if_unused()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.hold()
        try:
            yield
        finally:
            self.let_go()

    @contextlib.asynccontextmanager
    async def turn(self, writes: bool) -> AsyncIterator[None]:
        """Wait for the earlier uses, and keep later ones waiting."""
        self.hold()
        use = Use({self.timeline: writes})
        try:
            await until_ready(use)
            await self.prepare(writes)
            yield
        except Error as error:
            if self.backing and error.reason is Reason.BUFFER_LOST and "cause" in error.details:
                raise self.backing.with_cure(error) from None
            raise
        finally:
            use.end()
            self.let_go()

    def drop(
        self, reason: Reason = Reason.NOT_FOUND, why: str = "The buffer has been freed."
    ) -> None:
        """Free the memory once nothing uses it."""
        if not self._gone:
            self._gone = (reason, why)
            if self._claim:
                self.device.ledger.fade(self._claim)
            self._free_if_unused()

    async def write(self, offset: int, chunks: AsyncIterable[bytes | memoryview]) -> None:
        async def bounded() -> AsyncIterator[bytes | memoryview]:
            end = offset
            async for chunk in chunks:
                self.check_span(end, len(chunk))
                end += len(chunk)
                yield chunk

        async with self.turn(writes=True):
            await self.worker.memory.write(self.handle, offset, bounded())

    async def read(self, offset: int, size: int) -> AsyncGenerator[bytes]:
        self.check_span(offset, size)
        async with self.turn(writes=False):
            async for chunk in self.worker.memory.read(self.handle, offset, size):
                self.touched = time.monotonic()
                yield chunk

    def contents(self) -> AsyncGenerator[bytes]:
        """Read all of it. The caller has the `turn`."""
        return self.worker.memory.read(self.handle, 0, self.layout.size)

    async def overwrite(self, chunks: AsyncGenerator[bytes]) -> None:
        """Write all of it. The caller has the `turn`."""
        async with contextlib.aclosing(chunks):
            await self.worker.memory.write(self.handle, 0, chunks)

    async def copy_window(
        self, offset: int, size: int, window: Window, start: int, to_device: bool
    ) -> None:
        """The caller has the `turn`."""
        self.check_span(offset, size)
        window.check(start, size)
        await self.worker.memory.copy_window(self.handle, offset, size, window, start, to_device)

    def check_span(self, offset: int, size: int) -> None:
        self.touched = time.monotonic()
        if offset + size > self.layout.size:
            raise invalid(
                f"Bytes {offset} to {offset + size} lie outside a buffer of {self.layout.size}."
            )

    def _free_if_unused(self) -> None:
        if self._gone and not self.uses:
            if self.handle:
                self.vacate()
            self.on_free()
            if self.backing:
                self.backing.end_if_unneeded()

    def _give_back(self) -> None:
        if self._claim:
            self.worker.forget(self._give_back)
            self.device.memory.give_back(self._claim)
            self._claim = self.movable = None


async def until_ready(use: Use) -> None:
    if not use.ready:
        ready = asyncio.Event()
        use.on_ready = ready.set
        await ready.wait()
