"""Several allocations behind one range of addresses, which costs a kernel nothing."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from kernq.errors import Reason
from kernqd.worker.devices.cuda.driver import checked
from kernqd.worker.devices.cuda.memory import Allocation, Heap


def page_bytes(device: Any) -> int:
    """The size of which each part must be a multiple, or 0 if the device cannot map memory."""
    supported = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    if not checked(cu.cuDeviceGetAttribute(supported, device), Reason.UNAVAILABLE):
        return 0
    least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    status, size = cu.cuMemGetAllocationGranularity(_properties(int(device)), least)
    return int(size) if status == cu.CUresult.CUDA_SUCCESS else 0


class Joined(Allocation):
    def __init__(self, heap: Heap, ordinal: int, size: int, part: int, page: int) -> None:
        checked(cu.cuCtxSetCurrent(heap.context))
        self._ordinal, self._part, self._reserved = ordinal, part - part % page, size + -size % page
        super().__init__(heap, int(checked(cu.cuMemAddressReserve(self._reserved, 0, 0, 0))), size)
        self._parts: list[tuple[int, int]] = []  # the address and size of each that is mapped
        try:
            self.resize(size)
        except BaseException:
            self.free()
            raise

    def resize(self, size: int) -> None:
        checked(cu.cuCtxSetCurrent(self._heap.context))
        before, wanted = len(self._parts), -(-size // self._part)
        self._unmap_from(wanted)
        try:
            for start in range(before * self._part, wanted * self._part, self._part):
                self._map(self.address + start, min(self._part, self._reserved - start))
        except BaseException:
            self._unmap_from(before)
            raise

    def free(self) -> None:
        if self.address:
            self.resize(0)
            address, self.address, self._size = self.address, 0, 0
            checked(cu.cuMemAddressFree(address, self._reserved))

    def _map(self, address: int, size: int) -> None:
        handle = checked(cu.cuMemCreate(size, _properties(self._ordinal), 0))
        try:
            checked(cu.cuMemMap(address, size, 0, handle, 0))
            self._parts.append((address, size))
        finally:
            checked(cu.cuMemRelease(handle))  # The mapping keeps the memory.
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self._ordinal
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(cu.cuMemSetAccess(address, size, [access], 1))

    def _unmap_from(self, count: int) -> None:
        while len(self._parts) > count:
            checked(cu.cuMemUnmap(*self._parts.pop()))


def _properties(ordinal: int) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    return properties
