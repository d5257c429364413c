"""The platform and its one device."""

from __future__ import annotations

import struct
import time
import uuid
from collections.abc import Mapping

from kernq.exec.api.calls import U32, Answer, Call, Handler, Locator, Query, pick, uint, word
from kernq.exec.codes import Code, require
from kernq.exec.constants import DeviceInfo, PlatformInfo
from kernq.exec.functions import BY_ADDRESS
from kernq.exec.memory import ALIGNMENT
from kernq.exec.peer import REPEAT_ALIKE
from kernq.v1.device_pb2 import Device

CUDA_LOCAL_MEMORY = 48 << 10
"""What a kernel may declare, which programs size their arrays by. Arguments may take more."""

_DEFAULT, _GPU, _KNOWN_TYPES, _ALL = 1, 4, 0x1F, 0xFFFFFFFF
_VERSION = "OpenCL 3.0 kernq"
_EXTENSIONS = [
    "cl_khr_icd",
    "cl_khr_il_program",
    "cl_khr_byte_addressable_store",
    "cl_khr_global_int32_base_atomics",
    "cl_khr_global_int32_extended_atomics",
    "cl_khr_local_int32_base_atomics",
    "cl_khr_local_int32_extended_atomics",
    "cl_khr_int64_base_atomics",
    "cl_khr_int64_extended_atomics",
    "cl_khr_subgroups",
    "cl_intel_required_subgroup_size",
    "cl_intel_unified_shared_memory",
]
_FEATURES = [
    "__opencl_c_int64",
    "__opencl_c_subgroups",
    "__opencl_c_generic_address_space",
    "__opencl_c_program_scope_global_variables",
    "__opencl_c_work_group_collective_functions",
    "__opencl_c_atomic_order_acq_rel",
    "__opencl_c_atomic_order_seq_cst",
    "__opencl_c_atomic_scope_device",
]
_SPIRV = [(1, minor) for minor in range(5)]
_IEEE = 0b100111  # denormals, infinities and NaNs, rounding to nearest, and fused multiply-add
_ATOMICS = 0b110111  # every order, for a group and for the device
_USM = 0b11  # access and atomics, but not at the same time as the host
_NONE = uint(0)


def _version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


def _named(names: list[str], version: int = _version(1, 0)) -> bytes:
    return b"".join(struct.pack("<I64s", version, name.encode()) for name in names)


def check_device_type(type: int) -> None:
    require(type == _ALL or 0 < type <= _KNOWN_TYPES, Code.INVALID_DEVICE_TYPE)
    require(type & (_DEFAULT | _GPU), Code.DEVICE_NOT_FOUND)


def _check_platform(call: Call, platform: int) -> None:
    require(platform in (0, call.peer.platform), Code.INVALID_PLATFORM)


def _give_one(call: Call, handle: int, room: int, handles: int, count: int) -> None:
    require((room or not handles) and (handles or count))
    call.give(handles, word(handle))
    call.give(count, uint(1))


@Handler
def clGetPlatformIDs(call: Call, room: U32, platforms: int, count: int) -> None:
    _give_one(call, call.peer.platform, room, platforms, count)


@Handler
def clGetDeviceIDs(
    call: Call, platform: int, type: int, room: U32, devices: int, count: int
) -> None:
    _check_platform(call, platform)
    call.give(count, uint(0))
    check_device_type(type)
    _give_one(call, call.peer.device, room, devices, count)


@Query
def clGetPlatformInfo(call: Call, platform: int, name: U32) -> bytes | str:
    _check_platform(call, platform)
    answers: dict[int, Answer] = {
        PlatformInfo.PROFILE: "FULL_PROFILE",
        PlatformInfo.VERSION: _VERSION,
        PlatformInfo.NAME: "kernq",
        PlatformInfo.VENDOR: "kernq",
        PlatformInfo.EXTENSIONS: " ".join(_EXTENSIONS),
        PlatformInfo.HOST_TIMER_RESOLUTION: word(1),
        PlatformInfo.NUMERIC_VERSION: uint(_version(3, 0)),
        PlatformInfo.EXTENSIONS_WITH_VERSION: _named(_EXTENSIONS),
        PlatformInfo.ICD_SUFFIX_KHR: "KERNQ",
    }
    return pick(answers, name)


@Query
def clGetDeviceInfo(call: Call, device: int, name: U32) -> bytes | str:
    call.check_device(device)
    call.repeat = REPEAT_ALIKE
    if name == DeviceInfo.PLATFORM:
        return word(call.peer.platform)
    return pick(_facts(call.process.setup.device), name)


def _facts(device: Device) -> Mapping[int, Answer]:
    extensions = _EXTENSIONS + ["cl_khr_fp64"] * device.fp64 + ["cl_khr_fp16"] * device.fp16
    return {
        DeviceInfo.TYPE: word(_GPU),
        DeviceInfo.VENDOR_ID: _NONE,
        DeviceInfo.MAX_COMPUTE_UNITS: uint(device.compute_units),
        DeviceInfo.MAX_WORK_ITEM_DIMENSIONS: uint(3),
        DeviceInfo.MAX_WORK_GROUP_SIZE: word(device.max_group_size),
        DeviceInfo.MAX_WORK_ITEM_SIZES: word(*device.max_local_size),
        DeviceInfo.PREFERRED_VECTOR_WIDTH_CHAR: uint(1),
        DeviceInfo.PREFERRED_VECTOR_WIDTH_SHORT: uint(1),
        DeviceInfo.PREFERRED_VECTOR_WIDTH_INT: uint(1),
        DeviceInfo.PREFERRED_VECTOR_WIDTH_LONG: uint(1),
        DeviceInfo.PREFERRED_VECTOR_WIDTH_FLOAT: uint(1),
        DeviceInfo.PREFERRED_VECTOR_WIDTH_DOUBLE: uint(device.fp64),
        DeviceInfo.NATIVE_VECTOR_WIDTH_CHAR: uint(1),
        DeviceInfo.NATIVE_VECTOR_WIDTH_SHORT: uint(1),
        DeviceInfo.NATIVE_VECTOR_WIDTH_INT: uint(1),
        DeviceInfo.NATIVE_VECTOR_WIDTH_LONG: uint(1),
        DeviceInfo.NATIVE_VECTOR_WIDTH_FLOAT: uint(1),
        DeviceInfo.NATIVE_VECTOR_WIDTH_DOUBLE: uint(device.fp64),
        DeviceInfo.PREFERRED_VECTOR_WIDTH_HALF: uint(device.fp16),
        DeviceInfo.NATIVE_VECTOR_WIDTH_HALF: uint(device.fp16),
        DeviceInfo.MAX_CLOCK_FREQUENCY: _NONE,  # The daemon does not tell.
        DeviceInfo.ADDRESS_BITS: uint(64),
        DeviceInfo.MAX_MEM_ALLOC_SIZE: word(device.memory),  # What is over the driver's is split.
        DeviceInfo.MAX_PARAMETER_SIZE: word(1024),
        DeviceInfo.MEM_BASE_ADDR_ALIGN: uint(8 * ALIGNMENT),
        DeviceInfo.MIN_DATA_TYPE_ALIGN_SIZE: uint(ALIGNMENT),
        DeviceInfo.SINGLE_FP_CONFIG: word(_IEEE),
        DeviceInfo.DOUBLE_FP_CONFIG: word((_IEEE | 0b11000) * device.fp64),
        DeviceInfo.HALF_FP_CONFIG: word(0b110 * device.fp16),
        DeviceInfo.GLOBAL_MEM_CACHE_TYPE: uint(2 * bool(device.cache_bytes)),
        DeviceInfo.GLOBAL_MEM_CACHELINE_SIZE: uint(device.cache_line),
        DeviceInfo.GLOBAL_MEM_CACHE_SIZE: word(device.cache_bytes),
        DeviceInfo.GLOBAL_MEM_SIZE: word(device.memory),
        DeviceInfo.MAX_CONSTANT_BUFFER_SIZE: word(64 << 10),
        DeviceInfo.MAX_CONSTANT_ARGS: uint(8),
        DeviceInfo.LOCAL_MEM_TYPE: uint(1 if device.is_gpu else 2),
        DeviceInfo.LOCAL_MEM_SIZE: word(
            CUDA_LOCAL_MEMORY if device.id.startswith("cuda") else device.local_memory
        ),
        DeviceInfo.ERROR_CORRECTION_SUPPORT: _NONE,
        DeviceInfo.PROFILING_TIMER_RESOLUTION: word(1000),
        DeviceInfo.ENDIAN_LITTLE: uint(1),
        DeviceInfo.AVAILABLE: uint(1),
        DeviceInfo.COMPILER_AVAILABLE: uint(1),
        DeviceInfo.LINKER_AVAILABLE: uint(1),
        DeviceInfo.REFERENCE_COUNT: uint(1),
        DeviceInfo.PREFERRED_INTEROP_USER_SYNC: uint(1),
        DeviceInfo.EXECUTION_CAPABILITIES: word(1),
        DeviceInfo.QUEUE_ON_HOST_PROPERTIES: word(0b11),
        DeviceInfo.NAME: device.name,
        DeviceInfo.VENDOR: "kernq",
        DeviceInfo.DRIVER_VERSION: f"1.0 ({device.driver})",
        DeviceInfo.PROFILE: "FULL_PROFILE",
        DeviceInfo.VERSION: _VERSION,
        DeviceInfo.EXTENSIONS: " ".join(extensions),
        DeviceInfo.HOST_UNIFIED_MEMORY: _NONE,
        DeviceInfo.OPENCL_C_VERSION: "OpenCL C 1.2 ",
        DeviceInfo.BUILT_IN_KERNELS: "",
        DeviceInfo.PRINTF_BUFFER_SIZE: word(1 << 20),
        DeviceInfo.MAX_GLOBAL_VARIABLE_SIZE: word(64 << 10),
        DeviceInfo.GLOBAL_VARIABLE_PREFERRED_TOTAL_SIZE: word(0),
        DeviceInfo.PREFERRED_PLATFORM_ATOMIC_ALIGNMENT: _NONE,
        DeviceInfo.PREFERRED_GLOBAL_ATOMIC_ALIGNMENT: _NONE,
        DeviceInfo.PREFERRED_LOCAL_ATOMIC_ALIGNMENT: _NONE,
        DeviceInfo.IL_VERSION: " ".join(f"SPIR-V_{major}.{minor}" for major, minor in _SPIRV),
        DeviceInfo.MAX_NUM_SUB_GROUPS: uint(
            device.max_group_size // min(device.sub_group_sizes, default=1)
        ),
        DeviceInfo.SUB_GROUP_INDEPENDENT_FORWARD_PROGRESS: _NONE,
        DeviceInfo.NUMERIC_VERSION: uint(_version(3, 0)),
        DeviceInfo.EXTENSIONS_WITH_VERSION: _named(extensions),
        DeviceInfo.ILS_WITH_VERSION: b"".join(
            _named(["SPIR-V"], _version(*version)) for version in _SPIRV
        ),
        DeviceInfo.BUILT_IN_KERNELS_WITH_VERSION: b"",
        DeviceInfo.ATOMIC_MEMORY_CAPABILITIES: word(_ATOMICS),
        DeviceInfo.ATOMIC_FENCE_CAPABILITIES: word(_ATOMICS | 0b1000),
        DeviceInfo.NON_UNIFORM_WORK_GROUP_SUPPORT: _NONE,
        DeviceInfo.OPENCL_C_ALL_VERSIONS: b"".join(
            _named(["OpenCL C"], _version(*v)) for v in ((1, 0), (1, 1), (1, 2), (3, 0))
        ),
        DeviceInfo.PREFERRED_WORK_GROUP_SIZE_MULTIPLE: word(
            32 if 32 in device.sub_group_sizes else 16
        ),
        DeviceInfo.WORK_GROUP_COLLECTIVE_FUNCTIONS_SUPPORT: uint(1),
        DeviceInfo.GENERIC_ADDRESS_SPACE_SUPPORT: uint(1),
        DeviceInfo.UUID: lambda: uuid.uuid5(uuid.NAMESPACE_OID, device.id + device.name).bytes,
        DeviceInfo.OPENCL_C_FEATURES: _named(
            _FEATURES + ["__opencl_c_fp64"] * device.fp64, _version(3, 0)
        ),
        DeviceInfo.LATEST_CONFORMANCE_VERSION_PASSED: "v0000-01-01-00",  # none
        DeviceInfo.SUB_GROUP_SIZES_INTEL: word(*device.sub_group_sizes),
        DeviceInfo.HOST_MEM_CAPABILITIES_INTEL: word(_USM),
        DeviceInfo.DEVICE_MEM_CAPABILITIES_INTEL: word(_USM),
        DeviceInfo.SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL: word(_USM),
        DeviceInfo.CROSS_DEVICE_SHARED_MEM_CAPABILITIES_INTEL: word(0),
        DeviceInfo.SHARED_SYSTEM_MEM_CAPABILITIES_INTEL: word(0),
        # It has no images, sub-devices, queues on the device, shared virtual memory or pipes.
        DeviceInfo.MAX_READ_IMAGE_ARGS: _NONE,
        DeviceInfo.MAX_WRITE_IMAGE_ARGS: _NONE,
        DeviceInfo.IMAGE_SUPPORT: _NONE,
        DeviceInfo.MAX_SAMPLERS: _NONE,
        DeviceInfo.IMAGE_PITCH_ALIGNMENT: _NONE,
        DeviceInfo.IMAGE_BASE_ADDRESS_ALIGNMENT: _NONE,
        DeviceInfo.MAX_READ_WRITE_IMAGE_ARGS: _NONE,
        DeviceInfo.IMAGE2D_MAX_WIDTH: word(0),
        DeviceInfo.IMAGE2D_MAX_HEIGHT: word(0),
        DeviceInfo.IMAGE3D_MAX_WIDTH: word(0),
        DeviceInfo.IMAGE3D_MAX_HEIGHT: word(0),
        DeviceInfo.IMAGE3D_MAX_DEPTH: word(0),
        DeviceInfo.IMAGE_MAX_BUFFER_SIZE: word(0),
        DeviceInfo.IMAGE_MAX_ARRAY_SIZE: word(0),
        DeviceInfo.PARENT_DEVICE: word(0),
        DeviceInfo.PARTITION_PROPERTIES: word(0),
        DeviceInfo.PARTITION_AFFINITY_DOMAIN: word(0),
        DeviceInfo.QUEUE_ON_DEVICE_PROPERTIES: word(0),
        DeviceInfo.SVM_CAPABILITIES: word(0),
        DeviceInfo.DEVICE_ENQUEUE_CAPABILITIES: word(0),
        DeviceInfo.PARTITION_MAX_SUB_DEVICES: _NONE,
        DeviceInfo.QUEUE_ON_DEVICE_PREFERRED_SIZE: _NONE,
        DeviceInfo.QUEUE_ON_DEVICE_MAX_SIZE: _NONE,
        DeviceInfo.MAX_ON_DEVICE_QUEUES: _NONE,
        DeviceInfo.MAX_ON_DEVICE_EVENTS: _NONE,
        DeviceInfo.MAX_PIPE_ARGS: _NONE,
        DeviceInfo.PIPE_MAX_ACTIVE_RESERVATIONS: _NONE,
        DeviceInfo.PIPE_MAX_PACKET_SIZE: _NONE,
        DeviceInfo.PIPE_SUPPORT: _NONE,
        DeviceInfo.PARTITION_TYPE: b"",
    }


@Handler
def clRetainDevice(call: Call, device: int) -> None:
    call.check_device(device)


@Handler
def clReleaseDevice(call: Call, device: int) -> None:
    call.check_device(device)


@Handler
def clGetHostTimer(call: Call, device: int, host: int) -> None:
    call.check_device(device)
    call.peer.write(host, word(time.monotonic_ns()))


@Handler
def clGetDeviceAndHostTimer(call: Call, device: int, on_device: int, host: int) -> None:
    call.check_device(device)
    now = word(time.monotonic_ns())  # Events are timed by the host's clock.
    call.peer.write(on_device, now)
    call.peer.write(host, now)


@Handler
def clUnloadCompiler(call: Call) -> None:
    """The compilers are the daemon's."""


@Handler
def clUnloadPlatformCompiler(call: Call, platform: int) -> None:
    _check_platform(call, platform)


def _address_of(call: Call, name: int) -> int:
    number = BY_ADDRESS.get(call.peer.string(name).decode(errors="replace"))
    return 0 if number is None else call.peer.function_address(number)


@Locator
def clGetExtensionFunctionAddress(call: Call, name: int) -> int:
    return _address_of(call, name)


@Locator
def clGetExtensionFunctionAddressForPlatform(call: Call, platform: int, name: int) -> int:
    require(platform == call.peer.platform, Code.INVALID_PLATFORM)
    return _address_of(call, name)
