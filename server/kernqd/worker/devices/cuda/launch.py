"""A kernel with its arguments, and the slices in which it runs."""

from __future__ import annotations

import ctypes
import math
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from kernq.errors import Reason
from kernqd.protocol import ptx_slice
from kernqd.protocol.pausing import Frame
from kernqd.protocol.signature import Triple
from kernqd.worker.devices import marks
from kernqd.worker.devices.cuda.driver import checked, finish, new_stream
from kernqd.worker.devices.interface import (
    MAX_STOPPABLE_GROUPS,
    NO_PAUSE,
    SLICES_IN_FLIGHT,
    Grid,
    Pause,
    Rows,
)

_LONGEST_BUDGET = 1e9  # in seconds; as nanoseconds it can still be added to the clock
_TIMED_FUEL = 1 << 14  # between two looks at the clock
_PAUSE = ptx_slice.PAUSE_LAYOUT


class _Arguments:
    """Values laid out once, with the table of their addresses that the driver takes."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self.values = [ctypes.create_string_buffer(value, len(value)) for value in values]
        self._table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, self.values))
        self.address = ctypes.addressof(self._table) if values else 0


class _Lane:
    """What one slice in flight needs. With its own stream, a slice fills the last one's tail."""

    def __init__(self) -> None:
        self.stream = new_stream()
        host = checked(cu.cuMemHostAlloc(marks.SIZE, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        self._ended = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.marks = marks.Marks(int(host))
        self.marks_address = int(checked(cu.cuMemHostGetDevicePointer(host, 0)))
        self.deadline_address = int(checked(cu.cuMemAlloc(8)))
        self._stamp = _Arguments([bytes(8), bytes(8)])
        struct.pack_into("<Q", self._stamp.values[0], 0, self.deadline_address)

    def follow(self, other: _Lane) -> None:
        """Have what comes next wait for all that the other lane has now."""
        checked(cu.cuEventRecord(other._ended, other.stream))
        checked(cu.cuStreamWaitEvent(self.stream, other._ended, 0))

    def set_deadline(self, stamp: Any, budget: float) -> None:
        nanoseconds = int(min(max(budget, 0), _LONGEST_BUDGET) * 1e9)
        struct.pack_into("<Q", self._stamp.values[1], 0, nanoseconds)
        checked(cu.cuLaunchKernel(stamp, 1, 1, 1, 1, 1, 1, 0, self.stream, self._stamp.address, 0))


class Lanes:
    """A context's lanes. Only the thread that launches uses them."""

    def __init__(self) -> None:
        self._idle = [_Lane() for _ in range(SLICES_IN_FLIGHT)]
        self.in_order = self._idle[-1]
        """For launches that are queued ahead. No slice is in flight then, so it is no extra one."""

    def take(self) -> _Lane:
        """Return the lane of launches that are queued ahead, if it is idle."""
        return self._idle.pop() if self._idle else _Lane()

    def give_back(self, lane: _Lane) -> None:
        self._idle.insert(len(self._idle) if lane is self.in_order else 0, lane)


@dataclass(frozen=True, slots=True)
class Entry:
    """A loaded kernel, as far as launching it goes."""

    context: Any
    lanes: Lanes
    function: Any
    stamp: Any | None  # the module's kernel that sets deadlines; None if it is not sliceable
    cooperative: bool
    frame: Frame | None

    def carve_out(self, percent: int) -> None:
        preference = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        checked(cu.cuFuncSetAttribute(self.function, preference, percent), Reason.INVALID_LAUNCH)


class CudaSlice:
    def __init__(self, lanes: Lanes, lane: _Lane, groups: int, due: float | None) -> None:
        """`due` is when it will end unless its groups do, if nothing is queued behind it."""
        self._due = due
        self._lanes = lanes
        self._lane = lane
        self._groups = groups
        self.paused = marks.NO_GROUPS

    def wait(self) -> NDArray[np.intp]:
        finish(self._lane.stream, self._due)
        skipped, self.paused = self._lane.marks.take(self._groups)
        self._lanes.give_back(self._lane)
        return skipped


class CudaLaunch:
    def __init__(
        self,
        entry: Entry,
        values: list[bytes],
        grid: Grid,
        wave: int,
        pauses: bool,
        carveout: int | None,
    ) -> None:
        self.wave = wave
        self._pauses, self._carveout = pauses, carveout
        self._entry = entry
        self._grid = grid
        sizes = zip(grid.groups, grid.local_size, grid.global_size, strict=True)
        self._is_padded = any(groups * local > size for groups, local, size in sizes)
        ends = zip(grid.block_offset, grid.local_size, grid.global_size, strict=True)
        self._end = [first * local + size for first, local, size in ends]
        added = [] if entry.stamp is None else [bytes(ptx_slice.LAYOUT.size)]
        self._arguments = _Arguments(values + added + [bytes(_PAUSE.size)] * bool(entry.frame))
        self._place = len(values)
        self._whole: Callable[[], Any] | None = None
        self._last_lane = entry.lanes.in_order

    def change(self, changes: Iterable[tuple[int, bytes]]) -> None:
        for position, value in changes:
            self._arguments.values[position].raw = value

    def start(
        self, origin: Triple, groups: Triple, budget: float | None, pause: Pause | None = None
    ) -> CudaSlice:
        entry, count = self._entry, math.prod(groups)
        if entry.stamp is None or entry.cooperative:
            budget = None
        if budget is not None and count > MAX_STOPPABLE_GROUPS:
            raise ValueError(f"{count} groups are too many for a slice with a budget")

        checked(cu.cuCtxSetCurrent(entry.context))
        if self._carveout is not None:
            entry.carve_out(self._carveout)
        lane = entry.lanes.take()
        try:
            launch, self._whole = (
                self._placed(origin, groups, lane, budget is not None, pause),
                None,
            )
            if pause and pause.follows:
                lane.follow(self._last_lane)
            if budget is not None:
                lane.set_deadline(entry.stamp, budget)
            checked(launch(), Reason.INVALID_LAUNCH)
        except BaseException:
            entry.lanes.give_back(lane)
            raise
        self._last_lane, alone = lane, pause and pause.has_orders and not pause.follows
        due = time.monotonic() + budget if budget and alone else None
        return CudaSlice(entry.lanes, lane, count, due)

    def enqueue(self, positions: Sequence[int], rows: Rows) -> None:
        if (launch := self._whole) is None:
            lane = self._entry.lanes.in_order
            launch = self._whole = self._placed((0, 0, 0), self._grid.groups, lane, False, None)
        arguments = self._arguments.values
        for row in rows:
            for number, value in enumerate(row):
                arguments[positions[number]].raw = value
            checked(launch(), Reason.INVALID_LAUNCH)

    def _placed(
        self, origin: Triple, groups: Triple, lane: _Lane, timed: bool, pause: Pause | None
    ) -> Callable[[], Any]:
        """Set the arguments to this box of groups, and return the call that launches it.

        The driver copies the arguments during that call, so the next launch can reuse them.
        """
        entry, grid = self._entry, self._grid
        must_be_whole = entry.stamp is None or entry.cooperative
        if (must_be_whole and groups != grid.groups) or (entry.stamp is None and self._is_padded):
            raise ValueError("this kernel can only be launched whole")
        if entry.stamp is not None:
            ptx_slice.LAYOUT.pack_into(
                self._arguments.values[self._place],
                0,
                *map(add, origin, grid.block_offset),
                self._is_padded,
                *grid.groups,
                *grid.global_offset,
                *self._end,
                lane.marks_address,
                lane.deadline_address if timed else 0,
            )
        if entry.frame:
            fields: tuple[int, ...] = (*NO_PAUSE, 0)
            if pause and self._pauses:
                fields = (*pause.fields(_TIMED_FUEL), pause.room.address + pause.base)
            _PAUSE.pack_into(self._arguments.values[-1], 0, *fields)
        shape = (*groups, *grid.local_size, grid.shared_bytes)
        call = (entry.function, *shape, lane.stream, self._arguments.address)
        if entry.cooperative:
            return partial(cu.cuLaunchCooperativeKernel, *call)
        return partial(cu.cuLaunchKernel, *call, 0)
