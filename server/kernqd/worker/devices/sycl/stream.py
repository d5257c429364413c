"""Runs pieces one after another, each with its own marks and its own time budget."""

from __future__ import annotations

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
from kernqd.worker.devices.interface import MAX_STOPPABLE_GROUPS, PIECES_IN_FLIGHT
from kernqd.worker.devices.sycl.alarm import Alarm
from kernqd.worker.devices.sycl.calls import Call, Pointer, Reference, finish
from kernqd.worker.devices.sycl.discovery import runtime
from kernqd.worker.devices.sycl.memory import address_of
from kernqd.worker.devices.sycl.repeating import Repeater


class _Block(NamedTuple):
    pointer: Pointer
    marks: marks.Marks


@dataclass(slots=True)
class Piece:
    stream: Stream
    call: Call  # keeps the kernel and its memory alive
    event: Reference
    block: _Block | None
    groups: int
    budget: float | None
    paused: NDArray[np.intp] = field(default_factory=lambda: marks.NO_GROUPS)

    def wait(self) -> NDArray[np.intp]:
        return self.stream.finish(self)


class Stream:
    """An in-order queue. A piece can begin when the one before it ends, and is timed from then."""

    def __init__(self, queue: Any) -> None:
        on_host = runtime().memory.MemoryUSMHost
        allocations = [on_host(marks.SIZE, queue=queue) for _ in range(PIECES_IN_FLIGHT)]
        pointers = [Pointer(address_of(allocation), allocation) for allocation in allocations]
        self._free = [_Block(pointer, marks.Marks(pointer.address)) for pointer in pointers]
        self._in_flight: deque[Piece] = deque()
        self._alarm = Alarm()
        self._free_from = 0.0
        (idle := on_host(FIRST_GROUP, queue=queue)).memset(0)
        self.idle_marks = Pointer(address_of(idle), idle)
        """For launches that are never stopped."""
        self.enqueued: list[Reference] = []
        """The events for `drain`. Whoever adds one keeps its call alive until then."""
        self.repeated: Repeater | None = None
        """The last that has launched since `drain`, for it makes no events."""

    def drain(self) -> None:
        repeated, self.repeated, completed = self.repeated, None, True
        if repeated:
            repeated.finish()
        while self.enqueued:
            completed &= finish(self.enqueued.pop())
        if not completed:
            raise _gave_up()

    def start_whole(self, call: Call) -> Piece:
        return self._submit(call, None, 0, None)

    def start_box(
        self, make: Callable[[Pointer], Call], groups: int, budget: float | None
    ) -> Piece:
        """Start a sliceable kernel. `make` takes the marks for its call."""
        if budget is not None and groups > MAX_STOPPABLE_GROUPS:
            raise ValueError(f"a piece of {groups} groups is too large to have a budget")
        if not self._free:
            raise ValueError(f"at most {PIECES_IN_FLIGHT} pieces can be in flight")
        piece = self._submit(make(self._free[-1].pointer), self._free[-1], groups, budget)
        self._free.pop()
        return piece

    def finish(self, piece: Piece) -> NDArray[np.intp]:
        if not self._in_flight or piece is not self._in_flight[0]:
            raise ValueError("pieces are waited for once each, oldest first")
        completed = finish(piece.event)  # releases the GIL
        self._in_flight.popleft()
        if piece.block:
            self._alarm.cancel(piece.block.marks)
        self._free_from = time.monotonic()
        for queued in self._in_flight:
            self._start_clock(queued)
        if not completed:
            raise _gave_up()
        if piece.block is None:
            return marks.NO_GROUPS
        piece.block.marks.set_stop(False)
        self._free.append(piece.block)
        skipped, piece.paused = piece.block.marks.take(piece.groups)
        return skipped

    def _submit(self, call: Call, block: _Block | None, groups: int, budget: float | None) -> Piece:
        piece = Piece(self, call, call.submit(), block, groups, budget)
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


def _gave_up() -> Error:
    return Error(
        Reason.KERNEL_FAULT,
        "The device gave up on the kernel. Look for an index outside an array.",
    )
