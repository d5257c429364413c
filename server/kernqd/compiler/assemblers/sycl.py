"""A trial of the SYCL driver's build."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from kernq.errors import Error, Reason
from kernqd.compiler.assemblers import too_much_private
from kernqd.compiler.ir import spirv
from kernqd.compiler.ir.spirv.demands import Demands
from kernqd.protocol.hardware import DeviceInfo
from kernqd.protocol.pausing import SHORT_SUFFIX
from kernqd.worker.devices.sycl.building import Program
from kernqd.worker.devices.sycl.discovery import cores, find, runtime
from kernqd.worker.devices.sycl.images import Image
from kernqd.worker.devices.sycl.machine_code import machine_code_of

_CPU_LANES = 16  # at least so many work-items share a thread's stack


def assemble(device: DeviceInfo, code: bytes, original: bytes, options: Sequence[str]) -> bytes:
    """Try the build, and return an encoded `Image`. A GPU's worker must build it again."""
    queue, demands = _trial_queue(device), spirv.demands_of(original)
    _check_sub_groups(device, demands, queue.sycl_device.sub_group_sizes)
    symbols = [signature.symbol for signature in spirv.signatures(original)]
    if not device.is_gpu:
        # A huge array's initial value would sink the build. A sliceable kernel has it twice.
        _check_room(device, symbols[0], demands.private_bytes, _stack(2 * demands.private_bytes))
    # Only its optimiser makes loops of recursion, and on a CPU sub-groups of more than one.
    if demands.recursive or (demands.uses_sub_groups and not device.is_gpu):
        options = [option for option in options if option != "-cl-opt-disable"]
    code = spirv.make_plain(code)
    image = Image(code if device.is_gpu else spirv.for_the_cpu_driver(code), " ".join(options))
    try:
        program = Program(queue, image)
    except Error as error:
        log = error.details["log"]
        if demands.recursive and (not log or "recurs" in log.lower()):
            raise _recursion(device, demands.recursive, log) from None
        raise
    entries = spirv.entry_points(code)
    for symbol in symbols:
        for entry in entries & {symbol, symbol + SHORT_SUFFIX}:
            _check_private(device, symbol, program.kernel(entry), demands)
    if not device.is_gpu:
        image = structs.replace(image, machine_code=machine_code_of(program.kernel(symbols[0])))
    return image.encode()


def _check_sub_groups(device: DeviceInfo, demands: Demands, sizes: list[int]) -> None:
    for symbol, size in demands.sub_group_sizes.items():
        # A GPU's explicit SIMD kernels say 1.
        if size not in sizes and not (device.is_gpu and size == 1):
            raise Error(
                Reason.UNSUPPORTED,
                f"Kernel '{symbol}' requires sub-groups of {size}, and {device.name} has them of "
                f"{', '.join(map(str, sizes))}.\nRequire one of those sizes, or none.",
                sub_group_sizes=sizes,
            )


def _recursion(device: DeviceInfo, functions: list[str], log: str) -> Error:
    names = " and ".join(f"'{name}'" for name in functions if name) or "a function"
    summary = (
        f"The kernel uses recursion, in {names}, and {device.name} cannot run that.\n"
        "Write a loop instead, with a small private array as its stack if it needs one."
    )
    return Error(Reason.COMPILE_FAILED, summary, log=log)


def _check_private(device: DeviceInfo, symbol: str, kernel: Any, demands: Demands) -> None:
    """With no room for it the CPU's driver runs nothing and reports success, and a GPU's aborts."""
    if device.is_gpu:
        # Its figure is for one hardware thread, and wraps at 32 bits.
        declared, gpu = demands.private_bytes * kernel.max_sub_group_size, cores(find(device))
        each = declared if declared >> 32 else kernel.private_mem_size
        needed = each * gpu.threads * gpu.number
    else:
        needed = _stack(kernel.private_mem_size, demands.sub_group_sizes.get(symbol, 0))
    # The driver's figure counts each copy that inlining made, which the user cannot know of.
    _check_room(device, symbol, demands.private_bytes or kernel.private_mem_size, needed)


def _stack(private_bytes: int, sub_group_size: int = 0) -> int:
    """Return what the CPU's driver allocates for each of its threads."""
    return private_bytes * max(sub_group_size, _CPU_LANES) * 4 // 3


def _check_room(device: DeviceInfo, symbol: str, declared: int, needed: int) -> None:
    room = device.memory if device.is_gpu else device.memory // 2
    if needed > room:
        raise too_much_private(device, symbol, declared, declared * room // needed)


@functools.cache
def _trial_queue(device: DeviceInfo) -> Any:
    return runtime().SyclQueue(find(device))
