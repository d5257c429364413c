"""The objects that handles stand for, as far as more than one module needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from kernq.exec.codes import Code, Refused
from kernq.exec.constants import Command
from kernq.exec.memory import Allocation
from kernq.exec.process import Process
from kernq.exec.timeline import Event

OUT_OF_ORDER, PROFILING = 1, 2


class Object:
    INVALID: ClassVar[Code]
    handle, count = 0, 1
    owner: Object | None = None
    """What it keeps a reference to."""
    destructors: Sequence[tuple[int, int]] = ()
    held_up: Sequence[Event] = ()
    """Its maps and unmaps that had to wait for a user's event, and so may outlive it."""

    def destroy(self, process: Process) -> None:
        """Its last reference has gone."""


class Context(Object):
    INVALID = Code.INVALID_CONTEXT

    def __init__(self, properties: list[int]) -> None:
        self.properties = properties


class Queue(Object):
    INVALID = Code.INVALID_COMMAND_QUEUE

    def __init__(self, context: Context, flags: int, properties: list[int]) -> None:
        self.owner = self.context = context
        self.flags, self.properties, self.profiles = flags, properties, bool(flags & PROFILING)
        self._barrier: list[Event] = []  # the last command that holds up those after it, if any
        self._waiting: list[Event] = []  # those since then that wait for a user's event

    def append(self, event: Event, type: Command, has_wait_list: bool) -> list[Event]:
        """Return the commands that must have their place in the order before this one."""
        earlier = self._barrier
        if not self.flags & OUT_OF_ORDER:
            self._barrier = [event]
            return earlier
        self._waiting = [each for each in self._waiting if each.unmet]
        if type in (Command.MARKER, Command.BARRIER) and not has_wait_list:
            earlier = earlier + self._waiting
        self._waiting.append(event)
        if type == Command.BARRIER:
            self._barrier = [event]
        return earlier


class EventObject(Object):
    INVALID = Code.INVALID_EVENT

    def __init__(self, source: Queue | Context, type: Command, event: Event) -> None:
        self.owner, self.type, self.event = source, type, event
        self.queue = source if isinstance(source, Queue) else None
        self.context = source.context if isinstance(source, Queue) else source


class Memory(Object):
    """A buffer, or a part of its `parent`."""

    INVALID = Code.INVALID_MEM_OBJECT

    def __init__(
        self, owner: Context | Memory, allocation: Allocation, flags: int, span: range, host: int
    ) -> None:
        self.owner, self.parent = owner, owner if isinstance(owner, Memory) else None
        self.context: Context = owner.context if isinstance(owner, Memory) else owner
        self.flags, self.offset, self.size = flags, span.start, len(span)
        self.host = host
        """The program's own memory for it, with CL_MEM_USE_HOST_PTR."""
        self.staging = 0
        """Where it is mapped otherwise."""
        self.maps: list[tuple[int, int, bool]] = []  # address, size, and whether it is written
        self.properties: list[int] = []
        self._allocation: Allocation | None = allocation

    @property
    def allocation(self) -> Allocation:
        if self._allocation is None:
            raise Refused(Code.INVALID_MEM_OBJECT, "A kernel's argument is a released buffer.")
        return self._allocation

    def keep_for(self, command: Event) -> None:
        """Keep the memory where it is mapped until this command has run."""
        if command.unmet:
            for memory in filter(None, (self, self.parent)):
                memory.held_up = [each for each in (*memory.held_up, command) if each.unmet]

    def destroy(self, process: Process) -> None:
        self._allocation = None
        if self.staging:
            mapping = (self.staging, self.size)
            timeline = process.timeline
            unused = timeline.marker(self.held_up)
            timeline.watch(unused, lambda: process.heap.unwanted.append(mapping))
