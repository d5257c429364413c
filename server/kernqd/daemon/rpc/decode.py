"""Requests to plain objects. Whatever is malformed is refused here."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Container

from google.protobuf.message import DecodeError

from kernq.errors import invalid
from kernq.v1 import buffer_pb2, job_pb2, program_pb2
from kernq.wire.addressing import CELL_BITS, CELLS
from kernq.wire.protocol import INLINE_BYTES, LAYOUT_KINDS, MAX_SCALAR_BYTES, count_fields
from kernq.wire.records import MAX_FIELDS
from kernqd.core.planning.request import (
    Argument,
    Array,
    Copy,
    Field,
    Fill,
    LaunchPart,
    LaunchRequest,
    Layout,
    Local,
    Region,
    Request,
    Script,
    Step,
    Table,
    Value,
    malformed,
)
from kernqd.daemon import limits
from kernqd.daemon.compiling.validation import checked_source
from kernqd.daemon.jobs.pacing import paced
from kernqd.daemon.rpc.encode import PASSING
from kernqd.protocol.addresses import ALIGNMENT, NULL_BYTES
from kernqd.protocol.source import ArgumentType, Instance, Source

_LETTERS = {kind: letter for letter, kind in LAYOUT_KINDS.items()}
_PASSING = {number: passing for passing, number in PASSING.items()}
_ID = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_MAX_AXES = 64
_MAX_NAME = 64
_MAX_TEXT = 1 << 16
_OBJECT_BYTES = 256  # about what a decoded step or argument takes

_zeros = functools.cache(bytes)  # so that a small request cannot fill the memory with them


def checked_id(id: str) -> str:
    if not _ID.fullmatch(id):
        raise malformed("an id has 1 to 64 letters, digits, _ . or -, and no . or - first")
    return id


def layout(message: buffer_pb2.Layout) -> Layout:
    letter, shape = _LETTERS.get(message.kind), message.shape
    if letter is None or not message.item_size or len(shape) > _MAX_AXES:
        raise malformed(f"a layout needs a kind, an item size and at most {_MAX_AXES} axes")
    fields = _fields(message) if message.fields else ()
    decoded = Layout(letter, message.item_size, tuple(shape), fields)
    if decoded.size >= 1 << 63 or max(shape, default=0) >= 1 << 63:
        raise malformed("an array has 2^63 bytes or more")
    return decoded


def _fields(record: buffer_pb2.Layout) -> tuple[Field, ...]:
    if record.kind != record.KIND_RECORD or count_fields(record) > MAX_FIELDS:
        raise malformed(f"only a record has fields, and at most {MAX_FIELDS}")
    fields = [Field(f.name[:_MAX_NAME], f.offset, layout(f.layout)) for f in record.fields]
    if any(field.offset + field.layout.size > record.item_size for field in fields):
        raise malformed("a field lies outside its record")
    return tuple(fields)


def source(message: program_pb2.CompileRequest) -> Source:
    code = message.binary or message.text.encode()
    limits.DEFINES.check(len(message.instances))
    instances = list(map(_instance, message.instances))
    return checked_source(
        message.language, code, message.defines, message.headers, message.options, instances
    )


def request(message: job_pb2.JobRequest) -> Request:
    """Without a script, a request runs each of its own steps once."""
    time_limit = message.time_limit if message.HasField("time_limit") else None
    if time_limit is not None and (math.isnan(time_limit) or time_limit <= 0):
        raise invalid(f"time_limit is {time_limit}. It must be above zero.")
    limits.STEPS.check(max(len(message.steps), len(message.order)))
    if (message.more or message.queue) and not message.script:
        raise malformed("a queue's batches need scripts")
    if not message.steps and not message.arrays:
        order, data = message.order[:], message.data[:]
    else:
        limits.ARRAYS.check(len(message.arrays))
        order = list(range(len(message.steps)))
        data = [array.data for array in message.arrays if array.inline and array.upload]
    return Request(
        order,
        message.scalars,
        [(each,) for each in data],
        message.window,
        not message.more,
        message.dry_run,
        message.detach,
        message.quiet,
        time_limit,
        message.spent if message.spent > 0 else 0.0,
        message.chunked,
        label=message.label[:_MAX_NAME],
        message=message.SerializeToString() if message.detach else b"",
    )


async def script(message: job_pb2.JobRequest, layout_of: Callable[[str], Layout]) -> Script:
    """`layout_of` finds one of the client's buffers."""
    holder: job_pb2.JobRequest | job_pb2.Script = message
    if message.script:
        if message.steps or message.arrays:
            raise malformed("it has both a script and steps or arrays of its own")
        try:
            holder = job_pb2.Script.FromString(message.script)
        except DecodeError:
            raise malformed("its script is no Script") from None
    limits.STEPS.check(len(holder.steps))
    limits.ARRAYS.check(len(holder.arrays))
    arrays = tuple([_array(a, holder is message) async for _, a in paced(holder.arrays)])
    if holder is message and sum(a.layout.size for a in arrays if a.inline) > INLINE_BYTES:
        raise malformed(f"it has more than {INLINE_BYTES} bytes inline")
    reader = _StepReader(arrays, layout_of)
    steps = tuple([await reader.step(step) async for _, step in paced(holder.steps)])
    footprint = holder.ByteSize() + _OBJECT_BYTES * (len(arrays) + reader.objects)
    return Script(steps, arrays, tuple(reader.buffers), footprint)


async def before_first_use(
    message: job_pb2.JobRequest, lost: Container[str], layout_of: Callable[[str], Layout]
) -> job_pb2.JobRequest:
    """Cut a valid batch short of its first command that names one of these buffers."""
    script = job_pb2.Script.FromString(message.script)
    arrays, spoilt = tuple(_array(array, False) for array in script.arrays), set()
    async for index, step in paced(script.steps):
        reader = _StepReader(arrays, layout_of)
        await reader.step(step)
        if any(id in lost for id in reader.buffers):
            spoilt.add(index)
    return before_steps(message, spoilt)


def before_steps(message: job_pb2.JobRequest, spoilt: Container[int]) -> job_pb2.JobRequest:
    """Cut a valid batch short of its first command that is one of these steps of its script."""
    script = job_pb2.Script.FromString(message.script)
    order = list(itertools.takewhile(lambda index: index not in spoilt, message.order))
    for index, step in enumerate(script.steps if order else ()):
        if index in spoilt:
            step.CopyFrom(script.steps[order[0]])  # The others keep their numbers.
    return job_pb2.JobRequest(script=script.SerializeToString(), order=order)


def _instance(message: program_pb2.Instance) -> Instance:
    limits.ARGUMENTS.check(len(message.arguments))
    if any(type.passing not in _PASSING or type.axes > _MAX_AXES for type in message.arguments):
        raise malformed("an instance has an argument of no known type")
    types = tuple(ArgumentType(_PASSING[t.passing], t.dtype, t.axes) for t in message.arguments)
    return Instance(message.name, message.function, types, message.dimensions)


def _array(message: job_pb2.Array, has_data: bool) -> Array:
    array = Array(
        layout(message.layout),
        message.upload,
        message.download,
        message.inline,
        message.tiled,
        message.halo,
        message.name[:256],
        message.description,
        message.on_host,
    )
    if len(message.data) != array.layout.size * (has_data and array.inline and array.upload):
        raise malformed("an array's data does not fit its layout")
    if (array.tiled and not array.layout.shape) or len(array.description) > _MAX_TEXT:
        raise malformed("a tiled array has no rows, or a description is too long")
    return array


def _part(launch: job_pb2.Launch) -> LaunchPart:
    part = launch.part
    if len(part.local_size) not in (0, len(launch.global_size)) or 0 in part.local_size:
        raise malformed("a part's local size does not fit its launch")
    return LaunchPart(part.start, part.stop, tuple(part.local_size))


class _StepReader:
    def __init__(self, arrays: tuple[Array, ...], layout_of: Callable[[str], Layout]) -> None:
        self._arrays, self._layout_of = arrays, layout_of
        self.buffers: dict[str, Region] = {}
        self.objects = 0
        self._rows = 0  # in all the tables of the launch at hand

    async def step(self, message: job_pb2.Step) -> Step:
        self.objects += 1
        match message.WhichOneof("action"):
            case "launch":
                return await self._launch(message.launch)
            case "fill":
                return Fill(self._region(message.fill.target), message.fill.value)
            case "copy":
                return Copy(self._region(message.copy.source), self._region(message.copy.target))
        raise malformed("a step has no action")

    async def _launch(self, launch: job_pb2.Launch) -> LaunchRequest:
        arguments = launch.arguments
        limits.ARGUMENTS.check(len(arguments))
        limits.ARRAYS.check(max(len(launch.clear), len(launch.placements)))
        if launch.placements and not launch.untyped:
            raise malformed("only an untyped launch has placements")
        if launch.real_stop and not NULL_BYTES <= launch.real_start < launch.real_stop < 1 << 63:
            raise malformed("a launch's real addresses are no range that a device can have")
        clear, self._rows = tuple(launch.clear), 0
        self.objects += len(arguments)
        if len(launch.kernel) > _MAX_TEXT or (
            len(launch.global_size) + len(launch.local_size) + len(launch.global_offset) > _MAX_AXES
        ):
            raise malformed("a kernel's name is too long, or a launch has too many dimensions")
        if any(index >= len(self._arrays) for index in clear):
            raise malformed("a launch clears an array that the job does not have")
        return LaunchRequest(
            launch.program_id,
            launch.kernel,
            tuple([await self._argument(argument) for argument in arguments]),
            tuple(launch.global_size),
            tuple(launch.local_size),
            launch.shared_bytes,
            launch.whole,
            launch.checked,
            clear,
            tuple(launch.global_offset),
            tuple(n for n, argument in enumerate(arguments) if argument.HasField("scalar")),
            _part(launch) if launch.HasField("part") else None,
            launch.untyped,
            tuple([self._placement(each) async for _, each in paced(launch.placements)]),
            (launch.real_start, launch.real_stop),
        )

    def _placement(self, message: job_pb2.Placement) -> tuple[Region, int]:
        region, address = self._region(message.region), message.address
        ends = (address >> CELL_BITS, address + region.layout.size >> CELL_BITS)
        if address and ((address - region.offset) % ALIGNMENT or any(e not in CELLS for e in ends)):
            raise malformed("a placement lies outside the cells, or is not aligned like its region")
        self.objects += 1
        return region, address

    async def _argument(self, message: job_pb2.Argument) -> Argument:
        match message.WhichOneof("value"):
            case "region":
                return self._region(message.region)
            case "integer":
                return message.integer
            case "real":
                return message.real
            case "large_integer":
                return message.large_integer
            case "typed":
                value = Value(layout(message.typed.layout), message.typed.data)
                if len(value.data) != value.layout.size:
                    raise malformed("a value's data does not fit its layout")
                return value
            case "scalar":
                if (scalar := layout(message.scalar)).shape or scalar.size > MAX_SCALAR_BYTES:
                    raise malformed(f"a scalar has no shape, and at most {MAX_SCALAR_BYTES} bytes")
                return Value(scalar, _zeros(scalar.size))
            case "table":
                self._rows += len(message.table.rows)
                limits.ARRAYS.check(self._rows)
                self.objects += len(message.table.rows)
                return Table(tuple([self._region(r) async for _, r in paced(message.table.rows)]))
            case "local":
                return Local(layout(message.local))
            case "null":
                return None
        raise malformed("an argument has no value")

    def _region(self, message: job_pb2.Region) -> Region:
        if id := message.buffer_id:
            if (whole := self.buffers.get(id)) is None:
                slot = len(self._arrays) + len(self.buffers)
                whole = self.buffers[id] = Region(slot, self._layout_of(id))
        elif message.HasField("array") and message.array < len(self._arrays):
            whole = Region(message.array, self._arrays[message.array].layout)
        else:
            raise malformed("a region names no memory that the job has")
        if not (message.offset or message.HasField("layout")):
            return whole
        part = Region(whole.slot, layout(message.layout), message.offset)
        tiled = not id and self._arrays[message.array].tiled
        if tiled or part.offset + part.layout.size > whole.layout.size:
            raise malformed("a region lies outside its memory, or is a part of a tiled array")
        return part
