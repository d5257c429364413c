"""What a job tells its client."""

from __future__ import annotations

from msgspec import Struct

from kernq.errors import Error
from kernqd.core.planning.request import Layout
from kernqd.daemon.state.results import PREFIX


class Queued(Struct):
    device: str
    warning: str = ""
    credit: int = 0


class Waiting(Struct):
    why: str


class Part(Struct):
    array: int
    array_offset: int
    size: int
    buffer_id: str
    buffer_offset: int


class Upload(Struct):
    parts: list[Part]


class Download(Struct):
    parts: list[Part]


class Started(Struct):
    pass


class Progress(Struct):
    fraction: float
    note: str = ""


class Warned(Struct):
    """The job goes on, but looks likely to fail."""

    text: str


class Output(Struct):
    text: str
    replaces: bool = False  # all that came before it


class Report(Struct, omit_defaults=True):
    slices: int
    longest_slice_seconds: float
    device_seconds: float
    queue_seconds: float
    local_size: tuple[int, ...]
    notes: list[str]
    device: str
    warnings: list[str] = []


class Stored(Struct):
    """One of a detached job's results."""

    array: int
    name: str
    layout: Layout
    description: str


class Done(Struct):
    """A queue has run one more batch."""

    batch: int
    report: Report
    arrays: dict[int, bytes]


class Finished(Struct):
    report: Report
    arrays: dict[int, bytes] = {}
    parts: list[Part] = []
    stored: list[Stored] = []

    @classmethod
    def of_stored(cls, job: str, report: Report, stored: list[Stored]) -> Finished:
        parts = [Part(s.array, 0, s.layout.size, f"{PREFIX}{job}/{s.array}", 0) for s in stored]
        return cls(report, {}, parts, stored)


Event = (
    Queued
    | Waiting
    | Upload
    | Download
    | Started
    | Progress
    | Warned
    | Output
    | Done
    | Finished
    | Error
)


class EventLog:
    """A job's events, numbered from 1, kept so that a client that resumes can have them again.

    Progress replaces the progress before it, so the log stays short however long the job runs.
    """

    def __init__(self, after: int = 0) -> None:
        self._events: list[tuple[int, Event]] = []
        self._sequence = after

    def __bool__(self) -> bool:
        return bool(self._events)

    def append(self, event: Event) -> int:
        if isinstance(event, Progress) and self._events:
            last = self._events[-1][1]
            if isinstance(last, Progress):
                self._events.pop()
        self._sequence += 1
        self._events.append((self._sequence, event))
        return self._sequence

    def forget(self, up_to: int) -> list[Event]:
        """Drop the events that the client has, and return them."""
        kept = len(self._events) - len(self.after(up_to))
        forgotten, self._events = self._events[:kept], self._events[kept:]
        return [event for _, event in forgotten]

    @property
    def latest(self) -> Event | None:
        return self._events[-1][1] if self._events else None

    def forget_output(self) -> None:
        self._events = [entry for entry in self._events if not isinstance(entry[1], Output)]

    def output(self) -> str:
        return "".join(event.text for _, event in self._events if isinstance(event, Output))

    def after(self, sequence: int) -> list[tuple[int, Event]]:
        start = len(self._events)
        while start and self._events[start - 1][0] > sequence:
            start -= 1
        return self._events[start:]
