"""Repeats a launch on the CPU device through OpenCL itself, in about half of SYCL's time."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from kernq.errors import Error, Reason
from kernqd.worker.devices.sycl import native


class Repeater:
    """Holds a copy of a kernel, with the arguments that its latest launch had."""

    def __init__(self, queue: Any, kernel: Any, items: list[int], group: list[int]) -> None:
        """The ranges are in SYCL's order, with the fastest dimension last."""
        opencl, sizes = native.opencl(), ctypes.c_size_t * len(items)
        original, stream = native.kernel_handle(kernel), native.queue_handle(queue)
        copy = ctypes.c_void_p(opencl.clCloneKernel(original, None))
        opencl.clReleaseKernel(original)
        opencl.clReleaseCommandQueue(stream)  # The device holds it too.
        weakref.finalize(self, opencl.clReleaseKernel, copy).atexit = False
        shape = (len(items), None, sizes(*items[::-1]), sizes(*group[::-1]))
        self._set = functools.partial(opencl.clSetKernelArg, copy)
        self._enqueue = functools.partial(
            opencl.clEnqueueNDRangeKernel, stream, copy, *shape, 0, None, None
        )
        self._finish = functools.partial(opencl.clFinish, stream)

    def enqueue(self, changes: Sequence[tuple[int, bytes]]) -> None:
        """Give some arguments that go by value new values, and launch it."""
        status = 0
        for position, value in changes:
            status = status or self._set(position, len(value), value)
        if status := status or self._enqueue():
            raise _failed(status)

    def finish(self) -> None:
        """Wait for all that is in its queue."""
        if status := self._finish():
            raise _failed(status)


def _failed(status: int) -> Error:
    message = f"The driver failed a launch that it had run before (error {status})."
    return Error(Reason.KERNEL_FAULT, message)
