"""Unified shared memory, as `cl_intel_unified_shared_memory` defines it."""

from __future__ import annotations

from functools import partial

from kernq.exec import moves
from kernq.exec.api.buffers import allocate
from kernq.exec.api.calls import U32, Call, Creator, Handler, Order, Query, pick, uint, word
from kernq.exec.api.objects import Context, Queue
from kernq.exec.api.transfers import at_pointer, check_apart, read_pattern
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import Command, MemInfo
from kernq.exec.memory import MOST_ALIGNMENT, Kind
from kernq.exec.timeline import Event

_TYPES = {
    Kind.HOST: MemInfo.TYPE_HOST_INTEL,
    Kind.DEVICE: MemInfo.TYPE_DEVICE_INTEL,
    Kind.SHARED: MemInfo.TYPE_SHARED_INTEL,
}


def _new(call: Call, context: Context, kind: Kind, properties: int, size: int, align: int) -> int:
    require(align.bit_count() <= 1)
    if align > MOST_ALIGNMENT:
        why = f"The alignment {align:,} is too large.\nAsk for at most {MOST_ALIGNMENT:,} bytes."
        raise Refused(Code.INVALID_VALUE, why)
    listed = call.properties(properties)  # All are hints.
    allocation = allocate(call, size, kind, align)
    allocation.owner = context
    allocation.flags = dict(zip(listed[::2], listed[1::2], strict=False)).get(
        MemInfo.ALLOC_FLAGS_INTEL, 0
    )
    return allocation.address


@Creator
def clHostMemAllocINTEL(
    call: Call, context: Context, properties: int, size: int, align: U32
) -> int:
    return _new(call, context, Kind.HOST, properties, size, align)


@Creator
def clDeviceMemAllocINTEL(
    call: Call, context: Context, device: int, properties: int, size: int, align: U32
) -> int:
    call.check_device(device)
    call.process.setup.has_device_usm.set()
    return _new(call, context, Kind.DEVICE, properties, size, align)


@Creator
def clSharedMemAllocINTEL(
    call: Call, context: Context, device: int, properties: int, size: int, align: U32
) -> int:
    call.check_device(device, optional=True)
    return _new(call, context, Kind.SHARED, properties, size, align)


def _free(call: Call, address: int) -> None:
    """A launch that is still to run may reach it through a stored pointer, so it goes in order."""
    if not address:
        return
    heap, timeline = call.process.heap, call.process.timeline
    allocation = heap.find(address)
    if not allocation or allocation.address != address:
        raise Refused(Code.INVALID_VALUE, f"{address:#x} is no USM allocation, or is freed twice.")
    heap.forget(allocation)
    timeline.watch(timeline.marker(), partial(heap.retire, allocation))
    del allocation
    heap.collect(call.thread)


@Handler
def clMemFreeINTEL(call: Call, context: Context, address: int) -> None:
    _free(call, address)


@Handler
def clMemBlockingFreeINTEL(call: Call, context: Context, address: int) -> None:
    _free(call, address)
    call.awaited, call.failure = call.process.timeline.marker(), 0


@Query
def clGetMemAllocInfoINTEL(call: Call, context: Context, address: int, name: U32) -> bytes | str:
    found = call.process.heap.find(address)
    if found and (found.owner is not context or address == found.address + found.size):
        found = None
    answers = {
        MemInfo.ALLOC_TYPE_INTEL: uint(_TYPES[found.kind] if found else MemInfo.TYPE_UNKNOWN_INTEL),
        MemInfo.ALLOC_BASE_PTR_INTEL: word(found.address if found else 0),
        MemInfo.ALLOC_SIZE_INTEL: word(found.size if found else 0),
        MemInfo.ALLOC_DEVICE_INTEL: word(
            call.peer.device if found and found.kind is not Kind.HOST else 0
        ),
        MemInfo.ALLOC_FLAGS_INTEL: word(found.flags if found else 0),
    }
    return pick(answers, name)


@Handler
def clEnqueueMemcpyINTEL(
    call: Call, queue: Queue, blocking: U32, to: int, start: int, size: int, order: Order
) -> None:
    source, target = at_pointer(call, start, size), at_pointer(call, to, size)
    if source == target:  # Libraries count on a copy onto itself.
        size = 0
    check_apart(source, target, size)
    call.enqueue(
        queue, order, Command.MEMCPY_INTEL, moves.copy(call.peer, source, target, size), blocking
    )


@Handler
def clEnqueueMemFillINTEL(
    call: Call, queue: Queue, to: int, pattern: int, length: int, size: int, order: Order
) -> None:
    value = read_pattern(call, pattern, length, size)
    call.enqueue(
        queue,
        order,
        Command.MEMFILL_INTEL,
        moves.fill(call.peer, at_pointer(call, to, size), size, value),
    )


@Handler
def clEnqueueMemsetINTEL(
    call: Call, queue: Queue, to: int, byte: U32, size: int, order: Order
) -> None:
    command = moves.fill(call.peer, at_pointer(call, to, size), size, bytes([byte & 0xFF]))
    call.enqueue(queue, order, Command.MEMFILL_INTEL, command)


@Handler
def clEnqueueMigrateMemINTEL(
    call: Call, queue: Queue, address: int, size: int, flags: int, order: Order
) -> None:
    call.enqueue(queue, order, Command.MIGRATEMEM_INTEL, Event())


@Handler
def clEnqueueMemAdviseINTEL(
    call: Call, queue: Queue, address: int, size: int, advice: U32, order: Order
) -> None:
    call.enqueue(queue, order, Command.MEMADVISE_INTEL, Event())
