"""A worker's device memory, seen from the daemon: allocations, and bulk copies."""

from __future__ import annotations

import asyncio
import fcntl
import itertools
import mmap
import os
import socket
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable

from kernq.errors import Error, Reason
from kernqd.daemon.children.process import Channel
from kernqd.daemon.workers.windows import Window
from kernqd.protocol import work as m
from kernqd.protocol.framing import Failed, GarbageError

_AHEAD = 3  # Copies in flight for one transfer, so that the network and the device both keep busy.

_LOOKS = 10
_SLOWEST_RATE = 100e6  # bytes a second

_Outcome = asyncio.Future[bytes | Error]


class WorkerMemory:
    """A staging buffer is busy only while the worker copies, so no stalled client holds one."""

    def __init__(self, on_fault: Callable[[Error], None], patience: Callable[[], float]) -> None:
        """`patience` tells the seconds that the worker has to answer its oldest request."""
        self._patience = patience
        self.channel = Channel(m.MemoryReply, self._on_reply, limit=1 << 16)
        self.descriptor = os.memfd_create("kernqd-shared", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self.descriptor, m.SHARED_BYTES)
        # A worker that could shrink the file would crash the daemon at its next access.
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, seals)
        self.shared = mmap.mmap(self.descriptor, m.SHARED_BYTES)
        self._descriptors, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._descriptors.setblocking(False)
        self._attached: dict[int, _Outcome] = {}
        self.live: set[int] = set()
        self._on_fault = on_fault
        self._handles = itertools.count(1)
        self._pending: deque[tuple[m.MemoryRequest, _Outcome]] = deque()
        self._staging: asyncio.LifoQueue[int] = asyncio.LifoQueue()
        for staging in range(m.STAGING_BUFFERS):
            self._staging.put_nowait(staging)
        self._lost: Error | None = None
        self._last_position = (0, 0)
        self._answered = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def position(self) -> tuple[int, int]:
        """The first and the last step that were on the device. This outlasts a crash."""
        return self._last_position if self._lost else m.POSITION.unpack_from(self.shared)

    def put_inline(self, offset: int, chunks: Iterable[bytes | memoryview]) -> None:
        self.shared.seek(m.INLINE_START + offset)
        for chunk in chunks:
            self.shared.write(chunk)

    def get_inline(self, offset: int, size: int) -> bytes:
        return self.shared[m.INLINE_START + offset : m.INLINE_START + offset + size]

    def new_handle(self) -> int:
        self.live.add(handle := next(self._handles))
        return handle

    async def allocate(self, size: int, zeros: bool, grain: int = 0) -> int:
        return await self._make(m.Allocate(self.new_handle(), size, zeros, grain))

    async def snapshot(self, source: int, offset: int, size: int) -> int:
        """Return the handle of a copy in host memory, which can only be read and freed."""
        return await self._make(m.Snapshot(self.new_handle(), source, offset, size))

    def move(self, handle: int, on_device: int, size: int) -> _Outcome:
        """Reads and writes go on as before, wherever the bytes are."""
        return self._ask(m.Move(handle, on_device, size))

    async def locate(self, handle: int) -> int:
        """Return the memory's address on the device, or 0 if it has no one address."""
        return int.from_bytes(await _result(self._ask(m.Locate(handle))))

    async def holds_pointers(self, handle: int) -> bool:
        """Tell whether the memory has in it the address of any of the worker's arrays."""
        return any(await _result(self._ask(m.FindPointers(handle))))

    async def save_run(self, run: int) -> tuple[int, int]:
        """Return the handle and the size of host memory that holds a paused run's state."""
        handle = self.new_handle()
        try:
            return handle, int.from_bytes(await _result(self._ask(m.SaveRun(handle, run))))
        except BaseException:
            self.free(handle)
            raise

    async def stage_run(self, size: int) -> int:
        """Return the handle of host memory to write a run's state to, for `Start.state`."""
        await _result(self._ask(m.StageRun(handle := self.new_handle(), size)))
        return handle

    def free(self, handle: int) -> _Outcome:
        """Return a future that is done when the memory is really back."""
        self.live.discard(handle)
        return self._ask(m.Free(handle))

    def flush(self) -> _Outcome:
        """Return a future that is done when all that was asked so far is."""
        return self.free(0)

    async def write(
        self, handle: int, offset: int, chunks: AsyncIterable[bytes | memoryview]
    ) -> None:
        flight: deque[_Outcome] = deque()
        async for chunk in chunks:
            for start in range(0, len(chunk), m.STAGING_BYTES):
                part = memoryview(chunk)[start : start + m.STAGING_BYTES]
                staging = await self._staging.get()
                if not self._lost:
                    self.shared[m.staging_span(staging, len(part))] = part
                flight.append(self._ask(m.Transfer(handle, offset, len(part), staging, True)))
                offset += len(part)
                if len(flight) > _AHEAD:
                    await _result(flight.popleft())
        for outcome in flight:
            await _result(outcome)

    async def read(self, handle: int, offset: int, size: int) -> AsyncGenerator[bytes]:
        flight: deque[_Outcome] = deque()
        for start in range(offset, offset + size, m.STAGING_BYTES):
            length = min(m.STAGING_BYTES, offset + size - start)
            staging = await self._staging.get()
            flight.append(self._ask(m.Transfer(handle, start, length, staging, False)))
            if len(flight) > _AHEAD:
                yield await _result(flight.popleft())
        while flight:
            yield await _result(flight.popleft())

    async def copy_window(
        self, handle: int, offset: int, size: int, window: Window, start: int, to_device: bool
    ) -> None:
        """The worker maps the window itself, so the bytes never pass through the daemon."""
        self._attach(window)
        await _result(
            self._ask(m.CopyWindow(handle, offset, size, window.number, start, to_device))
        )

    def has_mapped(self, window: Window) -> bool:
        return window.number in self._attached and self._attached[window.number].done()

    async def map(self, window: Window) -> None:
        window.check(0, 0)
        await _result(asyncio.shield(self._attach(window)))

    async def _make(self, request: m.Allocate | m.Snapshot) -> int:
        try:
            await _result(self._ask(request))
        except BaseException:
            self.free(request.handle)
            raise
        return request.handle

    def _attach(self, window: Window) -> _Outcome:
        if window.number not in self._attached:
            try:
                socket.send_fds(self._descriptors, [b"."], [window.descriptor])
            except OSError:
                self._on_fault(_silent())
            self._attached[window.number] = self._ask(m.Attach(window.number))
            window.on_close.append(lambda: self._detach(window.number))
        return self._attached[window.number]

    def _detach(self, window: int) -> None:
        del self._attached[window]
        self._ask(m.Detach(window))

    def fail_all(self, lost: Error) -> None:
        self._descriptors.close()
        self._last_position, self._lost = self.position, lost
        # Lost buffers and cycles keep this object for long, and must not keep its memory.
        self.shared.close()
        self.live.clear()
        while self._pending:
            self._settle(*self._pending.popleft(), lost)

    def _ask(self, request: m.MemoryRequest) -> _Outcome:
        outcome: _Outcome = asyncio.get_running_loop().create_future()
        if self._lost:
            self._settle(request, outcome, self._lost)
        elif (
            isinstance(request, m.Transfer | m.CopyWindow | m.Move)
            and request.handle not in self.live
        ):
            self._settle(request, outcome, Error(Reason.NOT_FOUND, "The buffer has been freed."))
        else:
            self._pending.append((request, outcome))
            self.channel.send(request)
            if not self._timer:
                self._watch(self._answered, 0)
        return outcome

    def _watch(self, answered: int, silent_looks: int) -> None:
        """End a worker that hangs. Looks are counted, so a pause of the daemon's own is one."""
        self._timer = None
        silent_looks = silent_looks + 1 if answered == self._answered else 1
        if self._pending and silent_looks > _LOOKS:
            self._on_fault(_silent())
        elif self._pending:
            seconds = self._patience() + getattr(self._pending[0][0], "size", 0) / _SLOWEST_RATE
            self._timer = asyncio.get_running_loop().call_later(
                seconds / _LOOKS, self._watch, self._answered, silent_looks
            )

    def _on_reply(self, reply: m.MemoryReply) -> None:
        if not self._pending:
            raise GarbageError("a reply to no request")
        self._answered += 1
        error = reply.error() if isinstance(reply, Failed) else None
        if error and error.reason is Reason.KERNEL_FAULT:
            self._on_fault(error)  # The worker is ended, and that settles all that is pending.
        else:
            data = (reply.value % 2**64).to_bytes(8) if isinstance(reply, m.Number) else b""
            self._settle(*self._pending.popleft(), error, data)

    def _settle(
        self, request: m.MemoryRequest, outcome: _Outcome, error: Error | None, data: bytes = b""
    ) -> None:
        if isinstance(request, m.Transfer):
            if not error and not request.to_device:
                data = self.shared[m.staging_span(request.staging, request.size)]
            self._staging.put_nowait(request.staging)
        if not outcome.done():
            outcome.set_result(error or data)


def _silent() -> Error:
    return Error(Reason.KERNEL_FAULT, "The worker stopped answering, and was ended.")


async def _result(outcome: _Outcome) -> bytes:
    result = await outcome
    if isinstance(result, Error):
        raise Error(result.reason, result.message, **result.details)
    return result
