"""Numbers a launch's groups so that consecutive ones make a compact slice.

Neighbours in either direction tend to read the same memory, as in a stencil or a matrix product.
A slice of a few whole rows would fetch most of it again, where a square one finds it in the cache.

A group's *row* is z * ny + y, and its *place* is row * nx + x.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from kernqd.protocol.signature import Triple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_Array: TypeAlias = "NDArray[np.intp]"


class Band(NamedTuple):
    """Some columns of all the rows from `top` on."""

    start: int
    stop: int  # Its groups have the numbers from `start` up to this, with x fastest.
    left: int
    width: int
    top: int


class GroupNumbering(NamedTuple):
    """Numbers go by whole rows above `top`, and below it by one band of `width` after another."""

    groups: Triple
    top: int
    width: int

    @classmethod
    def by_rows(cls, groups: Triple) -> GroupNumbering:
        return cls(groups, groups[1] * groups[2], groups[0])

    def fitted(self, size: int, first: int) -> GroupNumbering:
        """Renumber groups from `first` on for slices of this size, if that has not been done."""
        (nx, ny, nz), side = self.groups, math.isqrt(size)
        top = -(-first // nx)
        if self.width < nx or 2 * side > nx or side > min(ny, ny * nz - top):
            return self
        return GroupNumbering(self.groups, top, math.ceil(nx / round(nx / side)))

    def band_of(self, number: int) -> Band:
        (nx, ny, nz), top, width = self
        if number < top * nx:
            return Band(0, top * nx, 0, nx, 0)
        rows = ny * nz - top
        left = (number - top * nx) // (rows * width) * width
        start, width = top * nx + left * rows, min(width, nx - left)
        return Band(start, start + width * rows, left, width, top)

    def places_of(self, numbers: _Array) -> _Array:
        (nx, ny, nz), top, width = self
        if width == nx:
            return numbers
        places, rows, is_banded = numbers.copy(), ny * nz - top, numbers >= top * nx
        band, within = divmod(numbers[is_banded] - top * nx, rows * width)
        row, column = divmod(within, (nx - band * width).clip(max=width))
        places[is_banded] = (top + row) * nx + band * width + column
        return places

    def numbers_of(self, places: _Array) -> _Array:
        (nx, ny, nz), top, width = self
        if width == nx:
            return places
        numbers, rows, is_banded = places.copy(), ny * nz - top, places >= top * nx
        row, x = divmod(places[is_banded] - top * nx, nx)
        left = x - x % width
        numbers[is_banded] = top * nx + left * rows + row * (nx - left).clip(max=width) + x - left
        return numbers
