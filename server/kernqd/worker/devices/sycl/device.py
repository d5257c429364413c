"""An open device, and the modules, kernels and launches on it."""

from __future__ import annotations

import ctypes
import math
import mmap
import zlib
from collections.abc import Iterable, Sequence
from typing import cast

from kernq.errors import Error, Reason
from kernqd.protocol import inside, pausing, spirv_slice
from kernqd.protocol.hardware import DeviceInfo, KernelLimits
from kernqd.protocol.pausing import Frame
from kernqd.protocol.signature import Signature, Triple
from kernqd.worker.devices import interface
from kernqd.worker.devices.interface import (
    NO_PAUSE,
    Argument,
    Grid,
    Interior,
    LocalMemory,
    Pause,
    Rows,
)
from kernqd.worker.devices.sycl.building import Program
from kernqd.worker.devices.sycl.calls import Call, Pointer, Value
from kernqd.worker.devices.sycl.discovery import cores, find, runtime
from kernqd.worker.devices.sycl.images import Image
from kernqd.worker.devices.sycl.memory import HostMover, Memory, Mover, QueueMover
from kernqd.worker.devices.sycl.repeating import Repeater
from kernqd.worker.devices.sycl.stream import RunningSlice, Stream

_ALIGNMENT = 128  # of the widest type, a vector of sixteen doubles
_HUGE_BYTES = 4 << 20
_OFTEN = 8  # launches, after which a copy of the kernel pays
_NULL = bytes(8)
# Between two looks at the stop signal: for a whole group, and the most for one work-item.
_GROUP_FUEL, _ITEM_FUEL = 1 << 24, 1 << 16


def open_device(device: DeviceInfo) -> interface.Device:
    return Device(device)


class Device:
    def __init__(self, info: DeviceInfo) -> None:
        dpctl = runtime()
        device = find(info)
        self.info = info
        self.vector_width: int = device.native_vector_width_float
        self.threads_per_unit = cores(device).threads if info.is_gpu else 0
        self.queue = dpctl.SyclQueue(device, property="in_order")
        self.stream = Stream(self.queue)
        self._mover: Mover = (
            QueueMover(dpctl.SyclQueue(self.queue.sycl_context, device))
            if info.is_gpu
            else HostMover()
        )

    def allocate(self, size: int) -> Memory:
        usm = runtime().memory
        try:
            allocation = usm.MemoryUSMDevice(max(size, 1), alignment=_ALIGNMENT, queue=self.queue)
        except (usm.USMAllocationError, OverflowError):
            raise Error(
                Reason.MEMORY_LIMIT,
                f"{self.info.name} has no room for {size:,} more bytes. "
                "Free some buffers, or send less at a time.",
                requested=size,
            ) from None
        memory = Memory(allocation, self._mover)
        if not self.info.is_gpu and size >= _HUGE_BYTES:
            # Most of what new memory costs on a CPU is page faults, so ask for large pages.
            start = memory.address + -memory.address % mmap.PAGESIZE
            length = ctypes.c_size_t(memory.address + size - start)
            inside.libc.madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)
        return memory

    def load(self, image: bytes, sliceable: bool) -> SyclModule:
        return SyclModule(self, Image.decode(image), sliceable)

    def share(self, memory: memoryview) -> None:
        """dpctl cannot prepare memory that it did not allocate."""

    unshare = share

    def drain(self) -> None:
        self.stream.drain()


class SyclModule:
    def __init__(self, device: Device, image: Image, sliceable: bool) -> None:
        self.checksum = zlib.crc32(image.options.encode() + image.spirv)
        self._device = device
        self._program = Program(device.queue, image)
        self._sliceable = sliceable

    def kernel(self, signature: Signature, frame: Frame | None = None) -> Kernel:
        return Kernel(self._device, self._program, signature, self._sliceable, frame)

    def variable(self, symbol: str) -> Memory:
        raise Error(
            Reason.UNSUPPORTED, "On a SYCL device only kernels can reach a global variable."
        )

    def unload(self) -> None:
        """The code goes with the last reference, which a kernel may still hold."""
        del self._program


class Kernel:
    def __init__(
        self,
        device: Device,
        program: Program,
        signature: Signature,
        sliceable: bool,
        frame: Frame | None,
    ) -> None:
        self.device = device
        self.handle = handle = program.kernel(signature.symbol)
        self._program = program  # keeps the code alive
        self.sliceable, self.pausable, self.has_loops = sliceable, bool(frame), signature.has_loops
        self.short_form = None
        if frame and frame.has_short_form:
            self.short_form = program.kernel(signature.symbol + pausing.SHORT_SUFFIX)
        self.limits = KernelLimits(
            max_group=min(each.work_group_size for each in (handle, self.short_form or handle)),
            # The multiple that the drivers say they prefer is the same whatever the kernel.
            group_multiple=handle.max_sub_group_size if device.info.is_gpu else device.vector_width,
            local_bytes=signature.local_bytes,
            sub_group_size=handle.max_sub_group_size,
            items_per_unit=device.threads_per_unit * handle.max_sub_group_size,
        )

    def bind(self, arguments: Sequence[Argument], grid: Grid) -> SyclLaunch:
        return SyclLaunch(self, arguments, grid)


class SyclLaunch:
    def __init__(self, kernel: Kernel, arguments: Sequence[Argument], grid: Grid) -> None:
        self._kernel = kernel
        self._arguments = [_convert(argument) for argument in arguments]
        self._local_sizes = tuple(each.size for each in arguments if isinstance(each, LocalMemory))
        self._grid = grid
        self._whole: Call | None = None
        self._repeater: Repeater | None = None
        self._latest: tuple[object, Call] | None = None  # the last slice, which may come again
        self._is_short = False  # the kernel has said that its short form will do
        self._count = 0  # of the times that it has been enqueued
        self._stream = kernel.device.stream
        # The length of a range is what get_work_dim returns, and SYCL lists it slowest first.
        self._axes = range(grid.dimensions - 1, -1, -1)
        self._local_size = [grid.local_size[axis] for axis in self._axes]

    @property
    def wave(self) -> int:
        info = self._kernel.device.info
        if not info.is_gpu:
            return info.compute_units
        threads = math.ceil(math.prod(self._grid.local_size) / self._kernel.limits.group_multiple)
        return info.compute_units * max(1, self._kernel.device.threads_per_unit // threads)

    def change(self, changes: Iterable[tuple[int, bytes]]) -> None:
        self._whole = self._repeater = self._latest = None
        self._is_short = False
        for position, value in changes:
            self._arguments[position] = value

    def start(
        self, origin: Triple, groups: Triple, budget: float | None, pause: Pause | None = None
    ) -> RunningSlice:
        def make(marks: Pointer) -> Call:
            if not (pause and pause.has_orders):  # A launch that is kept must not hold a room.
                return self._call(origin, groups, pause, marks)
            key = origin, groups, pause, marks.address
            if not self._latest or self._latest[0] != key:
                self._latest = key, self._call(origin, groups, pause, marks)
            return self._latest[1]

        if not self._kernel.sliceable:
            return self._stream.start_whole(make(self._stream.idle_marks))
        running = self._stream.start_box(make, math.prod(groups), budget)
        running.on_short = self._note_short if pause else None
        return running

    def enqueue(self, positions: Sequence[int], rows: Rows) -> None:
        if self._repeater:
            self._repeater.launch(rows)
            return
        if (call := self._whole) is None:
            marks = self._stream.idle_marks
            call = self._whole = self._call((0, 0, 0), self._grid.groups, None, marks)
        for row in rows:
            call.change(zip(positions, row, strict=True))
            self._stream.enqueued.append(call.submit())
        self._count += len(rows)
        if self._count >= _OFTEN and not (kernel := self._kernel).device.info.is_gpu:
            sizes = dict(zip(positions, map(len, rows[0]), strict=True))
            self._repeater = Repeater(self._stream, kernel.handle, call, sizes, kernel.has_loops)

    def _note_short(self) -> None:
        self._is_short = True

    def _call(self, origin: Triple, groups: Triple, pause: Pause | None, marks: Pointer) -> Call:
        kernel, grid, values = self._kernel, self._grid, self._arguments.copy()
        items = [groups[axis] * grid.local_size[axis] for axis in self._axes]
        if kernel.sliceable:
            shape = grid.local_size, grid.groups, grid.global_size, grid.global_offset
            values += [spirv_slice.pack(origin, *shape), marks]
        elif groups != grid.groups or math.prod(items) != math.prod(grid.global_size):
            raise ValueError("a kernel that is not sliceable can be neither split nor padded")
        if pause and self._is_short and not pause.has_orders:
            return Call(kernel.device.queue, kernel.short_form, values, items, self._local_size)
        if kernel.sliceable and kernel.pausable:
            fuel = min(_GROUP_FUEL // math.prod(grid.local_size), _ITEM_FUEL)
            fields = (*(pause.fields(fuel) if pause else NO_PAUSE), *self._local_sizes)
            lanes = pausing.LAYOUT.pack(*fields, *[0] * (pausing.LANES - len(fields)))
            values += [_convert(Interior(pause.room, pause.base) if pause else None), lanes]
        return Call(kernel.device.queue, kernel.handle, values, items, self._local_size)


def _convert(argument: Argument) -> Value:
    if isinstance(argument, Interior):
        return cast(Memory, argument.memory).pointer(argument.offset)
    if isinstance(argument, bytes | LocalMemory):
        return argument
    return _NULL if argument is None else cast(Memory, argument).pointer()
