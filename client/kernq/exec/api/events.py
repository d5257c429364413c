"""Events, and the commands that only order others."""

from __future__ import annotations

from kernq.exec.api.calls import (
    U32,
    Call,
    Creator,
    Handler,
    Order,
    Query,
    counters,
    pick,
    repeatable,
    uint,
    word,
)
from kernq.exec.api.objects import Context, EventObject, Queue
from kernq.exec.codes import Code, require
from kernq.exec.constants import Command, EventInfo, ProfilingInfo
from kernq.exec.functions import NAMES
from kernq.exec.peer import REPEAT_ALIKE, Rule
from kernq.exec.timeline import COMPLETE, SUBMITTED, Event

_NO_ORDER = Order(0, 0, 0)

clRetainEvent, clReleaseEvent = counters(EventObject, "Event", Rule())


@Creator
def clCreateUserEvent(call: Call, context: Context) -> int:
    event = Event()
    event.status = SUBMITTED
    return call.adopt(EventObject(context, Command.USER, event))


@Handler
def clSetUserEventStatus(call: Call, held: EventObject, status: U32) -> None:
    require(held.type == Command.USER, Code.INVALID_EVENT)
    require(status == COMPLETE or status >> 31)
    require(held.event.status == SUBMITTED, Code.INVALID_OPERATION)
    call.process.timeline.set_status(held.event, status and status - (1 << 32))


@Handler
def clSetEventCallback(call: Call, held: EventObject, status: U32, notify: int, data: int) -> None:
    """Callbacks for the earlier states come when the command ends, as the specification allows."""
    require(notify and status <= SUBMITTED)
    process, event = call.process, held.event
    # Its handle must work in the callback, so the shim releases it afterwards.
    held.count += 1
    release = (call.peer.function_address(NAMES.index("clReleaseEvent")), held.handle)

    def call_back() -> None:
        process.call_back((notify, held.handle, event.status or status, data))
        process.call_back(release)

    process.timeline.watch(event, call_back)


@Handler
def clWaitForEvents(call: Call, count: U32, events: int) -> None:
    require(count and events)
    held = [call.find(EventObject, handle) for handle in call.words(events, count)]
    require(all(each.context is held[0].context for each in held), Code.INVALID_CONTEXT)
    waited = [each.event for each in held]
    if len(waited) == 1 and waited[0].status >= COMPLETE:
        call.awaited = waited[0]
    elif any(event.status for event in waited):
        call.awaited = call.process.timeline.add(Event(), waited)
    call.failure = Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST


@Query
def clGetEventInfo(call: Call, held: EventObject, name: U32) -> bytes | str:
    answers = {
        EventInfo.COMMAND_QUEUE: word(held.queue.handle if held.queue else 0),
        EventInfo.COMMAND_TYPE: uint(held.type),
        EventInfo.REFERENCE_COUNT: uint(held.count),
        EventInfo.COMMAND_EXECUTION_STATUS: uint(held.event.status),
        EventInfo.CONTEXT: word(held.context.handle),
    }
    return pick(answers, name)


@Query
def clGetEventProfilingInfo(call: Call, held: EventObject, name: U32) -> bytes | str:
    queued, submitted, started, ended = map(word, held.event.times)
    answers = {
        ProfilingInfo.QUEUED: queued,
        ProfilingInfo.SUBMIT: submitted,
        ProfilingInfo.START: started,
        ProfilingInfo.END: ended,
        ProfilingInfo.COMPLETE: ended,
    }
    answer = pick(answers, name)
    known = held.queue and held.queue.profiles and held.event.status == COMPLETE
    require(known, Code.PROFILING_INFO_NOT_AVAILABLE)
    return answer


@repeatable(Rule(keyed=(0,)))
def clFlush(call: Call, queue: Queue) -> None:
    """Commands start without it."""
    call.repeat = REPEAT_ALIKE


@Handler
def clFinish(call: Call, queue: Queue) -> None:
    call.enqueue(queue, _NO_ORDER, Command.MARKER, Event(), blocking=True)


@Handler
def clEnqueueMarkerWithWaitList(call: Call, queue: Queue, order: Order) -> None:
    call.enqueue(queue, order, Command.MARKER, Event())


@Handler
def clEnqueueBarrierWithWaitList(call: Call, queue: Queue, order: Order) -> None:
    call.enqueue(queue, order, Command.BARRIER, Event())


@Handler
def clEnqueueMarker(call: Call, queue: Queue, event: int) -> None:
    require(event)
    call.enqueue(queue, Order(0, 0, event), Command.MARKER, Event())


@Handler
def clEnqueueBarrier(call: Call, queue: Queue) -> None:
    call.enqueue(queue, _NO_ORDER, Command.BARRIER, Event())


@Handler
def clEnqueueWaitForEvents(call: Call, queue: Queue, count: U32, events: int) -> None:
    require(count and events)
    call.enqueue(queue, Order(count, events, 0), Command.BARRIER, Event())
