"""Reading, writing, copying, filling and mapping buffers."""

from __future__ import annotations

import numpy as np

from kernq.exec import moves
from kernq.exec.api import rectangles
from kernq.exec.api.buffers import HOST_NO_ACCESS, HOST_READ_ONLY, HOST_WRITE_ONLY, check_within
from kernq.exec.api.calls import U32, Call, Creator, Handler, Order
from kernq.exec.api.objects import Memory, Queue
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import Command
from kernq.exec.moves import Place, Rectangle
from kernq.exec.timeline import Event
from kernq.wire.units import counted

_NOT_READ, _NOT_WRITTEN = HOST_WRITE_ONLY | HOST_NO_ACCESS, HOST_READ_ONLY | HOST_NO_ACCESS
_MAP_READ, _MAP_WRITE, _MAP_INVALIDATE = 1, 2, 4


def at_pointer(call: Call, address: int, size: int) -> Place:
    """Find the bytes behind a pointer, which may be to USM or to the program's own memory."""
    require(address)
    allocation = call.process.heap.find(address)
    if allocation is None:
        for end in (address, address + size - 1) if size else ():
            call.peer.read(end, 1)
        return Place(None, address)
    check_within(offset := address - allocation.address, size, allocation.size)
    return Place(allocation, offset)


def _in_buffer(queue: Queue, memory: Memory, offset: int, size: int, barred: int = 0) -> Place:
    require(memory.context is queue.context, Code.INVALID_CONTEXT)
    check_within(offset, size, memory.size)
    require(not memory.flags & barred, Code.INVALID_OPERATION)
    return Place(memory.allocation, memory.offset + offset)


def check_apart(source: Place, target: Place, size: int) -> None:
    if source.allocation is target.allocation and (gap := abs(source.at - target.at)) < size:
        raise Refused(
            Code.MEM_COPY_OVERLAP,
            f"The source and the target overlap: they have {counted(size, 'byte')}, and start "
            f"{gap:,} apart.\nCopy by way of another allocation.",
        )


@Handler
def clEnqueueReadBuffer(
    call: Call,
    queue: Queue,
    memory: Memory,
    blocking: U32,
    offset: int,
    size: int,
    host: int,
    order: Order,
) -> None:
    source, target = (
        _in_buffer(queue, memory, offset, size, _NOT_READ),
        at_pointer(call, host, size),
    )
    call.enqueue(
        queue, order, Command.READ_BUFFER, moves.copy(call.peer, source, target, size), blocking
    )


@Handler
def clEnqueueWriteBuffer(
    call: Call,
    queue: Queue,
    memory: Memory,
    blocking: U32,
    offset: int,
    size: int,
    host: int,
    order: Order,
) -> None:
    target = _in_buffer(queue, memory, offset, size, _NOT_WRITTEN)
    command = moves.copy(call.peer, at_pointer(call, host, size), target, size)
    call.enqueue(queue, order, Command.WRITE_BUFFER, command, blocking)


@Handler
def clEnqueueCopyBuffer(
    call: Call,
    queue: Queue,
    first: Memory,
    second: Memory,
    first_at: int,
    second_at: int,
    size: int,
    order: Order,
) -> None:
    source = _in_buffer(queue, first, first_at, size)
    target = _in_buffer(queue, second, second_at, size)
    check_apart(source, target, size)
    call.enqueue(queue, order, Command.COPY_BUFFER, moves.copy(call.peer, source, target, size))


def read_pattern(call: Call, pattern: int, length: int, *multiples: int) -> bytes:
    require(pattern and length.bit_count() == 1 and length <= 128)
    require(not any(multiple % length for multiple in multiples))
    return call.read(pattern, length)


@Handler
def clEnqueueFillBuffer(
    call: Call,
    queue: Queue,
    memory: Memory,
    pattern: int,
    length: int,
    offset: int,
    size: int,
    order: Order,
) -> None:
    target = _in_buffer(queue, memory, offset, size)
    value = read_pattern(call, pattern, length, offset, size)
    call.enqueue(queue, order, Command.FILL_BUFFER, moves.fill(call.peer, target, size, value))


def _rectangle(call: Call, origin: int, region: int, row_pitch: int, slice_pitch: int) -> Rectangle:
    """Read a rectangle, whose place is only an offset so far."""
    require(origin and region)
    (x, y, z), sizes = call.words(origin, 3), call.words(region, 3)
    row_pitch = row_pitch or sizes[0]
    slice_pitch = slice_pitch or sizes[1] * row_pitch
    require(all(sizes) and row_pitch >= sizes[0] and slice_pitch >= sizes[1] * row_pitch)
    return Rectangle(
        Place(None, z * slice_pitch + y * row_pitch + x), sizes, row_pitch, slice_pitch
    )


def _of_buffer(queue: Queue, memory: Memory, shape: Rectangle, barred: int = 0) -> Rectangle:
    return shape._replace(place=_in_buffer(queue, memory, shape.place.at, shape.extent, barred))


def _of_host(call: Call, host: int, shape: Rectangle) -> Rectangle:
    require(host)
    return shape._replace(place=at_pointer(call, host + shape.place.at, shape.extent))


@Handler
def clEnqueueReadBufferRect(
    call: Call,
    queue: Queue,
    memory: Memory,
    blocking: U32,
    origin: int,
    host_origin: int,
    region: int,
    row: int,
    slice: int,
    host_row: int,
    host_slice: int,
    host: int,
    order: Order,
) -> None:
    source = _of_buffer(queue, memory, _rectangle(call, origin, region, row, slice), _NOT_READ)
    target = _of_host(call, host, _rectangle(call, host_origin, region, host_row, host_slice))
    call.enqueue(
        queue,
        order,
        Command.READ_BUFFER_RECT,
        rectangles.copy(call, queue.context, source, target),
        blocking,
    )


@Handler
def clEnqueueWriteBufferRect(
    call: Call,
    queue: Queue,
    memory: Memory,
    blocking: U32,
    origin: int,
    host_origin: int,
    region: int,
    row: int,
    slice: int,
    host_row: int,
    host_slice: int,
    host: int,
    order: Order,
) -> None:
    target = _of_buffer(queue, memory, _rectangle(call, origin, region, row, slice), _NOT_WRITTEN)
    source = _of_host(call, host, _rectangle(call, host_origin, region, host_row, host_slice))
    call.enqueue(
        queue,
        order,
        Command.WRITE_BUFFER_RECT,
        rectangles.copy(call, queue.context, source, target),
        blocking,
    )


@Handler
def clEnqueueCopyBufferRect(
    call: Call,
    queue: Queue,
    first: Memory,
    second: Memory,
    first_origin: int,
    second_origin: int,
    region: int,
    first_row: int,
    first_slice: int,
    second_row: int,
    second_slice: int,
    order: Order,
) -> None:
    source = _of_buffer(
        queue, first, _rectangle(call, first_origin, region, first_row, first_slice)
    )
    shape = _rectangle(call, second_origin, region, second_row, second_slice)
    target = _of_buffer(queue, second, shape)
    if source.place.allocation is target.place.allocation:
        starts = np.sort(np.append(source.starts(), target.starts()))
        require((np.diff(starts) >= source.region[0]).all(), Code.MEM_COPY_OVERLAP)
    call.enqueue(
        queue, order, Command.COPY_BUFFER_RECT, rectangles.copy(call, queue.context, source, target)
    )


@Creator
def clEnqueueMapBuffer(
    call: Call,
    queue: Queue,
    memory: Memory,
    blocking: U32,
    flags: int,
    offset: int,
    size: int,
    order: Order,
) -> int:
    require(size and flags <= _MAP_INVALIDATE)
    writes = flags != _MAP_READ
    barred = _NOT_READ * bool(flags & _MAP_READ) | _NOT_WRITTEN * (flags > _MAP_READ)
    source = _in_buffer(queue, memory, offset, size, barred)
    if not (memory.host or memory.staging):
        memory.staging = call.peer.allocate(call.thread, memory.size)
    address = (memory.host or memory.staging) + offset
    fetched = 0 if flags == _MAP_INVALIDATE else size
    command = moves.copy(call.peer, source, at_pointer(call, address, size), fetched)
    call.enqueue(queue, order, Command.MAP_BUFFER, command, blocking)
    memory.keep_for(command)
    memory.maps.append((address, size, writes))
    return address


@Handler
def clEnqueueUnmapMemObject(
    call: Call, queue: Queue, memory: Memory, address: int, order: Order
) -> None:
    # Where several maps share an address, it is not told which one ends.
    alike = sorted(each for each in memory.maps if each[0] == address)
    require(alike)
    size = max(size * writes for _, size, writes in alike)
    target = _in_buffer(queue, memory, address - (memory.host or memory.staging), size)
    command = moves.copy(call.peer, at_pointer(call, address, size), target, size)
    call.enqueue(queue, order, Command.UNMAP_MEM_OBJECT, command)
    memory.keep_for(command)
    memory.maps.remove(min(alike, key=lambda each: (each[2], each[1])))


@Handler
def clEnqueueMigrateMemObjects(
    call: Call, queue: Queue, count: U32, handles: int, flags: int, order: Order
) -> None:
    require(count and handles and flags <= 0b11)
    for handle in call.words(handles, count):
        _in_buffer(queue, call.find(Memory, handle), 0, 0)
    call.enqueue(queue, order, Command.MIGRATE_MEM_OBJECTS, Event())
