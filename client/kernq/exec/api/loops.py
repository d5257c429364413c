"""The quick way for the calls that a program's loop repeats.

The shim sends a call unanswered only if a like one has passed its handler. So a launch that differs
from an earlier one only in its scalars needs no checks, and a row of them becomes one command.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

from kernq.errors import Error
from kernq.exec.api.calls import Call
from kernq.exec.api.kernels import Kernel
from kernq.exec.api.launches import Launches, LaunchTemplate, checked_launch
from kernq.exec.api.objects import EventObject, Queue
from kernq.exec.codes import Refused
from kernq.exec.constants import Command
from kernq.exec.functions import NAMES
from kernq.exec.process import Process
from kernq.exec.timeline import COMPLETE, Event

Arguments = tuple[int, ...]
_Last = tuple[bytes, Kernel, LaunchTemplate]

_LAUNCH = Command.NDRANGE_KERNEL
_LOW = 0xFFFFFFFF
_MOST_KEPT = 1024

# Each takes from a request only the arguments that a shortcut needs: all would cost twice as much.
_kernel_and_index = struct.Struct("<16xQI").unpack_from
_first = struct.Struct("<16xQ").unpack_from
_launch_and_event = struct.Struct("<16x56s8xQ").unpack_from
_arguments = struct.Struct("<7Q").unpack


class Loops:
    """Each shortcut takes a request's bytes, offset and copies. If it declines, a handler runs."""

    def __init__(self, process: Process) -> None:
        self._process, self._objects, self._call = process, process.objects, Call(process, None)
        self._known: dict[object, LaunchTemplate] = {}
        self._queue: Queue | None = None  # of the row that is being gathered
        self._row: list[tuple[LaunchTemplate, bytes]] = []
        self._event = Event()
        self._handles: set[int] = set()  # of the row's events, which most programs drop at once
        self._last: _Last | None = None  # while only scalars change
        self.shortcuts: dict[int, Callable[[bytes, int, bytes], bool]] = {
            NAMES.index("clSetKernelArg"): self._set_scalar,
            NAMES.index("clEnqueueNDRangeKernel"): self._launch,
            NAMES.index("clReleaseEvent"): self._release_event,
        }

    def flush(self) -> None:
        """Give the row to the timeline."""
        self.interrupt()
        if queue := self._queue:
            event, self._queue = self._event, None
            event.commands = len(self._row)
            self._process.timeline.add(event, (), queue.append(event, _LAUNCH, True))

    def interrupt(self) -> None:
        """A handler is about to run, which may set an argument or look at an event."""
        self._last = None
        while self._handles:
            assert self._queue
            self._call.adopt(EventObject(self._queue, _LAUNCH, self._event), self._handles.pop())

    def end(self) -> None:
        """Another call comes, which may free what the known launches name."""
        self.flush()
        self._known.clear()
        self._row, self._event = [], Event()

    def _set_scalar(self, data: bytes, at: int, value: bytes) -> bool:
        handle, index = _kernel_and_index(data, at)
        kernel = self._objects.get(handle)
        if not kernel or kernel.scalar_sizes.get(index) != len(value):
            return False
        kernel.arguments[index] = value
        return True

    def _release_event(self, data: bytes, at: int, copies: bytes) -> bool:
        (handle,) = _first(data, at)
        if handle in self._handles:
            self._handles.remove(handle)
            return True
        if type(held := self._objects.get(handle)) is not EventObject:
            return False
        self._call.release(held)
        return True

    def _launch(self, data: bytes, at: int, copies: bytes) -> bool:
        words, event = _launch_and_event(data, at)
        call, last = words + copies, self._last
        if not (last and last[0] == call):
            last = self._last = self._prepare(call, _arguments(words), copies)
            if not last:
                self.flush()
                return False
        self._row.append((last[2], last[1].scalars()))
        if event:
            self._handles.add(event)
        return True

    def _prepare(self, call: bytes, arguments: Arguments, copies: bytes) -> _Last | None:
        """Find the launch that a call asks for, and open a row for it."""
        queue: Queue | None = self._objects.get(arguments[0])
        kernel: Kernel | None = self._objects.get(arguments[1])
        if queue is None or kernel is None or queue.profiles:
            return None
        if self._queue is not queue:
            self.flush()
        if waits := 8 * (arguments[6] & _LOW):
            if not self._have_places(queue, copies[-waits:]):
                return None
            copies = copies[:-waits]
        key = (kernel, copies, not arguments[3], not arguments[5], kernel.all_but_scalars())
        if not (launch := self._known.get(key) or self._learn(key, kernel, arguments, copies)):
            return None
        if not self._queue:
            self._queue, self._row = queue, []
            self._event = Event(Launches(self._process, self._row))
        return call, kernel, launch

    def _have_places(self, queue: Queue, handles: bytes) -> bool:
        """Tell whether these events come before the row's end anyway, and have not failed."""
        for handle in memoryview(handles).cast("Q"):
            if handle in self._handles:
                continue
            held = self._objects.get(handle)
            if type(held) is not EventObject or held.context is not queue.context:
                return False
            if held.event.status < COMPLETE or (
                held.event.unmet and not (self._queue and held.event is self._event)
            ):
                return False
        return True

    def _learn(
        self, key: object, kernel: Kernel, arguments: Arguments, sizes: bytes
    ) -> LaunchTemplate | None:
        words, count = iter(memoryview(sizes).cast("Q")), arguments[2] & _LOW
        offset, size, group = (
            tuple([next(words) for _ in range(count if at else 0)]) for at in arguments[3:6]
        )
        if not size or 0 in size:
            return None
        if len(self._known) >= _MOST_KEPT:
            self._known.clear()
        try:
            launch = self._known[key] = checked_launch(self._call, kernel, size, group, offset)
        except (Error, Refused):
            return None  # The handler meets it too, and tells of it.
        return launch
