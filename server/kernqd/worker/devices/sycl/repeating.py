"""Repeats a launch on the CPU device through OpenCL itself, in a fraction of SYCL's time."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Mapping
from operator import call as apply
from time import perf_counter
from typing import Any

from kernq.errors import Error, Reason
from kernqd.worker.devices.interface import Rows
from kernqd.worker.devices.sycl import native
from kernqd.worker.devices.sycl.calls import Call
from kernqd.worker.devices.sycl.stream import Stream

# A launch is brief if it takes no longer than waking the driver's threads, plus a share of the time
# that the worker has been idle: its caches are cold then, and its user is in no such hurry.
_WAKE_SECONDS, _IDLE_SHARE, _LONGEST_SECONDS = 15e-6, 0.25, 200e-6
_TRIES, _RETRY_AFTER = 4, 4096


class Repeater:
    """Holds a copy of a kernel, with the arguments that its latest launch had.

    A brief launch runs on the calling thread. It then wakes no other, which would spin for ten
    times as long afterwards, on a core that daemon and client need.
    """

    def __init__(
        self, stream: Stream, kernel: Any, call: Call, sizes: Mapping[int, int], has_loops: bool
    ) -> None:
        """`sizes` has those of the arguments that change, by position."""
        opencl, extents = native.opencl(), ctypes.c_size_t * len(call.items)
        original = native.kernel_handle(kernel)
        copy = ctypes.c_void_p(opencl.clCloneKernel(original, None))
        opencl.clReleaseKernel(original)
        weakref.finalize(self, opencl.clReleaseKernel, copy).atexit = False
        shape = (len(call.items), None, extents(*call.items[::-1]), extents(*call.group[::-1]))
        shared, own = stream.native_queues
        self._enqueue, self._run = (
            functools.partial(opencl.clEnqueueNDRangeKernel, queue, copy, *shape, 0, None, None)
            for queue in (shared, own)
        )
        self._setters = [
            functools.partial(opencl.clSetKernelArg, copy, *each) for each in sizes.items()
        ]
        self._stream = stream
        # Groups with loops may take any time, and one thread would run them one after another.
        self._may_run = bool(own) and (not has_loops or call.items == call.group)
        self._tries, self._ended = _TRIES, 0.0

    def launch(self, rows: Rows) -> None:
        """Launch it once for each row of values."""
        stream = self._stream
        if not (self._may_run and self._tries > 0):
            stream.repeated = True
            self._each(rows, self._enqueue)
            self._tries = 1 if self._tries < -_RETRY_AFTER else self._tries - len(rows)
            return
        if stream.repeated or stream.enqueued:
            stream.drain()
        began = perf_counter()
        self._each(rows, self._run)
        idle, self._ended = began - self._ended, perf_counter()
        brief = len(rows) * _WAKE_SECONDS + min(idle * _IDLE_SHARE, _LONGEST_SECONDS)
        self._tries = _TRIES if self._ended - began < brief else self._tries - 1

    def _each(self, rows: Rows, launch: Callable[[], int]) -> None:
        setters = self._setters
        for row in rows:
            if status := sum(map(apply, setters, row)) or launch():
                message = f"The driver failed a launch that it had run before (error {status})."
                raise Error(Reason.KERNEL_FAULT, message)
