"""Looks for pointers in a buffer's contents, which would mean nothing to another worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np

from kernqd.worker.devices.split import SplitMemory
from kernqd.worker.heap import Allocation

_WORDS = 1 << 19  # at a time


def holds_pointers(buffer: Allocation, targets: Iterable[Allocation]) -> bool:
    """Tell whether any aligned word is an address in one of the targets, or just past its end."""
    spans = []
    for target in targets:
        with contextlib.suppress(ValueError):  # It is not on the device.
            if not isinstance(target.memory, SplitMemory) and (start := target.memory.address):
                spans.append((start, start + target.size))
    if not spans:
        return False
    starts, stops = np.array(sorted(spans), np.uint64).T
    words = np.empty(_WORDS, np.uint64)
    for first in range(0, count := buffer.size // 8, _WORDS):
        part = words[: count - first]
        buffer.memory.read(8 * first, part.data.cast("B"))
        near = part[(part >= starts[0]) & (part <= stops[-1])]
        if (near <= stops[np.searchsorted(starts, near, side="right") - 1]).any():
            return True
    return False
