"""A worker's device memory, from inside."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from kernqd.devices import split
from kernqd.devices.interface import Device, Joining, Memory
from kernqd.workers.messages import Open


@dataclass(slots=True)
class Allocation:
    memory: Memory
    size: int


class Heap:
    """What is over `max_allocation` is made of several allocations."""

    def __init__(self, device: Device, config: Open) -> None:
        self.device = device
        self.by_handle: dict[int, Allocation] = {}
        self._most = config.max_allocation
        self._joins = config.device.can_join(self._most)

    def zeros(self, size: int) -> Allocation:
        allocation = self._allocate(size)
        allocation.memory.fill(0, size, 0)
        return allocation

    def holding(self, data: bytes) -> Allocation:
        allocation = self._allocate(len(data))
        allocation.memory.write(0, memoryview(data))
        return allocation

    def _allocate(self, size: int) -> Allocation:
        if self._joins and size > self._most:
            return Allocation(cast(Joining, self.device).allocate_joined(size, self._most), size)
        return Allocation(split.allocate(self.device, max(size, 1), self._most), size)
