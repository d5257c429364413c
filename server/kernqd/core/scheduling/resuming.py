"""Cuts a launch into slices where its groups can pause, and sees that paused ones go on."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernqd.core.scheduling.slices import FEW_WAVES, GROWTH, PATIENCE, PROBE_WAVES, Slice, Slicer
from kernqd.protocol.pausing import FIRST_SLOT, FRESH, LEAVE, MAX_FUEL, MAX_ORDERS
from kernqd.protocol.signature import Triple

Numbers = NDArray[np.intp]

_FIRST_FUEL = 1 << 14
_FIRST_LOOKS = 128
_PACED_PATIENCE = 1.5
_FEW = 1 / 6  # If more of its groups end in a slice, the next must be able to replace them.
_FEW_SCRAPS = 4
_CROWDED = 0.5  # of a wave
_FREE = -1


class Outcome(NamedTuple):
    """What became of a slice's groups, which are numbered within it. The others have ended."""

    skipped: Numbers
    paused: Numbers
    claimed: Numbers  # for each slot, the group that has just taken it, or a negative number


class PausingSlicer(Slicer):
    """Is a plain slicer until a group pauses.

    Then each slice is a box round the paused groups and the fresh ones that are to fill their
    places, with orders that say which is which. Those boxes go by whole rows, however the groups
    are numbered, so that paused groups from several bands run together.
    """

    def __init__(
        self,
        groups: Triple,
        *,
        slots: int,
        chains: bool = False,
        **options: Any,
    ) -> None:
        """There must be a slot for each group, or more than a wave of them.

        Where it `chains`, a slice can wait on the device behind the running one, and may name
        groups that end meanwhile. Only one of the two has fresh groups, which claim slots.
        Such a GPU also favours its oldest groups, which would leave the youngest to end alone. So
        there the last wave, while it is crowded, gets equal work in a slice and not equal time.
        Its halves take turns, so that each fills the device while the other's last groups end.

        Elsewhere slices do not overlap, and units would idle while the last groups of one end. So
        one of few waves is given more groups than it has time for, and ends by pausing. So does
        a first slice of few waves. One of many is given time, since a cut leaves many scraps.
        """
        super().__init__(groups, **options)
        self.held: Numbers = np.full(slots, _FREE)
        """The place of the group that is saved in each slot, or a negative number."""
        self.occupied: Numbers = self.held[:0]
        """The slots that hold a group."""
        self.stepping = False
        """While set, a slice takes paused groups alone through one turn of their loops."""
        self.idle_seconds = 0.0
        """How long slices have run since a group last ended."""
        self._began = np.zeros(slots)
        self._last_ran = np.zeros(slots)
        self._clock = 0.0
        self._next = 0  # where to go on, if one box could not hold all that were wanted
        self._starving = self._stalled = False
        self._fuel = None if self._stoppable else _FIRST_FUEL
        self._looks = _FIRST_LOOKS
        self._chains = chains and not self._polls
        self._overfills = self._stoppable and not (chains or self._polls or self._is_fine)
        self._ordered: list[bool] = []  # for each such slice in flight, whether it has fresh groups
        self._few_end = False
        self._latest = range(0)  # the groups that the latest slice with orders names lie in this
        self._round_looks, self._round_seconds = self._looks, 0.0
        self._overlaps = slots >= min(self.total, 2 * self._wave + 2)
        if self._polls and not self._stoppable:
            # A group with no slot runs on, and might wait for ever for one that has paused.
            self._max_size, self._overlaps = min(self._max_size, slots), False

    @property
    def group_seconds(self) -> float:
        """How long the oldest paused group has run."""
        return self._clock - float(self._began[self.occupied].min(initial=self._clock))

    @property
    def round_is_over(self) -> bool:
        """Whether every paused group has been in a slice since this was last true."""
        return not self._next

    def has_next(self, in_flight: int) -> bool:
        if in_flight and self._ordered:
            may_chain = self._chains and not self.stepping and (self.round_is_over or self._paced)
            return may_chain and bool(self.occupied.size) and (self._few_end or not self.todo)
        if self._needs_orders or self._surplus():
            return not in_flight
        return super().has_next(in_flight) and (self._overlaps or not in_flight)

    def take(self) -> Slice:
        if not self._needs_orders:
            slice = self._take(self._size + (surplus := self._surplus()))
            is_small = not self._clock and slice.size <= PROBE_WAVES * self._wave
            patience = 1 if surplus or (self._overfills and is_small) else PATIENCE
            budget = self._target * patience if self._stoppable else None
            return slice._replace(budget=budget, fuel=self._fuel)
        is_paced = self._paced
        slots, count = self._choose(self.occupied)
        paused, fresh = self.held[slots], self._take_fresh(count)
        if self.round_is_over:
            self._round_looks = self._looks
        (wanted := np.concatenate([paused, fresh])).sort()
        first, origin, box, named = self._next_box(wanted, is_paced)
        stop = first + math.prod(box)
        is_apart = named.start >= self._latest.stop or named.stop <= self._latest.start
        self._latest = named

        orders = np.full(stop - first, LEAVE, np.uint32)
        inside = (named.start <= paused) & (paused < named.stop)
        orders[paused[inside] - first] = FIRST_SLOT + slots[inside]
        inside = (first <= fresh) & (fresh < stop)
        orders[fresh[inside] - first] = FRESH
        self._put_back_all(fresh[~inside])
        self._ordered.append(bool(np.count_nonzero(inside)))
        if self.stepping:
            return Slice(first, stop - first, origin, box, None, 1, orders)
        if is_paced:
            budget, looks = self._target * _PACED_PATIENCE, self._round_looks
            return Slice(first, stop - first, origin, box, budget, None, orders, looks, is_apart)
        # Short groups are given time to end, so that slices can be queued ahead again.
        budget = self._target * (
            PATIENCE if self._size >= 2 * self._wave and not self._surplus() else 1
        )
        timed = budget if self._stoppable else None
        return Slice(first, stop - first, origin, box, timed, self._fuel, orders)

    def settle(self, slice: Slice, seconds: float, outcome: Outcome) -> None:
        """Take note of an ended slice."""
        self._clock += seconds
        if slice.orders is None and not outcome.paused.size:
            self.idle_seconds = 0.0
            self.finish(slice, seconds, runs_of(outcome.skipped))
            return
        orders = self._orders_in_force(slice)
        ran, ended = orders != LEAVE, orders != LEAVE
        ran[outcome.skipped] = ended[outcome.skipped] = ended[outcome.paused] = False
        fresh, resumed = orders == FRESH, orders >= FIRST_SLOT
        self._put_back_all(self._places(slice, (fresh & ~ran).nonzero()[0]))
        self._last_ran[orders[resumed & ran] - FIRST_SLOT] = self._clock
        self.held[orders[resumed & ended] - FIRST_SLOT] = _FREE
        taken = outcome.claimed >= 0
        self.held[taken] = self._places(slice, outcome.claimed[taken])
        self._began[taken], self._last_ran[taken] = self._clock - seconds, self._clock
        (self.occupied,) = (self.held != _FREE).nonzero()

        self.done += (count := int(np.count_nonzero(ended)))
        self.idle_seconds = 0.0 if count else self.idle_seconds + seconds
        started = int(np.count_nonzero(ran))
        self._stalled, self._few_end = not started, count <= _FEW * started
        self._starving = self._polls and not count
        if self.stepping:
            return
        if offered := int(np.count_nonzero(fresh)):
            self._learn(offered, int(np.count_nonzero(fresh & ended)), seconds)
        if slice.looks:
            self._pace(slice, seconds)
        if self._fuel and outcome.paused.size:
            waves = math.ceil(started / self._wave)
            fitting = self._fuel * min(GROWTH, self._target * waves / max(seconds, 1e-7))
            self._fuel = int(min(max(fitting, 1), MAX_FUEL))

    def may_repeat(self, slice: Slice, skipped: Numbers, paused: Numbers) -> bool:
        """Tell whether an ended slice can run again unsettled, since no group began or ended.

        Where slices do not overlap, the device would idle while the same one is worked out anew.
        """
        is_timed = self._overfills and slice.budget == self._target
        if not is_timed or slice.orders is None or slice.size > FEW_WAVES * self._wave:
            return False
        orders, went_on = slice.orders.tolist(), paused.tolist()
        names_all = sum(order >= FIRST_SLOT for order in orders) == len(self.occupied)
        if not (went_on and names_all) or any(orders[n] == FRESH for n in went_on):
            return False
        accounted = {*went_on, *skipped.tolist()}
        return all(order == LEAVE or n in accounted for n, order in enumerate(orders))

    def repeat(self, seconds: float) -> None:
        """Take note of the time of a slice that `may_repeat`."""
        self._clock += seconds
        self.idle_seconds += seconds

    def hold(self, groups: list[int], seconds: float) -> None:
        """Put groups in the first slots, as if they had paused there after so long."""
        self.held[: len(groups)] = groups
        self.occupied, self._clock = np.arange(len(groups)), seconds

    @property
    def _needs_orders(self) -> bool:
        """A cut leaves scraps. Where slices do not overlap, one for each would leave units idle."""
        has_scraps = self._overfills and len(self.todo) > _FEW_SCRAPS
        return has_scraps or bool(self.occupied.size)

    @property
    def _paced(self) -> bool:
        is_last_wave = self._chains and not (self.todo or any(self._ordered) or self.stepping)
        return is_last_wave and len(self.occupied) > _CROWDED * self._wave

    def _next_box(self, wanted: Numbers, is_paced: bool) -> tuple[int, Triple, Triple, range]:
        """Go on with the round. Return a box as `_box_round` does, and which groups it may run."""
        last, half = wanted[-1], math.ceil(len(wanted) / 2)
        if 0 < self._next <= last:
            wanted = wanted[wanted.searchsorted(self._next) :]
        if is_paced:
            wanted = wanted[:half]
        first, origin, box = self._box_round(int(wanted[0]), int(wanted[-1]))
        stop = first + math.prod(box)
        named = range(wanted[0], min(stop, wanted[-1] + 1)) if is_paced else range(first, stop)
        self._next = named.stop if named.stop <= last else 0
        return first, origin, box, named

    def _pace(self, slice: Slice, seconds: float) -> None:
        """Tune the work that each group gets by the time that a round of them all has taken."""
        assert slice.orders is not None
        self._round_seconds += seconds
        if slice.first + np.flatnonzero(slice.orders != LEAVE)[-1] >= self.held.max():
            growth = min(GROWTH, self._target / max(self._round_seconds, 1e-7))
            self._looks, self._round_seconds = max(1, round(slice.looks * growth)), 0.0

    def _surplus(self) -> int:
        """Count the groups to add to a slice, so that none of the device idles at its end."""
        few = self._overfills and self._size < FEW_WAVES * self._wave and self._clock
        return self._size + 2 * self._wave if few else 0

    def _orders_in_force(self, slice: Slice) -> NDArray[np.uint32]:
        """Return an ended slice's orders, less those for groups that had ended before it."""
        if slice.orders is None:
            return np.full(slice.size, FRESH, np.uint32)
        del self._ordered[0]
        orders, resumed = slice.orders.copy(), (slice.orders >= FIRST_SLOT).nonzero()[0]
        orders[resumed[self.held[orders[resumed] - FIRST_SLOT] == _FREE]] = LEAVE
        return orders

    def _choose(self, slots: Numbers) -> tuple[Numbers, int]:
        """Return the slots whose groups are to go on, and how many fresh groups may join them."""
        free, wave = len(self.held) - len(slots), self._wave
        if self.stepping or any(self._ordered):
            return slots, 0
        if self._stoppable and not self._starving:
            # No more than a wave can be running when the time is up.
            count = self._size + self._surplus() + max(0, wave - len(slots))
            return slots, count if free > wave else min(count, free)
        # Groups that wait for each other all get their turn, whatever order the driver prefers.
        count = min(free, wave if self._starving else max(0, wave - len(slots)))
        count = min(count, self.total - self.done - len(slots))
        return slots[np.argsort(self._last_ran[slots], kind="stable")[: wave - count]], count

    def _take_fresh(self, count: int) -> Numbers:
        taken = [np.empty(0, np.intp)]
        count = min(count, MAX_ORDERS)
        while count and self.todo:
            start, stop = self.todo.pop(0)
            taken.append(np.arange(start, end := min(stop, start + count)))
            count -= end - start
            if end < stop:
                self.todo.insert(0, (end, stop))
        return self.numbering.places_of(np.concatenate(taken))

    def _places(self, slice: Slice, within: Numbers) -> Numbers:
        groups = slice.first + within
        return self.numbering.places_of(groups) if slice.orders is None else groups

    def _put_back_all(self, places: Numbers) -> None:
        (numbers := self.numbering.numbers_of(places)).sort()
        for start, stop in runs_of(numbers):
            self._put_back(start, stop)

    def _box_round(self, low: int, high: int) -> tuple[int, Triple, Triple]:
        """Find a box that holds `low` and reaches towards `high`: its first group, and its place.

        Only a box's first group is sure to run, so after a slice in which none did, that is `low`.
        """
        nx, ny, _ = self.numbering.groups
        (max_x, max_y, max_z), most = self._max_box, min(self._max_size, MAX_ORDERS)
        (row, x), last_row = divmod(low, nx), high // nx
        z, y = divmod(row, ny)
        if last_row > row and nx <= max_x and not self._stalled:
            planes = min(last_row // ny - z + 1, max_z, most // (nx * ny))
            if planes > 1 and ny <= max_y:
                return z * nx * ny, (0, 0, z), (nx, ny, planes)
            if (rows := min(last_row - row + 1, ny - y, max_y, most // nx)) > 1:
                return row * nx, (0, y, z), (nx, rows, 1)
        return low, (x, y, z), (min(high - low + 1, nx - x, max_x, most), 1, 1)


def runs_of(numbers: Numbers) -> list[tuple[int, int]]:
    """Gather ascending numbers into [start, stop) runs."""
    if not len(numbers):
        return []
    (ends,) = (numbers[1:] - numbers[:-1] > 1).nonzero()
    edges = itertools.pairwise([-1, *ends.tolist(), len(numbers) - 1])
    return [(numbers.item(before + 1), numbers.item(last) + 1) for before, last in edges]
