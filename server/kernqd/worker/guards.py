"""Guard bytes on both sides of an array, which absorb and reveal a write that just misses it."""

from __future__ import annotations

import itertools
import threading

from kernq.wire.guards import pattern
from kernqd.worker.devices.interface import Divisible

BEFORE = 256  # keeps the array aligned as CUDA's own allocations are
AFTER = 1024  # a group of 256 work-items that each write a float
SIZE = BEFORE + AFTER
_ONE_TRIP_BYTES = 32 << 10

_places = itertools.count(step=61)


class Guards:
    def __init__(self, whole: Divisible, size: int) -> None:
        """`whole` has `size` bytes for the array, and `SIZE` more."""
        self._whole, self.array = whole, whole.part(BEFORE, size)
        self._lock, self._retired = threading.Lock(), False
        self._size, self._pattern = size, pattern(next(_places), AFTER)
        self._set()

    def check(self, into: memoryview | None = None) -> int | None:
        """Return the offset from the array's start of a byte that has changed, and mend them.

        It also reads the array `into` this, which for a small one takes no more trips.
        """
        with self._lock:  # The other thread may free the buffers of a run that has been dropped.
            if self._retired:
                return None
            end = BEFORE + self._size
            if self._size <= _ONE_TRIP_BYTES:
                everything = self._read(0, end + AFTER)
                before, after = everything[:BEFORE], everything[end:]
                if into is not None:
                    into[:] = everything[BEFORE:end]
            else:
                before, after = self._read(0, BEFORE), self._read(end, AFTER)
                if into is not None:
                    self.array.read(0, into)
            if self._pattern.startswith(before) and self._pattern.startswith(after):
                return None
            self._set()
        changed = [self._size + n for n, byte in enumerate(after) if byte != self._pattern[n]]
        return min(
            changed or [n - BEFORE for n, b in enumerate(before) if b != self._pattern[n]], key=abs
        )

    def retire(self) -> Divisible:
        """Check them no more, and return all the memory."""
        with self._lock:
            self._retired = True
        return self._whole

    def free(self) -> None:
        self.retire().free()

    def _set(self) -> None:
        self._whole.write(0, memoryview(self._pattern)[:BEFORE])
        self._whole.write(BEFORE + self._size, memoryview(self._pattern))

    def _read(self, offset: int, size: int) -> memoryview:
        self._whole.read(offset, found := memoryview(bytearray(size)))
        return found
