"""Transfers that outlast the calls that carry them, and the patience that a slow link needs."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from time import monotonic
from typing import TypeVar

from kernq.errors import Error, Reason, invalid
from kernqd.daemon import limits
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.snapshots import Snapshot
from kernqd.daemon.state.results import StoredArray
from kernqd.daemon.users import User

Result = TypeVar("Result")

FOR_EVER = 1e9  # seconds
_ENDED_KEPT = 256


class Transfers:
    """One client's uploads and snapshots, by the ids that it gave them."""

    def __init__(self, stall_seconds: Callable[[], float] = lambda: FOR_EVER) -> None:
        self.stall_seconds = stall_seconds
        self.moved = 0.0
        """When its data last arrived, or it last said that some was on its way."""
        self._open: dict[str, Upload | Snapshot] = {}
        self._ended: deque[str] = deque(maxlen=_ENDED_KEPT)

    def note_movement(self) -> None:
        self.moved = monotonic()

    def patience(self, since: float) -> float:
        """Return how much longer to wait for a client that has been waited for since then."""
        return max(since, self.moved) + self.stall_seconds() - monotonic()

    async def patiently(self, step: Awaitable[Result]) -> Result:
        """A call that stalls would keep its buffer from jobs, and from being freed."""
        loop, since = asyncio.get_running_loop(), monotonic()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (left := self.patience(since)) > 0:
                timer = loop.call_later(left, look)
            else:
                timeout.reschedule(loop.time())

        timer = loop.call_later(self.stall_seconds(), look)
        try:
            async with asyncio.timeout(None) as timeout:
                return await step
        except TimeoutError:
            message = f"The client moved no data for {self.stall_seconds():g} s."
            raise Error(Reason.CANCELLED, message) from None
        finally:
            timer.cancel()

    def upload(self, id: str, begin: Callable[[], Upload]) -> Upload:
        if not isinstance(upload := self._open.get(id), Upload):
            self._check_new(id)
            upload = self._open[id] = begin()
        return upload

    async def snapshot(
        self, id: str, user: User, buffer: Buffer, offset: int, size: int
    ) -> Snapshot:
        """Return the one that has these bytes, or take one in its place."""
        old = self._open.get(id)
        if isinstance(old, Snapshot) and old.has(buffer, offset, size):
            return old
        if old:
            self._open.pop(id).close()
        self._check_new(id)
        snapshot = await Snapshot.take(user, buffer, offset, size)
        if id in self._ended or self._open.setdefault(id, snapshot) is not snapshot:
            snapshot.close()
        return snapshot

    def has(self, id: str) -> bool:
        return id in self._open

    def end(self, id: str) -> None:
        self._ended.append(id)  # Its call may still be on the way.
        if transfer := self._open.pop(id, None):
            transfer.close()

    def end_all(self) -> None:
        for id in list(self._open):
            self.end(id)

    def _check_new(self, id: str) -> None:
        if id in self._ended or id in self._open:
            raise invalid("That transfer has ended, or is of another kind.")
        limits.TRANSFERS.check(len(self._open) + 1)


class Upload:
    """A write that keeps its turn on the buffer until all its bytes have come, in any calls."""

    def __init__(
        self, holder: Buffer | StoredArray, offset: int, size: int, transfers: Transfers
    ) -> None:
        self.size, self.received = size, 0
        self._transfers = transfers
        self._chunks: asyncio.Queue[bytes | memoryview] = asyncio.Queue()
        self._taken = asyncio.Event()
        self._writing = asyncio.create_task(holder.write(offset, self._drain()))
        self._writing.add_done_callback(self._on_end)

    async def feed(self, at: int, chunks: AsyncIterator[bytes | memoryview]) -> None:
        """Take one call's bytes, which start `at` so many. Those that came before are skipped."""
        async for chunk in chunks:
            if not at <= self.received or at + len(chunk) > self.size:
                raise invalid(f"Those bytes do not go on from {self.received} of {self.size}.")
            if fresh := memoryview(chunk)[self.received - at :]:
                self.received += len(fresh)
                self._chunks.put_nowait(fresh)
            at += len(chunk)
            while self._chunks.qsize() and not self._writing.done():
                self._taken.clear()
                await self._taken.wait()
            if self._writing.done():
                break
        if self.received == self.size or self._writing.done():
            await asyncio.wait([self._writing])
            if self._writing.cancelled():
                raise Error(Reason.CANCELLED, "The transfer was ended.")
            self._writing.result()

    def close(self) -> None:
        self._writing.cancel()

    async def _drain(self) -> AsyncGenerator[bytes | memoryview]:
        while self.received < self.size or self._chunks.qsize():
            chunk = await self._transfers.patiently(self._chunks.get())
            self._taken.set()
            yield chunk

    def _on_end(self, writing: asyncio.Task[None]) -> None:
        self._taken.set()
        self._chunks = asyncio.Queue()
        if not writing.cancelled():
            writing.exception()  # No call may be left to hear of it.
