"""A job as others see it: its events, its record, and the way to stop it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from kernq.errors import Error, Reason
from kernqd.daemon.jobs import events
from kernqd.daemon.jobs.meter import Meter
from kernqd.daemon.jobs.outcomes import write_outcome
from kernqd.daemon.state.database import JobRecord
from kernqd.daemon.state.unfinished import Position
from kernqd.daemon.users import User

_INFORMAL = (events.Queued, events.Started, events.Progress)
_EVENT_BYTES = 1024


class Job:
    def __init__(self, id: str, user: User, on_change: Callable[[Job], None]) -> None:
        """`on_change` is called when it starts to run, and when it ends."""
        self.id, self.user = id, user
        self.device = self.kernel = ""
        self.submitted = time.time()
        self.ended: float | None = None
        self.outcome: events.Finished | Error | None = None
        self.quiet = self.chunked = False
        self.detached = False
        """It no longer needs its client."""
        self.recorded = False
        """The history has all that it should have of it."""
        self.unlisted = False
        """It is only a dry run."""
        self.owner: object = None
        self.meter = Meter(user.key)
        self.events = events.EventLog()
        self.listeners: set[Callable[[Job], None]] = set()
        self.expected: dict[int, asyncio.Event] = {}
        """Uploads and downloads that the client has been asked for, by their events' numbers."""
        self.on_stop: Callable[[Error, bool], None] | None = None
        self.on_suspend: Callable[[], bool] = bool
        """Asks it to stop for the next daemon, and tells whether it will."""
        self.suspended = False
        self.on_release: Callable[[], None] | None = None
        self.released = False
        """The client has its results, or will never fetch them."""
        self._on_change = on_change
        self._interrupted = False
        self._footprint = 0

    def stop(self, error: Error, abandoned: bool = False) -> None:
        """End it between slices. Unless it is `abandoned`, it may yet finish."""
        if self.on_stop:
            self.on_stop(error, abandoned)

    def interrupt(self, error: Error) -> None:
        """End it at once, because the daemon is stopping."""
        if not self.ended:
            self._interrupted = True
            self.stop(error, abandoned=True)
            self.end(error)

    def go_back(self, position: Position | None) -> None:
        """Forget what it has done since a checkpoint, or since it began."""
        self.meter.go_back(position)
        said, kept = self.events.output(), position.output if position else ""
        self.events.forget_output()
        self.weigh(-len(said))
        if said or kept or self.meter.lost_seconds:
            self.emit(events.Output(kept, replaces=True))
        self.emit(events.Progress(self.meter.fraction))

    def moved(self, sequence: int) -> None:
        if done := self.expected.pop(sequence, None):
            done.set()

    def weigh(self, size: int) -> None:
        """Count some of the daemon's memory against the user, until the job is over with."""
        self._footprint += size
        self.user.held_bytes += size

    def heard(self, sequence: int) -> None:
        """Forget the events that the client has, so that a queue can go on for ever."""
        self.weigh(-sum(map(_weight, self.events.forget(sequence))))

    def release(self) -> None:
        self.released = True
        if self.on_release:
            self.on_release()
        if self.ended:
            self.weigh(-self._footprint)
            if isinstance(self.outcome, events.Finished):
                self.outcome.arrays.clear()  # The next job can then use the same pages.

    def emit(self, event: events.Event) -> int:
        if self.ended:
            return 0
        if isinstance(event, events.Started):
            self._on_change(self)
        elif isinstance(event, events.Output | events.Done):
            self.weigh(_weight(event))
        if self.quiet and isinstance(event, _INFORMAL) and len(self.listeners) < 2:
            return 0
        sequence = self.events.append(event)
        self._tell()
        return sequence

    def end(self, outcome: events.Finished | Error) -> None:
        if self.ended:
            return
        if isinstance(outcome, Error):
            # Its frames would keep the whole request in memory, counted against nobody.
            outcome.__traceback__ = outcome.__context__ = outcome.__cause__ = None
        self.ended, self.outcome = time.time(), outcome
        self.on_stop, self.on_suspend = None, bool
        if isinstance(outcome, events.Finished):
            self.weigh(sum(map(len, outcome.arrays.values())))
        self.events.append(outcome)
        self._tell()
        if self.released:
            self.release()
        self._on_change(self)

    @property
    def device_seconds(self) -> float:
        return self.meter.ticket.charged + self.meter.lost_seconds

    def record(self, outcome: events.Finished | Error | None = None, ended: float = 0) -> JobRecord:
        """Describe it as it stands, or as it would once it had `ended` so."""
        outcome = outcome or self.outcome
        if outcome is None:
            state = "running" if self.meter.began else "queued"
        elif not isinstance(outcome, Error):
            state = "finished"
        elif self._interrupted:
            state = "interrupted"
        else:
            state = "cancelled" if outcome.reason is Reason.CANCELLED else "failed"
        return JobRecord(
            self.user.key,
            self.id,
            self.user.name,
            state,
            self.device,
            self.kernel,
            self.detached,
            self.submitted,
            ended or self.ended,
            1.0 if state == "finished" else self.meter.fraction,
            self.device_seconds,
            str(outcome.reason) if isinstance(outcome, Error) else "",
            write_outcome(outcome, self.events.output() if self.detached else "")
            if outcome
            else "",
        )

    def _tell(self) -> None:
        for listener in self.listeners:
            listener(self)


def _weight(event: events.Event) -> int:
    if isinstance(event, events.Done):
        return _EVENT_BYTES + sum(map(len, event.arrays.values()))
    return len(event.text) if isinstance(event, events.Output) else 0
