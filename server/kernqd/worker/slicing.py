"""Runs the slices of one launch, and keeps its groups when they pause."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from time import perf_counter

from kernq.errors import Error, Reason
from kernqd.core.scheduling.resuming import Outcome, PausingSlicer, runs_of
from kernqd.core.scheduling.slices import Slice, Slicer
from kernqd.worker.devices.interface import (
    SLICES_IN_FLIGHT,
    DeviceLaunch,
    Memory,
    Pause,
    RunningSlice,
)
from kernqd.worker.meter import SliceMeter
from kernqd.worker.room import Room

Region = tuple[Memory, int, int]
"""A memory, an offset in it and a size."""

_CYCLE = 12  # Loops that come back to where they were within any divisor of this are found.
_DIGEST_BYTES = 4 << 20


class Slices:
    """The slices of a launch whose groups cannot pause."""

    def __init__(self, launch: DeviceLaunch, slicer: Slicer, meter: SliceMeter) -> None:
        self.slicer = slicer
        self._launch, self._meter = launch, meter
        self._flight: deque[tuple[Slice, Pause | None, RunningSlice, float]] = deque()

    @property
    def group_seconds(self) -> float:
        return 0.0

    def advance(self, go_on: Callable[[], bool]) -> bool:
        """Run until the end, and return True, or until `go_on` says no."""
        flight, slicer, going = self._flight, self.slicer, True
        while slicer.done < slicer.total:
            while going and len(flight) < SLICES_IN_FLIGHT and self._has_next():
                self._start()
            if not flight:
                return False
            self._finish(go_on)
            going = slicer.done < slicer.total and go_on() and going and self._between(go_on)
        return True

    def close(self) -> None:
        while self._flight:
            self._flight.popleft()[2].wait()

    def _has_next(self) -> bool:
        return self.slicer.has_next(len(self._flight))

    def _between(self, go_on: Callable[[], bool]) -> bool:
        return True

    def _pause_for(self, slice: Slice) -> Pause | None:
        return None

    def _start(self) -> None:
        slice, began = self.slicer.take(), perf_counter()
        pause = self._pause_for(slice)
        running = self._launch.start(slice.origin, slice.groups, slice.budget, pause)
        self._flight.append((slice, pause, running, began))

    def _finish(self, go_on: Callable[[], bool]) -> None:
        slice, _, running, began = self._flight.popleft()
        skipped = running.wait()
        self.slicer.finish(slice, self._meter.slice_ended(began), runs_of(skipped))


class PausingSlices(Slices):
    """The slices of a launch whose groups can pause. It fails a loop that is proved endless."""

    slicer: PausingSlicer

    def __init__(
        self,
        launch: DeviceLaunch,
        slicer: PausingSlicer,
        meter: SliceMeter,
        room: Room,
        watchdog_seconds: float,
        written: Sequence[Region] | None,
    ) -> None:
        """`written` is all the memory that the kernel may change, if that is known."""
        super().__init__(launch, slicer, meter)
        self.room = room
        self._watchdog_seconds = self._patience = watchdog_seconds
        self._written = written
        self._proof: Iterator[None] | None = None

    @property
    def group_seconds(self) -> float:
        return self.slicer.group_seconds

    def advance(self, go_on: Callable[[], bool]) -> bool:
        return self._between(go_on) and super().advance(go_on)

    def adopt(self, slice: Slice, seconds: float, outcome: Outcome) -> None:
        """Go on from a slice of all the groups, which was started by other means."""
        self.slicer.todo.clear()
        self.slicer.settle(slice, seconds, outcome)

    def close(self) -> None:
        while self._flight:
            self._finish()
        self.room.close()

    def _pause_for(self, slice: Slice) -> Pause:
        return self.room.pause_for(slice, self.slicer.held)

    def _finish(self, go_on: Callable[[], bool] = lambda: False) -> None:
        slice, pause, running, began = self._flight.popleft()
        assert pause
        while self.slicer.may_repeat(slice, skipped := running.wait(), running.paused):
            if self._proof_is_due or not go_on():
                break
            self.slicer.repeat(self._meter.slice_ended(began))
            began = perf_counter()
            running = self._launch.start(slice.origin, slice.groups, slice.budget, pause)
        outcome = self.room.outcome(slice, pause, skipped, running.paused)
        self.slicer.settle(slice, self._meter.slice_ended(began), outcome)

    @property
    def _proof_is_due(self) -> bool:
        """It is tried once no group has ended for the watchdog's time, then ever less often."""
        return self._written is not None and self.slicer.idle_seconds >= self._patience

    def _has_next(self) -> bool:
        return super()._has_next() and not (self._flight and self._proof_is_due)

    def _between(self, go_on: Callable[[], bool]) -> bool:
        if (idle := self.slicer.idle_seconds) < self._watchdog_seconds:
            self._patience = self._watchdog_seconds
        elif self._proof_is_due and not self._flight:
            self._patience = 2 * idle
            self._proof = self._proof or self._prove_endless(self._written or ())
        if self._proof and not all(go_on() for _ in self._proof):
            return False
        self._proof = None
        return True

    def _prove_endless(self, written: Sequence[Region]) -> Iterator[None]:
        """Raise `WATCHDOG` if some turns leave both the paused groups and memory as they were.

        It yields whenever the job may give up the device. One group is tried first, since in
        most loops a counter moves.
        """
        layout, done = self.room.layout, self.slicer.done
        slots = [
            (self.room.memory, layout.offset_of(start), (stop - start) * layout.slot_bytes)
            for start, stop in runs_of(self.slicer.occupied)
        ]
        yield from self._turns()
        for regions in ([(*slots[0][:2], layout.slot_bytes)], [*slots, *written]):
            before = yield from _digest(regions)
            yield from self._turns()
            if before != (yield from _digest(regions)) or self.slicer.done != done:
                return
        message = "A loop makes no progress."
        raise Error(Reason.WATCHDOG, message, seconds=self._watchdog_seconds, endless=1)

    def _turns(self) -> Iterator[None]:
        slicer, rounds = self.slicer, 0
        slicer.stepping = True
        while rounds < _CYCLE and slicer.occupied.size:
            self._start()
            self._finish()
            rounds += slicer.round_is_over
            yield
        slicer.stepping = False


def _digest(regions: Sequence[Region]) -> Generator[None, None, int]:
    digest, chunk = 0, memoryview(bytearray(_DIGEST_BYTES))
    for memory, offset, size in regions:
        for at in range(0, size, _DIGEST_BYTES):
            memory.read(offset + at, part := chunk[: size - at])
            digest = zlib.crc32(part, digest)
            yield
    return digest
