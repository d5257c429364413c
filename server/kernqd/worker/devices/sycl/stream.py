"""Runs pieces one after another, each with its own marks and its own time budget."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernq.errors import Error, Reason
from kernqd.protocol.marks import FIRST_GROUP
from kernqd.worker.devices import marks
from kernqd.worker.devices.interface import MAX_STOPPABLE_GROUPS, PIECES_IN_FLIGHT
from kernqd.worker.devices.sycl.alarm import Alarm
from kernqd.worker.devices.sycl.discovery import runtime
from kernqd.worker.devices.sycl.memory import address_of


class Call(NamedTuple):
    """One call to the driver. The ranges are in SYCL's order, with the fastest dimension last."""

    kernel: Any
    arguments: list[Any]
    items: list[int]
    local_size: list[int]


class _Block(NamedTuple):
    allocation: Any
    marks: marks.Marks


@dataclass(slots=True)
class Piece:
    stream: Stream
    call: Call  # keeps the kernel and its memory alive
    event: Any
    block: _Block | None
    groups: int
    budget: float | None
    paused: NDArray[np.intp] = field(default_factory=lambda: marks.NO_GROUPS)

    def wait(self) -> NDArray[np.intp]:
        return self.stream.finish(self)


class Stream:
    """An in-order queue. A piece can begin when the one before it ends, and is timed from then."""

    def __init__(self, queue: Any) -> None:
        dpctl = runtime()
        self._queue = queue
        self._refused = dpctl.SyclKernelSubmitError
        self._complete = dpctl.event_status_type.complete
        allocations = [
            dpctl.memory.MemoryUSMHost(marks.SIZE, queue=queue) for _ in range(PIECES_IN_FLIGHT)
        ]
        self._free = [_Block(a, marks.Marks(address_of(a))) for a in allocations]
        self._in_flight: deque[Piece] = deque()
        self._alarm = Alarm()
        self._free_from = 0.0
        self.idle_marks = dpctl.memory.MemoryUSMHost(FIRST_GROUP, queue=queue)
        """For launches that are never stopped."""
        self.idle_marks.memset(0)
        self._enqueued: list[Any] = []

    def enqueue(self, call: Call) -> None:
        """The caller keeps the kernel and its memory alive until `drain`."""
        try:
            self._enqueued.append(self._queue.submit_async(*call))
        except self._refused:
            raise _refusal(call) from None

    def drain(self) -> None:
        events, self._enqueued = self._enqueued, []
        for event in reversed(events):
            event.wait()
            if event.execution_status != self._complete:
                raise _gave_up()

    def start_whole(self, call: Call) -> Piece:
        return self._submit(call, None, 0, None)

    def start_box(self, call: Call, groups: int, budget: float | None, last: list[Any]) -> Piece:
        """Start a sliceable kernel, whose arguments lack the marks and, after them, `last`."""
        if budget is not None and groups > MAX_STOPPABLE_GROUPS:
            raise ValueError(f"a piece of {groups} groups is too large to have a budget")
        if not self._free:
            raise ValueError(f"at most {PIECES_IN_FLIGHT} pieces can be in flight")
        call.arguments.extend([self._free[-1].allocation, *last])
        piece = self._submit(call, self._free[-1], groups, budget)
        self._free.pop()
        return piece

    def finish(self, piece: Piece) -> NDArray[np.intp]:
        if not self._in_flight or piece is not self._in_flight[0]:
            raise ValueError("pieces are waited for once each, oldest first")
        piece.event.wait()  # releases the GIL
        self._in_flight.popleft()
        if piece.block:
            self._alarm.cancel(piece.block.marks)
        self._free_from = time.monotonic()
        for queued in self._in_flight:
            self._start_clock(queued)
        if piece.event.execution_status != self._complete:
            raise _gave_up()
        if piece.block is None:
            return marks.NO_GROUPS
        piece.block.marks.set_stop(False)
        self._free.append(piece.block)
        skipped, piece.paused = piece.block.marks.take(piece.groups)
        return skipped

    def _submit(self, call: Call, block: _Block | None, groups: int, budget: float | None) -> Piece:
        try:
            event = self._queue.submit_async(*call)
        except self._refused:
            raise _refusal(call) from None
        piece = Piece(self, call, event, block, groups, budget)
        self._in_flight.append(piece)
        self._start_clock(piece)
        return piece

    def _start_clock(self, piece: Piece) -> None:
        """A queued piece is timed from the latest that the one before it should end.

        That cannot wait until the end is seen: on the CPU device, a thread that waits for one
        piece joins in the work, and may not return until the next is done too.
        """
        if piece.block is not None and piece.budget is not None:
            self._free_from = max(self._free_from, time.monotonic()) + piece.budget
            self._alarm.set(piece.block.marks, self._free_from)


def _refusal(call: Call) -> Error:
    return Error(
        Reason.INVALID_LAUNCH,
        f"The driver refused {call.items[::-1]} work-items in groups of {call.local_size[::-1]}, "
        "and gives no cause. Try a smaller local_size, or less local or private memory.",
    )


def _gave_up() -> Error:
    return Error(
        Reason.KERNEL_FAULT,
        "The device gave up on the kernel. Look for an index outside an array.",
    )
