"""The imitated GPU: memory that is really the host's, and streams that put their work off."""

import mmap
import threading
from collections import deque

import numpy as np

from tests.support.fake_cuda import FREE_BYTES

STALE = 0xCD


class DriverError(Exception):
    """Its argument is the driver's status, without `CUDA_ERROR_`."""


def require(condition, status="INVALID_VALUE"):
    if not condition:
        raise DriverError(status)


class Memory:
    """The ranges that the device can reach. It faults on any other address."""

    def __init__(self):
        self.ranges = {}  # arrays of bytes, by address
        self._mappings = []  # never unmapped, so that no address comes twice and a stale one shows

    def reserve(self, size):
        """Return a range that cannot be reached yet, and does not hold zeros."""
        self._mappings.append(pages := mmap.mmap(-1, size + 1))  # No range touches the next.
        array = np.frombuffer(pages, np.uint8, size)
        array[:] = STALE
        return array

    def allocate(self, size):
        array = self.reserve(size)
        self.ranges[array.ctypes.data] = array
        return array.ctypes.data

    def at(self, address, size=None):
        """Return `size` bytes, or all those up to the end of the range."""
        for start, array in list(self.ranges.items()):
            if start <= address <= address + (size or 0) <= start + array.size:
                return array[address - start :][:size]
        raise DriverError("ILLEGAL_ADDRESS")


class Gpu:
    def __init__(self):
        self.memory, self.pinned = Memory(), Memory()
        self.held = {}  # bytes of device memory, by the address or handle that holds them
        self.clock = 0  # in nanoseconds; it moves only as blocks run
        self.launches = 0
        self.limits = {}
        self.fault = ""  # Once set, it is the answer to every call.

    def check_room(self, size):
        require(size > 0)
        require(sum(self.held.values()) + size <= FREE_BYTES, "OUT_OF_MEMORY")


gpu = Gpu()


class Stream:
    """Does its work in order, and as late as a real one could: only when the host waits for it."""

    def __init__(self):
        self._work, self._lock = deque(), threading.Lock()
        self.queued = 0

    @property
    def pending(self):
        return len(self._work)

    def put(self, work):
        with self._lock:
            self._work.append(work)
            self.queued += 1

    def run(self, until=None):
        """Do the work up to that count of `queued`, or all of it."""
        with self._lock:
            while self._work and (until is None or self.queued - self.pending < until):
                try:
                    self._work.popleft()()
                except DriverError as error:
                    (gpu.fault,) = error.args
                    raise
