"""The host's view of the memory in which a slice's late and paused groups leave their marks."""

from __future__ import annotations

import ctypes

import numpy as np
from numpy.typing import NDArray

from kernqd.protocol import marks
from kernqd.worker.devices.interface import MAX_STOPPABLE_GROUPS

SIZE = marks.FIRST_GROUP + MAX_STOPPABLE_GROUPS

NO_GROUPS: NDArray[np.intp] = np.empty(0, np.intp)


class Marks:
    """`SIZE` bytes of host memory that the device can reach: see `kernqd.protocol.marks`."""

    def __init__(self, address: int) -> None:
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * SIZE).from_address(address))
        self._bytes[:] = 0

    def set_stop(self, stop: bool) -> None:
        self._bytes[marks.STOP] = stop

    def take_short(self) -> bool:
        """Tell whether the kernel has said that its short form will do, and wipe that."""
        said, self._bytes[marks.SHORT] = self._bytes[marks.SHORT], 0
        return bool(said)

    def take(self, groups: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the groups that a finished slice left out and those that paused, and wipe both."""
        if not self._bytes[marks.ANY]:
            return NO_GROUPS, NO_GROUPS
        flags = self._bytes[marks.FIRST_GROUP : marks.FIRST_GROUP + groups]
        found = (flags == marks.SKIPPED).nonzero()[0], (flags == marks.PAUSED).nonzero()[0]
        flags[:] = 0
        self._bytes[marks.ANY] = 0
        return found
