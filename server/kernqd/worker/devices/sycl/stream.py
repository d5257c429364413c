"""Runs slices one after another, each with its own marks and its own time budget."""

from __future__ import annotations

import ctypes
import functools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernq.errors import Error, Reason
from kernqd.protocol.marks import FIRST_GROUP
from kernqd.worker.devices import marks
from kernqd.worker.devices.interface import MAX_STOPPABLE_GROUPS, SLICES_IN_FLIGHT
from kernqd.worker.devices.sycl import native
from kernqd.worker.devices.sycl.alarm import Alarm
from kernqd.worker.devices.sycl.calls import Call, Pointer, Reference, finish
from kernqd.worker.devices.sycl.discovery import runtime
from kernqd.worker.devices.sycl.memory import address_of

_QUEUED_SHARE = 1 / 8


class _Block(NamedTuple):
    pointer: Pointer
    marks: marks.Marks


@dataclass(slots=True)
class RunningSlice:
    stream: Stream
    call: Call  # keeps the kernel and its memory alive
    event: Reference
    block: _Block | None
    groups: int
    budget: float | None
    paused: NDArray[np.intp] = field(default_factory=lambda: marks.NO_GROUPS)
    on_short: Callable[[], None] | None = None  # called if the kernel's short form will do

    def wait(self) -> NDArray[np.intp]:
        return self.stream.finish(self)


class Stream:
    """An in-order queue. A slice can begin when the one before it ends."""

    def __init__(self, queue: Any) -> None:
        on_host = runtime().memory.MemoryUSMHost
        allocations = [on_host(marks.SIZE, queue=queue) for _ in range(SLICES_IN_FLIGHT)]
        pointers = [Pointer(address_of(allocation), allocation) for allocation in allocations]
        self._free = [_Block(pointer, marks.Marks(pointer.address)) for pointer in pointers]
        self._in_flight: deque[RunningSlice] = deque()
        self._alarm = Alarm()
        self._due = 0.0
        (idle := on_host(FIRST_GROUP, queue=queue)).memset(0)
        self.idle_marks = Pointer(address_of(idle), idle)
        """For launches that are never stopped."""
        self.enqueued: list[Reference] = []
        """The events for `drain`. Whoever adds one keeps its call alive until then."""
        self.repeated = False
        """There are launches for `drain` that have no events."""
        self._queue = queue

    @functools.cached_property
    def native_queues(self) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
        """OpenCL's handle of this queue, and one that runs its commands on the calling thread."""
        shared = native.queue_handle(self._queue)
        return shared, native.calling_thread_queue(shared)

    def drain(self) -> None:
        repeated, self.repeated = self.repeated, False
        completed = not (repeated and native.opencl().clFinish(self.native_queues[0]))
        while self.enqueued:
            completed &= finish(self.enqueued.pop())
        if not completed:
            raise _gave_up()

    def start_whole(self, call: Call) -> RunningSlice:
        return self._submit(call, None, 0, None)

    def start_box(
        self, make: Callable[[Pointer], Call], groups: int, budget: float | None
    ) -> RunningSlice:
        """Start a sliceable kernel. `make` takes the marks for its call."""
        if budget is not None and groups > MAX_STOPPABLE_GROUPS:
            raise ValueError(f"a slice of {groups} groups is too large to have a budget")
        if not self._free:
            raise ValueError(f"at most {SLICES_IN_FLIGHT} slices can be in flight")
        running = self._submit(make(self._free[-1].pointer), self._free[-1], groups, budget)
        self._free.pop()
        return running

    def finish(self, running: RunningSlice) -> NDArray[np.intp]:
        if not self._in_flight or running is not self._in_flight[0]:
            raise ValueError("slices are waited for once each, oldest first")
        completed = finish(running.event)  # releases the GIL
        self._in_flight.popleft()
        if running.block:
            self._alarm.cancel(running.block.marks)
        for queued in self._in_flight:
            self._start_clock(queued)
        if not completed:
            raise _gave_up()
        if running.block is None:
            return marks.NO_GROUPS
        running.block.marks.set_stop(False)
        self._free.append(running.block)
        if running.block.marks.take_short() and running.on_short:
            running.on_short()
        skipped, running.paused = running.block.marks.take(running.groups)
        return skipped

    def _submit(
        self, call: Call, block: _Block | None, groups: int, budget: float | None
    ) -> RunningSlice:
        running = RunningSlice(self, call, call.submit(), block, groups, budget)
        self._in_flight.append(running)
        self._start_clock(running)
        return running

    def _start_clock(self, running: RunningSlice) -> None:
        """Behind a slice with a budget, one gets all of its own only once that is seen to end.

        On the CPU device, a thread that waits for one slice joins in the work, and may not return
        until the next is done too. The two then share little more than one budget.
        """
        if running.block is not None and running.budget is not None:
            if (oldest := self._in_flight[0]) is running or oldest.budget is None:
                self._due = time.monotonic() + running.budget
            else:
                self._due = max(self._due, time.monotonic()) + running.budget * _QUEUED_SHARE
            self._alarm.set(running.block.marks, self._due)


def _gave_up() -> Error:
    return Error(
        Reason.KERNEL_FAULT,
        "The device gave up on the kernel. Look for an index outside an array.",
    )
