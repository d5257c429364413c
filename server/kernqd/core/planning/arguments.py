"""Checks a launch's arguments against the compiled signature, and packs them."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence

from kernq.errors import Error, Reason
from kernq.wire.units import counted
from kernqd.core.planning.datatypes import (
    Subject,
    array_mismatch,
    as_row,
    declared,
    doubt,
    fits_local,
    how_to_pass,
    how_to_pass_local,
    is_doubtful,
    matching_dtype,
    value_mismatch,
)
from kernqd.core.planning.geometry import check_supported
from kernqd.core.planning.request import Argument, Local, Region, Table, Value, malformed
from kernqd.protocol.plan import Bound, LocalBytes, Pointers, View
from kernqd.protocol.signature import (
    DataType,
    Derived,
    Kind,
    Measure,
    Parameter,
    Passing,
    Signature,
)

_FLOATS = {2: struct.Struct("<e"), 4: struct.Struct("<f"), 8: struct.Struct("<d")}
_TAKE_LOCAL = (
    "Local memory goes to a local pointer in OpenCL C, and to a work_group_memory in SYCL. "
    "In CUDA it is no argument: give shared_bytes, for an extern __shared__ array."
)


class _MismatchError(Exception):
    """What was passed, and what to do about it."""

    def __init__(self, given: str, advice: str, **details: object) -> None:
        self.given, self.advice, self.details = given, advice, details


def visible(kernel: Signature) -> list[Parameter]:
    """The parameters that the user passes."""
    return [parameter for parameter in kernel.parameters if parameter.derived is None]


def bind_arguments(
    kernel: Signature, arguments: Sequence[Argument], arrays: int | None = None
) -> tuple[Bound, ...]:
    """Return each parameter's value, or raise `INVALID_ARGUMENT`.

    The first `arrays` slots are the caller's arrays, and the rest are buffers, which take other
    cures. Without it, all are taken for arrays.
    """
    check_supported(kernel)
    parameters = visible(kernel)
    if len(arguments) != len(parameters):
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"Kernel '{kernel.name}' takes {counted(len(parameters), 'argument')}, "
            f"and got {len(arguments)}.\n{_declaration(kernel)}{_local_advice(kernel, arguments)}",
            kernel=kernel.name,
            expected=len(parameters),
            given=len(arguments),
        )
    bound: list[Bound] = []
    position = index = 0
    try:
        for parameter in kernel.parameters:
            if parameter.derived is None:
                index, position = position, position + 1
                bound.append(_bind(parameter, arguments[index], parameter.name or index, arrays))
            else:
                index = parameter.derived.argument
                measured = _measure(parameter.derived, arguments[index])
                bound.append(_pack_number(measured, parameter.type, index))
    except _MismatchError as mismatch:
        parameter, advice = parameters[index], mismatch.advice
        if sum(map(_is_misplaced, parameters, arguments)) > 1:
            advice = f"Check the order of the arguments. {_declaration(kernel)}"
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"{name_argument(kernel, index)} is {declared(parameter)}, and got "
            f"{mismatch.given}.\n{advice}",
            kernel=kernel.name,
            argument=parameter.name or index,
            position=index,
            expected=declared(parameter),
            **mismatch.details,
        ) from None
    return tuple(bound)


def doubts(kernel: Signature, arguments: Sequence[Argument]) -> Iterator[str]:
    """Warn of those arguments of a bound launch that may not be what the caller meant."""
    for position, (parameter, argument) in enumerate(zip(visible(kernel), arguments, strict=True)):
        type, layouts = parameter.type, []
        if isinstance(argument, Table) and type.target and type.target.members:
            type, layouts = type.target, [row.layout for row in argument.rows]
        elif isinstance(argument, Region):
            layouts = [argument.layout]
        elif isinstance(argument, Value):
            layouts = [as_row(argument.layout)]
        if layout := next((each for each in set(layouts) if is_doubtful(each, type)), None):
            subject = Subject(parameter.name or position)
            yield (
                f"{name_argument(kernel, position)} is {declared(parameter)}, and got "
                f"{layout.dtype}. {doubt(layout, type, subject)}"
            )


def bind_untyped(kernel: Signature, arguments: Sequence[Argument]) -> tuple[Bound, ...]:
    """Like `bind_arguments`, for a caller who knows only the sizes of things."""
    check_supported(kernel)
    if kernel.is_python or len(arguments) != len(kernel.parameters):
        raise malformed("an untyped launch needs one argument for each parameter in the code")
    return tuple(map(_bind_untyped, kernel.parameters, arguments))


def _bind_untyped(parameter: Parameter, argument: Argument) -> Bound:
    match parameter.passing, argument:
        case Passing.LOCAL, Local(layout) if layout.size:
            return LocalBytes(layout.size)
        case Passing.GLOBAL, None:
            return None
        case Passing.GLOBAL, Region() as region:
            return view_of(region)
        case Passing.GLOBAL, Value(_, data) if len(data) == 8:
            return data
        case Passing.VALUE, Value(_, data) if len(data) == parameter.type.size:
            return data
    raise malformed(f"{_describe(argument)} is no untyped argument for {declared(parameter)}")


def _declaration(kernel: Signature) -> str:
    listed = ", ".join(f"{declared(p)} {p.name}".strip() for p in visible(kernel))
    return f"It is declared as {kernel.name}({listed})."


def _local_advice(kernel: Signature, arguments: Sequence[Argument]) -> str:
    wanted = [p for p in visible(kernel) if p.passing is Passing.LOCAL]
    given = sum(isinstance(argument, Local) for argument in arguments)
    if len(wanted) > given:
        return f"\nLocal memory is an argument too. {how_to_pass_local(wanted[0].type)}"
    return f"\n{_TAKE_LOCAL}" if given and not wanted else ""


def _is_misplaced(parameter: Parameter, argument: Argument) -> bool:
    """Tell whether an array was given for a number, or a number for an array."""
    if parameter.passing is Passing.VALUE:
        is_number = parameter.type.lanes == 1 and parameter.type.kind is not Kind.STRUCT
        return is_number and isinstance(argument, Region | Value) and argument.layout.count > 1
    return parameter.passing is Passing.GLOBAL and isinstance(argument, int | float)


def name_argument(kernel: Signature, position: int) -> str:
    name = visible(kernel)[position].name
    label = f"'{name}'" if name else str(position)
    return f"Argument {label} of kernel '{kernel.name}'"


def view_of(region: Region) -> View:
    return View(region.slot, region.offset, region.layout.size)


def _bind(parameter: Parameter, argument: Argument, key: str | int, arrays: int | None) -> Bound:
    passing, type = parameter.passing, parameter.type
    if passing is Passing.LOCAL:
        if not isinstance(argument, Local):
            raise _MismatchError(_describe(argument), how_to_pass_local(type))
        if argument.layout.size == 0:
            raise _MismatchError("local memory of no size", "Give it at least one element.")
        if not fits_local(argument.layout, type):
            raise _MismatchError(_describe(argument), how_to_pass_local(type))
        return LocalBytes(argument.layout.size)
    if passing is not Passing.VALUE:
        if argument is None:
            return None
        if isinstance(argument, Region):
            element = type if passing is Passing.GLOBAL else None
            return _bind_region(argument, element, key, arrays)
        if isinstance(argument, Table):
            return _bind_table(argument, parameter, key, arrays)
        if passing is Passing.GLOBAL:
            raise _MismatchError(_describe(argument), _how_to_point(argument, type))
    if isinstance(argument, Value):
        if why := value_mismatch(argument.layout, type, Subject(key)):
            raise _MismatchError(_describe(argument), why)
        return argument.data.ljust(type.size, b"\0")
    if isinstance(argument, int | float):
        return _pack_number(argument, type, key)
    advice = f"It is passed by value. {how_to_pass(type, Subject(key))}"
    raise _MismatchError(_describe(argument, arrays), advice)


def _how_to_point(argument: Argument, type: DataType) -> str:
    if isinstance(argument, Local):
        return f"That points to global memory, so pass an array. {_TAKE_LOCAL}"
    if isinstance(argument, int) and argument >= 1 << 32:
        return "An address means nothing on the device. Pass the array itself, or a Buffer."
    if type.kind is Kind.POINTER:
        return "Pass a list of arrays or buffers, one for each row."
    dtype = matching_dtype(type) if type.lanes == 1 else None
    return "Pass a NumPy array or a Buffer." + (
        f" One number goes in an array of one: np.array([number], np.{dtype})." if dtype else ""
    )


def _bind_region(
    region: Region,
    type: DataType | None,
    key: str | int,
    arrays: int | None,
    row: int | None = None,
) -> View:
    if type and (
        why := array_mismatch(region.layout, type, Subject(key, _is_buffer(region, arrays), row))
    ):
        where = "" if row is None else f"as row {row} "
        raise _MismatchError(where + _describe(region, arrays), why)
    if type and type.lanes > 1 and type.size.bit_count() == 1 and region.offset % type.size:
        raise _MismatchError(
            f"a range that starts at byte {region.offset}",
            f"A {type.name} must start at a multiple of {type.size} bytes.",
        )
    return view_of(region)


def _is_buffer(region: Region, arrays: int | None) -> bool:
    return arrays is not None and region.slot >= arrays


def _bind_table(table: Table, parameter: Parameter, key: str | int, arrays: int | None) -> Pointers:
    type = parameter.type
    if parameter.passing is Passing.GLOBAL and type.kind not in (Kind.POINTER, Kind.UNKNOWN):
        raise _MismatchError(
            _describe(table), "A list stands for a table of pointers (T**). Pass one array."
        )
    rows = enumerate(table.rows)
    return Pointers(tuple(_bind_region(row, type.target, key, arrays, n) for n, row in rows))


def _measure(derived: Derived, argument: Argument) -> int:
    if not isinstance(argument, Region | Local):
        raise _MismatchError(_describe(argument), "Pass an array.")
    layout = argument.layout
    if derived.measure is Measure.COUNT:
        return layout.count
    if derived.measure is Measure.ITEM_SIZE:
        return layout.item_size
    if derived.axis >= len(layout.shape):
        raise _MismatchError(f"the shape {layout.shape}", "The kernel was built for more axes.")
    if derived.measure is Measure.EXTENT:
        return layout.shape[derived.axis]
    return math.prod(layout.shape[derived.axis + 1 :]) * layout.item_size


def _pack_number(number: int | float, type: DataType, key: str | int) -> bytes:
    if type.lanes > 1 or type.kind is Kind.STRUCT or not 0 < type.size <= 16:
        raise _MismatchError(f"the number {number}", how_to_pass(type, Subject(key)))
    if type.kind is Kind.FLOAT:
        if type.size not in _FLOATS or "bfloat16" in type.name:
            raise _MismatchError(f"the number {number}", "Pass its bits as a NumPy scalar.")
        try:
            return _FLOATS[type.size].pack(float(number))
        except OverflowError:
            raise _MismatchError(
                f"{number:g}", f"That is too large for {matching_dtype(type)}.", value=number
            ) from None
    if isinstance(number, float):
        advice = (
            "The code does not give its type, so pass a NumPy scalar such as np.float32."
            if type.kind is Kind.UNKNOWN
            else "Pass an int."
        )
        raise _MismatchError(f"the float {number}", advice)
    low, high = _integer_range(type)
    if not low <= number <= high:
        raise _MismatchError(
            str(number), f"It must be from {low} to {high}.", value=number, low=low, high=high
        )
    return number.to_bytes(type.size, "little", signed=number < 0)


def _integer_range(type: DataType) -> tuple[int, int]:
    half = 1 << (8 * type.size - 1)
    if type.kind is Kind.BOOL:
        return 0, 1
    low = 0 if type.kind is Kind.UINT else -half
    return low, (half if type.kind is Kind.INT else 2 * half) - 1


def _describe(argument: Argument, arrays: int | None = None) -> str:
    match argument:
        case Region():
            kind = "a buffer" if _is_buffer(argument, arrays) else "an array"
            return f"{kind} of {argument.layout.dtype}"
        case Value() if argument.layout.count != 1:
            return f"an array of {argument.layout.dtype}{list(argument.layout.shape)}"
        case Table():
            return f"a list of {counted(len(argument.rows), 'array')}"
        case Local():
            return f"local memory of {argument.layout.dtype}"
        case Value():
            return f"a value of {argument.layout.dtype}"
        case None:
            return "None"
    return f"the number {argument}"
