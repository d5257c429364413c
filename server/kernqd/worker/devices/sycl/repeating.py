"""Repeats a launch on the CPU device through OpenCL itself, in a fraction of SYCL's time."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from kernq.errors import Error, Reason
from kernqd.worker.devices.sycl import native
from kernqd.worker.devices.sycl.calls import Call
from kernqd.worker.devices.sycl.stream import Stream

# A launch is brief if it takes no longer than waking the driver's threads, plus a share of the time
# that the worker has been idle: its caches are cold then, and its user is in no such hurry.
_WAKE_SECONDS, _IDLE_SHARE, _LONGEST_SECONDS = 15e-6, 0.25, 200e-6
_TRIES, _RETRY_AFTER = 4, 1024


class Repeater:
    """Holds a copy of a kernel, with the arguments that its latest launch had.

    A brief launch runs on the calling thread. It then wakes no other, which would spin for ten
    times as long afterwards, on a core that daemon and client need.
    """

    def __init__(self, stream: Stream, kernel: Any, call: Call, has_loops: bool) -> None:
        opencl, sizes = native.opencl(), ctypes.c_size_t * len(call.items)
        original = native.kernel_handle(kernel)
        copy = ctypes.c_void_p(opencl.clCloneKernel(original, None))
        opencl.clReleaseKernel(original)
        weakref.finalize(self, opencl.clReleaseKernel, copy).atexit = False
        shape = (len(call.items), None, sizes(*call.items[::-1]), sizes(*call.group[::-1]))
        shared, own = stream.native_queues
        self._enqueue, self._run = (
            functools.partial(opencl.clEnqueueNDRangeKernel, queue, copy, *shape, 0, None, None)
            for queue in (shared, own)
        )
        self._set = functools.partial(opencl.clSetKernelArg, copy)
        self._stream = stream
        # Groups with loops may take any time, and one thread would run them one after another.
        self._may_run = bool(own) and (not has_loops or call.items == call.group)
        self._tries, self._ended = _TRIES, 0.0

    def launch(self, changes: Iterable[tuple[int, bytes]]) -> None:
        """Give some arguments that go by value new values, and launch it."""
        status, stream = 0, self._stream
        for position, value in changes:
            status = status or self._set(position, len(value), value)
        if self._may_run and self._tries > 0:
            if stream.repeated or stream.enqueued:
                stream.drain()
            began, before = perf_counter(), self._ended
            status = status or self._run()
            self._ended = ended = perf_counter()
            if (over := ended - began - _WAKE_SECONDS) < 0 or over < min(
                (began - before) * _IDLE_SHARE, _LONGEST_SECONDS
            ):
                self._tries = _TRIES
            else:
                self._tries -= 1
        else:
            stream.repeated = True
            status = status or self._enqueue()
            self._tries = _TRIES if self._tries < -_RETRY_AFTER else self._tries - 1
        if status:
            message = f"The driver failed a launch that it had run before (error {status})."
            raise Error(Reason.KERNEL_FAULT, message)
