"""The caller's arrays in one job: which are the same, which way each goes, and which clash."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kernq._arguments import Directed, SomeRows, as_array, is_array_like
from kernq._memory import DeviceArray
from kernq.errors import Error, invalid
from kernq.session.delivery import JobArray
from kernq.session.host import (
    COMMON_DTYPES,
    UNWRITABLE,
    HostArray,
    HostRows,
    overlap,
    overlaps_itself,
)
from kernq.wire.protocol import LAYOUT_KINDS

_BOTH_WRITTEN = (
    "and both are written back, so the result would be ambiguous.\n"
    "Pass a copy of one, or wrap the one that is only read in kernq.In()."
)


@dataclass(eq=False, slots=True)
class PlacedArray(JobArray):
    """One of the caller's arrays, with a place of its own on the device."""

    host: HostArray
    number: int = 0
    step: int = 0  # the last that names it
    cleared: bool = False  # Some step starts it afresh.


class Arrays:
    """An array has one place on the device, however often the job names it.

    The exception is one launch that has it as `In` and as `Out`: that reads the old values from
    one place and writes the new ones to another, where later steps find them.
    If that happens again, the two places swap.
    """

    def __init__(self) -> None:
        self.all: list[PlacedArray] = []
        self._to_clear: list[PlacedArray] = []
        self._places: dict[object, PlacedArray] = {}
        self._replacements: dict[object, PlacedArray] = {}
        self._spares: dict[object, PlacedArray] = {}
        self._step = 0
        self._read_now: set[object] = set()
        self._written_now: dict[object, tuple[PlacedArray, str]] = {}

    def begin_step(self, step: int, arguments: tuple[object, ...]) -> None:
        for key, replacement in self._replacements.items():
            if key in self._places:
                self._spares[key] = self._places[key]
            self._places[key] = replacement
        self._step, self._to_clear, self._replacements = step, [], {}
        self._read_now, self._written_now = set(), {}
        if _has_out(arguments):
            inputs = [as_array(a, "An input")[0] for a, sent in _host_arrays(arguments) if sent]
            usable = [array for array in inputs if array.dtype.kind in LAYOUT_KINDS]
            self._read_now = {HostArray(array, "An input").identity for array in usable}

    def to_clear(self) -> tuple[int, ...]:
        """Number those that the current step has as `Out`, and an earlier one has used."""
        if not self._to_clear:
            return ()
        for array in self._to_clear:
            array.cleared = True
        return tuple([array.number for array in self._to_clear])

    def on_host(self, host: HostArray, upload: bool) -> int:
        """Add what a queue writes to a buffer or reads from one, and return its number."""
        array = self._add("out", host, True, upload)
        array.on_host, array.download = True, not upload
        return array.number

    def place(self, value: object, name: str, subject: str, may_write: bool) -> PlacedArray:
        way = value if isinstance(value, Directed) else None
        array, writable = as_array(way.array if way else value, subject)
        sent, fetched = (way.sent, way.fetched) if way else (True, may_write)
        if fetched and writable and overlaps_itself(array):
            writable = False
        if way and fetched and not writable:
            raise invalid(
                f"{subject} is an output, but results cannot be written to it: {UNWRITABLE}",
                argument=name,
            )
        host = HostArray(array, subject)
        key = host.identity
        if way and way.tiled:
            if not array.ndim:
                raise invalid(f"{subject} is tiled, and has no rows.", argument=name)
            if isinstance(some := way.array, SomeRows):
                host = HostRows(array, subject, some.first, some.total)
            placed = self._add(name, host, writable, sent)
            placed.tiled, placed.halo = True, int(way.halo)
        elif not sent and key in self._read_now:
            if spare := self._spares.pop(key, None):
                self._replacements[key] = spare
                self._to_clear.append(spare)
            elif key not in self._replacements:
                self._replacements[key] = self._add(name, host, True, False)
            placed = self._replacements[key]
        elif known := self._places.get(key):
            placed = known
            if not sent and placed.step != self._step:
                self._to_clear.append(placed)
        else:
            placed = self._places[key] = self._add(name, host, writable, sent)
        if fetched and writable:
            if not placed.writable:  # It was first named through a read-only view.
                placed.host, placed.writable = host, True
            other, other_name = self._written_now.setdefault(key, (placed, name))
            if other is not placed:
                raise _overlapping(other_name, name, _BOTH_WRITTEN)
        placed.step = self._step
        placed.download |= fetched
        return placed

    def place_new_row(self, row: object, name: str) -> int | None:
        """Do quickly what `place` does for a plain array that is sent, written back and new."""
        if not (type(row) is np.ndarray and row.flags.carray and row.dtype in COMMON_DTYPES):
            return None
        host = HostArray(row, name)
        if (key := host.identity) in self._places:
            return None
        placed = PlacedArray(name, host, True, True, True, number=len(self.all), step=self._step)
        self.all.append(placed)
        self._places[key] = placed
        if self._read_now:  # Otherwise no array of this step has two places.
            self._written_now[key] = (placed, name)
        return placed.number

    def finish(self, several_steps: bool) -> list[PlacedArray]:
        """Check the arrays against each other, and return them."""
        if len(self.all) < 2:
            return self.all
        current = {*(self._places | self._replacements).values()}
        for array in self.all:
            array.download &= array.tiled or array.on_host or array in current
        self._check_overlaps(several_steps, current)
        return self.all

    def _add(self, name: str, host: HostArray, writable: bool, upload: bool) -> PlacedArray:
        placed = PlacedArray(name, host, writable, upload)
        placed.number, placed.step = len(self.all), self._step
        self.all.append(placed)
        return placed

    def _check_overlaps(self, several_steps: bool, current: set[PlacedArray]) -> None:
        if not any(array.download for array in self.all):
            return
        live = [a for a in self.all if a.host.size and (a.tiled or a in current)]
        ends = list(itertools.chain.from_iterable(sorted([array.host.extent for array in live])))
        if ends == sorted(ends):
            return
        spans = sorted((*array.host.extent, array.number) for array in live)
        reaching: list[tuple[int, PlacedArray]] = []
        for low, high, index in spans:
            array = self.all[index]
            reaching = [(end, other) for end, other in reaching if end > low]
            for _, other in reaching:
                why = _clash(other, array, several_steps)
                if why and overlap(other.host.array, array.host.array):
                    raise _overlapping(other.name, array.name, why)
            reaching.append((high, array))


def _has_out(values: Iterable[object], in_table: bool = False) -> bool:
    for value in values:
        if isinstance(value, Directed):
            if not value.sent or _has_out([value.array], in_table):
                return True
        elif not in_table and isinstance(value, list | tuple):
            plain = set(map(type, value)) == {np.ndarray}
            if not plain and _has_out(value, in_table=True):
                return True
    return False


def _host_arrays(
    values: Iterable[object], sent: bool = True, in_table: bool = False
) -> Iterator[tuple[object, bool]]:
    """Find the caller's arrays, in tables too, and tell of each whether it is sent."""
    for value in values:
        if isinstance(
            value, (int, float, DeviceArray)
        ):  # Most are, and a tuple is the quicker test.
            continue
        if isinstance(value, Directed):
            yield from _host_arrays([value.array], value.sent, in_table)
        elif isinstance(value, list | tuple) and not in_table:
            yield from _host_arrays(value, sent, in_table=True)
        elif is_array_like(value):
            yield value, sent


def _overlapping(first: str, second: str, why: str) -> Error:
    message = f"Arguments '{first}' and '{second}' overlap in memory, {why}"
    return invalid(message, arguments=[first, second])


def _clash(a: PlacedArray, b: PlacedArray, several_steps: bool) -> str | None:
    """Say why these two may not share memory, if they may not."""
    outputs = [array for array in (a, b) if array.download and array.writable]
    if not outputs or (a.tiled and b.tiled and a.step != b.step):
        return None
    if a.tiled != b.tiled and a.step != b.step:
        return (
            "and one step has it tiled while another has it whole.\n"
            "Tile it in both steps or in neither, or run them as separate jobs."
        )
    if any(array.tiled for array in outputs) or (several_steps and (a.tiled or b.tiled)):
        return "so that tiles of one could be written over the other.\nUse a separate array."
    if len(outputs) == 2:
        return _BOTH_WRITTEN
    if several_steps:
        return (
            "but each has its own copy on the device, so a step would not see what an earlier "
            "one wrote.\nPass the very same array, or use ranges of one Buffer."
        )
    return None
