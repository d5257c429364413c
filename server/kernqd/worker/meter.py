"""Times a job's slices, inside its worker."""

from __future__ import annotations

import bisect
from collections import defaultdict
from time import perf_counter

from kernqd.protocol.work import SLICE_BOUNDS


class SliceMeter:
    """Counts slices by length. One that was queued behind another counts from that one's end."""

    def __init__(self) -> None:
        self.counts: defaultdict[int, int] = defaultdict(int)
        self.longest = self.busy = self._last_end = 0.0

    def slice_ended(self, began: float, count: int = 1) -> float:
        """`count` slices that were queued together have ended."""
        now = perf_counter()
        seconds, self._last_end = now - max(began, self._last_end), now
        self.counts[bisect.bisect_left(SLICE_BOUNDS, seconds / count)] += count
        self.busy += seconds
        if seconds > self.longest:
            self.longest = seconds
        return seconds
