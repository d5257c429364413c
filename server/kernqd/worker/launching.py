"""One launch inside a worker, slice by slice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

from kernqd.core.scheduling.resuming import Outcome, PausingSlicer
from kernqd.core.scheduling.slices import Slice, Slicer, WaveLimit
from kernqd.protocol.hardware import Form
from kernqd.protocol.pausing import Frame, RoomLayout
from kernqd.protocol.plan import Geometry, Launch, Pointers, View
from kernqd.protocol.signature import Signature
from kernqd.protocol.work import Open, Start
from kernqd.worker.devices import interface
from kernqd.worker.devices.interface import MAX_STOPPABLE_GROUPS, Grid, Kernel
from kernqd.worker.heap import Allocation, Heap
from kernqd.worker.meter import SliceMeter
from kernqd.worker.pointers import Binding
from kernqd.worker.room import Room
from kernqd.worker.saved import SavedGroups, SavedLaunch, Unfit
from kernqd.worker.slicing import PausingSlices, Slices

_WAVE_SHARE = 0.4  # of the watchdog's time


@dataclass(slots=True)
class LoadedKernel:
    kernel: Kernel
    signature: Signature
    frame: Frame | None  # None if it cannot pause
    stateful: bool  # its program has global variables that can change
    build: int  # its module's checksum
    items_per_second: float = 0.0  # when it last ran
    values: object = None  # what it was passed by value then


class Setting(NamedTuple):
    """What all the steps of one run share."""

    start: Start
    slots: Sequence[Allocation]
    heap: Heap
    config: Open
    meter: SliceMeter


class Launching:
    def __init__(self, step: Launch, loaded: LoadedKernel, setting: Setting) -> None:
        self._step, self._loaded, self._setting = step, loaded, setting
        self._binding = Binding(setting.heap, setting.slots, step)
        self._slices: Slices | None = None
        self._group_size = prod(step.geometry.local_size)

    @property
    def fraction(self) -> float:
        return self._slices.slicer.done / self._slices.slicer.total if self._slices else 0.0

    @property
    def group_seconds(self) -> float:
        return self._slices.group_seconds if self._slices else 0.0

    def advance(self, go_on: Callable[[], bool]) -> bool:
        if self._slices is None:
            self._begin()
        done = True
        if slices := self._slices:
            done = slices.advance(lambda: go_on() and not self._binding.fault())
            self._loaded.items_per_second = slices.slicer.rate * self._group_size
        if fault := self._binding.fault():
            raise fault
        return done

    def adopt(self, room: Room, slice: Slice, seconds: float, outcome: Outcome) -> None:
        """Go on from a prepared launch that has not ended in its one slice."""
        self._slices = slices = self._pausing(self._bind(), room)
        slices.adopt(slice, seconds, outcome)

    def save(self) -> SavedLaunch:
        assert self._slices
        slices, groups = self._slices, None
        if isinstance(slices, PausingSlices) and (slots := slices.slicer.occupied).size:
            size = slices.room.layout.slot_bytes
            data = memoryview(bytearray(size * len(slots)))
            for number, slot in enumerate(slots.tolist()):
                slices.room.read(slot, data[number * size :][:size])
            held = slices.slicer.held[slots].tolist()
            groups = SavedGroups(self._loaded.build, held, slices.group_seconds, data)
        slicer = slices.slicer
        return SavedLaunch(self._step.geometry, slicer.todo, slicer.done, groups, slicer.numbering)

    def restore(self, saved: SavedLaunch) -> None:
        if saved.geometry != self._step.geometry:
            raise Unfit("its work-groups have another size now")
        self._slices = slices = self._slice(self._bind())
        slices.slicer.todo, slices.slicer.done = saved.todo, saved.done
        slices.slicer.numbering = saved.numbering or slices.slicer.numbering
        if not (groups := saved.paused):
            return
        if groups.build != self._loaded.build:
            raise Unfit("its kernel has been built anew")
        if not self._holds_no_address():
            raise Unfit("its paused work-items hold addresses")
        if not isinstance(slices, PausingSlices) or len(groups.numbers) > slices.room.layout.slots:
            raise Unfit("there is no room for its paused work-groups")
        slices.room.write(0, groups.slots)
        slices.slicer.hold(groups.numbers, groups.seconds)

    def close(self) -> None:
        if self._slices:
            self._slices.close()
        self._binding.free()

    def _begin(self) -> None:
        """If the launch needs no slicing, this is all of it."""
        shape, slots = self._step.geometry, self._setting.slots
        for slot in self._step.clear:
            slots[slot].memory.fill(0, slots[slot].size, 0)
        if 0 in shape.groups:
            return
        launch = self._bind()
        if shape.whole or (shape.groups == (1, 1, 1) and not self._loaded.frame):
            began = perf_counter()
            launch.start((0, 0, 0), shape.groups, None).wait()
            self._setting.meter.slice_ended(began)
        else:
            self._slices = self._slice(launch)

    def _bind(self) -> interface.DeviceLaunch:
        return self._loaded.kernel.bind(self._binding.arguments(), grid_of(self._step.geometry))

    def _slice(self, launch: interface.DeviceLaunch) -> Slices:
        step, loaded, setting = self._step, self._loaded, self._setting
        if layout := room_for(step, loaded, launch.wave, setting.start.room_bytes):
            return self._pausing(launch, Room(setting.heap, layout))
        device, wave_limit = setting.config.device, None
        if device.is_gpu and loaded.signature.has_loops:
            seconds = setting.start.watchdog_seconds * _WAVE_SHARE
            wave_limit = WaveLimit(device.compute_units, seconds, probe=self._has_new_values())
        slicer = Slicer(step.geometry.groups, wave_limit=wave_limit, **self._options(launch))
        return Slices(launch, slicer, setting.meter)

    def _pausing(self, launch: interface.DeviceLaunch, room: Room) -> PausingSlices:
        setting, loaded = self._setting, self._loaded
        if not setting.config.device.stoppable and self._has_new_values():
            loaded.items_per_second = 0.0
        groups, slots = self._step.geometry.groups, room.layout.slots
        is_ptx, options = setting.config.device.form is Form.PTX, self._options(launch)
        slicer = PausingSlicer(groups, slots=slots, chains=is_ptx, **options)
        hidden = loaded.stateful and loaded.signature.uses_state
        hidden |= bool(loaded.frame and loaded.frame.reads_clock)
        written = None if hidden else [(slot.memory, 0, slot.size) for slot in setting.slots]
        seconds = setting.start.watchdog_seconds
        return PausingSlices(launch, slicer, setting.meter, room, seconds, written)

    def _options(self, launch: interface.DeviceLaunch) -> dict[str, Any]:
        step, config = self._step, self._setting.config
        most = config.device.max_slice_items // self._group_size
        return {
            "wave": launch.wave,
            "target": config.slice_seconds,
            "max_box": config.device.max_box,
            "max_size": min(MAX_STOPPABLE_GROUPS, most),
            "polls": self._loaded.signature.polls,
            "rate": self._loaded.items_per_second / self._group_size,
            "span": step.tile.groups if step.tile else None,
            "stoppable": config.device.stoppable,
        }

    def _holds_no_address(self) -> bool:
        """Virtual addresses are the same in every worker, but the table that they go by is not."""
        frame, step = self._loaded.frame, self._step
        moved = {n for n, each in enumerate(step.arguments) if isinstance(each, View | Pointers)}
        moved = {len(step.arguments)} if step.virtual else moved
        return frame is not None and frame.portable and moved.isdisjoint(frame.tied)

    def _has_new_values(self) -> bool:
        """Its last speed says little if it was passed other numbers then."""
        values = [bound for bound in self._step.arguments if isinstance(bound, bytes)]
        before, self._loaded.values = self._loaded.values, values
        return values != before


def room_for(step: Launch, loaded: LoadedKernel, wave: int, granted: int) -> RoomLayout | None:
    """Return None unless the launch can pause, with all the groups that may be running."""
    if not loaded.frame or step.geometry.whole:
        return None
    groups = prod(step.geometry.groups)
    slot_bytes = loaded.frame.slot_bytes(prod(step.geometry.local_size), step.local_sizes)
    layout = RoomLayout.ample(groups, wave, slot_bytes).within(granted)
    return layout if layout.slots >= min(groups, wave + 1) else None


def grid_of(shape: Geometry) -> Grid:
    return Grid(
        shape.global_size,
        shape.local_size,
        shape.groups,
        shape.dimensions,
        shape.shared_bytes,
        shape.global_offset,
        shape.block_offset,
    )
