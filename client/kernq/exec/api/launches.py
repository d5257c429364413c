"""Launches: each takes a copy of its kernel's arguments, in the form in which they travel."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from operator import mod

from kernq._job import start_job
from kernq._script import LaunchForm
from kernq._steps import Encoded
from kernq.errors import Error, cannot_run
from kernq.exec.api.calls import U32, Call, Handler, Order, repeatable, word
from kernq.exec.api.kernels import Kernel, LocalSize
from kernq.exec.api.objects import Memory, Queue
from kernq.exec.codes import Code, Refused, require
from kernq.exec.constants import Command
from kernq.exec.device import Device
from kernq.exec.memory import Allocation
from kernq.exec.peer import REPEAT_ALIKE, Rule, Span
from kernq.exec.pointers import USE_USM, whereabouts
from kernq.exec.process import Process
from kernq.exec.timeline import Event
from kernq.v1 import job_pb2
from kernq.v1.buffer_pb2 import Layout

Sizes = tuple[int, ...]

_NULL = job_pb2.Argument(null=True).SerializeToString()
_RULE = Rule(
    keyed=(0, 1, 2, 6),
    narrow=(2, 6),
    spans=(Span(3, 2, 8, False), Span(4, 2, 8, True), Span(5, 2, 8, True), Span(7, 6, 8, False)),
    event=8,
    urgent=True,
)


class LaunchTemplate:
    """A launch but for its scalars."""

    def __init__(self, call: Call, kernel: Kernel, head: bytes) -> None:
        self._heap, self._head, self.kernel = call.process.heap, head, kernel
        self._named: list[tuple[Allocation, int]] = []  # each with its argument's index
        self._large = b""  # the words of the values that are no scalars
        forms = []
        for index, argument in enumerate(kernel.arguments):
            if isinstance(argument, bytes):
                if index in kernel.scalar_sizes:
                    forms.append(_scalar(len(argument)))
                else:
                    forms.append(_value(argument))
                    self._large += argument[: len(argument) // 8 * 8]
            elif isinstance(argument, LocalSize):
                forms.append(_local(argument))
            elif argument == 0:
                forms.append(_NULL)
            else:
                allocation, offset = self._find(call, index, argument)
                self._named.append((allocation, index))
                if allocation.cells:
                    forms.append(_value(word(allocation.address + offset)))
                else:
                    forms.append(_pointer(allocation.block.buffer.id, allocation.offset + offset))
        self._forms = tuple(forms)

    def labelled(self) -> Iterator[tuple[Allocation, str]]:
        return ((allocation, self.kernel.label(index)) for allocation, index in self._named)

    def announce(self, device: Device, scalars: list[bytes]) -> None:
        """Tell the device what it may reach when it runs with each of these."""
        if self.kernel.direct:
            parameters = self.kernel.parameters
            for allocation, index in self._named:
                device.use(allocation, 0, allocation.size, parameters[index].writable)
            return
        for mirror in self._heap.mirrors.copy():
            device.use_mirror(mirror, 0, mirror.used, writes=True)
        for allocation in self._heap.placed():
            device.use(allocation, 0, allocation.size, writes=True)
        spans = self.kernel.word_spans
        if words := self._large + b"".join([each[span] for span in spans for each in scalars]):
            device.strays.look_at(words)

    def encoded(self, scalars: bytes, fenced: bool = False) -> Encoded:
        """A `fenced` kernel is stopped at an access beyond the program's device memory."""
        placed = [allocation for allocation, _ in self._named if allocation.cells]
        more, block = b"", None
        if not self.kernel.direct:
            placed = list(dict.fromkeys(placed + self._heap.placed()))
            if block := self._heap.anchor():
                more = _anchor(block.buffer.id)
        if placed:
            more += b"".join([allocation.placement for allocation in placed])
        if fenced:
            span = self._heap.real_span()
            fence = job_pb2.Launch(checked=True, real_start=span.start, real_stop=span.stop)
            more += fence.SerializeToString()
        self._held = (placed, block)
        return Encoded(LaunchForm(self._head + more, self._forms), scalars, len(more))

    def _find(
        self, call: Call, index: int, argument: Memory | int | None
    ) -> tuple[Allocation, int]:
        if isinstance(argument, Memory):
            return argument.allocation, argument.offset
        if argument and (allocation := self._heap.find_near(argument)):
            return allocation, argument - allocation.address
        subject = f"Argument {self.kernel.label(index)} of kernel '{self.kernel.name}'"
        if argument is None:
            raise Refused(Code.INVALID_KERNEL_ARGS, f"{subject} has not been set.")
        if bisect.bisect(self._heap.edges(), argument) % 2:
            raise Refused(
                Code.INVALID_KERNEL_ARGS,
                f"{subject} is {argument:#x}, which is in no allocation.\nIt may have been freed. "
                "If it is offset from an allocation, apply the offset in the kernel.",
            )
        where = whereabouts(call.peer.region_of(argument))
        raise Refused(
            Code.INVALID_KERNEL_ARGS, f"{subject} is {argument:#x}, a pointer {where}.\n{USE_USM}"
        )


class Launches:
    """A command's action: launches in a row, each with its scalars."""

    def __init__(self, process: Process, row: list[tuple[LaunchTemplate, bytes]]) -> None:
        self._process, self._row = process, row

    def launches_of(self, kernel: str) -> list[LaunchTemplate]:
        return list(dict.fromkeys(each for each, _ in self._row if each.kernel.name == kernel))

    def __call__(self, device: Device) -> None:
        scalars: defaultdict[LaunchTemplate, list[bytes]] = defaultdict(list)
        for launch, given in self._row:
            scalars[launch].append(given)
        for launch, each in scalars.items():
            launch.announce(device, each)
        stray = device.strays.latest
        steps = {launch: self._step(launch, each[0], stray) for launch, each in scalars.items()}
        for launch in steps:
            launch.kernel.last_stray = stray
        device.add_launches(steps, self._row)

    def _step(self, launch: LaunchTemplate, scalars: bytes, stray: int) -> Encoded:
        process, kernel = self._process, launch.kernel
        if not (kernel.direct or kernel.last_stray == stray or process.setup.checked):
            # It may have no such build, as when its variables are in use. Then it runs as it is.
            with contextlib.suppress(Error):
                start_job(
                    process.session, [step := launch.encoded(scalars, True)], dry_run=True
                ).result()
                return step
        return launch.encoded(scalars)


@repeatable(_RULE)
def clEnqueueNDRangeKernel(
    call: Call,
    queue: Queue,
    kernel: Kernel,
    dimensions: U32,
    offset: int,
    size: int,
    group: int,
    order: Order,
) -> None:
    require(1 <= dimensions <= 3, Code.INVALID_WORK_DIMENSION)
    shape = [call.words(at, dimensions) if at else () for at in (size, group, offset)]
    _launch(call, queue, kernel, order, Command.NDRANGE_KERNEL, *shape)
    call.repeat = REPEAT_ALIKE


@Handler
def clEnqueueTask(call: Call, queue: Queue, kernel: Kernel, order: Order) -> None:
    _launch(call, queue, kernel, order, Command.TASK, (1,), (1,), ())


def _launch(
    call: Call,
    queue: Queue,
    kernel: Kernel,
    order: Order,
    type: Command,
    size: Sizes,
    group: Sizes,
    offset: Sizes,
) -> None:
    require(kernel.program.context is queue.context, Code.INVALID_CONTEXT)
    if not size or 0 in size:
        call.enqueue(queue, order, type, Event())
        return
    call.enqueue(queue, order, type, launch_once(call, kernel, size, group, offset))


def launch_once(
    call: Call, kernel: Kernel, size: Sizes, group: Sizes = (), offset: Sizes = ()
) -> Event:
    """Make the command that launches a kernel with the arguments that it has now."""
    row = [(checked_launch(call, kernel, size, group, offset), kernel.scalars())]
    return Event(Launches(call.process, row))


def checked_launch(
    call: Call, kernel: Kernel, size: Sizes, group: Sizes, offset: Sizes
) -> LaunchTemplate:
    require(0 not in group, Code.INVALID_WORK_GROUP_SIZE)
    if why := kernel.described.unsupported:
        raise cannot_run(kernel.name, why)
    launch = LaunchTemplate(
        call, kernel, _head(kernel.built._request.program_id, kernel.name, size, group, offset)
    )
    # A launch of a new shape waits for the build and the checks, so that it is the call that fails.
    local = [each for each in kernel.arguments if isinstance(each, LocalSize)]
    shape = (
        len(size),
        group,
        any(map(mod, size, group)),
        any(offset),
        max(size).bit_length() // 8,
        *local,
    )
    if shape not in kernel.checked and not call.process.timeline.failure:
        start_job(call.process.session, [launch.encoded(kernel.scalars())], dry_run=True).result()
        kernel.checked.add(shape)
    return launch


@functools.lru_cache(maxsize=1024)
def _head(program: str, kernel: str, size: Sizes, group: Sizes, offset: Sizes) -> bytes:
    return job_pb2.Launch(
        program_id=program,
        kernel=kernel,
        global_size=size,
        local_size=group,
        global_offset=offset,
        untyped=True,
    ).SerializeToString()


def _bytes(size: int) -> Layout:
    return Layout(kind=Layout.KIND_UINT, item_size=1, shape=[size])


@functools.cache
def _scalar(size: int) -> bytes:
    scalar = Layout(kind=Layout.KIND_RECORD, item_size=size)
    return job_pb2.Argument(scalar=scalar).SerializeToString()


@functools.lru_cache(maxsize=1024)
def _value(data: bytes) -> bytes:
    value = job_pb2.Value(layout=_bytes(len(data)), data=data)
    return job_pb2.Argument(typed=value).SerializeToString()


@functools.lru_cache(maxsize=64)
def _local(size: int) -> bytes:
    return job_pb2.Argument(local=_bytes(size)).SerializeToString()


@functools.lru_cache(maxsize=4096)
def _pointer(buffer: str, offset: int) -> bytes:
    region = job_pb2.Region(buffer_id=buffer, offset=offset, layout=_bytes(1))
    return job_pb2.Argument(region=region).SerializeToString()


@functools.lru_cache(maxsize=16)
def _anchor(buffer: str) -> bytes:
    placement = job_pb2.Placement(region=job_pb2.Region(buffer_id=buffer))
    return job_pb2.Launch(placements=[placement]).SerializeToString()
