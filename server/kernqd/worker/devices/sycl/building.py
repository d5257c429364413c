"""The driver's own build, from SPIR-V to machine code."""

from __future__ import annotations

import ctypes
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from kernq.errors import Error, Reason
from kernqd.protocol.diagnostics import compile_failed
from kernqd.worker.devices.sycl import native
from kernqd.worker.devices.sycl.discovery import runtime
from kernqd.worker.devices.sycl.images import Image
from kernqd.worker.devices.sycl.machine_code import program_from
from kernqd.worker.devices.sycl.native import LevelZeroModule, is_level_zero

_ALL_DEVICES = 0xFFFFFFFF
_DEVICE_NAME = 0x102B
_BUILD_LOG = 0x1183
_MAX_LISTED = 64
_PROGRESS = re.compile(r"^(?:[\w ]+ (?:started|done)|Options used .*|remark: .*)\n", re.MULTILINE)


class Program:
    """Machine code, which the driver keeps for as long as this object lives."""

    def __init__(self, queue: Any, image: Image) -> None:
        loaded = program_from(image.machine_code, queue) if image.machine_code else None
        self._program, device = loaded or _build(queue, image), queue.sycl_device
        self._module = LevelZeroModule(self._program) if is_level_zero(device) else None
        # dpctl's own build loses a reference to the program. Only the CPU's count has been seen.
        self._is_held_twice = not (loaded or device.is_gpu)
        if self._module:
            weakref.finalize(self, self._module.destroy).atexit = False

    def kernel(self, symbol: str) -> Any:
        """Return a `SyclKernel`, which must not be launched once this object has gone."""
        kernel = self._program.get_sycl_kernel(symbol)
        if not kernel.addressof_ref():  # Asking `has_sycl_kernel` first would leak a kernel.
            message = f"The driver built the program but left out kernel {symbol!r}."
            raise Error(Reason.COMPILE_FAILED, message, log="", unlinked=True)
        if self._module:
            self._module.adopt(kernel)
        else:
            native.drop_spare_references(kernel)
        if self._is_held_twice:
            self._is_held_twice = False
            native.opencl().clReleaseProgram(native.program_of(kernel))
        return kernel


def _build(queue: Any, image: Image) -> Any:
    programs = runtime().program
    try:
        return programs.create_program_from_spirv(queue, image.spirv, image.options)
    except programs.SyclProgramCompilationError:
        name = queue.sycl_device.name.strip()
        log = _PROGRESS.sub("", _driver_log(name, image.spirv, image.options.encode()))
        summary = (
            f"The driver of {name} could not build the kernel. Look for a feature that the "
            "device lacks, or for large private or local arrays, or choose another device."
        )
        raise compile_failed(log, summary) from None


def _driver_log(device_name: str, code: bytes, options: bytes) -> str:
    """Build again through OpenCL, since dpctl throws the log away. Empty if there is no way."""
    try:
        cl = ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        return ""
    cl.clCreateContext.restype = cl.clCreateProgramWithIL.restype = ctypes.c_void_p
    for device in _opencl_devices(cl):
        if _text(cl.clGetDeviceInfo, device, _DEVICE_NAME).strip() != device_name:
            continue
        with ExitStack() as cleanup:
            only = ctypes.byref(device)
            context = ctypes.c_void_p(cl.clCreateContext(None, 1, only, None, None, None))
            if not context:
                continue
            cleanup.callback(cl.clReleaseContext, context)
            size = ctypes.c_size_t(len(code))
            program = ctypes.c_void_p(cl.clCreateProgramWithIL(context, code, size, None))
            if not program:
                continue
            cleanup.callback(cl.clReleaseProgram, program)
            cl.clBuildProgram(program, 1, only, options, None, None)
            return _text(cl.clGetProgramBuildInfo, program, device, _BUILD_LOG)
    return ""


def _opencl_devices(cl: ctypes.CDLL) -> Iterator[ctypes.c_void_p]:
    for platform in _handles(cl.clGetPlatformIDs):
        yield from _handles(cl.clGetDeviceIDs, platform, ctypes.c_uint64(_ALL_DEVICES))


def _handles(query: Any, *subject: object) -> list[ctypes.c_void_p]:
    handles, count = (ctypes.c_void_p * _MAX_LISTED)(), ctypes.c_uint()
    query(*subject, _MAX_LISTED, handles, ctypes.byref(count))
    return [ctypes.c_void_p(handle) for handle in handles[: count.value]]


def _text(query: Any, *subject: object) -> str:
    size = ctypes.c_size_t()
    query(*subject, size, None, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value + 1)
    query(*subject, size, text, None)
    return text.value.decode(errors="replace")
