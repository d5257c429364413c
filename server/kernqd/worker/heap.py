"""A worker's device memory, from inside."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from kernq.wire.protocol import WINDOW_BYTES
from kernqd.protocol.work import Open
from kernqd.worker import guards
from kernqd.worker.devices import split
from kernqd.worker.devices.interface import Device, Divisible, Joined, Joining, Memory

_IDLE_SIZES, _IDLE_OF_A_SIZE = 8, 8
_IDLE_BYTES = WINDOW_BYTES  # what one run can borrow. No ledger counts it, so it stays small.
_IDLE_ROOM_BYTES = 128 << 20
_LEAST_SPARE, _SPARE_BYTES = 1 << 20, 256 << 20


@dataclass(slots=True)
class Allocation:
    memory: Memory
    size: int
    guards: guards.Guards | None = None
    parts: Joined | None = None  # all of it, guards included, if it can move part by part


class HostMemory:
    """A `Memory` for what a queue writes to a buffer or reads from one. No kernel can reach it."""

    address = 0

    def __init__(self, size: int, data: memoryview | None) -> None:
        self.bytes = memoryview(bytearray(size if data is None else data))

    def write(self, offset: int, data: memoryview) -> None:
        self.bytes[offset : offset + len(data)] = data

    def read(self, offset: int, into: memoryview) -> None:
        into[:] = self.bytes[offset : offset + len(into)]

    def copy_from(self, offset: int, source: Memory, source_offset: int, size: int) -> None:
        source.read(source_offset, self.bytes[offset : offset + size])

    def fill(self, offset: int, size: int, byte: int) -> None:
        self.write(offset, memoryview(bytes([byte]) * size))

    def free(self) -> None:
        """It goes with the last reference."""


class Heap:
    """What is over `max_allocation` is made of several allocations."""

    def __init__(self, device: Device, config: Open) -> None:
        self.device = device
        self.by_handle: dict[int, Allocation] = {}
        self.bound: dict[object, Any] = {}
        """Launches that are kept for later runs. They hold memory, so any `free` drops them."""
        self._idle: dict[int, list[Allocation]] = {}  # by size, least recently used first
        self._idle_bytes = 0
        self.spares: list[tuple[int, Divisible]] = []
        """On a CPU, what has just been freed, by size. New pages cost more than a copy to them."""
        self._keeps_spares = not config.device.is_gpu
        self._room: Allocation | None = None
        self._most = config.max_allocation
        self._joins = config.device.can_join(self._most)

    def array(self, size: int, zeros: bool, grain: int = 0, reuse: bool = False) -> Allocation:
        """Return memory with guards round it, if one allocation has room for them.

        Only the memory thread may `reuse` the spares.
        """
        spare = self._spare(size) if reuse and size >= _LEAST_SPARE else None
        if grain:
            parts = cast(Joining, self.device).allocate_joined(size + guards.SIZE, grain)
            around = guards.Guards(parts, size)
            allocation = Allocation(around.array, size, around, parts)
        elif size + guards.SIZE <= self._most:
            around = guards.Guards(spare or self.device.allocate(size + guards.SIZE), size)
            allocation = Allocation(around.array, size, around)
        else:
            allocation = self._allocate(size)
        if zeros:
            allocation.memory.fill(0, size, 0)
        return allocation

    def free(self, allocation: Allocation) -> None:
        self.bound.clear()
        allocation.memory.free()
        if allocation.guards:
            allocation.guards.free()

    def recycle(self, allocation: Allocation) -> None:
        """Free it, but keep it among the `spares` if it suits. The caller must clear those soon."""
        size, around = allocation.size, allocation.guards
        room = _SPARE_BYTES - sum(size for size, _ in self.spares)
        if self._keeps_spares and around and not allocation.parts and _LEAST_SPARE <= size <= room:
            self.spares.append((size, around.retire()))
            allocation.guards = None
        self.free(allocation)

    def holding(self, data: bytes) -> Allocation:
        allocation = self._allocate(len(data))
        allocation.memory.write(0, memoryview(data))
        return allocation

    def borrow(self, size: int, data: memoryview | None) -> Allocation:
        """Return memory for one run, holding `data` or zeros. Only the launching thread may."""
        if idle := self._idle.get(size):
            allocation = idle.pop()
            self._idle_bytes -= size
        else:
            allocation = self.array(size, zeros=False)
        if data is None:
            allocation.memory.fill(0, size, 0)
        else:
            allocation.memory.write(0, data)
        return allocation

    def give_back(self, allocation: Allocation) -> None:
        """Keep it for the next run, which is likely to be of the same shape."""
        idle = self._idle[allocation.size] = self._idle.pop(allocation.size, [])
        if len(idle) == _IDLE_OF_A_SIZE:
            self.free(allocation)
            return
        idle.append(allocation)
        self._idle_bytes += allocation.size
        while len(self._idle) > _IDLE_SIZES or self._idle_bytes > _IDLE_BYTES:
            for stale in self._idle.pop(next(iter(self._idle))):
                self._idle_bytes -= stale.size
                self.free(stale)

    def borrow_room(self, size: int) -> Allocation:
        """Return at least so many zeros for paused groups. Only the launching thread may."""
        room, self._room = self._room, None
        if room and room.size >= size:
            return room
        if room:
            room.memory.free()
        room = Allocation(self.device.allocate(size), size)
        room.memory.fill(0, size, 0)
        return room

    def give_back_room(self, room: Allocation) -> None:
        """Keep one that nothing has written to, as most launches end before any group pauses."""
        if self._room or room.size > _IDLE_ROOM_BYTES:
            room.memory.free()
        else:
            self._room = room

    def _spare(self, size: int) -> Divisible | None:
        """Take one of this size. If there is none, all go, so that they never add to a peak."""
        for number, (spare_size, _) in enumerate(self.spares):
            if spare_size == size:
                return self.spares.pop(number)[1]
        self.spares.clear()
        return None

    def _allocate(self, size: int) -> Allocation:
        if self._joins and size > self._most:
            return Allocation(cast(Joining, self.device).allocate_joined(size, self._most), size)
        return Allocation(split.allocate(self.device, max(size, 1), self._most), size)
