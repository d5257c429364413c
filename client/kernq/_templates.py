"""What is the same in all the launches of one kernel that differ only in their numbers."""

from __future__ import annotations

import contextlib
import numbers
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernq._arguments import Local, converted
from kernq._memory import DeviceArray
from kernq._records import Parameter
from kernq._script import Argument, OneRegion
from kernq._steps import Launch, Runnable
from kernq.errors import invalid
from kernq.session.host import HostArray, describe, wire_dtype
from kernq.v1 import job_pb2

Packer = Callable[[Sequence[Any]], bytes]
"""Takes all of a launch's arguments and packs its scalars. It raises `MISFIT` if one is too big."""

MISFIT = (struct.error, OverflowError)

_MAX_TEMPLATES = 4096
_LETTERS = {"i1": "b", "i2": "h", "i4": "i", "i8": "q", "f2": "e", "f4": "f", "f8": "d"}

_templates: dict[object, Template] = {}


@dataclass(frozen=True, slots=True)
class Template:
    head: bytes
    arguments: tuple[Argument, ...]
    others: tuple[int, ...]
    """The arguments that must be looked at each time, such as arrays. They are left empty."""
    pack: Packer


def key_of(step: Launch, kernel_key: str) -> tuple[object, ...]:
    return (
        kernel_key,
        step.global_size,
        step.local_size,
        step.global_offset,
        step.shared_bytes,
        step.split,
        step.checked,
        step._part,
        *[a._region if isinstance(a, DeviceArray) else type(a) for a in step.arguments],
    )


def template_for(step: Launch, kernel: Runnable, key: object = None) -> tuple[Template, bytes]:
    """Return the launch's template and its scalars. `kernel` is the one that really runs."""
    key = key or key_of(step, kernel._key)
    if template := _templates.get(key):
        try:
            return template, template.pack(step.arguments)
        except MISFIT:
            pass
    template, usual = _make(step, kernel)
    if usual:
        if len(_templates) >= _MAX_TEMPLATES:
            _templates.clear()
        _templates[key] = template
    return template, template.pack(step.arguments)


def by_value(value: Any, parameter: Parameter, subject: str) -> bytes | None:
    """Return the serialised `Argument`, or None if the value stands for global memory."""
    into = job_pb2.Argument()
    if value is None:
        into.null = True
    elif isinstance(value, Local):
        describe(into.local, value.dtype, value.shape)
    elif isinstance(value, np.generic):
        return typed(np.asarray(value), subject)
    elif isinstance(value, complex):
        dtype = np.dtype(np.complex64 if parameter.size == 8 else np.complex128)
        return typed(converted(value, dtype, subject), subject)
    elif isinstance(value, numbers.Number):
        _number(value, parameter, into, subject)
    elif isinstance(value, list | tuple) and parameter.passing == "value" and parameter.dtype:
        return typed(converted(value, np.dtype(parameter.dtype), subject), subject)
    else:
        return None
    return into.SerializeToString()


def typed(array: np.ndarray[Any, Any], subject: str) -> bytes:
    host, into = HostArray(array, subject), job_pb2.Argument()
    describe(into.typed.layout, host.dtype, array.shape)
    into.typed.data = host.get(0, host.size)
    return into.SerializeToString()


def _make(step: Launch, kernel: Runnable) -> tuple[Template, bool]:
    """Tell too whether it suits other values of these types. It does not if a number is refused."""
    head = job_pb2.Launch(
        program_id=kernel._program_id,
        kernel=kernel.name,
        global_size=step.global_size,
        local_size=step.local_size,
        global_offset=step.global_offset,
        shared_bytes=step.shared_bytes,
        whole=not step.split,
        checked=step.checked,
        part=job_pb2.LaunchPart(**step._part._asdict()) if step._part else None,
    )
    arguments: list[Argument] = []
    parameters = kernel._described.parameters
    others, formats, usual = [], {}, True
    for position, value in enumerate(step.arguments):
        dtypes = parameters[position].number_dtypes if position < len(parameters) else ()
        if isinstance(value, DeviceArray):
            arguments.append(OneRegion(value._region))
        elif scalar := _scalar(value, dtypes):
            argument, formats[position] = job_pb2.Argument(), scalar[1]
            describe(argument.scalar, scalar[0], ())
            arguments.append(argument.SerializeToString())
        else:
            arguments.append(b"")
            others.append(position)
            usual &= not (dtypes and type(value) in (int, float))
    pack = _packer(formats)
    return Template(head.SerializeToString(), tuple(arguments), tuple(others), pack), usual


def _scalar(value: object, dtypes: Sequence[str]) -> tuple[np.dtype[Any], str] | None:
    """Return the type and the `struct` format of a number that can travel packed."""
    if isinstance(value, np.number) and value.dtype.kind in "iufc" and value.itemsize <= 16:
        return wire_dtype(value.dtype, ""), f"{value.itemsize}s"
    for dtype in map(np.dtype, dtypes if type(value) in (int, float) else ()):
        letter = _LETTERS[f"{dtype.kind.replace('u', 'i')}{dtype.itemsize}"]
        format = letter.upper() if dtype.kind == "u" else letter
        with contextlib.suppress(*MISFIT):
            struct.pack(f"<{format}", value)
            return dtype, format
    return None


def _packer(formats: dict[int, str]) -> Packer:
    pack = struct.Struct("<" + "".join(formats.values())).pack
    if any(format.endswith("s") for format in formats.values()):
        fields = [(position, format.endswith("s")) for position, format in formats.items()]
        return lambda args: pack(*[args[n].tobytes() if raw else args[n] for n, raw in fields])
    if len(formats) == 1:
        (position,) = formats
        return lambda args: pack(args[position])
    pick = operator.itemgetter(*formats) if formats else lambda args: ()
    return lambda args: pack(*pick(args))


def _number(value: Any, parameter: Parameter, into: job_pb2.Argument, subject: str) -> None:
    if isinstance(value, numbers.Integral) and -(1 << 63) <= (whole := int(value)) < 1 << 64:
        if whole < 1 << 63:
            into.integer = whole
        else:
            into.large_integer = whole
    elif isinstance(value, numbers.Integral) and not parameter.dtype.startswith("float"):
        raise invalid(f"{subject} is {parameter.type}, and {value} does not fit in 64 bits.")
    else:
        into.real = float(converted(value, np.dtype(float), subject))
