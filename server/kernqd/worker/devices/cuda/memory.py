"""Device memory, and copies that do not wait for running kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from kernqd.worker.devices.cuda.driver import checked, finish, new_stream
from kernqd.worker.devices.cuda.pinning import Pins
from kernqd.worker.devices.interface import Memory

_CHUNK = 2 << 20
_SMALL_BYTES = 64 << 10  # For these, NumPy and events cost more than the copy.

# What the pool may keep of freed memory, to spare small jobs the cost of mapping it again.
_KEPT_BYTES = 64 << 20

# The driver gives fills, and flat uploads below this size, to the compute engine. Beside a busy
# neighbour that spends the context's turn, and the launch that follows waits 2 ms for the next.
# An upload of two rows goes to a copy engine, which needs no turn.
_INLINED_BYTES = 32 << 10
_UPLOADED_FILL_BYTES = 256 << 10


class _Stage:
    """A chunk of pinned memory. The device copies from it ten times faster than from any other."""

    def __init__(self) -> None:
        self.address = int(checked(cu.cuMemHostAlloc(_CHUNK, 0)))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * _CHUNK).from_address(self.address))
        self.view = self.bytes.data.cast("B")
        self.copied = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


class _Channel:
    """A stream with two stages: the host fills or empties one while the device has the other."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        # The driver fills and copies within the device by kernels, which must not queue.
        self.stream = new_stream(urgent=True)
        self._stages = (_Stage(), _Stage())
        self._rows = rows = cu.CUDA_MEMCPY2D()
        rows.srcMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_HOST
        rows.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
        rows.Height = 2

    def upload(self, address: int, data: memoryview) -> None:
        if 0 < (size := data.nbytes) <= _SMALL_BYTES:
            self._stages[0].view[:size] = data.cast("B")
            self._send(address, self._stages[0].address, size)
            return
        if size and (pinned := self._pins.find(data)):
            self._send(address, pinned, size)
            return
        source = np.frombuffer(data, np.uint8)
        for index, start in enumerate(range(0, source.size, _CHUNK)):
            stage, chunk = self._stages[index % 2], source[start : start + _CHUNK]
            if index >= 2:
                checked(cu.cuEventSynchronize(stage.copied))
            stage.bytes[: chunk.size] = chunk
            self._send(address + start, stage.address, chunk.size)
            if start + 2 * _CHUNK < source.size:
                checked(cu.cuEventRecord(stage.copied, self.stream))

    def download(self, address: int, into: memoryview) -> None:
        if 0 < (size := into.nbytes) <= _SMALL_BYTES:
            checked(cu.cuMemcpyDtoHAsync(self._stages[0].address, address, size, self.stream))
            finish(self.stream)
            into.cast("B")[:] = self._stages[0].view[:size]
            return
        if size and (pinned := self._pins.find(into)):
            checked(cu.cuMemcpyDtoHAsync(pinned, address, size, self.stream))
            finish(self.stream)
            return
        target = np.frombuffer(into, np.uint8)

        def request(start: int) -> None:
            if start < target.size:
                stage, size = self._stages[start // _CHUNK % 2], min(_CHUNK, target.size - start)
                checked(cu.cuMemcpyDtoHAsync(stage.address, address + start, size, self.stream))
                checked(cu.cuEventRecord(stage.copied, self.stream))

        request(0)
        for index, start in enumerate(range(0, target.size, _CHUNK)):
            request(start + _CHUNK)
            stage, chunk = self._stages[index % 2], target[start : start + _CHUNK]
            checked(cu.cuEventSynchronize(stage.copied))
            chunk[:] = stage.bytes[: chunk.size]

    def _send(self, target: int, source: int, size: int) -> None:
        if not 1 < size < _INLINED_BYTES:
            checked(cu.cuMemcpyHtoDAsync(target, source, size, self.stream))
            return
        rows = self._rows
        rows.WidthInBytes = rows.srcPitch = rows.dstPitch = size // 2
        for shift in range(1 + size % 2):
            rows.srcHost, rows.dstDevice = source + shift, target + shift
            checked(cu.cuMemcpy2DAsync(rows, self.stream))


class Heap:
    """The device's memory pool. It is ordered by streams, where `cuMemFree` waits for all work.

    Some virtual GPUs have no pool, and must put up with that wait.
    """

    def __init__(self, device: Any, context: Any) -> None:
        self.context, self.pins = context, Pins(context)
        pools = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        self._pooled = bool(checked(cu.cuDeviceGetAttribute(pools, device)))
        if self._pooled:
            pool = checked(cu.cuDeviceGetDefaultMemPool(device))
            threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_KEPT_BYTES)))
        # One for each of a worker's threads, made now because pinning can wait for kernels.
        self._idle = [_Channel(self.pins), _Channel(self.pins)]

    def allocate(self, size: int) -> Allocation:
        with self.channel() as channel:
            made = cu.cuMemAllocAsync(size, channel.stream) if self._pooled else cu.cuMemAlloc(size)
            address = int(checked(made))
        return Allocation(self, address, size)

    def free(self, address: int) -> None:
        with self.channel() as channel:
            stream = channel.stream
            checked(cu.cuMemFreeAsync(address, stream) if self._pooled else cu.cuMemFree(address))

    @contextmanager
    def channel(self) -> Iterator[_Channel]:
        """Lend a channel to the calling thread, and wait for what it queues there."""
        channel = self.take_channel()
        try:
            yield channel
        finally:
            finish(channel.stream)
            self.give_back(channel)

    def take_channel(self) -> _Channel:
        checked(cu.cuCtxSetCurrent(self.context))
        try:
            return self._idle.pop()
        except IndexError:
            return _Channel(self.pins)

    def give_back(self, channel: _Channel) -> None:
        """It must have nothing queued."""
        self._idle.append(channel)


class Allocation:
    def __init__(self, heap: Heap, address: int, size: int) -> None:
        self._heap = heap
        self._size = size
        self.address = address

    def write(self, offset: int, data: memoryview) -> None:
        channel = self._heap.take_channel()
        channel.upload(self._at(offset, data.nbytes), data)
        finish(channel.stream)
        self._heap.give_back(channel)

    def read(self, offset: int, into: memoryview) -> None:
        channel = self._heap.take_channel()
        channel.download(self._at(offset, into.nbytes), into)  # It waits by itself.
        self._heap.give_back(channel)

    def copy_from(self, offset: int, source: Memory, source_offset: int, size: int) -> None:
        target, origin = self._at(offset, size), source.address + source_offset
        with self._heap.channel() as channel:
            checked(cu.cuMemcpyDtoDAsync(target, origin, size, channel.stream))

    def fill(self, offset: int, size: int, byte: int) -> None:
        with self._heap.channel() as channel:
            if size <= _UPLOADED_FILL_BYTES:
                channel.upload(self._at(offset, size), memoryview(bytes([byte]) * size))
            else:
                checked(cu.cuMemsetD8Async(self._at(offset, size), byte, size, channel.stream))

    def part(self, offset: int, size: int) -> Part:
        return Part(self._heap, self._at(offset, size), size)

    def free(self) -> None:
        address, self.address, self._size = self.address, 0, 0
        if address:
            self._heap.free(address)

    def _at(self, offset: int, size: int) -> int:
        # Neighbours in the pool share one mapping, so the driver would not notice an overrun.
        if not 0 <= offset <= self._size - size:
            raise ValueError(f"{size} bytes at {offset} lie outside an allocation of {self._size}")
        return self.address + offset


class Part(Allocation):
    def free(self) -> None:
        """Leave it alone: it belongs to an allocation, or as a global variable to its module."""
