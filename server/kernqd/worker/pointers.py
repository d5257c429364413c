"""Gives one launch its pointers: real or virtual, alone or in tables."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from kernq.errors import Error, Reason
from kernqd.protocol.plan import Launch, LocalBytes, Pointers, View
from kernqd.worker.devices.interface import Argument, Interior, LocalMemory
from kernqd.worker.devices.virtual import AddressSpace, Permission, PlacedSpace, pack
from kernqd.worker.heap import Allocation, Heap


class Binding:
    def __init__(self, heap: Heap, slots: Sequence[Allocation], step: Launch) -> None:
        self._heap, self._slots, self._step = heap, slots, step
        self._tables: list[Allocation] = []
        self._space = self._new_space() if step.virtual else None
        self._mapped: dict[View, int] = {}
        self._origins: list[tuple[int, int, int]] = []  # parameter, row and start of each mapping

    def arguments(self) -> list[Argument]:
        arguments: list[Argument] = []
        for parameter, bound in enumerate(self._step.arguments):
            if isinstance(bound, View):
                arguments.append(self._pointer(bound, parameter))
            elif isinstance(bound, Pointers):
                arguments.append(self._table(bound, parameter))
            else:
                arguments.append(
                    LocalMemory(bound.size) if isinstance(bound, LocalBytes) else bound
                )
        return [*arguments, self._space.table] if self._space else arguments

    def fault(self) -> Error | None:
        """The bare figures of a stray access. The daemon puts them into words."""
        if not self._space or not (fault := self._space.fault()):
            return None
        parameter, row, start = (-1, -1, 0) if fault.buffer is None else self._origins[fault.buffer]
        x, y, z = fault.work_item
        return Error(
            Reason.OUT_OF_BOUNDS,
            "An access went astray.",
            parameter=parameter,
            row=row,
            offset=fault.offset - start,
            size=fault.size,
            access=fault.kind.name.lower(),
            x=x,
            y=y,
            z=z,
        )

    def free(self) -> None:
        while self._tables:
            self._tables.pop().memory.free()
        if self._space:
            self._space.free()

    def _new_space(self) -> AddressSpace:
        if not (placements := self._step.placements):
            return AddressSpace(self._heap.device)
        space = PlacedSpace(self._heap.device, range(*placements.real))
        for view, address in placements.views:
            span = range(view.offset, view.offset + view.size)
            space.place(self._slots[view.slot].memory, span, address)
        return space

    def _pointer(self, view: View, parameter: int) -> Argument:
        if self._space:
            return pack(self._address(view, parameter, -1))
        memory = self._slots[view.slot].memory
        return Interior(memory, view.offset) if view.offset and view.size else memory

    def _table(self, pointers: Pointers, parameter: int) -> Argument:
        if self._space:
            rows = [self._address(view, parameter, row) for row, view in enumerate(pointers.rows)]
        else:
            rows = [self._slots[view.slot].memory.address + view.offset for view in pointers.rows]
        self._tables.append(table := self._heap.holding(struct.pack(f"<{len(rows)}Q", *rows)))
        if not self._space:
            return table.memory
        self._origins.append((parameter, -1, 0))
        return pack(self._space.map(table.memory, Permission.whole(table.size)))

    def _address(self, view: View, parameter: int, row: int) -> int:
        memory = self._slots[view.slot].memory
        if not self._space or self._step.placements:
            return memory.address + view.offset
        if view not in self._mapped:
            self._origins.append((parameter, row, view.offset))
            self._mapped[view] = self._space.map(memory, self._permission(view)) + view.offset
        return self._mapped[view]

    def _permission(self, view: View) -> Permission:
        for resident in self._step.tile.residents if self._step.tile else ():
            if resident.slot == view.slot:
                return Permission(range(*resident.readable), range(*resident.writable))
        span = range(view.offset, view.offset + view.size)
        return Permission(span, span, of_whole=True)
