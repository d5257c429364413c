"""Notices when jobs in flight write over each other's updates to one host array.

Each such job sends the array as it was when the job was submitted, and writes all of it back. So if
one changes it while another is in flight, the other's results undo that change.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Protocol

from kernq.session.host import Data, HostArray, overlap
from kernq.session.pack import Pack

Extent = tuple[int, int]

_HIGH = itemgetter(1)


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def host(self) -> HostArray: ...


class Updates:
    """The arrays that one job both sends and writes back."""

    def __init__(self, in_flight: dict[Updates, Extent], arrays: Sequence[Named]) -> None:
        """`in_flight` has each such job, with the addresses between which its arrays lie."""
        self.overwritten: list[str] = []
        """The names of those that another job has changed since this one was submitted."""
        self._in_flight, self._arrays = in_flight, arrays
        if arrays:
            extents = [array.host.extent for array in arrays]
            in_flight[self] = (min(extents)[0], max(map(_HIGH, extents)))

    def before_write(self, host: HostArray | Pack, offset: int, data: Data) -> None:
        rivals = self._in_flight.copy()
        rivals.pop(self, None)
        if not rivals:
            return
        writes = host.cut(offset, data) if isinstance(host, Pack) else [(host, offset, data)]
        for target, skip, part in writes:
            low, high = target.extent
            touched = [
                (rival, name)
                for rival, (start, stop) in rivals.items()
                if start < high and low < stop
                for name in rival._touched_by(target)
            ]
            if touched and not target.holds(skip, part):
                for rival, name in touched:
                    if name not in rival.overwritten:
                        rival.overwritten.append(name)

    def close(self) -> None:
        self._in_flight.pop(self, None)

    def _touched_by(self, target: HostArray) -> list[str]:
        (low, high), (lows, reaches, arrays) = target.extent, self._by_address
        near = arrays[bisect.bisect(reaches, low) : bisect.bisect_left(lows, high)]
        return [array.name for array in near if overlap(array.host.array, target.array)]

    @functools.cached_property
    def _by_address(self) -> tuple[list[int], list[int], list[Named]]:
        arrays = sorted(self._arrays, key=lambda array: array.host.extent)
        reaches = itertools.accumulate((array.host.extent[1] for array in arrays), max)
        return [array.host.extent[0] for array in arrays], list(reaches), arrays
