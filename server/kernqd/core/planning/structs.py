"""Compares a kernel's struct with the caller's data, field by field."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernq.wire.records import MAX_FIELDS
from kernqd.core.planning.layouts import row_of
from kernqd.core.planning.request import Field, Layout

_PADDING = re.compile(r"_*(pad(ding)?|unused|reserved|dummy)[_\d]*", re.IGNORECASE)
_UNNAMED = re.compile(r"f\d+")  # NumPy's names for fields that were given none


class Run(NamedTuple):
    """Numbers of one type that lie side by side. Their sign does not count."""

    start: int
    stop: int
    kind: str  # "f", "i", or "V" for bytes that may hold anything
    width: int
    path: str  # the field, such as "bodies[1].mass"


def clash(given: Layout, wanted: Layout) -> str | None:
    """Name a field of `wanted` that `given`, a record of the same size, has otherwise."""
    if moved := _moved(given, wanted):
        return moved
    ours, theirs = _runs(wanted), _runs(given)
    pairs = list(_overlapping(ours, theirs))
    for our, their in pairs:
        if not _agree(our, their):
            return our.path
    # Either side may leave padding out. But a field too few on each side is one in a wrong place.
    unmet = {run for run in ours if run.kind != "V"}.difference(our for our, _ in pairs)
    astray = set(theirs).difference(their for _, their in pairs)
    return min(unmet).path if unmet and astray else None


def only_type(record: Layout) -> Layout | None:
    """Return the type of number that all of a record's fields have, if there is one."""
    types = {(run.kind, run.width) for run in _runs(record) if run.kind != "V"}
    return Layout(*types.pop(), ()) if len(types) == 1 else None


def holds(array: Layout, record: Layout) -> bool:
    """Tell whether an array of plain numbers is such records, end to end."""
    size = record.item_size
    if array.size % size or size % array.item_size:
        return False
    if array.item_size == 1:
        return True  # Raw bytes.
    # A record may be an element, a row or a block of rows. Only if it has no gap is a flat array
    # sure to be meant as it lies.
    sizes = itertools.accumulate(array.shape[:0:-1], operator.mul, initial=array.item_size)
    if size not in sizes:
        filled = sum(run.stop - run.start for run in _runs(record) if run.kind != "V")
        if len(array.shape) > 1 or filled < size:
            return False
    return clash(row_of(array, size // array.item_size), record) is None


def may_carry(array: Layout, record: Layout) -> bool:
    """Tell whether plain numbers that are not such records' own may be meant as their bits.

    People fill one column through a view, or pack small integers into a word. What they do by
    mistake is to give a number for each field, in a type that no field has.
    """
    row = array.shape[-1] if len(array.shape) > 1 else 1
    if record.item_size not in (array.item_size, row * array.item_size):
        return False
    (given,) = _runs(row_of(array, 1))
    fields = [run for run in _runs(record) if run.kind != "V"]
    if array.kind == "u" or (given.kind, given.width) in {(f.kind, f.width) for f in fields}:
        return True
    numbers = sum((field.stop - field.start) // field.width for field in fields)
    return row != numbers and {array.kind} == {field.kind for field in fields} == {"i"}


def _by_name(fields: list[Field]) -> dict[str, Field]:
    """Letter case is ignored, unless it alone tells two fields apart."""
    folded = {field.name.lower(): field for field in fields}
    return folded if len(folded) == len(fields) else {field.name: field for field in fields}


def _moved(given: Layout, wanted: Layout) -> str | None:
    """Where both sides use the same names, each name must have the same place."""
    ours, theirs = (_by_name(_fields(record)) for record in (wanted, given))
    if not (ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys()):
        return None
    for name in (name for name in ours if name and name in theirs):
        if ours[name].offset != theirs[name].offset and not _UNNAMED.fullmatch(name):
            return ours[name].name
        if inner := _moved(theirs[name].layout, ours[name].layout):
            return f"{ours[name].name}.{inner}"
    return None


def _agree(our: Run, their: Run) -> bool:
    if "V" in (our.kind, their.kind):
        return True
    if (our.kind, our.width) == (their.kind, their.width):
        return (our.start - their.start) % our.width == 0
    # Bytes may spell out any number. A number stands for bytes only as a word of them, as in RGBA.
    bytes_, words = (their, our) if their.width == 1 else (our, their)
    start, stop = max(our.start, their.start), min(our.stop, their.stop)
    whole = (start - words.start) % words.width == (stop - start) % words.width == 0
    return bytes_.width == 1 and whole and (bytes_ is their or words.kind == "i")


def _runs(record: Layout) -> list[Run]:
    """Flatten one element. Where the members of a union differ, any bytes will do."""
    runs = sorted(_flatten(record, 1, 0, "", MAX_FIELDS))
    tidy: list[Run] = []
    for run in runs:
        last = tidy[-1] if tidy else None
        is_same = last is not None and (last.kind, last.width) == (run.kind, run.width)
        if last and run.start < last.stop:
            kind, width = (run.kind, run.width) if is_same else ("V", 1)
            tidy[-1] = last._replace(stop=max(last.stop, run.stop), kind=kind, width=width)
        elif last and run.start == last.stop and is_same and run.width == 1:
            tidy[-1] = last._replace(stop=run.stop)
        else:
            tidy.append(run)
    return tidy


def _flatten(element: Layout, count: int, start: int, path: str, budget: int) -> Iterator[Run]:
    """Yield about `budget` runs at most: the rest of a long array of records is taken on trust."""
    size, fields = element.item_size, _fields(element)
    if element.fields:
        listed = min(count, max(1, budget // (4 * len(element.fields))))
        for index in range(listed):
            prefix = f"{path}[{index}]." if count > 1 else path and f"{path}."
            for field in fields:
                at, share = start + index * size + field.offset, budget // (listed * len(fields))
                yield from _flatten(
                    field.layout, field.layout.count, at, prefix + field.name, share
                )
        start, count = start + listed * size, count - listed
    if count and size:
        kind = {"c": "f", "u": "i", "b": "i"}.get(element.kind, element.kind)
        width = {"c": size // 2, "V": 1}.get(element.kind, size)
        yield Run(start, start + count * size, kind, max(1, width), path)


def _fields(record: Layout) -> list[Field]:
    return [field for field in record.fields if not _PADDING.fullmatch(field.name)]


def _overlapping(first: Sequence[Run], second: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Pair the runs of two lists that share bytes. Each list is in order, with no overlap."""
    i = j = 0
    while i < len(first) and j < len(second):
        if first[i].start < second[j].stop and second[j].start < first[i].stop:
            yield first[i], second[j]
        if first[i].stop <= second[j].stop:
            i += 1
        else:
            j += 1
