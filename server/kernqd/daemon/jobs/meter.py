"""What a job has used, and what its report will say."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic

from kernq.wire.units import show_size
from kernqd.core.scheduling.fair import Ticket
from kernqd.daemon.jobs.events import Report
from kernqd.daemon.state.unfinished import Position
from kernqd.protocol.work import SLICE_BOUNDS, Finished

_MAX_NOTES = 40


class Meter:
    """The worker's figures are believed only as far as the daemon's own clock bears them out."""

    def __init__(self, user: str) -> None:
        self.ticket = Ticket(user)
        self.began: float | None = None
        self.fraction = 0.0
        self.lost_seconds = 0.0
        """Device time for work that had to be done again. It does not count against the limit."""
        self.local_size: tuple[int, ...] = ()
        self.slices = [0] * len(SLICE_BOUNDS)
        self._accepted = monotonic()
        self._brought_back = self._pushed_out = 0
        self.notes: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self._earlier_seconds = 0.0
        self._longest = self._busy_seconds = self._wall_seconds = self._share_seconds = 0.0

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            if len(self.notes) < _MAX_NOTES:
                self.notes[note] = None

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if len(self.warnings) < _MAX_NOTES:
                self.warnings[warning] = self.notes[warning] = None

    def go_back(self, position: Position | None) -> None:
        """Count on from a checkpoint, or from the start."""
        spent, self.fraction = (position.device_seconds, position.fraction) if position else (0, 0)
        self.lost_seconds = max(0.0, self.lost_seconds + self.ticket.charged - spent)
        self.ticket.charged = self._earlier_seconds = spent
        self._busy_seconds = self._wall_seconds = self._share_seconds = 0.0
        if position:
            self.warn(position.warnings)
            self.note(position.notes)

    def count_moves(self, brought_back: int, pushed_out: int) -> None:
        self._brought_back += brought_back
        self._pushed_out += pushed_out

    def count_turn(self, wall_seconds: float, share_seconds: float) -> None:
        self._wall_seconds += wall_seconds
        self._share_seconds += share_seconds

    def count_run(self, finished: Finished) -> None:
        for bound, count in finished.slices.items():
            if count > 0 and 0 <= bound < len(SLICE_BOUNDS):
                self.slices[bound] += min(count, 1 << 40)
        self._longest = min(max(self._longest, finished.longest_slice_seconds), self._wall_seconds)
        busy = self._busy_seconds + max(0.0, finished.busy_seconds)
        self._busy_seconds = min(self._wall_seconds, busy)

    @property
    def device_seconds(self) -> float:
        """Where it overlapped another user's job, only its share of the time counts."""
        share = min(1.0, self._share_seconds / max(self._wall_seconds, 1e-9))
        return self._earlier_seconds + self._busy_seconds * share

    def report(self, device: str) -> Report:
        notes = list(self.notes)
        if self._brought_back:
            notes.append(
                f"{show_size(self._brought_back)} of your buffers had moved to host memory while "
                "they were idle, and came back."
            )
        if self._pushed_out:
            notes.append(
                f"{show_size(self._pushed_out)} of other users' idle buffers moved to host memory "
                "to make room."
            )
        return Report(
            sum(self.slices),
            self._longest,
            self.device_seconds,
            (self.began or self._accepted) - self._accepted,
            self.local_size,
            notes,
            device,
            list(self.warnings),
        )
