"""Launches that are too small to slice. In a list, each is made ready while the last one runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

from kernqd.devices import interface
from kernqd.planning.plan import Launch, Pointers, Step
from kernqd.workers.heap import Allocation, Heap
from kernqd.workers.launching import LoadedKernel, grid_of
from kernqd.workers.messages import Open
from kernqd.workers.pointers import Binding

_MAX_ITEMS = 1 << 16  # of a kernel without loops
_MIN_SLICE_SECONDS = 0.005  # Whoever asks for less wants even these sliced.


class BriefLaunches:
    def __init__(
        self, kernels: Sequence[LoadedKernel], slots: Sequence[Allocation], heap: Heap, config: Open
    ) -> None:
        self._kernels, self._slots, self._heap = kernels, slots, heap
        self._wanted = config.slice_seconds >= _MIN_SLICE_SECONDS
        self._units = config.device.compute_units

    def takes(self, step: Step) -> TypeGuard[Launch]:
        """Tell whether the step is one piece, and can be bound before its time."""
        if type(step) is not Launch or step.virtual or step.clear or not self._wanted:
            return False
        (x, y, z), (nx, ny, nz) = step.geometry.global_size, step.geometry.groups
        small = x * y * z <= _MAX_ITEMS and not self._kernels[step.kernel].signature.has_loops
        if not (0 < nx * ny * nz <= (_MAX_ITEMS if small else self._units)):
            return False
        return Pointers not in map(type, step.arguments)

    def bind(self, step: Launch) -> interface.Launch:
        arguments = Binding(self._heap, self._slots, step).arguments()
        return self._kernels[step.kernel].kernel.bind(arguments, grid_of(step.geometry))
