"""Cuts a launch into slices of about equal time, and sees that every group runs exactly once."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from kernqd.core.scheduling.numbering import GroupNumbering
from kernqd.protocol.signature import Triple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

GROWTH = 4
"""A slice is at most this many times the size of the one before."""

PATIENCE = 2.0
"""A slice is ended early when it has taken this many times its target."""

PROBE_WAVES = 32
"""A first slice has at least so many waves, if it can be ended early."""

FEW_WAVES = 16
"""In a slice of fewer, the time in which its last groups end is a large part."""

_PROBE_GROUPS = 4096
_OVERLAP_SHARE = 0.25  # of the longest wave allowed: a cancel must wait for two of these
_FINE_SECONDS = 1e-3  # With a target below this, even less than a wave is worth a slice.


class Slice(NamedTuple):
    """A run of groups that forms a box. Within it they are numbered with x fastest."""

    first: int  # its first group's number, or with `orders` its place: see `numbering`
    size: int
    origin: Triple
    groups: Triple
    budget: float | None  # groups that would start later than this are left out
    fuel: int | None = None  # Groups pause after so much; without it, at the end of the budget.
    orders: NDArray[np.uint32] | None = None  # as in `kernqd.protocol.pausing`
    looks: int = 0  # If set, work-items pause at this look at the time, even within the budget.
    is_apart: bool = False  # It shares no group with the slice before it, so the two may overlap.


class WaveLimit(NamedTuple):
    """A wave that cannot pause cannot be ended early, and on a GPU it has many groups a unit.

    They share the unit, so where a whole wave would meet the watchdog, a thinner one may not.
    """

    units: int
    seconds: float  # the longest that a wave should take
    probe: bool  # nothing is known of the groups' cost, so begin with one for each unit


class Slicer:
    """Hands out the slices of one launch, and learns from how each went.

    Any slice of more than a wave can be ended early, so guessing too large is cheap: the groups
    that were left out come back, and the next slice is smaller.
    """

    def __init__(
        self,
        groups: Triple,
        *,
        wave: int,
        target: float,
        max_box: Triple,
        max_size: int,
        polls: bool = False,
        rate: float = 0.0,
        span: tuple[int, int] | None = None,
        wave_limit: WaveLimit | None = None,
        stoppable: bool = True,
    ) -> None:
        """`rate` is the groups a second that this kernel ran last time, if that is known.

        With a `span`, only the groups from its start up to its stop are run. Unless the
        device is `stoppable`, no slice can be ended early, so they grow from one wave.
        """
        if not stoppable and wave_limit and wave_limit.probe:
            rate = 0.0
        self._stoppable = stoppable
        start, stop = span or (0, math.prod(groups))
        self.total = stop - start
        self.done = 0
        self.rate = rate
        self.numbering = GroupNumbering.by_rows(groups)
        # A span is in the numbers of whole rows, and groups that poll may rely on that order.
        self._may_renumber = not (span or polls)
        self._max_box, self._max_size = max_box, max_size
        self._wave, self._target, self._polls = wave, target, polls
        self.todo = [(start, stop)] if self.total else []  # sorted [start, stop) runs
        self._previous = (0, 0.0)
        self._is_fine = fine = target < _FINE_SECONDS
        # Groups that wait for each other must be on the device together.
        self._least = 1 if fine and not polls else wave
        # A slice that is ended early leaves its groups in scraps, so a known rate is given a try.
        guess = max(0 if rate else _PROBE_GROUPS, PROBE_WAVES * wave)
        probe = 1 if fine or not stoppable else guess
        short = not fine and self.total <= rate * target * PATIENCE
        self._size = self.total if short else self._fit(max(probe, rate * target))
        self._wave_limit = (
            wave_limit if wave_limit and wave_limit.units < self._least and not polls else None
        )
        self._after_probe = 0
        if self._wave_limit and self._wave_limit.probe:
            self._after_probe, self._size = self._size, self._wave_limit.units
        elif self._wave_limit and 0 < rate * target < wave:
            self._size = wave
        self._steady = not self._after_probe and (short or self._waves_may_overlap())

    def has_next(self, in_flight: int) -> bool:
        """Tell whether to start a slice now. One is queued ahead only while they are on time."""
        return bool(self.todo) and (in_flight == 0 or self._steady)

    def take(self) -> Slice:
        return self._take(self._size)

    def _take(self, wanted: int) -> Slice:
        self._renumber()
        start, stop = self.todo[0]
        available = min(stop, self.numbering.band_of(start).stop) - start
        if available <= wanted * 1.25 and wanted > self._wave:
            wanted = available  # Leave no crumb behind.
        origin, box = self._box(start, min(wanted, available, self._max_size), available)
        size = math.prod(box)
        if start + size == stop:
            del self.todo[0]
        else:
            self.todo[0] = (start + size, stop)
        budget = self._target * PATIENCE if size > self._wave and self._stoppable else None
        return Slice(start, size, origin, box, budget)

    def _renumber(self) -> None:
        """Once the speed is known, make square slices of the groups that come after all others."""
        (first, stop), size = self.todo[-1], int(self.rate * self._target)
        if self._may_renumber and stop == self.total and size >= FEW_WAVES * self._wave:
            self.numbering = self.numbering.fitted(size, first)

    def finish(self, slice: Slice, seconds: float, skipped: Iterable[tuple[int, int]]) -> None:
        """Take note of an ended slice. `skipped` has [start, stop) runs, counted within it."""
        ran = slice.size
        for start, stop in skipped:
            ran -= stop - start
            self._put_back(slice.first + start, slice.first + stop)
        self.done += ran
        self._learn(slice.size, ran, seconds)

    def _learn(self, size: int, ran: int, seconds: float) -> None:
        """Size the next slice by one of `size` groups, of which `ran` came to their end."""
        seconds = max(seconds, 1e-7)
        late = ran < size or seconds > self._target * PATIENCE
        self._steady = not late
        if self._wave_limit:
            units = self._wave_limit.units
            safe = int(max(ran, units) * self._wave_limit.seconds / seconds)
            self._least = min(self._wave, max(units, safe - safe % units))
        if opening := self._after_probe:
            self._after_probe = 0
            if not late and self._least == self._wave:
                self._size = opening
                return
        # Slices in flight overlap, so one may finish on the heels of another: take them in pairs.
        both, both_seconds = ran + self._previous[0], seconds + self._previous[1]
        if not late and 2 * size < self._size and seconds < self._target:
            self._previous = (both, both_seconds)
            return  # The odd end of a row says little by itself.
        self._previous = (ran, seconds)
        self.rate = min(both / both_seconds, ran / seconds if late else math.inf)
        self._size = self._fit(min(self.rate * self._target, GROWTH * self._size))
        self._steady |= self._waves_may_overlap()

    def _waves_may_overlap(self) -> bool:
        """A wave that outlasts the target is no surprise, and the next should fill its tail."""
        if not (self._wave_limit and self.rate and self._size == self._wave):
            return False
        return self._wave / self.rate < self._wave_limit.seconds * _OVERLAP_SHARE

    def _fit(self, size: float) -> int:
        whole = min(int(size), self._max_size)
        if whole > self._wave:
            whole -= whole % self._wave
        return max(whole, self._least)

    def _put_back(self, start: int, stop: int) -> None:
        todo = self.todo
        at = bisect.bisect(todo, (start, stop))
        if at < len(todo) and todo[at][0] == stop:
            stop = todo.pop(at)[1]
        if at and todo[at - 1][1] == start:
            todo[at - 1] = (todo[at - 1][0], stop)
        else:
            todo.insert(at, (start, stop))

    def _box(self, start: int, wanted: int, available: int) -> tuple[Triple, Triple]:
        """Find a box of about `wanted` groups at `start`: part of a row, rows, or planes."""
        band = self.numbering.band_of(start)
        nx, ny = band.width, self.numbering.groups[1]
        row, x = divmod(start - band.start, nx)
        z, y = divmod(band.top + row, ny)
        max_x, max_y, max_z = self._max_box

        def whole(unit: int) -> int:
            count = -(-wanted // unit) if self._polls else wanted // unit
            return min(count, min(available, self._max_size) // unit)

        if x or wanted < nx or nx > max_x:
            box = (min(wanted, nx - x, max_x), 1, 1)
        elif y or wanted < nx * ny or ny > max_y:
            box = (nx, min(whole(nx), ny - y, max_y), 1)
        else:
            box = (nx, ny, min(whole(nx * ny), max_z))
        return (band.left + x, y, z), box
