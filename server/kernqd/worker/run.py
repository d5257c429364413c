"""A run inside its worker: its steps in order, until it is done or asked to pause."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from time import perf_counter
from typing import Any, cast

from msgspec import DecodeError, msgpack
from msgspec.structs import replace

from kernq.errors import Error, Reason, invalid
from kernqd.core.scheduling.slices import Slice
from kernqd.protocol.plan import Launch
from kernqd.protocol.work import Finished, Inline, Open, Start
from kernqd.worker.filling import Filling
from kernqd.worker.heap import Allocation, Heap, HostMemory
from kernqd.worker.launching import Launching, LoadedKernel, Setting
from kernqd.worker.meter import SliceMeter
from kernqd.worker.prepared import PreparedLaunch, prepare, scalar_layout
from kernqd.worker.room import Room
from kernqd.worker.saved import SavedRun, Unfit

__all__ = ["Run", "Unfit"]

_ASK_SECONDS = 0.0005  # Asking whether to go on costs a tenth of a small launch.


class Run:
    def __init__(self, start: Start, heap: Heap, config: Open, position: memoryview) -> None:
        """`position` is kept at the first and the last step that are on the device."""
        self._start, self._heap, self._config, self._position = start, heap, config, position
        self._kernels: list[LoadedKernel] = []
        self._slots: list[Allocation] = []
        self._borrowed: list[Allocation] = []
        self._results: dict[int, memoryview] = {}  # where each slot that is wanted back goes
        self._prepared: dict[int, PreparedLaunch | None] = {}  # by index into the steps
        self._done = self._scalars_used = 0
        self._watched: tuple[int, ...] = ()
        self._current: Launching | Filling | None = None
        self._meter = SliceMeter()
        self._setting = Setting(start, self._slots, heap, config, self._meter)

    def set_up(
        self, kernels: Mapping[tuple[str, str], LoadedKernel], windows: Mapping[int, memoryview]
    ) -> None:
        self._position[0] = self._position[1] = 0
        self._kernels = [kernels[name] for name in self._start.kernels]
        if (window := windows.get(self._start.window)) is None:
            raise invalid("The job's window has been closed.")
        for slot in self._start.slots:
            if isinstance(slot, int):
                self._slots.append(self._heap.by_handle[slot])
            else:
                self._slots.append(self._take_in(slot, window[slot.offset :][: slot.size]))
        self._watched = self._start.watched

    @property
    def fraction(self) -> float:
        within = self._current.fraction if self._current else 0.0
        return (self._done + within) / max(1, len(self._start.order))

    @property
    def group_seconds(self) -> float:
        return self._current.group_seconds if self._current else 0.0

    def advance(self, go_on: Callable[[], bool]) -> bool:
        """Run until the end, and return True, or until `go_on`, asked between slices, says no."""
        order, position, asked = self._start.order, self._position, perf_counter()
        while self._done < len(order):
            position[0] = position[1] = self._done
            if not self._current and (launch := self._prepare(order[self._done])):
                self._launch_ahead(launch)
            elif not self._slice(go_on):
                return False
            if self._done < len(order) and (now := perf_counter()) - asked > _ASK_SECONDS:
                asked = now
                if not go_on():
                    return False
        return True

    def save(self) -> bytes:
        """Tell where a paused run stands. With its slots' contents, that is all of it."""
        within = self._current.save() if self._current else None
        return msgpack.encode(SavedRun(self._done, self._scalars_used, within))

    def restore(self, state: bytes) -> None:
        """Go on from what `save` gave for the same steps, or raise `Unfit`. Call `set_up` first."""
        try:
            saved = msgpack.decode(state, type=SavedRun)
        except DecodeError:
            raise Unfit("another version of kernq saved it") from None
        self._done, self._scalars_used = saved.steps, saved.scalars
        if saved.within is not None:
            self._current = self._begin()
            self._current.restore(cast(Any, saved.within))

    def finish(self) -> Finished:
        meter, overruns = self._meter, self._check_guards(self._results)
        for slot, into in self._results.items():
            self._slots[slot].memory.read(0, into)
        return Finished(meter.counts, meter.longest, meter.busy, overruns)

    def close(self) -> None:
        if self._current:
            self._current.close()
        self._check_guards({})  # The next job must not be blamed for those of one that has failed.
        while self._borrowed:
            self._heap.give_back(self._borrowed.pop())

    def _check_guards(self, results: dict[int, memoryview]) -> dict[int, int]:
        """The results that are read on the way are taken out of `results`."""
        watched, self._watched, found = self._watched, (), {}
        for slot in watched:
            guards = self._slots[slot].guards
            if guards and (offset := guards.check(results.pop(slot, None))) is not None:
                found[slot] = offset
        return found

    def _take_in(self, array: Inline, shared: memoryview) -> Allocation:
        """Copy it out of the shared memory, which other runs use while this one is paused."""
        data = shared if array.upload else None
        if array.on_host:
            allocation = Allocation(HostMemory(array.size, data), array.size)
        else:
            self._borrowed.append(allocation := self._heap.borrow(array.size, data))
        if array.download and array.size:
            self._results[len(self._slots)] = shared
        return allocation

    def _prepare(self, index: int) -> PreparedLaunch | None:
        if index not in self._prepared:
            self._prepared[index] = prepare(self._start.steps[index], self._kernels, self._setting)
        return self._prepared[index]

    def _launch_ahead(self, first: PreparedLaunch) -> None:
        """Queue prepared launches, as far ahead as each allows, until it is time to ask."""
        order, scalars, position = self._start.order, self._start.scalars, self._position
        step, at, weight, began = self._done, self._scalars_used, 0.0, perf_counter()
        drain, due = self._heap.device.drain, began + _ASK_SECONDS
        launch: PreparedLaunch | None = first
        prepared, steps = self._prepared, len(order)
        try:
            while launch:
                count = launch.in_a_row(order, step, weight)
                rows = launch.values(scalars, at, count)
                position[1] = step + count - 1
                if launch.room:
                    (values,) = rows
                    launch.launch.change(zip(launch.positions, values, strict=True))
                    if not self._try_one_slice(launch, step, at, began):
                        return
                else:
                    launch.launch.enqueue(launch.positions, rows)
                step, at = step + count, at + count * launch.layout.size
                weight += count * launch.weight
                if step == steps:
                    break
                if weight >= 1:
                    drain()
                    if perf_counter() > due:
                        break
                    position[0] = position[1] = step
                    weight = 0.0
                launch = prepared.get(order[step]) or self._prepare(order[step])
        except Error as error:
            if error.reason is not Reason.KERNEL_FAULT:  # The driver took all before this row.
                position[0], position[1] = step, max(step, position[1])
            raise
        finally:
            drain()
        self._meter.slice_ended(began, step - self._done)
        self._done, self._scalars_used = step, at

    def _try_one_slice(self, launch: PreparedLaunch, number: int, at: int, began: float) -> bool:
        """Tell whether a launch that can pause ends at once. If not, it is the current step."""
        step = self._start.steps[self._start.order[number]]
        assert launch.room
        assert isinstance(step, Launch)
        groups, budget = step.geometry.groups, self._config.slice_seconds
        slice, room = (
            Slice(0, prod(groups), (0, 0, 0), groups, budget),
            Room(self._heap, launch.room),
        )
        pause = room.pause_for(slice)
        running = launch.launch.start((0, 0, 0), groups, budget, pause)
        outcome = room.outcome(slice, pause, running.wait(), running.paused)
        if not (outcome.paused.size or outcome.skipped.size):
            room.close()
            return True
        seconds = self._meter.slice_ended(began, number + 1 - self._done)
        self._done, self._scalars_used = number, at
        self._current = self._begin()
        cast(Launching, self._current).adopt(room, slice, seconds, outcome)
        return False

    def _slice(self, go_on: Callable[[], bool]) -> bool:
        """Go on with a step that can pause, and tell whether it has ended."""
        index = self._start.order[self._done]
        self._current = self._current or self._begin()
        if not self._current.advance(go_on):
            return False
        self._current.close()
        self._current = None
        self._done += 1
        if isinstance(step := self._start.steps[index], Launch):
            self._scalars_used += scalar_layout(step).size
        self._prepared.pop(index, None)  # Its speed is known now, so it may need no slicing next.
        return True

    def _begin(self) -> Launching | Filling:
        start = self._start
        if not isinstance(step := start.steps[start.order[self._done]], Launch):
            return Filling(step, self._slots, self._meter, self._config.device.is_gpu)
        arguments, at = list(step.arguments), self._scalars_used
        values = scalar_layout(step).unpack_from(start.scalars, at)
        for position, value in zip(step.scalars, values, strict=True):
            arguments[position] = value
        step = replace(step, arguments=tuple(arguments))
        return Launching(step, self._kernels[step.kernel], self._setting)
