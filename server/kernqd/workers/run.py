"""A job inside its worker: its steps, each in slices, until it is done or asked to pause."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from kernqd.devices.interface import (
    MAX_STOPPABLE_GROUPS,
    PIECES_IN_FLIGHT,
    Argument,
    Device,
    Grid,
    Kernel,
    Launch,
    LocalMemory,
    Memory,
    Piece,
)
from kernqd.ir.signature import Signature
from kernqd.planning.plan import Bound, LocalBytes, Step
from kernqd.scheduling.slices import Slice, Slicer
from kernqd.workers.messages import Finished, Inline, Open, Start


@dataclass(slots=True)
class LoadedKernel:
    kernel: Kernel
    signature: Signature
    items_per_second: float = 0.0  # when it last ran


@dataclass(slots=True)
class Allocation:
    memory: Memory
    size: int


@dataclass(slots=True)
class _Sliced:
    """A launch that is under way."""

    loaded: LoadedKernel
    launch: Launch
    slicer: Slicer
    group_size: int
    flight: deque[tuple[Slice, Piece, float]] = field(default_factory=deque)


class Run:
    def __init__(self, start: Start, device: Device, config: Open) -> None:
        self._start, self._device, self._config = start, device, config
        self._kernels: list[LoadedKernel] = []
        self._slots: list[Allocation] = []
        self._owned: list[Memory] = []
        self._step = 0
        self._sliced: _Sliced | None = None
        self._slices, self._longest, self._busy, self._last_end = 0, 0.0, 0.0, 0.0

    def set_up(
        self,
        kernels: Mapping[tuple[str, str], LoadedKernel],
        allocations: Mapping[int, Allocation],
    ) -> None:
        self._kernels = [kernels[name] for name in self._start.kernels]
        for slot in self._start.slots:
            self._slots.append(allocations[slot] if isinstance(slot, int) else self._place(slot))

    @property
    def fraction(self) -> float:
        within = self._sliced.slicer.done / self._sliced.slicer.total if self._sliced else 0.0
        return (self._step + within) / max(1, len(self._start.steps))

    def advance(self, at_step: Callable[[int], None], go_on: Callable[[], bool]) -> bool:
        """Run until the end, and return True, or until `go_on`, asked after each slice, says no."""
        steps = self._start.steps
        while self._step < len(steps):
            at_step(self._step)
            if self._sliced is None:
                self._begin(steps[self._step])
            if self._sliced is not None:
                if not self._run_slices(self._sliced, go_on):
                    return False
                self._sliced = None
            self._step += 1
            if self._step < len(steps) and not go_on():
                return False
        return True

    def results(self) -> Finished:
        arrays = {}
        for index, slot in enumerate(self._start.slots):
            if isinstance(slot, Inline) and slot.download:
                data = bytearray(slot.size)
                if data:
                    self._slots[index].memory.read(0, memoryview(data))
                arrays[index] = bytes(data)
        return Finished(self._slices, self._longest, self._busy, arrays)

    def close(self) -> None:
        while self._sliced and self._sliced.flight:
            self._sliced.flight.popleft()[1].wait()
        while self._owned:
            self._owned.pop().free()

    def _place(self, array: Inline) -> Allocation:
        size = max(array.size, 1)
        memory = self._device.allocate(size)
        self._owned.append(memory)
        if array.data:
            memory.write(0, memoryview(array.data))
        else:
            memory.fill(0, size, 0)
        return Allocation(memory, size)

    def _argument(self, bound: Bound) -> Argument:
        if isinstance(bound, int):
            return self._slots[bound].memory
        return LocalMemory(bound.size) if isinstance(bound, LocalBytes) else bound

    def _begin(self, step: Step) -> None:
        """Start a step. If it needs no slicing, that is all of it."""
        for slot in step.clear:
            self._slots[slot].memory.fill(0, self._slots[slot].size, 0)
        shape, loaded = step.geometry, self._kernels[step.kernel]
        if 0 in shape.groups:
            return
        grid = Grid(
            shape.global_size, shape.local_size, shape.groups, shape.dimensions, shape.shared_bytes
        )
        launch = loaded.kernel.bind([self._argument(bound) for bound in step.arguments], grid)
        if shape.whole or shape.groups == (1, 1, 1):
            began = perf_counter()
            launch.start((0, 0, 0), shape.groups, None).wait()
            self._count_slice(began)
            return
        x, y, z = shape.local_size
        device = self._config.device
        slicer = Slicer(
            shape.groups,
            wave=launch.wave,
            target=self._config.slice_seconds,
            max_box=device.max_piece,
            max_size=min(MAX_STOPPABLE_GROUPS, device.max_piece_items // (x * y * z)),
            polls=loaded.signature.polls,
            rate=loaded.items_per_second / (x * y * z),
        )
        self._sliced = _Sliced(loaded, launch, slicer, x * y * z)

    def _run_slices(self, sliced: _Sliced, go_on: Callable[[], bool]) -> bool:
        slicer, flight, going = sliced.slicer, sliced.flight, True
        while True:
            while going and len(flight) < PIECES_IN_FLIGHT and slicer.has_next(len(flight)):
                slice, began = slicer.take(), perf_counter()
                piece = sliced.launch.start(slice.origin, slice.groups, slice.budget)
                flight.append((slice, piece, began))
            if not flight:
                return False
            slice, piece, began = flight.popleft()
            skipped = piece.wait()
            slicer.finish(slice, self._count_slice(began), _runs(skipped))
            sliced.loaded.items_per_second = slicer.rate * sliced.group_size
            if slicer.done == slicer.total:
                return True
            going = go_on() and going

    def _count_slice(self, began: float) -> float:
        now = perf_counter()
        seconds, self._last_end = now - max(began, self._last_end), now
        self._slices += 1
        self._busy += seconds
        self._longest = max(self._longest, seconds)
        return seconds


def _runs(numbers: NDArray[np.intp]) -> list[tuple[int, int]]:
    """Gather ascending numbers into [start, stop) runs."""
    if not len(numbers):
        return []
    edges = [0, *(np.flatnonzero(np.diff(numbers) > 1) + 1), len(numbers)]
    return [(int(numbers[a]), int(numbers[b - 1]) + 1) for a, b in itertools.pairwise(edges)]
