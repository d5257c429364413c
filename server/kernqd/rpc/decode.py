"""Requests to plain objects. Whatever is malformed is refused here."""

from __future__ import annotations

import math
import re

from kernq._protocol import INLINE_BYTES, LAYOUT_KINDS
from kernq.errors import Error, Reason
from kernq.v1 import buffer_pb2, job_pb2
from kernqd.jobs.admission import in_batches
from kernqd.planning.request import Argument, Array, JobRequest, Launch, Layout, Local, Slot, Value

_LETTERS = {kind: letter for letter, kind in LAYOUT_KINDS.items()}
_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_MAX_AXES = 64


def _malformed(what: str) -> Error:
    return Error(Reason.INVALID_ARGUMENT, f"The request is malformed: {what}.")


def checked_id(id: str) -> str:
    if not _ID.fullmatch(id):
        raise _malformed("an id must be 1 to 64 letters, digits, dots, dashes or underscores")
    return id


def layout(message: buffer_pb2.Layout) -> Layout:
    letter, shape = _LETTERS.get(message.kind), message.shape
    if letter is None or not message.item_size or len(shape) > _MAX_AXES:
        raise _malformed(f"a layout needs a kind, an item size and at most {_MAX_AXES} axes")
    decoded = Layout(letter, message.item_size, tuple(shape))
    if decoded.size >= 1 << 63:
        raise _malformed("an array has 2^63 bytes or more")
    return decoded


async def job(message: job_pb2.JobRequest) -> JobRequest:
    time_limit = message.time_limit if message.HasField("time_limit") else None
    if time_limit is not None and (math.isnan(time_limit) or time_limit <= 0):
        raise Error(Reason.INVALID_ARGUMENT, f"time_limit is {time_limit}. It must be above zero.")
    arrays = tuple(map(_array, message.arrays))
    if sum(array.layout.size for array in arrays if array.inline) > INLINE_BYTES:
        raise _malformed(f"its inline arrays come to more than {INLINE_BYTES} bytes")
    buffers: dict[str, int] = {}
    steps = [_step(step, len(arrays), buffers) async for _, step in in_batches(message.steps)]
    return JobRequest(message.id, tuple(steps), arrays, tuple(buffers), time_limit, message.quiet)


def _array(message: job_pb2.Array) -> Array:
    array = Array(
        layout(message.layout), message.upload, message.download, message.inline, message.data
    )
    if len(array.data) != (array.layout.size if array.inline and array.upload else 0):
        raise _malformed("an array's data does not fit its layout")
    return array


def _step(message: job_pb2.Step, arrays: int, buffers: dict[str, int]) -> Launch:
    if message.WhichOneof("action") != "launch":
        raise _malformed("a step has no action")
    launch = message.launch
    return Launch(
        launch.program_id,
        launch.kernel,
        tuple([_argument(argument, arrays, buffers) for argument in launch.arguments]),
        tuple(launch.global_size),
        tuple(launch.local_size),
        launch.shared_bytes,
        launch.whole,
    )


def _argument(message: job_pb2.Argument, arrays: int, buffers: dict[str, int]) -> Argument:
    match message.WhichOneof("value"):
        case "buffer_id":
            return Slot(buffers.setdefault(message.buffer_id, arrays + len(buffers)), message.clear)
        case "array":
            if message.array >= arrays:
                raise _malformed("an argument names an array that the job does not have")
            return Slot(message.array, message.clear)
        case "integer":
            return message.integer
        case "real":
            return message.real
        case "large_integer":
            return message.large_integer
        case "typed":
            value = Value(layout(message.typed.layout), message.typed.data)
            if len(value.data) != value.layout.size:
                raise _malformed("a value's data does not fit its layout")
            return value
        case "local":
            return Local(layout(message.local))
        case "null":
            return None
    raise _malformed("an argument has no value")
