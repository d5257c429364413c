"""Takes machine code from an OpenCL driver and gives it back, neither of which dpctl can do."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from kernqd.protocol import inside
from kernqd.worker.devices.sycl import native
from kernqd.worker.devices.sycl.calls import api
from kernqd.worker.devices.sycl.discovery import runtime

_CL_PROGRAM_BINARY_SIZES, _CL_PROGRAM_BINARIES = 0x1165, 0x1166
_WORD = c_size_t(8)

# What `sycl::make_kernel_bundle` calls. Its result is a shared_ptr, which is all that a bundle is.
_MAKE_BUNDLE = (
    "_ZN4sycl3_V16detail18make_kernel_bundleEmRKNS0_7contextEbNS0_12bundle_stateENS0_7backendE"
)
_BUNDLE_BYTES, _EXECUTABLE, _OPENCL = 16, 2, 1


def machine_code_of(kernel: Any) -> bytes:
    """Return that of the kernel's whole program. It is empty if the driver gives none."""
    opencl, program = native.opencl(), native.program_of(kernel)
    size = native.info("Program", program, _CL_PROGRAM_BINARY_SIZES, c_size_t)
    place = ctypes.cast(code := ctypes.create_string_buffer(size.value), c_void_p)
    failed = opencl.clGetProgramInfo(program, _CL_PROGRAM_BINARIES, _WORD, byref(place), None)
    return b"" if failed else code.raw


def program_from(code: bytes, queue: Any) -> Any:
    """Return a `SyclProgram`, or None if the driver refuses the code."""
    opencl, handle = native.opencl(), native.queue_handle(queue)
    context, device = native.context_and_device(handle)
    opencl.clReleaseCommandQueue(handle)
    binaries = byref(c_size_t(len(code))), byref(ctypes.c_char_p(code))
    program = c_void_p(
        opencl.clCreateProgramWithBinary(context, 1, byref(device), *binaries, None, None)
    )
    if not program:
        return None
    try:
        failed = opencl.clBuildProgram(program, 1, byref(device), b"", None, None)
        return None if failed else _wrapped(program, queue.sycl_context)
    finally:
        opencl.clReleaseProgram(program)


def _wrapped(program: c_void_p, context: Any) -> Any:
    """Make a bundle on the heap, as dpctl's C interface would, and have its C API wrap a copy."""
    bundle = c_void_p(ctypes.CFUNCTYPE(c_void_p, c_size_t)(("malloc", inside.libc))(_BUNDLE_BYTES))
    make = ctypes.CDLL(native.SYCL)[_MAKE_BUNDLE]
    make(bundle, program, c_void_p(context.addressof_ref()), False, _EXECUTABLE, _OPENCL)
    capsule = ctypes.py_object(runtime().program._program.__pyx_capi__["SyclProgram_Make"])
    call = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_void_p)
    name = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address = call(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule))
    try:
        return ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p)(address)(bundle)
    finally:
        api().DPCTLKernelBundle_Delete(bundle)
