"""Numbers a launch's groups so that consecutive ones make a compact slice.

Neighbours in either direction tend to read the same memory, as in a stencil or a matrix product.
A slice of a few whole rows would fetch most of it again, where a square one finds it in the cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from kernqd.protocol.signature import Triple


class Band(NamedTuple):
    """Some columns of some rows. Rows are counted on through the planes."""

    start: int
    stop: int  # Its groups have the numbers from `start` up to this, with x fastest.
    left: int
    width: int
    top: int

    def place(self, number: int) -> tuple[int, int]:
        """Return a group's row in the launch, and its column in the band."""
        row, column = divmod(number - self.start, self.width)
        return self.top + row, column


class Numbering(NamedTuple):
    """It goes along whole rows down to `top`, and from there through one band after another."""

    groups: Triple
    top: int
    width: int

    @classmethod
    def by_rows(cls, groups: Triple) -> Numbering:
        return cls(groups, groups[1] * groups[2], groups[0])

    def band_of(self, number: int) -> Band:
        (nx, ny, nz), top, width = self
        if number < top * nx:
            return Band(0, top * nx, 0, nx, 0)
        rows = ny * nz - top
        left = (number - top * nx) // (rows * width) * width
        start, width = top * nx + left * rows, min(width, nx - left)
        return Band(start, start + width * rows, left, width, top)

    def fitted(self, size: int, first: int) -> Numbering:
        """Renumber groups from `first` on for slices of this size, if that has not been done."""
        (nx, ny, nz), side = self.groups, math.isqrt(size)
        top = -(-first // nx)
        if self.width < nx or 2 * side > nx or side > min(ny, ny * nz - top):
            return self
        return Numbering(self.groups, top, math.ceil(nx / round(nx / side)))
