"""Launches that are too small to slice. Each is bound once, and queued as often as it comes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil, prod
from operator import le
from typing import cast

from kernqd.protocol.pausing import RoomLayout
from kernqd.protocol.plan import Launch, Pointers, Step, View
from kernqd.protocol.work import Open
from kernqd.worker.devices import interface
from kernqd.worker.launching import LoadedKernel, Setting, grid_of, room_for
from kernqd.worker.pointers import Binding

_FEW_ITEMS = 1 << 16  # for a kernel without loops
_SMALL_SHARE = 0.1  # of a slice, for one whose speed is known
_MIN_SLICE_SECONDS = 0.005  # Whoever asks for less wants even these sliced.
_MOST_AHEAD = 128
_MOST_KEPT = 256


@dataclass(slots=True)
class PreparedLaunch:
    launch: interface.DeviceLaunch
    positions: tuple[int, ...]  # of the arguments that change
    layout: struct.Struct  # of their values
    weight: float
    """Launches are queued ahead until their weights add up to 1, and then waited for."""
    room: RoomLayout | None = None
    """If it can pause. Then it goes as one slice, which is waited for."""

    def in_a_row(self, order: Sequence[int], step: int, ahead: float) -> int:
        """Count the steps from this one on that repeat it, and may be queued behind `ahead`."""
        is_alone = self.room or self.weight >= 1
        if is_alone or step + 1 == len(order) or order[step + 1] != order[step]:
            return 1
        _, row = next(groupby(order[step : step + ceil((1 - ahead) / self.weight)]))
        return len(list(row))

    def values(self, scalars: bytes, at: int, count: int) -> Sequence[tuple[bytes, ...]]:
        """Return the changing arguments of so many launches."""
        if count == 1 or not (size := self.layout.size):
            return (self.layout.unpack_from(scalars, at),) * count
        return list(self.layout.iter_unpack(scalars[at : at + count * size]))


def prepare(step: Step, kernels: Sequence[LoadedKernel], setting: Setting) -> PreparedLaunch | None:
    """Return None unless the step is a launch of one slice that needs nothing set up."""
    if type(step) is not Launch or step.virtual or step.clear:
        return None
    loaded, (start, slots, heap, config, _) = kernels[step.kernel], setting
    if Pointers in map(type, step.arguments) or not (weight := _weight(step, loaded, config)):
        return None
    memory = [slots[each.slot].memory for each in step.arguments if type(each) is View]
    if not (prepared := heap.bound.get(key := (loaded.kernel, step, *memory))):
        launch = loaded.kernel.bind(Binding(heap, slots, step).arguments(), grid_of(step.geometry))
        if len(heap.bound) >= _MOST_KEPT:
            heap.bound.clear()
        prepared = heap.bound[key] = PreparedLaunch(
            launch, step.scalars, scalar_layout(step), weight
        )
    prepared.weight = weight
    if loaded.frame:
        prepared.room = room_for(step, loaded, prepared.launch.wave, start.room_bytes)
    return cast(PreparedLaunch, prepared)


def scalar_layout(step: Launch) -> struct.Struct:
    """How the values of the arguments that change lie among a run's scalars."""
    sizes = (len(cast(bytes, step.arguments[position])) for position in step.scalars)
    return struct.Struct("".join(f"{size}s" for size in sizes))


def _weight(step: Launch, loaded: LoadedKernel, config: Open) -> float:
    """Return 0 for a launch that must be sliced.

    A kernel with a loop may take any time, so nothing is queued behind it. On a CPU launching
    ahead gains less, and without it a crash can be laid at the very step, if that has a number.
    """
    shape, device = step.geometry, config.device
    groups = prod(shape.groups)
    if not groups or config.slice_seconds < _MIN_SLICE_SECONDS:
        return 0
    items = groups * prod(shape.local_size)
    in_time = loaded.items_per_second * config.slice_seconds * _SMALL_SHARE
    if groups > device.compute_units and (
        loaded.signature.has_loops
        or items > min(max(_FEW_ITEMS, in_time), device.max_slice_items)
        or not all(map(le, shape.groups, device.max_box))
    ):
        return 0
    if loaded.frame and not device.stoppable:
        return 0
    if loaded.signature.has_loops or (step.numbered and not device.is_gpu):
        return 1
    return max(1 / _MOST_AHEAD, items / in_time if in_time and items > _FEW_ITEMS else 0)
