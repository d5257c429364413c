"""A caller's array, in whatever shape it came, seen as little-endian bytes in C order."""

from __future__ import annotations

import ctypes
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernq.errors import invalid
from kernq.session.fields import encoded_fields
from kernq.v1.buffer_pb2 import Layout
from kernq.wire.protocol import LAYOUT_KINDS

Array = NDArray[Any]
Data = bytes | memoryview

_OVERLAP_EFFORT = 100_000
_LONG_COPY = 1 << 18
_first_byte = ctypes.c_char.from_buffer
COMMON_DTYPES = frozenset(np.dtype(f"<{code}") for code in "?bBhHiIqQefdFD")
UNWRITABLE = (
    "it is read-only, broadcast, or converts to NumPy only by copying.\n"
    "Pass a writable NumPy array."
)


def wire_dtype(dtype: np.dtype[Any], subject: str) -> np.dtype[Any]:
    if dtype.kind not in LAYOUT_KINDS or dtype.hasobject or not dtype.itemsize:
        raise invalid(
            f"{subject} has the dtype {dtype}, which no kernel can take.\n"
            "Use numbers, bools, or records of those."
        )
    return dtype if dtype.isnative and not dtype.fields else dtype.newbyteorder("<")


def describe(into: Layout, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    into.kind, into.item_size = LAYOUT_KINDS[dtype.kind], dtype.itemsize
    into.shape.extend(shape)
    if dtype.names:
        into.MergeFromString(encoded_fields(dtype))


def description_of(dtype: np.dtype[Any]) -> str:
    """Return the text that the daemon keeps with stored data, for `described_dtype`."""
    return json.dumps(np.lib.format.dtype_to_descr(dtype))


def described_dtype(layout: Layout, description: str) -> np.dtype[Any]:
    def tuples(descr: Any) -> Any:
        if isinstance(descr, str):
            return descr
        return [(name, tuples(inner), *map(tuple, shape)) for name, inner, *shape in descr]

    try:
        return np.lib.format.descr_to_dtype(tuples(json.loads(description)))
    except (ValueError, TypeError):  # Another kind of client wrote it.
        letter = next(key for key, kind in LAYOUT_KINDS.items() if kind == layout.kind)
        return np.dtype(f"<{letter}{layout.item_size}")


class HostArray:
    """Nothing is copied whole, so a memory-mapped file may be larger than memory."""

    __slots__ = ("array", "dtype", "extent", "flat", "size")

    def __init__(self, array: Array, subject: str) -> None:
        self.array, self.size = array, array.nbytes
        self.dtype = dtype = array.dtype
        self.flat: memoryview | None = None  # its own bytes, if they lie as they travel
        if dtype in COMMON_DTYPES:
            if array.flags.c_contiguous and self.size:
                self.flat = array.data.cast("B")
        else:
            self.dtype, base = wire_dtype(dtype, subject), array.base
            # In a view of some fields, what looks like padding is the other fields.
            of_other = isinstance(base, np.ndarray) and base.dtype.fields and base.dtype != dtype
            if array.flags.c_contiguous and dtype == self.dtype and not (dtype.fields and of_other):
                self.flat = array.reshape(-1).view(np.uint8).data
        if (own := self.flat) and not own.readonly:  # This way is four times as quick.
            low = ctypes.addressof(_first_byte(own))
            self.extent = (low, low + self.size)
            """The addresses between which all of its bytes lie."""
        else:
            self.extent = _extent(array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def identity(self) -> object:
        """Equal for two views that are the same in every way."""
        array = self.array
        return (self.extent, array.shape, array.strides, array.dtype)

    def snapshot(self) -> HostArray:
        """Return the contents as they are now, whatever the caller does to them."""
        return HostArray(self.array.copy(), "") if _may_change(self.array) else self

    def copy_to(self, target: memoryview) -> None:
        copy_bytes(target, self.view(0, self.size))

    def get(self, offset: int, size: int) -> bytes:
        return self.view(offset, size).tobytes()

    def put(self, offset: int, data: Data) -> None:
        if own := self.flat:
            if len(data) < _LONG_COPY:
                own[offset : offset + len(data)] = data
            else:
                copy_bytes(own[offset : offset + len(data)], data)
            return
        first, items = self._items(offset, len(data), fetch=self._splits(offset, len(data)))
        skip = offset - first * self.dtype.itemsize
        items.view(np.uint8)[skip : skip + len(data)] = np.frombuffer(data, np.uint8)
        for block, part in self._pairs(first, items):
            block[...] = part

    def holds(self, offset: int, data: Data) -> bool:
        own = np.frombuffer(self.view(offset, len(data)), np.uint8)
        return bool(np.array_equal(own, np.frombuffer(data, np.uint8)))

    def view(self, offset: int, size: int) -> memoryview:
        """These bytes: the array's own if it is laid out so, and else a copy."""
        if self.flat:
            return self.flat[offset : offset + size]
        first, items = self._items(offset, size, fetch=True)
        skip = offset - first * self.dtype.itemsize
        return items.view(np.uint8)[skip : skip + size].data

    def _splits(self, offset: int, size: int) -> bool:
        return bool(offset % self.dtype.itemsize or size % self.dtype.itemsize)

    def _items(self, offset: int, size: int, fetch: bool) -> tuple[int, Array]:
        """Make a tidy copy of the elements that these bytes touch."""
        first, stop = offset // self.dtype.itemsize, -(-(offset + size) // self.dtype.itemsize)
        items = np.zeros(stop - first, self.dtype)
        if fetch:
            for block, part in self._pairs(first, items):
                part[...] = block
        return first, items

    def _pairs(self, first: int, items: Array) -> Iterator[tuple[Array, Array]]:
        done = 0
        for block in _blocks(np.atleast_1d(self.array), first, first + len(items)):
            yield block, items[done : done + block.size].reshape(block.shape)
            done += block.size


class HostRows(HostArray):
    """Some rows of a larger array. The shape, the size and all offsets are the larger one's."""

    __slots__ = ("_origin", "_total")

    def __init__(self, rows: Array, subject: str, first: int, total: int) -> None:
        super().__init__(rows, subject)
        row = math.prod(rows.shape[1:]) * rows.itemsize
        self._origin, self._total = first * row, total
        self.size = total * row

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._total, *self.array.shape[1:])

    def put(self, offset: int, data: Data) -> None:
        super().put(self._own(offset, len(data)), data)

    def view(self, offset: int, size: int) -> memoryview:
        return super().view(self._own(offset, size), size)

    def _own(self, offset: int, size: int) -> int:
        if not 0 <= offset - self._origin <= self.array.nbytes - size:
            raise IndexError(f"bytes {offset} to {offset + size} are not in the rows at hand")
        return offset - self._origin


def _blocks(array: Array, start: int, stop: int) -> Iterator[Array]:
    """Cover elements `start` to `stop`, counted in C order, with a few views."""
    width = math.prod(array.shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if column == 0 and (rows := (stop - start) // width):
            yield array[row : row + rows]
            start += rows * width
        else:
            count = min(stop - start, width - column)
            yield from _blocks(array[row], column, column + count)
            start += count


def copy_bytes(target: memoryview, data: Data) -> None:
    if len(data) < _LONG_COPY:
        target[:] = data
    else:  # NumPy lets other threads run meanwhile.
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(data, np.uint8)


def _may_change(array: object) -> bool:
    """A read-only view changes with the array that it is a view of."""
    while array is not None:
        if isinstance(array, np.ndarray) and array.flags.writeable:
            return True
        if isinstance(array, bytearray | memoryview):
            return True
        array = getattr(array, "base", None)
    return False


def _extent(array: Array) -> tuple[int, int]:
    low = high = array.__array_interface__["data"][0]
    if array.flags.c_contiguous:
        return low, low + array.nbytes
    for count, stride in zip(array.shape, array.strides, strict=True):
        low += min(0, (count - 1) * stride)
        high += max(0, (count - 1) * stride)
    return low, high + array.itemsize


def overlap(a: Array, b: Array) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: Array) -> bool:
    if array.flags.c_contiguous:
        return False
    reach = array.itemsize
    for stride, count in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if count > 1 and stride < reach:
            return True
        reach += (count - 1) * stride
    return False
