"""Device memory that outlives a launch, and the order in which jobs get at it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from dataclasses import dataclass, field

from kernq.errors import Error, Reason
from kernqd.planning.request import Layout
from kernqd.scheduling.memory import Claim
from kernqd.users import User
from kernqd.workers.device import SharedDevice
from kernqd.workers.worker import Worker


@dataclass(eq=False, slots=True)
class Access:
    """A job's or a copy's use of a buffer. It comes after the earlier ones that it could upset."""

    buffer: Buffer
    writes: bool
    after: list[Access]
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> None:
        while self.after:
            await self.after[-1].ended.wait()
            self.after.pop()


class Buffer:
    def __init__(
        self, device: SharedDevice, worker: Worker, handle: int, layout: Layout, claim: Claim | None
    ) -> None:
        """A job's array has no `claim`: the job holds one for all its arrays."""
        self.device, self.worker, self.handle, self.layout = device, worker, handle, layout
        self.touched = time.monotonic()
        self._claim = claim
        self._accesses: list[Access] = []
        self._dropped = False
        if claim:
            worker.when_dead(self._give_back)

    @classmethod
    async def create(cls, user: User, device: SharedDevice, layout: Layout) -> Buffer:
        claim = device.claim(user, layout.size, lasting=True)
        device.check_allocation("The buffer", layout.size)
        try:
            await device.reserve(claim)
            worker = (await device.seat(user)).worker
            return cls(device, worker, await worker.memory.allocate(layout.size), layout, claim)
        except BaseException:
            device.give_back(claim)
            raise

    def check_alive(self) -> None:
        if self._dropped and not self._accesses:
            raise Error(Reason.NOT_FOUND, "The buffer has been freed.")
        if not self.worker.alive:
            raise self.worker.lost()

    def open(self, writes: bool) -> Access:
        self.check_alive()
        access = Access(self, writes, [a for a in self._accesses if writes or a.writes])
        self._accesses.append(access)
        return access

    def close(self, access: Access) -> None:
        self._accesses.remove(access)
        access.ended.set()
        access.after.clear()
        self._free_if_unused()

    def drop(self) -> None:
        """Free the memory once nothing uses it."""
        if not self._dropped:
            self._dropped = True
            if self._claim:
                self.device.ledger.fade(self._claim)
            self._free_if_unused()

    async def write(self, offset: int, chunks: AsyncIterable[bytes]) -> None:
        async def bounded() -> AsyncIterator[bytes]:
            end = offset
            async for chunk in chunks:
                self._check_span(end, len(chunk))
                end += len(chunk)
                yield chunk

        async with self._turn(writes=True):
            await self.worker.memory.write(self.handle, offset, bounded())

    async def read(self, offset: int, size: int) -> AsyncGenerator[bytes]:
        self._check_span(offset, size)
        async with self._turn(writes=False):
            async for chunk in self.worker.memory.read(self.handle, offset, size):
                self.touched = time.monotonic()
                yield chunk

    @contextlib.asynccontextmanager
    async def _turn(self, writes: bool) -> AsyncIterator[None]:
        access = self.open(writes)
        try:
            await access.wait()
            self.check_alive()
            yield
        finally:
            self.close(access)

    def _check_span(self, offset: int, size: int) -> None:
        self.touched = time.monotonic()
        if offset + size > self.layout.size:
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"Bytes {offset} to {offset + size} lie outside a buffer of {self.layout.size}.",
            )

    def _free_if_unused(self) -> None:
        if self._dropped and not self._accesses:
            self.worker.memory.free(self.handle).add_done_callback(lambda _: self._give_back())

    def _give_back(self) -> None:
        if self._claim:
            self.worker.forget(self._give_back)
            self.device.give_back(self._claim)
            self._claim = None
