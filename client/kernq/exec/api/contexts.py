"""Contexts and command queues. All of a process's share one heap and one timeline."""

from __future__ import annotations

from kernq.exec.api.calls import (
    U32,
    Call,
    Creator,
    Handler,
    Query,
    counters,
    pairs,
    pick,
    uint,
    word,
)
from kernq.exec.api.objects import OUT_OF_ORDER, PROFILING, Context, Queue
from kernq.exec.api.platform import check_device_type
from kernq.exec.codes import Code, require
from kernq.exec.constants import ContextInfo, QueueInfo
from kernq.exec.peer import ONCE, REPEAT_ALIKE

_ON_DEVICE = 0b1100

clRetainContext, clReleaseContext = counters(Context, "Context")
clRetainCommandQueue, clReleaseCommandQueue = counters(Queue, "CommandQueue")


def _new_context(call: Call, properties: int, notify: int, data: int) -> int:
    listed = call.properties(properties)
    platform = pairs(
        listed, (ContextInfo.PLATFORM, ContextInfo.INTEROP_USER_SYNC), Code.INVALID_PROPERTY
    ).get(ContextInfo.PLATFORM)
    require(platform in (None, call.peer.platform), Code.INVALID_PLATFORM)
    require(notify or not data)
    return call.adopt(Context(listed))


@Creator
def clCreateContext(
    call: Call, properties: int, count: U32, devices: int, notify: int, data: int
) -> int:
    require(count)
    call.check_devices(count, devices)
    return _new_context(call, properties, notify, data)


@Creator
def clCreateContextFromType(call: Call, properties: int, type: int, notify: int, data: int) -> int:
    check_device_type(type)
    return _new_context(call, properties, notify, data)


@Query
def clGetContextInfo(call: Call, context: Context, name: U32) -> bytes | str:
    answers = {
        ContextInfo.REFERENCE_COUNT: uint(context.count),
        ContextInfo.DEVICES: word(call.peer.device),
        ContextInfo.PROPERTIES: word(*context.properties),
        ContextInfo.NUM_DEVICES: uint(1),
    }
    return pick(answers, name)


@Handler
def clSetContextDestructorCallback(call: Call, context: Context, notify: int, data: int) -> None:
    require(notify)
    context.destructors = [*context.destructors, (notify, data)]


@Handler
def clGetSupportedImageFormats(
    call: Call, context: Context, flags: int, type: U32, room: U32, formats: int, count: int
) -> None:
    require(room or not formats)
    call.give(count, uint(0))


def _new_queue(call: Call, context: Context, device: int, flags: int, listed: list[int]) -> int:
    call.check_device(device)
    require(not flags & ~(OUT_OF_ORDER | PROFILING | _ON_DEVICE))
    require(not flags & _ON_DEVICE, Code.INVALID_QUEUE_PROPERTIES)
    return call.adopt(Queue(context, flags, listed))


@Creator
def clCreateCommandQueue(call: Call, context: Context, device: int, flags: int) -> int:
    return _new_queue(call, context, device, flags, [])


@Creator
def clCreateCommandQueueWithProperties(
    call: Call, context: Context, device: int, properties: int
) -> int:
    listed = call.properties(properties)
    given = pairs(listed, (QueueInfo.PROPERTIES, QueueInfo.SIZE), Code.INVALID_VALUE)
    return _new_queue(call, context, device, given.get(QueueInfo.PROPERTIES, 0), listed)


@Query
def clGetCommandQueueInfo(call: Call, queue: Queue, name: U32) -> bytes | str:
    require(name != QueueInfo.SIZE, Code.INVALID_COMMAND_QUEUE)
    call.repeat = ONCE if name == QueueInfo.REFERENCE_COUNT else REPEAT_ALIKE
    answers = {
        QueueInfo.CONTEXT: word(queue.context.handle),
        QueueInfo.DEVICE: word(call.peer.device),
        QueueInfo.REFERENCE_COUNT: uint(queue.count),
        QueueInfo.PROPERTIES: word(queue.flags),
        QueueInfo.DEVICE_DEFAULT: word(0),
        QueueInfo.PROPERTIES_ARRAY: word(*queue.properties),
    }
    return pick(answers, name)
