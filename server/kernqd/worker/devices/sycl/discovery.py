"""Loads the SYCL runtime and lists the devices that kernq can use."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any, NamedTuple

from kernq.errors import Error, Reason
from kernqd import intel_runtime
from kernqd.protocol.hardware import DeviceInfo, Form
from kernqd.worker.devices.sycl import native

_MAX_RANGE = 2**31 - 1  # dpctl is built for ids that fit an int, and that bounds the product too
_MAX_GROUPS = 2**62  # a sliceable kernel's own ids have 64 bits


class Cores(NamedTuple):
    """A GPU's Xe cores, each of which runs whole groups. SYCL counts their execution units."""

    number: int
    threads: int  # that each holds at once


@functools.cache
def runtime() -> Any:
    """Return the `dpctl` package, with its `memory` and `program` modules."""
    try:
        intel_runtime.register_cpu_driver()
        intel_runtime.keep_threads_from_spinning()
        intel_runtime.avoid_faulty_optimisations()
        importlib.import_module("dpctl.memory")
        importlib.import_module("dpctl.program")
    except (ImportError, OSError) as error:
        raise Error(
            Reason.UNAVAILABLE, f"dpctl cannot be loaded ({error}). Install kernq[sycl]."
        ) from error
    return importlib.import_module("dpctl")


def discover() -> list[DeviceInfo]:
    if not _devices():
        raise Error(
            Reason.UNAVAILABLE,
            "SYCL finds neither an Intel GPU nor the CPU device. Install kernq[sycl] on an x86-64 "
            "machine, and check that ONEAPI_DEVICE_SELECTOR does not hide them.",
            none_listed=1,
        )
    return [_describe(index, device) for index, device in enumerate(_devices())]


def find(info: DeviceInfo) -> Any:
    """Return the `SyclDevice` that `discover` described, perhaps in another process."""
    devices = _devices()
    if info.index >= len(devices) or devices[info.index].name.strip() != info.name:
        raise Error(
            Reason.UNAVAILABLE,
            f"{info.name} is no longer SYCL device {info.index}. Restart the daemon.",
        )
    return devices[info.index]


def cores(gpu: Any) -> Cores:
    facts = importlib.import_module("dpctl.utils").intel_device_info(gpu)
    units, threads = (
        facts.get("gpu_eu_count_per_subslice", 8),
        facts.get("gpu_hw_threads_per_eu", 8),
    )
    return Cores(math.ceil(gpu.max_compute_units / units), units * threads)


@functools.cache
def _devices() -> list[Any]:
    def listed(backend: str, device_type: str) -> list[Any]:
        return [
            device
            for device in runtime().get_devices(backend=backend, device_type=device_type)
            if "Intel" in device.sycl_platform.vendor
            and device.has_aspect_usm_device_allocations
            and device.has_aspect_usm_host_allocations
        ]

    # Most GPUs are offered by both drivers, and the oldest by OpenCL alone.
    gpus = listed("level_zero", "gpu")
    names = {gpu.name for gpu in gpus}
    gpus += [gpu for gpu in listed("opencl", "gpu") if gpu.name not in names]
    gpus.sort(key=lambda gpu: gpu.max_compute_units, reverse=True)
    return gpus + listed("opencl", "cpu")[:1]


def _describe(index: int, device: Any) -> DeviceInfo:
    depth, height, width = device.max_work_item_sizes3d  # SYCL puts the fastest dimension last
    return DeviceInfo(
        backend="sycl",
        index=index,
        name=device.name.strip(),
        is_gpu=device.is_gpu,
        form=Form.SPIRV,
        architecture="",
        driver=f"{device.backend.name} {device.driver_version}, dpctl {runtime().__version__}",
        memory=device.global_mem_size,
        max_allocation=device.max_mem_alloc_size,
        compute_units=cores(device).number if device.is_gpu else device.max_compute_units,
        max_group=device.max_work_group_size,
        max_local_size=(width, height, depth),
        local_memory=device.local_mem_size,
        max_groups=(_MAX_GROUPS, _MAX_GROUPS, _MAX_GROUPS),
        max_box=(_MAX_RANGE, _MAX_RANGE, _MAX_RANGE),
        max_slice_items=_MAX_RANGE,
        fp64=device.has_aspect_fp64,
        fp16=device.has_aspect_fp16,
        cache_bytes=device.global_mem_cache_size,
        cache_line=device.global_mem_cache_line_size,
        sub_group_sizes=tuple(device.sub_group_sizes),
        integrated=device.is_gpu and native.is_integrated(device),
        # An Intel GPU caches what it reads of the host's memory until the kernel ends.
        stoppable=not device.is_gpu,
        build_settings="" if device.is_gpu else intel_runtime.build_settings(),
    )
