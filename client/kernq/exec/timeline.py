"""Events, and the one thread that runs the commands of all a process's queues."""

from __future__ import annotations

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from kernq._records import Report
from kernq.errors import Error, Reason
from kernq.exec.codes import Code, Refused, code_for
from kernq.exec.device import Device

COMPLETE, RUNNING, SUBMITTED, QUEUED = range(4)
_MOST_READY = 1 << 14  # Beyond this many commands, the program is held back.
# While nobody waits for a round, commands that keep coming join it. The device would otherwise idle
# between the rounds of a loop.
_GAP_SECONDS, _LONGEST_OPEN_SECONDS = 0.002, 0.05

Action = Callable[[Device], None]


class Event:
    """A command, or a user's event. Its status is negative if it has failed."""

    def __init__(self, action: Action | None = None, ends_round: bool = False) -> None:
        self.action, self.ends_round = action, ends_round
        self.blocking = self.timed = False
        self.commands = 1  # that share it
        self.status: int = QUEUED
        self.times = [time.monotonic_ns()] * 4  # queued, submitted, started and ended
        self.unmet = 1
        """How many things it waits for. At 0 it has its place in the order."""
        self.followers: list[tuple[Event, bool]] = []  # each with whether it shares a failure
        self.watchers: list[Callable[[], None]] = []

    @property
    def is_awaited(self) -> bool:
        return self.ends_round or self.timed or bool(self.watchers)


class Timeline:
    """A failure on the device is final: what was dropped behind it cannot be made good."""

    def __init__(
        self, device: Device, on_report: Callable[[Report], None], on_error: Callable[..., None]
    ) -> None:
        """`on_error` takes the exception, and the actions of the round that it ended."""
        self.failure: Code | None = None
        self._device, self._on_report, self._on_error = device, on_report, on_error
        self._changed = threading.Condition()
        self._ready: deque[Event] = deque()
        self._backlog = 0  # of commands in those
        self._running = self._closed = self._awaited = False
        threading.Thread(target=self._serve, name="kernq-timeline", daemon=True).start()

    def add(self, event: Event, needs: Iterable[Event], after: Iterable[Event] = ()) -> Event:
        """Run a command behind others. It fails if one that it `needs` does."""
        with self._changed:
            while self._backlog > _MOST_READY and not self._closed:
                self._changed.wait()
            for earlier, needed in (*((e, True) for e in needs), *((e, False) for e in after)):
                if earlier.status > COMPLETE and earlier.unmet:
                    event.unmet += 1
                    earlier.followers.append((event, needed))
                elif earlier.status < COMPLETE and needed:
                    event.status = Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
            self._release(event)
        return event

    def marker(self, after: Iterable[Event] = ()) -> Event:
        """Return an event that ends with these, and all commands that wait for no user's event."""
        return self.add(Event(), (), after)

    def set_status(self, event: Event, status: int) -> None:
        """End a user's event."""
        with self._changed:
            event.status = status
            self._release(event, scheduled=False)
        self._end(event, status)

    def watch(self, event: Event, watcher: Callable[[], None]) -> None:
        """Call `watcher`, on any thread, once the event has ended."""
        with self._changed:
            if event.status > COMPLETE:
                event.watchers.append(watcher)
                if event.status == RUNNING:
                    self._awaited = True
                    self._changed.notify_all()
                return
        watcher()

    def settle(self) -> None:
        """Wait until no command is ready or running."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or not (self._ready or self._running))

    def fail(self, code: Code) -> None:
        self.failure = self.failure or code

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._device.abandon()

    def _release(self, first: Event, scheduled: bool = True) -> None:
        """One thing that an event waits for is out of the way."""
        work = deque([first])
        while work:
            event = work.popleft()
            event.unmet -= 1
            if event.unmet:
                continue
            if event is first and not scheduled:
                pass
            elif event.status > COMPLETE and (event.action or self._ready or self._running):
                self._ready.append(event)
                self._backlog += event.commands
                self._changed.notify_all()
            else:
                event.times[1:] = [time.monotonic_ns()] * 3
                self._end(event, min(event.status, self.failure or COMPLETE))
            for follower, needed in event.followers:
                if needed and event.status < COMPLETE:
                    follower.status = Code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
                work.append(follower)
            event.followers.clear()

    def _end(self, event: Event, status: int) -> None:
        with self._changed:
            event.status, event.action = status, None
            watchers, event.watchers = event.watchers, []
        for watcher in watchers:
            watcher()

    def _serve(self) -> None:
        while events := self._next_round():
            statuses = self._run(events)
            with self._changed:
                self._running = False
                for event, status in zip(events, statuses, strict=True):
                    self._end(event, status)
                self._changed.notify_all()

    def _next_round(self) -> list[Event]:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._closed)
            self._running, self._awaited = True, False
            return self._take_ready()

    def _take_ready(self, late: bool = False) -> list[Event]:
        """A command that is timed has a round of its own, since its times are the round's."""
        events: list[Event] = []
        while self._ready and not (self._closed or self._awaited):
            if (late or events) and self._ready[0].timed:
                self._awaited = True
                break
            events.append(event := self._ready.popleft())
            self._backlog -= event.commands
            event.status, self._awaited = min(event.status, RUNNING), event.is_awaited
        self._changed.notify_all()
        return events

    def _more(self, began: int) -> list[Event]:
        """Send what the round has so far, and return the commands that join it."""
        if self._awaited or self.failure or self._device.uses_shared_memory:
            return []
        if time.monotonic_ns() - began > _LONGEST_OPEN_SECONDS * 1e9:
            return []
        self._device.flush()
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._awaited, _GAP_SECONDS)
            return self._take_ready(late=True)

    def _run(self, events: list[Event]) -> list[int]:
        """Run a round, which may grow, and return each command's status.

        Only its last command delivers to the host.
        """
        began, seconds = time.monotonic_ns(), 0.0
        actions: list[Any] = [event.action for event in events]
        statuses = [COMPLETE] * len(events)
        try:
            for index, event in enumerate(events):
                if event.action and not self.failure:
                    statuses[index] = self._attempt(event, event.action, self._device)
                if event is events[-1]:
                    events += (more := self._more(began))
                    actions += [event.action for event in more]
                    statuses += [COMPLETE] * len(more)
            if any(actions) and not self.failure:
                self._on_report(report := self._device.finish())
                seconds = report.device_seconds
                for delivery in self._device.take_deliveries():
                    statuses[-1] = self._attempt(events[-1], delivery) or statuses[-1]
        except Exception as error:
            if not isinstance(error, Error | Refused):
                error = Error(Reason.INTERNAL, traceback.format_exc())
            self.fail(error.code if isinstance(error, Refused) else code_for(error))
            if not self._closed:
                self._on_error(error, actions)
        ended = time.monotonic_ns()
        for event in events:
            event.times[1:] = began, began, ended
        if seconds:
            events[-1].times[2] = max(began, ended - int(seconds * 1e9))
        return [self.failure or status for status in statuses]

    def _attempt(self, event: Event, work: Callable[..., None], *arguments: object) -> int:
        """A bad host pointer fails only its own command, if the program is there to be told."""
        try:
            work(*arguments)
        except Refused as refusal:
            if not event.blocking:
                raise
            self._on_error(refusal, [])
            return refusal.code
        return COMPLETE
