"""A job inside its worker: its steps in order, until it is done or asked to pause."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from kernqd.planning.plan import Launch, Step
from kernqd.workers.filling import Filling
from kernqd.workers.heap import Allocation, Heap
from kernqd.workers.launching import Launching, LoadedKernel, Meter
from kernqd.workers.messages import Finished, Inline, Open, Start


class Run:
    def __init__(self, start: Start, heap: Heap, config: Open) -> None:
        self._start, self._heap, self._config = start, heap, config
        self._kernels: list[LoadedKernel] = []
        self._slots: list[Allocation] = []
        self._owned: list[Allocation] = []
        self._step = 0
        self._current: Launching | Filling | None = None
        self._meter = Meter()

    def set_up(self, kernels: Mapping[tuple[str, str], LoadedKernel]) -> None:
        self._kernels = [kernels[name] for name in self._start.kernels]
        heap = self._heap
        for slot in self._start.slots:
            if isinstance(slot, int):
                self._slots.append(heap.by_handle[slot])
            else:
                self._owned.append(heap.holding(slot.data) if slot.data else heap.zeros(slot.size))
                self._slots.append(self._owned[-1])

    @property
    def fraction(self) -> float:
        within = self._current.fraction if self._current else 0.0
        return (self._step + within) / max(1, len(self._start.steps))

    def advance(self, at_step: Callable[[int], None], go_on: Callable[[], bool]) -> bool:
        """Run until the end, and return True, or until `go_on`, asked after each slice, says no."""
        steps = self._start.steps
        while self._step < len(steps):
            at_step(self._step)
            self._current = self._current or self._begin(steps[self._step])
            if not self._current.advance(go_on):
                return False
            self._current.close()
            self._current = None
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
        return Finished(tuple(self._meter.counts), self._meter.longest, self._meter.busy, arrays)

    def close(self) -> None:
        if self._current:
            self._current.close()
        while self._owned:
            self._owned.pop().memory.free()

    def _begin(self, step: Step) -> Launching | Filling:
        if isinstance(step, Launch):
            kernel = self._kernels[step.kernel]
            return Launching(
                step,
                kernel,
                self._slots,
                self._heap,
                self._config,
                self._meter,
                self._start.watchdog_seconds,
            )
        return Filling(step, self._slots, self._meter, self._config.device.is_gpu)
