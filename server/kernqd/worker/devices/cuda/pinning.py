"""Shared memory that the device copies from and to by itself, with no staging on the host."""

from __future__ import annotations

import threading
from typing import Any

from cuda.bindings import driver as cu

from kernqd.worker.devices.interface import host_address

_WORTH_PINNING = 1 << 20
_MOST_PINNED = 6


class Pins:
    """Pinning takes milliseconds, and keeps every page in memory, so it waits for a large copy."""

    def __init__(self, context: Any) -> None:
        self._context, self._lock = context, threading.Lock()
        self._offered: dict[int, int] = {}  # sizes, by address
        self._pinned: dict[int, int] = {}

    def offer(self, memory: memoryview) -> None:
        with self._lock:
            self._offered[host_address(memory)] = len(memory)

    def withdraw(self, memory: memoryview) -> None:
        with self._lock:
            self._offered.pop(start := host_address(memory), None)
            if self._pinned.pop(start, None):
                cu.cuCtxSetCurrent(self._context)
                cu.cuMemHostUnregister(start)

    def find(self, data: memoryview) -> int | None:
        """Return the address of bytes that are pinned, or else None."""
        address, size = host_address(data), data.nbytes
        with self._lock:
            wanted = size >= _WORTH_PINNING and len(self._pinned) < _MOST_PINNED
            if wanted and (start := _holder(self._offered, address, size)):
                whole = self._offered.pop(start)
                # If the host refuses, its copies are staged like any others.
                if cu.cuMemHostRegister(start, whole, 0)[0] == cu.CUresult.CUDA_SUCCESS:
                    self._pinned[start] = whole
            return address if _holder(self._pinned, address, size) else None


def _holder(ranges: dict[int, int], address: int, size: int) -> int | None:
    return next((at for at, whole in ranges.items() if at <= address <= at + whole - size), None)
