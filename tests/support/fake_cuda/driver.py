"""The driver's functions that the back end calls. Enums and structures stay the bindings' own."""

import ctypes
import functools
import json
import os
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cu

from kernqd.protocol import ptx_slice
from tests.support import fake_cuda
from tests.support.fake_cuda import launching
from tests.support.fake_cuda.device import STALE, DriverError, Stream, gpu, require
from tests.support.fake_cuda.kernels import twin_of

_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "MULTIPROCESSOR_COUNT": fake_cuda.UNITS,
    "L2_CACHE_SIZE": 50 << 20,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_BLOCK_DIM_X": 1024,
    "MAX_BLOCK_DIM_Y": 1024,
    "MAX_BLOCK_DIM_Z": 64,
    "MAX_GRID_DIM_X": 2**31 - 1,
    "MAX_GRID_DIM_Y": 65535,
    "MAX_GRID_DIM_Z": 65535,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MEMORY_POOLS_SUPPORTED": 1,
    "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": 1,
    **json.loads(os.environ.get(fake_cuda.OVERRIDES, "{}")),
}
_TOTAL_BYTES = _ATTRIBUTES.pop("TOTAL_BYTES", fake_cuda.TOTAL_BYTES)
_DYNAMIC_SHARED = "MAX_DYNAMIC_SHARED_SIZE_BYTES"
_CONTEXT = object()

_calls = {}
_thread = threading.local()
_streams = []
_reserved = {}  # ranges for `cuMemMap`, by address


def install():
    """Replace every function, so that one which is not imitated cannot reach a real driver."""

    def missing(name, *arguments):
        raise NotImplementedError(f"{name} is not imitated")

    for name in dir(cu):
        if name.startswith("cu") and name[2].isupper():
            setattr(cu, name, _calls.get(name) or functools.partial(missing, name))


def call(function, name=None, in_context=True):
    """Answer as the bindings do: with a status, and then the results."""

    def answer(*arguments):
        try:
            if in_context:
                require(not gpu.fault, gpu.fault)
                require(getattr(_thread, "context", None) is _CONTEXT, "INVALID_CONTEXT")
            result = function(*arguments)
        except DriverError as error:
            return getattr(cu.CUresult, f"CUDA_ERROR_{error.args[0]}"), None
        return cu.CUresult.CUDA_SUCCESS, *(result if type(result) is tuple else (result,))

    _calls[name or function.__name__] = answer
    return function


def _attribute(which, device):
    kind = cu.CUdevice_attribute  # Later bindings' enums cannot be indexed by name.
    named = {getattr(kind, f"CU_DEVICE_ATTRIBUTE_{k}"): v for k, v in _ATTRIBUTES.items()}
    return named.get(which, 0)


for _name, _function in {
    "cuInit": lambda flags: None,
    "cuDriverGetVersion": lambda: 13000,
    "cuGetErrorString": lambda status: status.name.lower().encode(),
    "cuDeviceGetCount": lambda: 1,
    "cuDeviceGet": lambda index: index,
    "cuDeviceGetName": lambda size, device: b"Imitated GPU".ljust(size, b"\0"),
    "cuDeviceTotalMem": lambda device: _TOTAL_BYTES,
    "cuDeviceGetAttribute": _attribute,
    "cuDevicePrimaryCtxSetFlags": lambda device, flags: None,
    "cuDevicePrimaryCtxRetain": lambda device: _CONTEXT,
    "cuCtxSetCurrent": lambda context: setattr(_thread, "context", context),
    "cuMemGetAllocationGranularity": lambda properties, kind: fake_cuda.PAGE_BYTES,
}.items():
    call(_function, _name, in_context=False)


@call
def cuCtxSetLimit(limit, value):
    gpu.limits[limit.name] = value


# Streams and events


@call
def cuCtxGetStreamPriorityRange():
    return 0, -5


@call
def cuStreamCreateWithPriority(flags, priority):
    _streams.append(stream := Stream())
    return stream


@call
def cuStreamQuery(stream):
    """Let one item through, so that polling gets somewhere but a single look is not a wait."""
    if stream.pending:
        stream.run(until=stream.queued - stream.pending + 1)
        raise DriverError("NOT_READY")


@call
def cuStreamSynchronize(stream):
    stream.run()


@call
def cuEventCreate(flags):
    return SimpleNamespace(wait=lambda: None)


@call
def cuEventRecord(event, stream):
    event.wait = functools.partial(stream.run, stream.queued)


@call
def cuEventSynchronize(event):
    event.wait()


@call
def cuStreamWaitEvent(stream, event, flags):
    stream.put(event.wait)


# Memory


@call
def cuDeviceGetDefaultMemPool(device):
    require(_ATTRIBUTES["MEMORY_POOLS_SUPPORTED"], "NOT_SUPPORTED")


@call
def cuMemPoolSetAttribute(pool, attribute, value):
    pass


@call
def cuMemHostAlloc(size, flags):
    return gpu.pinned.allocate(size)


@call
def cuMemHostRegister(address, size, flags):
    require(address not in gpu.pinned.ranges, "HOST_MEMORY_ALREADY_REGISTERED")
    gpu.pinned.ranges[address] = np.ctypeslib.as_array(
        (ctypes.c_uint8 * size).from_address(address)
    )


@call
def cuMemHostUnregister(address):
    require(gpu.pinned.ranges.pop(address, None) is not None, "HOST_MEMORY_NOT_REGISTERED")


@call
def cuMemHostGetDevicePointer(address, flags):
    return address


@call
def cuMemAlloc(size):
    gpu.check_room(size)
    gpu.held[address := gpu.memory.allocate(size)] = size
    return address


@call
def cuMemAllocAsync(size, stream):
    cuDeviceGetDefaultMemPool(0)
    return cuMemAlloc(size)


def _free(address):
    require(gpu.held.pop(address, None))
    del gpu.memory.ranges[address]


@call
def cuMemFree(address):
    for stream in _streams:
        stream.run()
    _free(address)


@call
def cuMemFreeAsync(address, stream):
    stream.put(lambda: _free(address))


def _copy(to, target, out_of, source, size, stream):
    """Host memory must be pinned, and is read or written only when the stream gets there."""

    def work():
        to.at(target, size)[:] = out_of.at(source, size)

    stream.put(work)


@call
def cuMemcpyHtoDAsync(target, source, size, stream):
    _copy(gpu.memory, target, gpu.pinned, source, size, stream)


@call
def cuMemcpyDtoHAsync(target, source, size, stream):
    _copy(gpu.pinned, target, gpu.memory, source, size, stream)


@call
def cuMemcpyDtoDAsync(target, source, size, stream):
    _copy(gpu.memory, target, gpu.memory, source, size, stream)


@call
def cuMemcpy2DAsync(rows, stream):
    require(0 < rows.WidthInBytes <= min(rows.srcPitch, rows.dstPitch))
    for row in range(rows.Height):
        target = int(rows.dstDevice) + row * rows.dstPitch
        cuMemcpyHtoDAsync(target, rows.srcHost + row * rows.srcPitch, rows.WidthInBytes, stream)


@call
def cuMemsetD8Async(target, byte, size, stream):
    stream.put(lambda: gpu.memory.at(target, size).fill(byte))


# Allocations that are mapped side by side


@call
def cuMemAddressReserve(size, alignment, wish, flags):
    require(size % fake_cuda.PAGE_BYTES == 0)
    array = gpu.memory.reserve(size)
    _reserved[array.ctypes.data] = array
    return array.ctypes.data


@call
def cuMemCreate(size, properties, flags):
    require(size % fake_cuda.PAGE_BYTES == 0)
    gpu.check_room(size)
    gpu.held[handle := object()] = size
    return handle


@call
def cuMemMap(address, size, offset, handle, flags):
    require(gpu.held[handle] == size and address not in gpu.held)
    gpu.held[address] = size


@call
def cuMemRelease(handle):
    del gpu.held[handle]


def _base_of(address):
    """The imitation takes it that a range is mapped from its start, and unmapped from its end."""
    (base,) = [at for at, array in list(_reserved.items()) if at <= address < at + array.size]
    return base


def _mapped_bytes(address):
    span = range(address, address + _reserved[address].size)
    return sum(size for at, size in list(gpu.held.items()) if type(at) is int and at in span)


@call
def cuMemSetAccess(address, size, access, count):
    require(gpu.held.get(address) == size)
    base = _base_of(address)
    gpu.memory.ranges[base] = _reserved[base][: address + size - base]


@call
def cuMemUnmap(address, size):
    require(gpu.held.pop(address, None) == size)
    base = _base_of(address)
    _reserved[base][address - base :][:size] = STALE
    gpu.memory.ranges[base] = _reserved[base][: address - base]


@call
def cuMemAddressFree(address, size):
    require(not _mapped_bytes(address) and _reserved.pop(address).size == size)
    gpu.memory.ranges.pop(address, None)


# Modules and launches


@dataclass
class _Function:
    name: str
    sizes: list
    sliceable: bool
    attributes: dict


@call
def cuModuleLoadData(image):
    require(image.startswith(b"\x7fELF"), "INVALID_IMAGE")
    return image


@call
def cuModuleUnload(image):
    pass


@call
def cuModuleGetFunction(image, symbol):
    require(b".text.%b\0" % symbol in image, "NOT_FOUND")
    name, sliceable = symbol.decode(), ptx_slice.STAMP_KERNEL.encode() in image
    if name == ptx_slice.STAMP_KERNEL:
        return _Function(name, [8, 8], False, {_DYNAMIC_SHARED: 0})
    attributes = {_DYNAMIC_SHARED: 48 << 10, "MAX_THREADS_PER_BLOCK": 1024, "NUM_REGS": 32}
    sizes = twin_of(name).sizes + [ptx_slice.LAYOUT.size] * sliceable
    return _Function(name, sizes, sliceable, attributes)


@call
def cuFuncGetParamInfo(function, index):
    return sum(function.sizes[:index]), function.sizes[index]


@call
def cuFuncGetAttribute(which, function):
    return function.attributes.get(which.name.removeprefix("CU_FUNC_ATTRIBUTE_"), 0)


@call
def cuFuncSetAttribute(function, which, value):
    function.attributes[which.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value


@call
def cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes):
    return fake_cuda.BLOCKS_A_UNIT


def _launch(function, shape, shared_bytes, stream, table, cooperative):
    """The arguments are copied now, as the real driver does. All else happens later."""
    require(all(shape) and shared_bytes <= function.attributes[_DYNAMIC_SHARED])
    pointers = (ctypes.c_void_p * len(function.sizes)).from_address(table)
    values = list(map(ctypes.string_at, pointers, function.sizes))
    if function.name == ptx_slice.STAMP_KERNEL:
        return stream.put(lambda: launching.stamp(*values))
    require(fake_cuda.REFUSED.to_bytes(4, "little") not in values, "OUT_OF_MEMORY")
    blocks, threads = shape[:3], shape[3:]
    whole = launching.Slice((0, 0, 0), blocks)
    place = launching.Slice.of(values.pop()) if function.sliceable else whole
    facts = {"shared_bytes": shared_bytes, "cooperative": cooperative}
    run = functools.partial(launching.run, twin_of(function.name), values, place, blocks, threads)
    return stream.put(lambda: run(ahead=stream.pending, **facts))


@call
def cuLaunchKernel(function, *arguments):
    *shape, shared_bytes, stream, table, _ = arguments
    _launch(function, tuple(shape), shared_bytes, stream, table, cooperative=False)


@call
def cuLaunchCooperativeKernel(function, *arguments):
    *shape, shared_bytes, stream, table = arguments
    _launch(function, tuple(shape), shared_bytes, stream, table, cooperative=True)
