"""What a job tells its client."""

from __future__ import annotations

from msgspec import Struct

from kernq.errors import Error


class Queued(Struct):
    device: str


class Waiting(Struct):
    why: str


class Upload(Struct):
    buffers: dict[int, str]


class Started(Struct):
    pass


class Progress(Struct):
    fraction: float


class Output(Struct):
    text: str


class Report(Struct):
    slices: int
    longest_slice_seconds: float
    device_seconds: float
    queue_seconds: float
    local_size: tuple[int, ...]
    notes: list[str]
    device: str


class Finished(Struct):
    report: Report
    arrays: dict[int, bytes]
    buffers: dict[int, str]


Event = Queued | Waiting | Upload | Started | Progress | Output | Finished | Error


class EventLog:
    """A job's events, numbered from 1, kept so that a client that resumes can have them again.

    Progress replaces the progress before it, so the log stays short however long the job runs.
    """

    def __init__(self) -> None:
        self._events: list[tuple[int, Event]] = []
        self._sequence = 0

    def append(self, event: Event) -> None:
        if isinstance(event, Progress) and self._events:
            last = self._events[-1][1]
            if isinstance(last, Progress):
                self._events.pop()
        self._sequence += 1
        self._events.append((self._sequence, event))

    def after(self, sequence: int) -> list[tuple[int, Event]]:
        start = len(self._events)
        while start and self._events[start - 1][0] > sequence:
            start -= 1
        return self._events[start:]
