"""Which NumPy data fits which type of a kernel, and how to mend data that does not."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from msgspec.structs import replace

from kernqd.core.planning import structs
from kernqd.core.planning.layouts import (
    as_python,
    lane_of,
    lane_size,
    layout_of,
    offered,
    record_of,
    row_of,
    side_by_side,
)
from kernqd.core.planning.request import Layout
from kernqd.protocol.signature import DataType, Kind, Parameter, Passing

_MAX_LITERAL = 1000
_PAIRS = ("float2", "double2", ", 2>")
_NUMBER_LETTERS = {
    Kind.INT: "i",
    Kind.UINT: "u",
    Kind.INTEGER: "iu",
    Kind.UNKNOWN: "iu",
    Kind.FLOAT: "f",
}


@dataclass(frozen=True, slots=True)
class Subject:
    """An argument, as a cure speaks of it."""

    key: str | int  # its parameter's name, or else its position
    is_buffer: bool = False
    row: int | None = None  # in a table

    @property
    def variable(self) -> str:
        name = self.key if isinstance(self.key, str) else "a"
        return name if self.row is None else f"{name}[{self.row}]"


def declared(parameter: Parameter) -> str:
    """Spell a parameter's type as a declaration would."""
    name = parameter.type.name
    if parameter.passing is Passing.LOCAL:
        return f"local {name}*"
    if parameter.passing is Passing.GLOBAL:
        return f"{name}*" if parameter.writable else f"const {name}*"
    return name


def matching_dtype(type: DataType) -> str | None:
    """Name the NumPy type of one lane, if there is one."""
    return lane.dtype if (lane := lane_of(type)) else None


def number_dtypes(parameter: Parameter) -> list[str]:
    """Name the NumPy types as which a client may itself pack a plain number for this."""
    type = parameter.type
    if parameter.passing in (Passing.GLOBAL, Passing.LOCAL) or type.lanes > 1:
        return []
    if "bfloat16" in type.name or type.size not in (1, 2, 4, 8):
        return []
    letters = _NUMBER_LETTERS.get(type.kind, "")
    return [Layout(letter, type.size, ()).dtype for letter in letters]


def how_to_pass(type: DataType, subject: Subject) -> str:
    """Say what to give for one value of this type."""
    if layout_of(type).kind == "c":
        return "Pass a Python complex, such as 1+0j."
    if type.members:
        return f"Pass a record, such as np.array((1, 2), dtype).\n{_how_to_make(type, subject)}"
    if (lane := lane_of(type)) is None:
        return f"Pass a NumPy scalar, a record or a small array of {type.size} bytes."
    if type.lanes == 1:
        return f"Pass a Python number, or NumPy's {lane.dtype}."
    return f"Pass a tuple of {type.lanes} numbers, or an array of that many {lane.dtype}."


def value_mismatch(layout: Layout, type: DataType, subject: Subject) -> str | None:
    """Say why this data cannot be one value of `type`, or return None if it can."""
    lane = lane_of(type)
    if lane and layout.kind != "V" and not _lanes_match(layout, type):
        if layout.kind != "c":
            return how_to_pass(type, subject)
        if type.lanes == 2 and (pair := _complex_of(lane)):
            return f"Pass a Python complex, or NumPy's {pair}."
    if layout.kind == "c" and lane and (type.lanes == 1 or not _lanes_match(layout, type)):
        return "It takes no complex number. Pass the part that you mean, or change the kernel."
    if type.lanes == 3 and layout.size == 3 * lane_size(type) and not layout.fields:
        return None  # The padding is added when it is packed.
    if is_doubtful(as_row(layout), type) and layout.size == type.size:
        return None
    if type.members or (layout.fields and lane):
        return _record_mismatch(_as_record(layout, layout.count), type, subject)
    if layout.size == type.size:
        return None
    cause = f"It has {layout.size} bytes, and {type.name} has {type.size}."
    return f"{cause}\n{how_to_pass(type, subject)}"


def as_row(value: Layout) -> Layout:
    """Lay out a value as an array that holds just that value."""
    return replace(value, shape=(1, value.count))


def is_doubtful(layout: Layout, type: DataType) -> bool:
    """Tell whether this array passes for structs only as their bits."""
    if not type.members or layout.kind == "V":
        return False
    record = record_of(type)
    return not structs.holds(layout, record) and structs.may_carry(layout, record)


def doubt(layout: Layout, type: DataType, subject: Subject) -> str:
    """Say what the kernel makes of an array that `is_doubtful`, and how to be rid of the doubt."""
    row = _as_record(layout, type.size // layout.item_size)
    return (
        f"Its bits are passed as they are, not converted. {_difference(row, type)}\n"
        f"If you mean that, pass {subject.variable}.view(np.uint8). "
        f"Otherwise: {_how_to_make(type, subject)}"
    )


def fits_local(layout: Layout, type: DataType) -> bool:
    """Tell whether this is room for elements of `type`. It holds no data, so no field counts."""
    return not array_mismatch(replace(layout, fields=()), replace(type, members=()), Subject(0))


def how_to_pass_local(type: DataType) -> str:
    lane = lane_of(type) or Layout("u", 1, ())
    lanes = type.size // lane.item_size
    shape = f"(count, {lanes})" if lanes > 1 else "count"
    return f"Pass kernq.Local({shape}, np.{lane.dtype}), with the count of elements for one group."


def array_mismatch(layout: Layout, type: DataType, subject: Subject) -> str | None:
    """Say why this data cannot be an array of `type`, or return None if it can."""
    if type.kind is Kind.POINTER:
        addresses = layout.kind in "iu" and layout.item_size == 8
        return (
            "That is a table of pointers: pass a list of arrays or buffers, one for each row."
            + (" If this array holds host addresses, they mean nothing on the device." * addresses)
        )
    if type.size == 0 or type.kind is Kind.UNKNOWN:
        return None
    if layout.kind == "V":
        return _record_mismatch(replace(layout, shape=()), type, subject)
    if (lane := lane_of(type)) is None:
        return _flat_mismatch(layout, type, subject)
    row, room = layout.shape[1:][-1:], type.size // lane.item_size
    if type.lanes == 3 and row == (3 if room == 4 else 4,) and layout.kind != "c":
        return _resizing(layout, lane, type, subject)
    if not _lanes_match(layout, type):
        return _conversion(layout, lane, type.name, subject)
    if layout.size % type.size:
        is_padded = type.size > type.lanes * lane.item_size
        return (
            f"Its shape {layout.shape} does not divide into elements of {type.size} bytes.\n"
            f"Give it the shape (count, {type.size // layout.item_size or 1})."
            + f" A {type.name} takes the room of four values."
            * is_padded
        )
    return None


def _lanes_match(layout: Layout, type: DataType) -> bool:
    size = lane_size(type)
    if layout.kind == "c":
        return type.kind is Kind.FLOAT and layout.item_size == 2 * size
    if size == 1 and layout.item_size == 1:
        return type.kind is not Kind.FLOAT  # Plain `char` stands for any byte.
    if type.kind is Kind.INTEGER:
        return layout.kind in "iu" and layout.item_size == size
    return Layout(layout.kind, layout.item_size, ()) == lane_of(type)


def _complex_of(lane: Layout) -> str | None:
    return f"complex{16 * lane.item_size}" if lane.kind == "f" and lane.item_size > 2 else None


def _conversion(layout: Layout, lane: Layout, name: str, subject: Subject) -> str:
    """Say how to convert an array, so that neither a part of a number nor a result is lost."""
    if "bfloat16" in name:
        bits = f"(np.asarray({subject.variable}, np.float32).view(np.uint32) >> 16)"
        return f"NumPy has no bfloat16, so pass the bits: {bits}.astype(np.uint16)."
    data, dtype, remark = subject.variable, lane.dtype, ""
    pair = _complex_of(lane)
    if layout.kind == "c" and not pair:
        data, remark = f"np.real({data})", " That drops the imaginary parts."
    elif layout.kind == "c" and pair:
        dtype = pair
        if not name.endswith(_PAIRS) and "complex" not in name.lower():
            remark = " The kernel then sees real and imaginary parts in turn."
    elif pair and "complex" in name.lower() and layout.shape[1:][-1:] != (2,):
        dtype = pair
    elif pair and name.endswith(_PAIRS) and layout.shape[1:][-1:] != (2,):
        remark = f" Each two values then make one {name}. For complex numbers, use np.{pair}."
    elif layout.kind == "f" and lane.kind != "f":
        remark = " That drops any fractions."
    elif layout.kind in "iu" and lane.kind in "iu" and lane.item_size <= layout.item_size:
        remark = " Values that do not fit wrap round."
    if (
        subject.is_buffer
        and {layout.kind, lane.kind} == {"i", "u"}
        and layout.item_size == lane.item_size
    ):
        how, converted = "View it so", f"{data}.view(np.{dtype})"
    elif subject.is_buffer:
        how, converted = "Make a new buffer", f"gpu.to_device(np.asarray({data}, np.{dtype}))"
    else:
        how, converted = "Convert it first", f"{data}.astype(np.{dtype})"
    return f"{how}: {subject.variable} = {converted}.{remark} Or change the kernel."


def _resizing(layout: Layout, lane: Layout, type: DataType, subject: Subject) -> str:
    """A 3-vector takes the room of four in OpenCL C and SYCL, and not in CUDA."""
    data = f"np.asarray({subject.variable}, np.{lane.dtype})"
    if layout.shape[-1] == 3:
        room, how, resized = "four", "Add a", f"np.insert({data}, 3, 0, axis=-1)"
    else:
        room, how, resized = "three", "Drop the", f"np.delete({data}, 3, axis=-1)"
    made = f"gpu.to_device({resized})" if subject.is_buffer else resized
    return (
        f"Its shape is {layout.shape}, and a {type.name} takes the room of {room} values.\n"
        f"{how} fourth: {subject.variable} = {made}."
    )


def _flat_mismatch(layout: Layout, type: DataType, subject: Subject) -> str | None:
    """Check an array of plain numbers that stands for structs."""
    record = record_of(type)
    if structs.holds(layout, record) or structs.may_carry(layout, record):
        return None
    row = _as_record(layout, layout.shape[-1] if len(layout.shape) > 1 else 1)
    cure = _how_to_make(type, subject)
    if (lane := structs.only_type(record)) and lane.item_size > 1:
        is_complex = layout.kind == "c" and _complex_of(lane)
        converted = Layout("c", 2 * lane.item_size, ()) if is_complex else lane
        if structs.holds(replace(converted, shape=layout.shape), record):
            cure = _conversion(layout, lane, type.name, subject)
    return f"{_difference(row, type)}\n{cure}"


def _as_record(layout: Layout, count: int) -> Layout:
    return replace(layout, shape=()) if layout.kind == "V" and count == 1 else row_of(layout, count)


def _record_mismatch(record: Layout, type: DataType, subject: Subject) -> str | None:
    if _fits(record, type):
        return None
    return f"{_difference(record, type)}\n{_how_to_make(type, subject)}"


@functools.lru_cache(maxsize=256)
def _fits(record: Layout, type: DataType) -> bool:
    return record.item_size == type.size and structs.clash(record, record_of(type)) is None


def _difference(record: Layout, type: DataType) -> str:
    """Say how the two differ, and show both layouts if the kernel's is known."""
    wanted = record_of(type)
    if record.item_size != type.size:
        cause = f"Each of yours has {record.item_size} bytes, and {type.name} has {type.size}."
    elif field := structs.clash(record, wanted):
        cause = f"The layouts differ at the kernel's field '{field}'."
    else:
        cause = "The layouts differ."
    if not wanted.fields:
        return cause
    titles = (f"{type.name}, {type.size} bytes", f"yours, {record.item_size} bytes")
    given = record if record.fields else row_of(record, 1)
    return f"{cause}\n{side_by_side(titles, (wanted, given))}"


def _how_to_make(type: DataType, subject: Subject) -> str:
    if (layout := offered(type)) is None:
        return "Use a structured dtype with the same fields, and align=True."
    literal = f", which is np.dtype({as_python(layout)})"
    return f"Make it with kernel.dtype({subject.key!r}){literal * (len(literal) <= _MAX_LITERAL)}."
