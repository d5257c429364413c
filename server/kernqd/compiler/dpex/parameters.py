"""How numba-dpex spreads a kernel's arguments over the parameters of its entry point.

An array of N axes becomes 3 + 2N: count, item size, pointer, shape, and strides in bytes. The
daemon fills in all but the pointer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernq.errors import Error, Reason
from kernqd.protocol.signature import DataType, Derived, Kind, Measure, Parameter, Passing
from kernqd.protocol.source import ArgumentType

TYPES = {
    each.name: each
    for each in (
        DataType("bool", Kind.BOOL, 1),
        *(DataType(f"int{8 * size}", Kind.INT, size) for size in (1, 2, 4, 8)),
        *(DataType(f"uint{8 * size}", Kind.UINT, size) for size in (1, 2, 4, 8)),
        *(DataType(f"float{8 * size}", Kind.FLOAT, size) for size in (4, 8)),
        *(DataType(f"complex{8 * size}", Kind.FLOAT, size, lanes=2) for size in (8, 16)),
    )
}

_PLAIN_NUMBERS = ("int", "float")


def check(function: str, position: int, argument: ArgumentType) -> None:
    """Refuse an argument that numba-dpex has no type for."""
    is_value = argument.passing is Passing.VALUE
    if argument.dtype not in TYPES and not (is_value and argument.dtype in _PLAIN_NUMBERS):
        why = f"has the dtype {argument.dtype}.\nUse one of: {', '.join(TYPES)}."
    elif is_value and argument.dtype.startswith("complex"):
        why = "is a complex number.\nPass its two parts, or an array of one element."
    elif is_value and argument.axes:
        why = "is an array passed by value.\nPass it as an ordinary array."
    elif not is_value and not argument.axes:
        why = "is an array with no axes.\nReshape it to (1,)."
    else:
        return
    raise Error(
        Reason.INVALID_ARGUMENT,
        f"Argument {position} of Python kernel '{function}' {why}",
        kernel=function,
        position=position,
    )


def spread(
    names: Sequence[str], arguments: Sequence[ArgumentType], dtypes: Sequence[str]
) -> Iterator[Parameter]:
    for position, (name, argument, dtype) in enumerate(zip(names, arguments, dtypes, strict=True)):
        own = Parameter(name, argument.passing, TYPES[dtype], argument.passing is not Passing.VALUE)
        if argument.passing is Passing.VALUE:
            yield own
            continue
        yield _measured(name, Derived(position, Measure.COUNT))
        yield _measured(name, Derived(position, Measure.ITEM_SIZE))
        yield own
        for measure in (Measure.EXTENT, Measure.BYTE_STRIDE):
            for axis in range(argument.axes):
                yield _measured(name, Derived(position, measure, axis))


def _measured(name: str, derived: Derived) -> Parameter:
    return Parameter(f"{name}.{derived.measure}", Passing.VALUE, TYPES["int64"], derived=derived)
