"""Device allocations, and the two ways of moving their bytes."""

from __future__ import annotations

import copy
import ctypes
from typing import Any, Protocol

from kernq.errors import Error, Reason
from kernqd.worker.devices.interface import host_address
from kernqd.worker.devices.sycl.calls import Pointer, Reference, api, finish


class Mover(Protocol):
    """Works on addresses, without the GIL, and never waits for a kernel."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def fill(self, target: int, byte: int, size: int) -> None: ...


class HostMover:
    """The CPU device's memory is this process's own, so a copy needs no trip through a queue."""

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def fill(self, target: int, byte: int, size: int) -> None:
        ctypes.memset(target, byte, size)


class QueueMover:
    """Uses dpctl's C interface: its Python one takes no offsets, and fills with the GIL held."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def copy(self, target: int, source: int, size: int) -> None:
        self._finish(api().DPCTLQueue_Memcpy(self._queue.addressof_ref(), target, source, size))

    def fill(self, target: int, byte: int, size: int) -> None:
        self._finish(api().DPCTLQueue_Memset(self._queue.addressof_ref(), target, byte, size))

    def _finish(self, event: Reference) -> None:
        if not (event and finish(event)):
            raise Error(
                Reason.KERNEL_FAULT,
                "The device failed a copy. A kernel may have crashed it with a stray pointer.",
            )


class Memory:
    def __init__(self, allocation: Any, mover: Mover) -> None:
        self.allocation = allocation
        self.address = address_of(allocation)
        self._size: int = allocation.nbytes
        self._mover = mover

    def write(self, offset: int, data: memoryview) -> None:
        if size := data.nbytes:
            self._mover.copy(self._span(offset, size), host_address(data), size)

    def read(self, offset: int, into: memoryview) -> None:
        if into.readonly:
            raise ValueError("cannot read into read-only memory")
        if size := into.nbytes:
            self._mover.copy(host_address(into), self._span(offset, size), size)

    def copy_from(self, offset: int, source: object, source_offset: int, size: int) -> None:
        if not isinstance(source, Memory):
            raise TypeError("the source is not on a SYCL device")
        if size:
            self._mover.copy(self._span(offset, size), source._span(source_offset, size), size)

    def fill(self, offset: int, size: int, byte: int) -> None:
        if size:
            self._mover.fill(self._span(offset, size), byte, size)

    def part(self, offset: int, size: int) -> Memory:
        part = copy.copy(self)
        part.address, part._size = self._span(offset, size), size
        return part

    def pointer(self, offset: int = 0) -> Pointer:
        return Pointer(self._span(offset, 0), self.allocation)

    def free(self) -> None:
        """dpctl frees it with the last reference, which a launch may still hold."""
        self.allocation, self._size = None, 0

    def _span(self, offset: int, size: int) -> int:
        if not 0 <= offset <= offset + size <= self._size:
            raise ValueError(f"{size} bytes at {offset} lie outside an allocation of {self._size}")
        return self.address + offset


def address_of(allocation: Any) -> int:
    return int(allocation.__sycl_usm_array_interface__["data"][0])
