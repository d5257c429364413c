"""What dpctl leaves out, done through the driver's own handles."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, TypeVar

from kernq.errors import Error, Reason

_Handle = ctypes.c_void_p
_Value = TypeVar("_Value", _Handle, ctypes.c_uint32, ctypes.c_size_t)

# dpctl's references point to SYCL objects, and the pinned runtime exports these methods of theirs.
SYCL = "libsycl.so.9"
_DEVICE_HANDLE = "_ZNK4sycl3_V16device9getNativeEv"
_KERNEL_HANDLE = "_ZNK4sycl3_V16kernel9getNativeEv"
_QUEUE_HANDLE = "_ZNK4sycl3_V15queue9getNativeERi"
_FIRST_IMAGE = "_ZNK4sycl3_V16detail19kernel_bundle_plain5beginEv"
_IMAGE_HANDLE = "_ZNK4sycl3_V16detail18device_image_plain9getNativeEv"

_ZE_DEVICE_PROPERTIES, _ZE_INTEGRATED = 3, 1
_ZE_ANY_ALLOCATION = 0b111  # host, device and shared
_CL_HOST_UNIFIED_MEMORY = 0x1035
_CL_QUEUE_CONTEXT, _CL_QUEUE_DEVICE = 0x1090, 0x1091
_CL_KERNEL_REFERENCE_COUNT, _CL_KERNEL_PROGRAM = 0x1192, 0x1194
_CL_QUEUE_THREAD_LOCAL_EXEC = ctypes.c_uint64(1 << 31)  # of cl_intel_exec_by_local_thread


class _DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("stype", ctypes.c_uint32),
        ("next", _Handle),
        ("ids", ctypes.c_uint32 * 3),
        ("flags", ctypes.c_uint32),
        ("rest", ctypes.c_byte * 512),
    )


class LevelZeroModule:
    """Owns a program's module and kernels, which dpctl makes and never destroys."""

    def __init__(self, program: Any) -> None:
        self._module = _call(_IMAGE_HANDLE, _call(_FIRST_IMAGE, program.addressof_ref()))
        self._kernels: list[_Handle] = []

    def adopt(self, kernel: Any) -> None:
        """Own a kernel, and let it follow pointers that it finds in memory, as SYCL's own may."""
        self._kernels.append(handle := kernel_handle(kernel))
        if status := _level_zero().zeKernelSetIndirectAccess(handle, _ZE_ANY_ALLOCATION):
            message = f"Level Zero would not let the kernel reach its arrays (error {status:#x})."
            raise Error(Reason.KERNEL_FAULT, message)

    def destroy(self) -> None:
        for kernel in self._kernels:
            _level_zero().zeKernelDestroy(kernel)
        _level_zero().zeModuleDestroy(self._module)


def is_level_zero(device: Any) -> bool:
    return bool(device.backend.name == "level_zero")


def is_integrated(gpu: Any) -> bool:
    handle = _call(_DEVICE_HANDLE, gpu.addressof_ref())
    if is_level_zero(gpu):
        properties = _DeviceProperties(_ZE_DEVICE_PROPERTIES)
        _level_zero().zeDeviceGetProperties(handle, ctypes.byref(properties))
        return bool(properties.flags & _ZE_INTEGRATED)
    return bool(info("Device", handle, _CL_HOST_UNIFIED_MEMORY, ctypes.c_uint32))


def kernel_handle(kernel: Any) -> _Handle:
    """OpenCL's comes with a reference, for the caller to release. So does a queue's."""
    return _call(_KERNEL_HANDLE, kernel.addressof_ref())


def program_of(kernel: Any) -> _Handle:
    """Return an OpenCL kernel's program, with no reference of its own."""
    program = info("Kernel", handle := kernel_handle(kernel), _CL_KERNEL_PROGRAM, _Handle)
    opencl().clReleaseKernel(handle)
    return program


def drop_spare_references(kernel: Any) -> None:
    """In making an OpenCL kernel, dpctl takes one to it and one to its program, and loses both."""
    handle = kernel_handle(kernel)
    count = info("Kernel", handle, _CL_KERNEL_REFERENCE_COUNT, ctypes.c_uint32)
    opencl().clReleaseKernel(handle)
    if count.value > 2:  # SYCL's, and this call's
        opencl().clReleaseProgram(program_of(kernel))
        opencl().clReleaseKernel(handle)


def queue_handle(queue: Any) -> _Handle:
    method = ctypes.CFUNCTYPE(_Handle, _Handle, _Handle)((_QUEUE_HANDLE, ctypes.CDLL(SYCL)))
    return _Handle(method(queue.addressof_ref(), ctypes.byref(ctypes.c_int())))


def context_and_device(queue: _Handle) -> tuple[_Handle, _Handle]:
    context = info("CommandQueue", queue, _CL_QUEUE_CONTEXT, _Handle)
    return context, info("CommandQueue", queue, _CL_QUEUE_DEVICE, _Handle)


def calling_thread_queue(beside: _Handle) -> _Handle:
    """Make a queue whose commands run at once on the caller's thread. It is null if none can."""
    context, device = context_and_device(beside)
    return _Handle(
        opencl().clCreateCommandQueue(context, device, _CL_QUEUE_THREAD_LOCAL_EXEC, None)
    )


def info(kind: str, handle: _Handle, name: int, type_: type[_Value]) -> _Value:
    """Ask `clGet<kind>Info` for one value. It is zero if the driver does not know the name."""
    value, size = type_(), ctypes.c_size_t(ctypes.sizeof(type_))
    opencl()[f"clGet{kind}Info"](handle, name, size, ctypes.byref(value), None)
    return value


@functools.cache
def opencl() -> ctypes.CDLL:
    library = ctypes.CDLL("libOpenCL.so.1")
    library.clCloneKernel.restype = library.clCreateCommandQueue.restype = _Handle
    library.clCreateProgramWithBinary.restype = _Handle
    return library


def _call(method: str, this: int | _Handle) -> _Handle:
    return _Handle(ctypes.CFUNCTYPE(_Handle, _Handle)((method, ctypes.CDLL(SYCL)))(this))


@functools.cache
def _level_zero() -> ctypes.CDLL:
    return ctypes.CDLL("libze_loader.so.1")
