"""Loaded modules and their kernels."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cuda.bindings import driver as cu

from kernq.errors import Error, Reason
from kernqd.protocol import ptx_slice
from kernqd.protocol.hardware import DeviceInfo, KernelLimits
from kernqd.protocol.pausing import Frame, aligned
from kernqd.protocol.signature import Signature
from kernqd.worker.devices.cuda.driver import checked
from kernqd.worker.devices.cuda.launch import CudaLaunch, Entry, Lanes
from kernqd.worker.devices.cuda.memory import Heap, Part
from kernqd.worker.devices.cuda.toolkit import REGISTER_STEP
from kernqd.worker.devices.interface import Argument, Grid, LocalMemory

_Attribute = cu.CUfunction_attribute
_WARP = 32

# Local memory that is an argument lies in dynamic shared memory, and the kernel gets its offset.
# This suits OpenCL's widest type, a vector of 16 longs.
_LOCAL_ALIGNMENT = 128

_RESERVED_SHARED = 1024  # in each block, for the driver
_ANY_CARVEOUT = -1
_MANY_WAVES = 16

# A multiprocessor's registers are in four banks, and each warp lives in one of them.
_BANKS = 4
_REGISTERS_PER_BANK = 16384
_MOST_RESIDENT_THREADS = 2048


class CudaModule:
    def __init__(
        self, device: DeviceInfo, heap: Heap, lanes: Lanes, image: bytes, sliceable: bool
    ) -> None:
        self.checksum = zlib.crc32(image)
        self._device = device
        self._heap = heap
        self._context = heap.context
        self._lanes = lanes
        checked(cu.cuCtxSetCurrent(self._context))
        self._module = checked(cu.cuModuleLoadData(image), Reason.UNSUPPORTED)
        self._stamp = self._function(ptx_slice.STAMP_KERNEL) if sliceable else None

    def kernel(self, signature: Signature, frame: Frame | None = None) -> CudaKernel:
        checked(cu.cuCtxSetCurrent(self._context))
        function = self._function(signature.symbol)
        entry = Entry(
            self._context, self._lanes, function, self._stamp, signature.cooperative, frame
        )
        return CudaKernel(self._device, entry, signature)

    def variable(self, symbol: str) -> Part:
        checked(cu.cuCtxSetCurrent(self._context))
        status, address, size = cu.cuModuleGetGlobal(self._module, symbol.encode())
        if status == cu.CUresult.CUDA_ERROR_NOT_FOUND:
            raise Error(Reason.UNSUPPORTED, f"The program has no variable '{symbol}' on the GPU.")
        return Part(self._heap, int(checked((status, address))), int(size))

    def unload(self) -> None:
        checked(cu.cuCtxSetCurrent(self._context))
        checked(cu.cuModuleUnload(self._module))

    def _function(self, symbol: str) -> Any:
        return checked(cu.cuModuleGetFunction(self._module, symbol.encode()), Reason.NOT_FOUND)


class CudaKernel:
    def __init__(self, device: DeviceInfo, entry: Entry, signature: Signature) -> None:
        self._device = device
        self._entry = entry
        self._name = signature.name
        self._sizes = [
            checked(cu.cuFuncGetParamInfo(entry.function, index), Reason.INTERNAL)
            for index in range(len(signature.parameters))
        ]
        self._fits: dict[tuple[int, int, int], tuple[int, int | None]] = {}
        self._dynamic_limit = self._get(_Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)

        max_group = self._get(_Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        registers = self._get(_Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS)
        # The driver reports only the tightest bound. What registers do not explain was declared.
        allocated = max(registers + -registers % REGISTER_STEP, REGISTER_STEP)
        by_registers = _REGISTERS_PER_BANK // (allocated * _WARP) * _BANKS * _WARP
        self.limits = KernelLimits(
            max_group=max_group,
            group_multiple=_WARP,
            sub_group_size=_WARP,
            local_bytes=self._get(_Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES),
            registers=registers,
            declared_max_group=max_group if max_group < min(by_registers, device.max_group) else 0,
            items_per_unit=min(by_registers, _MOST_RESIDENT_THREADS),
        )

    def bind(self, arguments: Sequence[Argument], grid: Grid) -> CudaLaunch:
        values, shared_bytes = _laid_out(arguments, grid.shared_bytes)
        self._check_shared(shared_bytes, grid.shared_bytes)
        pauses, own_bytes = self._entry.frame is not None, shared_bytes
        if self._entry.frame and (scratch := self._entry.frame.scratch_bytes):
            with_scratch = aligned(shared_bytes) + scratch
            pauses = self.limits.local_bytes + with_scratch <= self._device.local_memory
            shared_bytes = with_scratch if pauses else shared_bytes
        grid = replace(grid, shared_bytes=shared_bytes)
        # The driver would read as many bytes as the kernel declares, whatever is there.
        if (sizes := [len(value) for value in values]) != self._sizes:
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"Kernel '{self._name}' takes arguments of {self._sizes} bytes, "
                f"but these have {sizes}.",
            )
        threads = math.prod(grid.local_size)
        wave, carveout = self._fit(threads, grid.shared_bytes, own_bytes)
        if carveout is not None and math.prod(grid.groups) < _MANY_WAVES * wave:
            carveout = _ANY_CARVEOUT
        if self._entry.cooperative and (blocks := math.prod(grid.groups)) > wave:
            raise Error(
                Reason.INVALID_LAUNCH,
                f"Kernel '{self._name}' synchronises the whole grid, so all its blocks must be on "
                f"the GPU at once. {self._device.name} holds {wave} blocks of {threads} threads, "
                f"and this launch has {blocks}.\n"
                f"Use {wave} blocks or fewer, and let each thread loop over several elements.",
                groups=blocks,
                max_groups=wave,
            )
        return CudaLaunch(self._entry, values, grid, wave, pauses, carveout)

    def _fit(self, threads: int, shared_bytes: int, own_bytes: int) -> tuple[int, int | None]:
        """Return the blocks in a wave, and the carve-out to launch with, if it must be said."""
        if (key := (threads, shared_bytes, own_bytes)) not in self._fits:
            checked(cu.cuCtxSetCurrent(self._entry.context))
            self._allow_shared(shared_bytes)
            may_add = self._entry.frame and self._entry.frame.scratch_bytes
            carveout = self._carveout(threads, shared_bytes, own_bytes) if may_add else None
            wave = max(self._resident(threads, shared_bytes), 1) * self._device.compute_units
            self._fits[key] = wave, carveout
        return self._fits[key]

    def _carveout(self, threads: int, shared_bytes: int, own_bytes: int) -> int:
        """Choose the per cent of a unit's fast memory that is to be shared memory, not L1 cache.

        The driver goes up in large steps, so the few bytes that pausing adds can cost much cache.
        A launch of many waves keeps the step of its `own_bytes`, at up to one block in eight.
        """
        self._entry.carve_out(_ANY_CARVEOUT)
        blocks = self._resident(threads, own_bytes)
        used = blocks * (self.limits.local_bytes + own_bytes + _RESERVED_SHARED)
        percent = min(100, 100 * used // (self._device.local_memory + _RESERVED_SHARED))
        self._entry.carve_out(percent)
        kept = self._resident(threads, shared_bytes)
        self._entry.carve_out(_ANY_CARVEOUT)
        return percent if 8 * kept >= 7 * blocks else _ANY_CARVEOUT

    def _resident(self, threads: int, shared_bytes: int) -> int:
        count = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return int(
            checked(count(self._entry.function, threads, shared_bytes), Reason.INVALID_LAUNCH)
        )

    def _check_shared(self, size: int, stated: int) -> None:
        room = self._device.local_memory - self.limits.local_bytes
        if size > room:
            what = f"shared_bytes={size}" if size == stated else f"{size} bytes of local memory"
            raise Error(
                Reason.INVALID_LAUNCH,
                f"{what} is too much for kernel '{self._name}' on {self._device.name}. "
                f"Use {room} or less.",
                max_shared_bytes=room,
            )

    def _allow_shared(self, size: int) -> None:
        """Opt in to more dynamic shared memory than the 48 KiB that a kernel has by default."""
        if size <= self._dynamic_limit:
            return
        limit = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(self._entry.function, limit, size), Reason.INVALID_LAUNCH)
        self._dynamic_limit = size

    def _get(self, attribute: Any) -> int:
        return int(checked(cu.cuFuncGetAttribute(attribute, self._entry.function)))


def _laid_out(arguments: Sequence[Argument], shared_bytes: int) -> tuple[list[bytes], int]:
    """Return each argument's bytes, and the size of dynamic shared memory with their part of it."""
    values = []
    for argument in arguments:
        if isinstance(argument, bytes):
            values.append(argument)
            continue
        if isinstance(argument, LocalMemory):
            word = shared_bytes + -shared_bytes % _LOCAL_ALIGNMENT
            shared_bytes = word + argument.size
        else:
            word = 0 if argument is None else argument.address
        values.append(word.to_bytes(8, "little"))
    return values, shared_bytes
