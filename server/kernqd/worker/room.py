"""The device memory in which a launch's paused groups are kept: see `kernqd.protocol.pausing`."""

from __future__ import annotations

import numpy as np

from kernqd.core.scheduling.resuming import Numbers, Outcome
from kernqd.core.scheduling.slices import Slice
from kernqd.protocol.pausing import TAKEN, RoomLayout
from kernqd.worker.devices.interface import MAX_STOPPABLE_GROUPS, SLICES_IN_FLIGHT, Pause
from kernqd.worker.heap import Heap

_NO_CLAIMS: Numbers = np.empty(0, np.intp)


class Room:
    def __init__(self, heap: Heap, layout: RoomLayout) -> None:
        self.layout = layout
        self._heap = heap
        self._allocation = heap.borrow_room(layout.size)
        self.memory = self._allocation.memory
        self._slices = 0
        self._used = self._has_owners = False
        self._last: Pause | None = None  # while its slice is in flight

    def pause_for(self, slice: Slice, held: Numbers | None = None) -> Pause:
        """Make ready for a slice. `held` has a negative number for each free slot."""
        ordered = slice.orders is not None
        ahead = self._last if ordered else None
        base = self.layout.table_bytes if ahead and not ahead.base else 0
        if held is not None and (ordered or self._has_owners):
            owners = np.where(held < 0, 0, TAKEN).astype(np.uint32)
            table = owners if slice.orders is None else np.concatenate([owners, slice.orders])
            self.memory.write(base, table.data.cast("B"))
            self._has_owners = ordered
        self._slices += 1
        first_key = 1 + self._slices % SLICES_IN_FLIGHT * MAX_STOPPABLE_GROUPS
        follows = bool(ahead) and not slice.is_apart
        self._last = Pause(
            self.memory, self.layout, first_key, ordered, slice.fuel, slice.looks, base, follows
        )
        return self._last

    def outcome(self, slice: Slice, pause: Pause, skipped: Numbers, paused: Numbers) -> Outcome:
        """Find out which slots the groups of an ended slice have claimed."""
        if pause is self._last:
            self._last = None
        claimed = _NO_CLAIMS
        if paused.size or slice.orders is not None:
            owners = np.zeros(self.layout.slots, np.uint32)
            if slice.orders is None or not slice.orders[paused].all():
                self.memory.read(pause.base, owners.data.cast("B"))
            claimed = owners.astype(np.intp) - pause.first_key
            claimed[claimed >= slice.size] = -1
            self._used = self._has_owners = True
        return Outcome(skipped, paused, claimed)

    def read(self, slot: int, into: memoryview) -> None:
        self.memory.read(self.layout.offset_of(slot), into)

    def write(self, slot: int, data: memoryview) -> None:
        self._used = True
        self.memory.write(self.layout.offset_of(slot), data)

    def close(self) -> None:
        if self._used:
            self.memory.free()
        else:
            self._heap.give_back_room(self._allocation)
