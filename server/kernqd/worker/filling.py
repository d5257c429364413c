"""A fill or a copy inside a worker. Like a launch it goes in slices, and can pause between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter

from kernqd.protocol.plan import Copy, Fill
from kernqd.worker.devices import split
from kernqd.worker.heap import Allocation, HostMemory
from kernqd.worker.meter import SliceMeter

_SEED_BYTES = 1 << 16


class Filling:
    group_seconds = 0.0

    def __init__(
        self, step: Fill | Copy, slots: Sequence[Allocation], meter: SliceMeter, is_gpu: bool
    ) -> None:
        self._step, self._slots, self._meter = step, slots, meter
        self._slice_bytes = 1 << 30 if is_gpu else 32 << 20
        self._done = 0

    @property
    def fraction(self) -> float:
        return self._done / max(1, self._step.target.size)

    def advance(self, go_on: Callable[[], bool]) -> bool:
        while left := self._step.target.size - self._done:
            began = perf_counter()
            self._done += self._write(min(left, self._slice_bytes))
            self._meter.slice_ended(began)
            if self._done < self._step.target.size and not go_on():
                return False
        return True

    def save(self) -> int:
        return self._done

    def restore(self, done: int) -> None:
        self._done = done

    def close(self) -> None:
        """It holds nothing."""

    def _write(self, most: int) -> int:
        step, done = self._step, self._done
        target, start = self._slots[step.target.slot].memory, step.target.offset
        if isinstance(step, Copy):
            source, origin = self._slots[step.source.slot].memory, step.source.offset + done
            if isinstance(source, HostMemory):
                target.write(start + done, source.bytes[origin : origin + most])
            else:
                split.copy(target, start + done, source, origin, most)
            return most
        if len(set(step.value)) == 1:
            target.fill(start + done, most, step.value[0])
            return most
        # Devices fill with single bytes only, so a pattern is written once and then doubled.
        size = min(most, done or _SEED_BYTES)
        size = max(size - size % len(step.value), len(step.value))
        if done:
            split.copy(target, start + done, target, start, size)
        else:
            target.write(start, memoryview(step.value * (size // len(step.value))))
        return size
