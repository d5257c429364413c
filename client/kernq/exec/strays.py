"""Notices the addresses of the program's own memory in what goes to the device.

A kernel that follows one need not crash: the device may have something else there, and then the
result is silently wrong. But most such addresses are never followed, or are only numbers. So each
kernel that loads pointers runs once with its accesses checked, whenever new ones have gone.
"""

from __future__ import annotations

import contextlib

import numpy as np
from numpy.typing import NDArray

from kernq.exec.codes import Refused
from kernq.exec.memory import Heap
from kernq.exec.peer import Bytes, Peer

_ZONE_BITS = 32
_GROWTH = 16  # zones on each side of what the program has at first
_WORDS = 1 << 15  # at a time, so that they stay in the cache
_MOST_NEW, _MOST_PROBED, _MOST_KEPT = 4096, 16, 1 << 16


class Strays:
    def __init__(self, peer: Peer, heap: Heap) -> None:
        self.latest = 0
        """The last such address that was seen for the first time."""
        self._peer, self._heap = peer, heap
        self._seen: set[int] = set()
        spans = [span for span, _ in peer.regions() if span.start < 1 << 63] or [range(0)]
        self._lowest = np.uint64(spans[0].start)
        self._zones = np.zeros((spans[-1].stop >> _ZONE_BITS) + _GROWTH + 1, bool)
        self._extent = np.uint64(len(self._zones) << _ZONE_BITS) - self._lowest
        for zone in {span.start >> _ZONE_BITS for span in spans}:
            growth = _GROWTH * bool(zone)  # Just above the lowest zone lie all pairs of small ints.
            self._zones[max(zone - growth, 0) : zone + growth + 1] = True

    def look_at(self, data: Bytes | bytes) -> None:
        words = np.frombuffer(data, np.uint64, len(data) // 8)
        for at in range(0, len(words), _WORDS):
            part = words[at : at + _WORDS]
            if len(part := part[part - self._lowest < self._extent]):
                self._sift(part[self._zones[part >> np.uint64(_ZONE_BITS)]])

    def _sift(self, words: NDArray[np.uint64]) -> None:
        if not len(words):
            return
        edges = np.array(self._heap.edges(), np.uint64)
        outside = words[np.searchsorted(edges, words, side="right") % 2 == 0]
        new = list(set(outside[:_MOST_NEW].tolist()) - self._seen)
        if len(self._seen) > _MOST_KEPT:
            self._seen.clear()
        self._seen.update(new)
        for address in new[:_MOST_PROBED]:
            with contextlib.suppress(Refused):
                self._peer.read(address, 1)
                self.latest = address
                return
