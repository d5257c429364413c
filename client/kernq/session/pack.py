"""Many small arrays that travel, and lie on the device, as one."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from kernq.session.host import Data, HostArray
from kernq.wire.guards import pattern

ALIGNMENT = 128  # of the widest type, a vector of sixteen doubles

_LEAST_GAP = 64
_salts = itertools.count(step=61)


def room_for(size: int) -> int:
    return size + _LEAST_GAP + -(size + _LEAST_GAP) % ALIGNMENT


class Pack:
    """It is read and written as a `HostArray` of bytes is.

    A gap follows each member. One that comes back changed betrays a write that missed its array.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, blank: bool = False) -> None:
        """The members of a `blank` one go up as zeros."""
        self.overrun = ""
        """The name of the first member whose gap has changed."""
        self._blank, self._salt = blank, next(_salts)
        self._names: list[str] = []
        self.members: list[HostArray] = []
        self.size = 0
        self._starts: list[int] = []
        self._gaps: list[bytes] = []

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    def add(self, name: str, member: HostArray) -> int:
        """Return where it starts."""
        start = self.size
        self.members.append(member)
        self._names.append(name)
        self._starts.append(start)
        self.size = start + (room := room_for(member.size))
        self._gaps.append(pattern(self._salt + start, room - member.size))
        return start

    def snapshot(self) -> HostArray:
        return HostArray(np.frombuffer(self.get(0, self.size), np.uint8), "")

    def get(self, offset: int, size: int) -> bytes:
        """Whole members are joined, since a chunk has few that it takes only a part of."""
        first, last = self._touched(offset, size)
        members = self.members[first:last]
        parts: list[Data] = [b""] * (2 * len(members))
        parts[::2] = [bytes(m.size) if self._blank else m.view(0, m.size) for m in members]
        parts[1::2] = self._gaps[first:last]
        skip = offset - self._starts[first]
        return b"".join(parts)[skip : skip + size]

    view = get

    def put(self, offset: int, data: Data) -> None:
        whole = memoryview(data)
        first, last = self._touched(offset, len(whole))
        for number in range(first, last):
            member, gap, start = self.members[number], self._gaps[number], self._starts[number]
            start -= offset
            stop = start + member.size
            if start >= 0:
                member.put(0, whole[start:stop])
            elif stop > 0:
                member.put(-start, whole[:stop])
            if stop < 0:
                gap, stop = gap[-stop:], 0
            if not gap.startswith(whole[stop : stop + len(gap)]):
                self.overrun = self.overrun or self._names[number]

    def cut(self, offset: int, data: Data) -> Iterator[tuple[HostArray, int, memoryview]]:
        """Yield each member that these bytes touch, the offset in it, and its share of them."""
        whole = memoryview(data)
        for number in range(*self._touched(offset, len(whole))):
            member, start = self.members[number], self._starts[number] - offset
            if start + member.size > 0:
                yield member, max(0, -start), whole[max(0, start) : start + member.size]

    def _touched(self, offset: int, size: int) -> tuple[int, int]:
        """The range of the members that have some of these bytes, in them or in their gaps."""
        return bisect.bisect(self._starts, offset) - 1, bisect.bisect_left(
            self._starts, offset + size
        )
