"""Buffers and sub-buffers."""

from __future__ import annotations

import gc
from functools import partial

import numpy as np

from kernq.errors import Error, Reason
from kernq.exec.api.calls import U32, Call, Creator, Handler, Query, counters, pick, uint, word
from kernq.exec.api.objects import Context, Memory
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import BufferCreateType, MemInfo
from kernq.exec.device import CHUNK, SEARCHED, Device
from kernq.exec.memory import ALIGNMENT, Allocation, Kind
from kernq.exec.peer import Bytes
from kernq.exec.timeline import Event
from kernq.wire.units import counted

_READ_WRITE, _WRITE_ONLY, _READ_ONLY, _USE_HOST, _ALLOC_HOST, _COPY_HOST = (
    1 << n for n in range(6)
)
HOST_WRITE_ONLY, HOST_READ_ONLY, HOST_NO_ACCESS = 1 << 7, 1 << 8, 1 << 9
_ACCESS = _READ_WRITE | _WRITE_ONLY | _READ_ONLY
_HOST_ACCESS = HOST_WRITE_ONLY | HOST_READ_ONLY | HOST_NO_ACCESS
_HOST_POINTER = _USE_HOST | _ALLOC_HOST | _COPY_HOST
_SMALL = 1 << 16

clRetainMemObject, clReleaseMemObject = counters(Memory, "MemObject")


def allocate(call: Call, size: int, kind: Kind, alignment: int = 0) -> Allocation:
    """If there is no room, wait for the commands that hold released memory, and try again."""
    process = call.process
    require(size, Code.INVALID_BUFFER_SIZE)
    if size > (most := process.setup.device.memory):
        raise Refused(
            Code.INVALID_BUFFER_SIZE,
            f"An allocation of {size:,} bytes is larger than the device's {most:,}.\n"
            "Check the size, or work on a part at a time.",
        )
    try:
        return process.heap.allocate(call.thread, size, kind, alignment)
    except Error as error:
        if error.reason is not Reason.MEMORY_LIMIT:
            raise
    process.timeline.settle()
    gc.collect()  # A frame in a cycle may hold an allocation.
    process.heap.collect(call.thread, thoroughly=True)
    return process.heap.allocate(call.thread, size, kind, alignment)


def check_within(offset: int, size: int, whole: int) -> None:
    if offset + size > whole:
        raise Refused(
            Code.INVALID_VALUE,
            f"{counted(size, 'byte')} at offset {offset:,} run past the end of an allocation of "
            f"{whole:,}.\nCheck the size, which is in bytes.",
        )


def _check_flags(flags: int, allowed: int) -> None:
    require(not flags & ~allowed)
    require(all((flags & group).bit_count() <= 1 for group in (_ACCESS, _HOST_ACCESS)))
    require(not flags & _USE_HOST or flags & _HOST_POINTER == _USE_HOST)


def _new_buffer(call: Call, context: Context, flags: int, size: int, host: int) -> Memory:
    _check_flags(flags, _ACCESS | _HOST_ACCESS | _HOST_POINTER)
    require(bool(host) == bool(flags & (_USE_HOST | _COPY_HOST)), Code.INVALID_HOST_PTR)
    allocation = allocate(call, size, Kind.BUFFER)
    for at in range(0, size, CHUNK) if host else ():
        data = call.peer.load(host + at, np.empty(min(CHUNK, size - at), np.uint8))
        if data.size > _SMALL:
            call.process.strays.look_at(data[:SEARCHED])
            allocation.view(at, data.size).write(data)
        else:  # A call of its own would cost a round trip, and wait for the block's other users.
            call.process.timeline.add(Event(partial(_upload, allocation, at, data)), ())
    return Memory(context, allocation, flags, range(size), host if flags & _USE_HOST else 0)


def _upload(allocation: Allocation, at: int, data: Bytes, device: Device) -> None:
    device.write(allocation.view(at, data.size), data)


@Creator
def clCreateBuffer(call: Call, context: Context, flags: int, size: int, host: int) -> int:
    return call.adopt(_new_buffer(call, context, flags, size, host))


@Creator
def clCreateBufferWithProperties(
    call: Call, context: Context, properties: int, flags: int, size: int, host: int
) -> int:
    require(len(listed := call.properties(properties)) <= 1, Code.INVALID_PROPERTY)
    memory = _new_buffer(call, context, flags, size, host)
    memory.properties = listed
    return call.adopt(memory)


@Creator
def clCreateSubBuffer(call: Call, parent: Memory, flags: int, type: U32, region: int) -> int:
    require(not parent.parent, Code.INVALID_MEM_OBJECT)
    _check_flags(flags, _ACCESS | _HOST_ACCESS)
    for group, narrowest in ((_ACCESS, 0), (_HOST_ACCESS, HOST_NO_ACCESS)):
        limit = parent.flags & group & ~_READ_WRITE
        require(not limit or flags & group in (0, limit, narrowest))
        flags |= 0 if flags & group else parent.flags & group
    require(type == BufferCreateType.REGION and region)
    start, size = call.words(region, 2)
    require(size, Code.INVALID_BUFFER_SIZE)
    check_within(start, size, parent.size)
    if start % ALIGNMENT:
        raise Refused(
            Code.MISALIGNED_SUB_BUFFER_OFFSET,
            f"A sub-buffer starts at byte {start:,}, which is no multiple of {ALIGNMENT}.\n"
            "Start it at a multiple, or pass the whole buffer and an offset.",
        )
    flags, host = flags | parent.flags & _HOST_POINTER, parent.host and parent.host + start
    return call.adopt(Memory(parent, parent.allocation, flags, range(start, start + size), host))


@Query
def clGetMemObjectInfo(call: Call, memory: Memory, name: U32) -> bytes | str:
    answers = {
        MemInfo.TYPE: uint(MemInfo.OBJECT_BUFFER),
        MemInfo.FLAGS: word(memory.flags),
        MemInfo.SIZE: word(memory.size),
        MemInfo.HOST_PTR: word(memory.host),
        MemInfo.MAP_COUNT: uint(len(memory.maps)),
        MemInfo.REFERENCE_COUNT: uint(memory.count),
        MemInfo.CONTEXT: word(memory.context.handle),
        MemInfo.ASSOCIATED_MEMOBJECT: word(memory.parent.handle if memory.parent else 0),
        MemInfo.OFFSET: word(memory.offset),
        MemInfo.USES_SVM_POINTER: uint(0),
        MemInfo.PROPERTIES: word(*memory.properties),
    }
    return pick(answers, name)


@Handler
def clSetMemObjectDestructorCallback(call: Call, memory: Memory, notify: int, data: int) -> None:
    require(notify)
    memory.destructors = [*memory.destructors, (notify, data)]
