"""How a call's raw arguments reach its handler, and how the result goes back.

A handler's annotations say what its arguments are: `int` is a word, `U32` half of one, a class of
`Object` a handle to one, and `Order` the three with which each enqueue ends.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

from kernq.exec.api.objects import Context, EventObject, Object, Queue
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import Command
from kernq.exec.peer import MOST_ANSWER, ONCE, Callback, Rule, Thread
from kernq.exec.process import Process
from kernq.exec.timeline import Event

U32 = Annotated[int, 32]
Kind = TypeVar("Kind", bound=Object)
Answer = bytes | str | Callable[[], bytes | str]

_LOW = 0xFFFFFFFF


def uint(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *(value & _LOW for value in values))


def word(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


class Order(NamedTuple):
    """The events that a command waits for, and where its own goes."""

    length: int
    events: int
    event: int


class Call:
    __slots__ = ("awaited", "callbacks", "copies", "failure", "peer", "process", "repeat", "waiter")

    def __init__(self, process: Process, waiter: Thread | None) -> None:
        """A call that the shim has repeated has no `waiter`: it has returned already."""
        self.process, self.peer, self.waiter = process, process.peer, waiter
        self.copies: dict[int, bytes] = {}
        self.repeat = ONCE
        self.awaited: Event | None = None
        """The call returns once this has ended, and fails if it does."""
        self.failure: int | None = None
        """What it returns then, if not the event's own code."""
        self.callbacks: Sequence[Callback] = ()
        """These run on the caller's thread, just before it returns."""

    @property
    def thread(self) -> Thread:
        assert self.waiter is not None
        return self.waiter

    def read(self, address: int, size: int) -> bytes:
        return self.peer.read(address, size) if self.waiter else self.copies.get(address, b"")

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}Q", self.read(address, 8 * count))

    def properties(self, address: int) -> list[int]:
        """Read a list of names and values, with the zero that ends it."""
        found: list[int] = []
        while address and not (found and len(found) % 2 and not found[-1]):
            found += self.words(address + 8 * len(found), 1)
        return found

    def give(self, address: int, data: bytes) -> None:
        """Write a result, if the caller wants it."""
        if address:
            self.peer.write(address, data)

    def find(self, kind: type[Kind], handle: int, code: Code | None = None) -> Kind:
        found = self.process.objects.get(handle)
        if type(found) is not kind:
            raise Refused(code or kind.INVALID)
        return found

    def adopt(self, made: Object, handle: int = 0) -> int:
        made.handle = handle or self.peer.new_handle(self.thread)
        self.process.objects[made.handle] = made
        if made.owner:
            made.owner.count += 1
        return made.handle

    def release(self, held: Object | None) -> None:
        while held:
            held.count -= 1
            if held.count:
                return
            del self.process.objects[held.handle]
            held.destroy(self.process)
            if held.destructors:
                farewells = [(notify, held.handle, data) for notify, data in held.destructors]
                self._call_back(farewells[::-1], [each for each in held.held_up if each.unmet])
            held = held.owner

    def _call_back(self, callbacks: Sequence[Callback], after: list[Event]) -> None:
        """The caller cannot wait for commands that a user's event holds up: it may be its own."""
        if not after:
            self.callbacks = [*self.callbacks, *callbacks]
            return
        timeline = self.process.timeline
        marker = timeline.marker(after)
        for callback in callbacks:
            timeline.watch(marker, partial(self.process.call_back, callback))

    def check_device(self, device: int, optional: bool = False) -> None:
        require(device == self.peer.device or (optional and not device), Code.INVALID_DEVICE)

    def check_devices(self, count: int, devices: int) -> None:
        require(bool(count) == bool(devices))
        for device in self.words(devices, count):
            self.check_device(device)

    def events(self, context: Context, count: int, events: int) -> list[Event]:
        require(bool(count) == bool(events), Code.INVALID_EVENT_WAIT_LIST)
        found = [
            self.find(EventObject, handle, Code.INVALID_EVENT_WAIT_LIST)
            for handle in self.words(events, count)
        ]
        require(all(each.context is context for each in found), Code.INVALID_CONTEXT)
        return [each.event for each in found]

    def enqueue(
        self, queue: Queue, order: Order, type: Command, event: Event, blocking: object = False
    ) -> None:
        timeline = self.process.timeline
        needs = self.events(queue.context, *order[:2]) if order.length or order.events else []
        if timeline.failure:
            raise Refused(timeline.failure)
        if order.event:
            handle = self.adopt(EventObject(queue, type, event), 0 if self.waiter else order.event)
            if self.waiter:
                self.give(order.event, word(handle))
            event.timed = queue.profiles
        if blocking:
            event.blocking, self.awaited = True, event
        timeline.add(event, needs, queue.append(event, type, bool(needs)))


class Handler:
    """A function that returns an error code."""

    def __init__(self, function: Callable[..., Any], rule: Rule | None = None) -> None:
        self.name, self.rule, self._function = function.__name__, rule, function
        self._kinds: list[tuple[int, Any]] = []
        self.count = 0
        """Of the C function's parameters that the handler has."""
        for name, kind in get_type_hints(function, include_extras=True).items():
            if name not in ("call", "return"):
                self._kinds.append((self.count, kind))
                self.count += 3 if kind is Order else 1

    def serve(self, call: Call, arguments: Sequence[int], copies: bytes) -> None:
        if copies and self.rule:
            for pointer, length, unit, _ in self.rule.spans:
                if arguments[pointer]:
                    size = (arguments[length] & _LOW) * unit
                    call.copies[arguments[pointer]], copies = copies[:size], copies[size:]
        values: list[Any] = []
        for at, kind in self._kinds:
            if kind is int:
                values.append(arguments[at])
            elif kind is U32:
                values.append(arguments[at] & _LOW)
            elif kind is Order:
                values.append(Order(arguments[at] & _LOW, arguments[at + 1], arguments[at + 2]))
            else:
                values.append(call.find(kind, arguments[at]))
        result = self._function(call, *values)
        if event := call.awaited:
            call.process.timeline.watch(event, partial(self._wake, call, arguments, result, event))
        elif call.waiter:
            self._return(call, arguments, result, 0)

    def refuse(self, call: Call, arguments: Sequence[int], code: Code) -> None:
        call.repeat = ONCE
        if call.waiter:
            self._return(call, arguments, None, code)
            return
        # The program has been told that all was well, so only its later calls can fail.
        process = call.process
        process.messages.say(f"{self.name} failed with CL_{code.name}, after it had returned.")
        process.timeline.fail(code)
        if self.rule and self.rule.event and (handle := arguments[self.rule.event]):
            queue = process.objects.get(arguments[0])
            if isinstance(queue, Queue):
                call.adopt(
                    EventObject(queue, Command.NDRANGE_KERNEL, process.timeline.marker()), handle
                )

    def _wake(self, call: Call, arguments: Sequence[int], result: Any, event: Event) -> None:
        code = event.status if call.failure is None or not event.status else call.failure
        self._return(call, arguments, result, code)

    def _return(self, call: Call, arguments: Sequence[int], result: Any, code: int) -> None:
        call.thread.answer(code or result or 0, call.repeat, call.callbacks)


class Creator(Handler):
    """A function that returns a handle or a pointer, with its error code in a last argument."""

    def _return(self, call: Call, arguments: Sequence[int], result: Any, code: int) -> None:
        if isinstance(result, tuple):
            result, code = result
        elif code:
            result = 0
        with contextlib.suppress(Refused):
            call.give(arguments[self.count], uint(code))
        call.thread.answer(result, callbacks=call.callbacks)


class Locator(Handler):
    """A function that returns a pointer, and has no error code."""

    def _return(self, call: Call, arguments: Sequence[int], result: Any, code: int) -> None:
        call.thread.answer(result or 0)


class Indirect(bytes):
    """An answer that goes where the caller's one pointer says, and not in that pointer's place."""


class Query(Handler):
    """A function that gives bytes through three more arguments: their room, place and size.

    Where its handler sets `repeat`, the answer never changes, and the shim may keep it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        narrow = tuple(at for at, kind in self._kinds if kind is U32)
        self.rule = Rule(keyed=tuple(range(self.count + 1)), narrow=narrow, answer=self.count)

    def _return(self, call: Call, arguments: Sequence[int], result: Any, code: int) -> None:
        repeat = ONCE
        if not code:
            room, place, size = arguments[self.count : self.count + 3]
            data = result.encode() + b"\0" if isinstance(result, str) else result
            try:
                length = 8 if isinstance(data, Indirect) else len(data)
                require(not place or room >= length)
                if place and isinstance(data, Indirect):
                    (place,) = call.words(place, 1)
                call.give(place, data)
                call.give(size, word(length))
                if place and room == length <= MOST_ANSWER:
                    repeat = call.repeat
            except Refused as refusal:
                code = refusal.code
        call.thread.answer(code, repeat)


def repeatable(rule: Rule) -> Callable[[Callable[..., Any]], Handler]:
    """Declare a function that the shim may repeat unanswered, once its handler sets `repeat`."""
    return lambda function: Handler(function, rule)


def pick(answers: Mapping[Any, Answer], name: int) -> bytes | str:
    require(name in answers)
    answer = answers[name]
    return answer() if callable(answer) else answer


def pairs(properties: Sequence[int], known: Iterable[int], code: Code) -> dict[int, int]:
    found = dict(zip(properties[:-1:2], properties[1::2], strict=True))
    require(len(found) == len(properties) // 2 and found.keys() <= set(known), code)
    return found


def counters(kind: type[Object], noun: str, rule: Rule | None = None) -> tuple[Handler, Handler]:
    """Make the functions that retain and release objects of a kind."""

    def retain(call: Call, handle: int) -> None:
        call.find(kind, handle).count += 1
        call.repeat = bool(rule)

    def release(call: Call, handle: int) -> None:
        call.release(call.find(kind, handle))
        call.repeat = bool(rule)
        if call.callbacks:  # They may free memory that a command has yet to use.
            call.awaited, call.failure = call.process.timeline.marker(), 0
        if call.waiter:
            call.process.heap.collect(call.waiter)

    retain.__name__, release.__name__ = f"clRetain{noun}", f"clRelease{noun}"
    return Handler(retain, rule), Handler(release, rule and rule._replace(releases=True))
