"""Buffers whose bytes are in host memory, wholly or in part."""

from __future__ import annotations

import contextlib
import mmap

from kernq.errors import Error, Reason
from kernq.wire.units import show_size
from kernqd.worker import guards
from kernqd.worker.devices.interface import Joined, Memory
from kernqd.worker.heap import Allocation, Heap

_MAP_NORESERVE = 0x4000  # Only the part that leaves is ever touched.


class Moved:
    """A `Memory` that is on the device up to `cut`, and on the host from there on.

    It can be read and written. The daemon brings it back before it lets a run have it.
    """

    def __init__(self, size: int, parts: Joined | None = None) -> None:
        """It starts out on the device if it has `parts`, and otherwise on the host."""
        try:
            self._pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError:
            message = f"The host has no room for {show_size(size)} more. Try again later."
            raise Error(Reason.MEMORY_LIMIT, message) from None
        with contextlib.suppress(OSError):  # Most of the cost is page faults.
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.host, self._parts = memoryview(self._pages)[:size], parts
        self._cut = size if parts else 0

    @property
    def address(self) -> int:
        raise ValueError("the buffer has left the device")

    def write(self, offset: int, data: memoryview) -> None:
        near = max(0, min(self._cut - offset, len(data)))
        if near and self._parts:
            self._parts.write(guards.BEFORE + offset, data[:near])
        self.host[offset + near : offset + len(data)] = data[near:]

    def read(self, offset: int, into: memoryview) -> None:
        near = max(0, min(self._cut - offset, len(into)))
        if near and self._parts:
            self._parts.read(guards.BEFORE + offset, into[:near])
        into[near:] = self.host[offset + near : offset + len(into)]

    def copy_from(self, offset: int, source: Memory, source_offset: int, size: int) -> None:
        raise ValueError("the buffer has left the device")

    def fill(self, offset: int, size: int, byte: int) -> None:
        raise ValueError("the buffer has left the device")

    def free(self) -> None:
        """Its host memory goes with the last reference."""
        if self._parts:
            self._parts.free()

    def keep(self, on_device: int) -> None:
        """Move bytes either way, so that the parts up to `on_device`, or all, are on the device."""
        assert self._parts
        size, old = len(self.host), self._cut
        backed = size + guards.SIZE if on_device == size else on_device
        cut = min(size, max(0, backed - guards.BEFORE))
        if cut < old:
            self._parts.read(guards.BEFORE + cut, self.host[cut:old])
        self._parts.resize(backed)
        if cut > old:
            self._parts.write(guards.BEFORE + old, self.host[old:cut])
            self._pages.madvise(mmap.MADV_DONTNEED, 0, cut - cut % mmap.PAGESIZE)
        self._cut = cut


def move(heap: Heap, buffer: Allocation, on_device: int) -> Allocation:
    """Return what the buffer has become. If this fails, the buffer is as it was."""
    memory, size, parts = buffer.memory, buffer.size, buffer.parts
    if parts:
        moved = memory if isinstance(memory, Moved) else Moved(size, parts)
        if buffer.guards:
            buffer.guards.retire()
        moved.keep(on_device)
        if on_device < size:
            return Allocation(moved, size, None, parts)
        around = guards.Guards(parts, size)
        return Allocation(around.array, size, around, parts)
    if isinstance(memory, Moved):
        back = heap.array(size, zeros=False)
        back.memory.write(0, memory.host)
        return back
    away = snapshot(memory, 0, size)
    heap.free(buffer)
    return away


def snapshot(source: Memory, offset: int, size: int) -> Allocation:
    copy = Moved(size)
    source.read(offset, copy.host)
    return Allocation(copy, size)
