"""Which rows of a tiled array go with which work-items of a launch's slowest dimension."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from kernq.errors import Error, Reason


class RowMap(NamedTuple):
    """An array has `total` rows, and each `items` work-items own `rows` of them."""

    total: int
    rows: int
    items: int

    def upto(self, item: int) -> int:
        """Count the rows of all the work-items before this one."""
        return min(self.total, item * self.rows // self.items)

    def with_halo(self, start: int, stop: int, halo: int) -> tuple[int, int]:
        """Return the range of rows that this range of work-items may read."""
        return max(0, self.upto(start) - halo), min(self.total, self.upto(stop) + halo)


def map_rows(name: str, count: int, items: int, width: int) -> RowMap:
    """Spread rows over a range, which may have been rounded up to groups of `width` work-items."""
    if count == 0 or (items and count % items == 0):
        return RowMap(count, count // max(items, 1), 1)
    if 0 < items - count < width:
        return RowMap(count, 1, 1)
    if items > count and items % count < width:
        return RowMap(count, 1, items // count)
    if 0 < items < count and (items - width) * (each := -(-count // items)) < count:
        return RowMap(count, each, 1)
    raise Error(
        Reason.INVALID_LAUNCH,
        f"'{name}' is tiled, and its {count:,} rows do not map evenly onto the {items:,} "
        "work-items of the launch's slowest dimension. That is the last in OpenCL C and CUDA, and "
        "the first in SYCL and Python.\n"
        "Reshape it, or change the range, so that one number divides the other.",
        argument=name,
        rows=count,
        work_items=items,
    )


def grain_of(maps: Iterable[RowMap], width: int) -> int:
    """Count the work-items between cuts, which fall where a group and all arrays' rows end."""
    return math.lcm(width, *(rows.items for rows in maps))
