"""A copy of a buffer, taken between two slices of the job that writes to it."""

from __future__ import annotations

import itertools
from collections.abc import AsyncGenerator

from kernq.errors import Error, Reason
from kernq.wire.units import show_size
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.users import User
from kernqd.daemon.workers import host

_versions = itertools.count(1 << 62)  # No buffer's own gets so far.


class Snapshot:
    """It lies in the worker's host memory, so the job need not wait for the client to read it."""

    def __init__(self, user: User, buffer: Buffer, span: range) -> None:
        self.version = next(_versions)
        self._user, self._buffer, self._span = user, buffer, span
        self._memory, self._handle = buffer.worker.memory, 0

    @classmethod
    async def take(cls, user: User, buffer: Buffer, offset: int, size: int) -> Snapshot:
        buffer.check_span(offset, size)
        if size > (room := min(user.quotas.host_memory - user.snapshot_bytes, host.spare_bytes())):
            raise Error(
                Reason.MEMORY_LIMIT,
                f"A snapshot of {show_size(size)} is too large: the host has room for "
                f"{show_size(max(room, 0))} of yours.\nRead a range of rows, as in "
                "buffer[:100].read(wait=False), or ask the admin to raise host_memory.",
                needed=size,
                limit=max(room, 0),
            )
        with buffer.held():
            while True:
                if buffer.backing:
                    await buffer.backing.caught_up.wait()
                await buffer.prepare(writes=False)
                async with buffer.device.turns.aside(user.key):
                    if not (saved := buffer.backing) or (
                        saved.resident and saved.caught_up.is_set()
                    ):
                        return await cls(user, buffer, range(offset, offset + size))._fill()

    async def _fill(self) -> Snapshot:
        self._count(size := len(self._span))
        try:
            self._handle = await self._memory.snapshot(self._buffer.handle, self._span.start, size)
        except BaseException:
            self.close()
            raise
        return self

    def has(self, buffer: Buffer, offset: int, size: int) -> bool:
        return buffer is self._buffer and self._span.start <= offset <= self._span.stop - size

    def read(self, offset: int, size: int) -> AsyncGenerator[bytes]:
        return self._memory.read(self._handle, offset - self._span.start, size)

    def close(self) -> None:
        self._memory.free(self._handle).add_done_callback(lambda _: self._count(-len(self._span)))

    def _count(self, size: int) -> None:
        self._user.snapshot_bytes += size
        self._buffer.device.cap_host_memory(self._user.key)
