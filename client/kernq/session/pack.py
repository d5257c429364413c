"""Many small arrays that travel, and lie on the device, as one."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kernq.session.host import Data, HostArray
from kernq.wire.guards import patterns

Sizes = TypeVar("Sizes", int, NDArray[np.intp])

ALIGNMENT = 128  # of the widest type, a vector of sixteen doubles

_LEAST_GAP = 64
_salts = itertools.count(step=61)


def room_for(size: Sizes) -> Sizes:
    return size + _LEAST_GAP + -(size + _LEAST_GAP) % ALIGNMENT


class Pack:
    """It is read and written as a `HostArray` of bytes is.

    A gap follows each member. One that comes back changed betrays a write that missed its array.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, names: Sequence[str], members: Sequence[HostArray], blank: bool) -> None:
        """The members of a `blank` one go up as zeros."""
        self.overrun = ""
        """The name of the first member whose gap has changed."""
        self._names, self.members, self._blank = names, members, blank
        sizes = np.array([member.size for member in members])
        ends = np.cumsum(rooms := room_for(sizes))
        self.size = int(ends[-1])
        self.starts: list[int] = (ends - rooms).tolist()
        self._gaps = patterns(next(_salts) + ends - rooms, rooms - sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    def snapshot(self) -> HostArray:
        return HostArray(np.frombuffer(self.get(0, self.size), np.uint8), "")

    def copy_to(self, target: memoryview) -> None:
        for start, data, gap in zip(
            self.starts, self._contents(self.members), self._gaps, strict=True
        ):
            target[start : (stop := start + len(data))] = data
            target[stop : stop + len(gap)] = gap

    def get(self, offset: int, size: int) -> bytes:
        """Whole members are joined, since a chunk has few that it takes only a part of."""
        first, last = self._touched(offset, size)
        members = self.members[first:last]
        parts: list[Data] = [b""] * (2 * len(members))
        parts[::2] = self._contents(members)
        parts[1::2] = self._gaps[first:last]
        skip = offset - self.starts[first]
        return b"".join(parts)[skip : skip + size]

    view = get

    def put(self, offset: int, data: Data) -> None:
        whole = memoryview(data)
        first, last = self._touched(offset, size := len(whole))
        places = zip(
            self.members[first:last], self.starts[first:], self._gaps[first:], strict=False
        )
        for number, (member, start, gap) in enumerate(places, first):
            stop = (start := start - offset) + member.size
            if start >= 0 and stop <= size and member.flat:
                member.flat[:] = whole[start:stop]
            elif start >= 0:
                member.put(0, whole[start:stop])
            elif stop > 0:
                member.put(-start, whole[:stop])
            else:
                gap, stop = gap[-stop:], 0
            if not gap.startswith(whole[stop : stop + len(gap)]):
                self.overrun = self.overrun or self._names[number]

    def cut(self, offset: int, data: Data) -> Iterator[tuple[HostArray, int, memoryview]]:
        """Yield each member that these bytes touch, the offset in it, and its share of them."""
        whole = memoryview(data)
        for number in range(*self._touched(offset, len(whole))):
            member, start = self.members[number], self.starts[number] - offset
            if start + member.size > 0:
                yield member, max(0, -start), whole[max(0, start) : start + member.size]

    def _contents(self, members: Sequence[HostArray]) -> list[Data]:
        if self._blank:
            return [bytes(member.size) for member in members]
        return [member.flat or member.view(0, member.size) for member in members]

    def _touched(self, offset: int, size: int) -> tuple[int, int]:
        """The range of the members that have some of these bytes, in them or in their gaps."""
        return bisect.bisect(self.starts, offset) - 1, bisect.bisect_left(
            self.starts, offset + size
        )
