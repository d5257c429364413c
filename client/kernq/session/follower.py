"""Follows one job's events as they come off the stream, and does what they ask."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import select
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from kernq._records import Event, Report
from kernq.errors import DoubtfulResultWarning, Error, Reason
from kernq.session.delivery import Delivery
from kernq.session.link import Link, Missed, check_not_forked
from kernq.v1 import job_pb2
from kernq.v1.service_pb2 import ClientMessage, Moved
from kernq.wire.protocol import decode_error

_LAST = ("finished", "failed")
_REASON_SECONDS = 2.0
_MAIN_THREAD = threading.main_thread().ident
_FINISHED, _STARTED = Event("finished", 1.0), Event("started")


@dataclasses.dataclass(slots=True)
class SentBatch:
    """A request that has been sent and is not complete. A job has one, and a queue many."""

    request: job_pb2.JobRequest | None  # None for a job that was submitted elsewhere
    delivery: Delivery
    keep_alive: object = None  # Its programs and buffers must not be dropped before it arrives.
    size: int = 0
    number: float = dataclasses.field(default_factory=itertools.count().__next__)
    """Batches are numbered as they are made, whatever their jobs."""


class JobFollower:
    """`on_event` runs on the link's thread, so whatever takes time gets a thread of its own."""

    def __init__(self, link: Link, id: str, first: SentBatch) -> None:
        self.id, self.delivery = id, first.delivery
        self.own = first.request is not None
        self.detached = first.request is None or first.request.detach
        self.lock = threading.Lock()
        self.raised = False
        """Its error has reached the caller."""
        self.events: list[Event] = []
        self.watched = False
        """The caller reads the events, and so needs no other word of a warning."""
        self.outcome: Report | Error | None = None
        self.on_credit = self.accepted = self.uploading = self.uploaded = False
        self.batches = deque([first])
        self.sent, self.done = 1, 0
        """How many batches have been sent, and how many of those are complete."""
        self.so_far: job_pb2.Report | None = None
        """The daemon's report on those that are."""
        self._link, self._script = link, b""
        self._waiters: dict[threading.Lock, Callable[[], object]] = {}
        self._doubts: dict[str, bool] = {}  # each with whether the caller has been warned
        self._printed: list[str] = []
        self._sequence = self._printed_length = self._told_length = 0
        self._fraction = 0.0
        self._moved: list[int] = []
        self._cancelled = self._last_seen = False
        self._futures: list[Future[None]] = []

    def ask_credit(self, script: bytes) -> bool:
        """Tell whether the job, which must use no buffer, may be sent with no wait for a reply."""
        self._script = script
        self.on_credit = self._link.credit.take(self.id, script, self._await_acceptance)
        return self.on_credit

    def settle_credit(self) -> None:
        if not self.accepted and self.outcome is None:
            check_not_forked()
            self._link.credit.settle()

    def extend(self, batch: SentBatch, message: ClientMessage) -> None:
        """Send a queue's next batch, unless the queue has ended."""
        assert batch.request is not None
        batch.request.batch, batch.request.heard = self.sent, self._sequence
        with self.lock:
            self.sent += 1
            if ended := self.outcome is not None:
                batch.delivery.close(quiet=True)
            else:
                self.batches.append(batch)
        if not ended:
            self._link.send(message, batch.delivery.chunks)

    def wait_for_batch(self, number: int) -> bool:
        """Wait until it is complete or never will be, and tell which."""
        self.wait_until(lambda: self.done > number or self.outcome is not None)
        return self.done > number

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Tell whether it came true in time. It is asked, under the lock, after each change."""
        bell = threading.Lock()
        bell.acquire()
        try:
            with self.lock:
                if condition():
                    return True
                self._waiters[bell] = condition
            # Threads that polled together would only take the interpreter from each other.
            if timeout is None and threading.get_ident() == _MAIN_THREAD:
                return self._link.poller.wait(partial(_has_rung, bell), bell.acquire)
            return bell.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self._waiters.pop(bell, None)

    def warn(self) -> None:
        """Raise a Python warning, once, for each thing that casts doubt on the results."""
        for doubt, warned in self._doubts.copy().items():
            if not warned:
                self._doubts[doubt] = True
                warn_of_doubt(doubt)

    def warn_of_failure(self) -> None:
        """Tell of a queue's failure that no `read` or `wait` has raised."""
        if isinstance(self.outcome, Error) and not self.raised:
            self._doubt([f"A queue has failed, and has dropped some commands. {self.outcome}"])
            self.warn()

    def cancel(self) -> None:
        if self.outcome is None:
            self._cancelled = True
            self._link.send(ClientMessage(cancel=[self.id]))

    def abandon(self, why: Error) -> None:
        """Cancel, and leave the caller's arrays alone from now on."""
        self.cancel()
        self._end(why)

    def ended(self) -> Future[None]:
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        with self.lock:
            if self.outcome is None:
                self._futures.append(future)
            else:
                future.set_result(None)
        return future

    def report(self, report: job_pb2.Report, arrays: dict[str, Any] | None = None) -> Report:
        """Make the caller's report, and note what to warn of."""
        doubts = self.delivery.doubts()
        if doubts or report.warnings:
            self._doubt([*report.warnings, *doubts])
        return Report(
            device=report.device,
            slices=report.slices,
            longest_slice_seconds=report.longest_slice_seconds,
            device_seconds=report.device_seconds,
            queue_seconds=report.queue_seconds,
            local_size=tuple(report.local_size[:]),
            notes=report.notes[:] + doubts,
            output=self._output(),
            arrays=arrays or {},
        )

    def on_event(self, event: job_pb2.JobEvent, chunks: deque[memoryview]) -> None:
        kind = event.WhichOneof("kind")
        # The end of a job that is told from the history is not numbered as it first was.
        if self._last_seen or (event.sequence <= self._sequence and kind not in _LAST):
            return
        self._sequence = event.sequence
        if chunks and kind in ("finished", "done"):
            with contextlib.suppress(IndexError):  # It may just have been abandoned.
                self.batches[0].delivery.receive(getattr(event, kind).arrays, chunks)
        match kind:
            case "finished" | "failed":
                self._on_last(event)
            case "done" if self.own:
                self._guarded(self._complete, event.done)
            case "progress":
                self._fraction = event.progress.fraction
                self._add(Event("progress", self._fraction, event.progress.note))
            case "warning":
                self._add(Event("warning", self._fraction, event.warning.text))
                if not self.watched:
                    self._link.on_warning(event.warning.text)
            case "queued" if not self.accepted:
                self._doubt(filter(None, [event.queued.warning]))
                self._on_accepted(event.queued.credit)
                self._add(Event("queued", text=event.queued.device))
            case "waiting":
                self._add(Event("waiting", self._fraction, event.waiting.why))
            case "started":
                self._add(_STARTED)
            case "output":
                self._on_output(event.output)
            case "upload" | "download" if self.own:
                self.uploading |= kind == "upload"
                self._aside(self._move, event)

    @property
    def outlasts_client(self) -> bool:
        return self.detached and (self.accepted or self.uploaded or not self.own)

    def on_lost(self, error: Error) -> None:
        if self.detached and self.accepted:
            message = f"{error.message}\nThe job is detached: fetch it with job({self.id!r})."
            error = Error(error.reason, message, **error.details)
        self._end(error)

    def catch_up(self, same_client: bool) -> list[Missed] | None:
        # A job that has had an event has arrived. Of a queue the daemon ignores what it has had.
        unheard = [
            Missed(batch.number, ClientMessage(submit=[batch.request]), batch.delivery.chunks)
            for batch in self.batches.copy()
            if same_client and batch.request and (batch.request.batch or not self._sequence)
        ]
        last = ClientMessage(
            watch=[self.id] * (self.detached and not unheard),
            moved=[Moved(job_id=self.id, sequence=number) for number in self._moved[-8:]],
            cancel=[self.id] * self._cancelled,
        )
        if same_client or self.outlasts_client:
            return [*unheard, Missed(math.inf, last)]
        return None

    def _await_acceptance(self) -> None:
        self.wait_until(lambda: self.accepted or self.outcome is not None)

    def _on_accepted(self, credit: int) -> None:
        self.accepted = True
        if self._script:
            self._link.credit.grant(credit, self._script)
            self._link.credit.repay(self.id)

    def _on_last(self, event: job_pb2.JobEvent) -> None:
        self._last_seen = True
        if event.HasField("failed"):
            self._end(decode_error(event.failed))
        elif (finished := event.finished).parts:
            self._aside(self._finish, finished)
        else:
            self._guarded(self._finish, finished)

    def _on_output(self, output: job_pb2.JobEvent.Output) -> None:
        """A job that has gone back prints some things again. They are not told twice."""
        if output.replaces:
            self._printed, self._printed_length = [], 0
        self._printed.append(output.text)
        self._printed_length += len(output.text)
        if (fresh := self._printed_length - self._told_length) > 0:
            self._told_length = self._printed_length
            self._add(Event("output", self._fraction, output.text[-fresh:]))

    def _move(self, event: job_pb2.JobEvent) -> None:
        delivery = self.batches[0].delivery
        if event.HasField("upload"):
            delivery.upload(self._link.client_id, event.upload.parts)
        else:
            delivery.download(self._link.client_id, event.download.parts)
        self._moved.append(event.sequence)
        self._link.send(ClientMessage(moved=[Moved(job_id=self.id, sequence=event.sequence)]))
        with self.lock:
            self.uploaded = True
            self._changed()

    def _complete(self, done: job_pb2.JobEvent.Done) -> None:
        batch = self.batches[0]
        batch.delivery.finish(self._link.client_id, done.arrays)
        batch.delivery.close(quiet=True)
        self._doubt(done.report.warnings)
        with self.lock:
            if self.outcome is None:
                self.batches.popleft()
                self.done, self.so_far = self.done + 1, done.report
                self._changed()

    def _finish(self, finished: job_pb2.JobEvent.Finished) -> None:
        arrays, delivery = {}, self.batches[0].delivery
        if finished.stored:
            arrays = delivery.stored(self._link.client_id, finished)
        elif self.own:
            delivery.finish(self._link.client_id, finished.arrays, finished.parts)
        self._end(self.report(finished.report, arrays))

    def _doubt(self, doubts: Iterable[str]) -> None:
        for doubt in doubts:
            self._doubts.setdefault(doubt, False)

    def _aside(self, work: Callable[[Any], None], argument: object) -> None:
        threading.Thread(
            target=self._guarded, args=(work, argument), name="kernq-arrays", daemon=True
        ).start()

    def _guarded(self, work: Callable[[Any], None], argument: object) -> None:
        try:
            work(argument)
        except Error as error:
            # A job that fails takes its buffers with it, and the reason is on its way.
            if error.reason in (Reason.NOT_FOUND, Reason.BUFFER_LOST) and not self._last_seen:
                self.wait_until(lambda: self.outcome, _REASON_SECONDS)
            self.abandon(error)
        except Exception as cause:
            failure = Error(Reason.INTERNAL, f"The job's arrays could not be moved: {cause!r}")
            failure.__cause__ = cause
            self.abandon(failure)

    def _changed(self) -> None:
        for bell, condition in self._waiters.copy().items():
            if condition() and self._waiters.pop(bell, None):
                bell.release()

    def _output(self) -> str:
        return "".join(self._printed)

    def _add(self, event: Event) -> None:
        with self.lock:
            # A queue may wait any number of times, so news that is no news is not kept.
            if self.outcome is None and not (self.done and event.kind in ("waiting", "progress")):
                self.events.append(event)
                self._changed()

    def _end(self, outcome: Report | Error) -> None:
        last = _FINISHED
        for batch in self.batches.copy():
            batch.delivery.close(quiet=self._last_seen)
        if isinstance(outcome, Error):
            outcome = outcome if self.done else self.delivery.with_written(outcome)
            if output := self._output():
                outcome.details["output"] = output
            last = Event("failed", self._fraction, error=outcome)
        with self.lock:
            if self.outcome is not None:
                return
            self._link.unfollow(self.id)
            self.outcome, spent, self.batches = outcome, self.batches, deque()
            self.delivery.chunks = []
            if last is _FINISHED:
                self.done = self.sent
            self.events.append(last)
            self._changed()
        for future in self._futures:
            future.set_result(None)
        del spent  # Finalisers may run now, and must not do so under the lock.


def _has_rung(bell: threading.Lock) -> bool:
    select.select((), (), (), 0)  # It lets the link's thread run.
    return bell.acquire(blocking=False)


def warn_of_doubt(doubt: str) -> None:
    warnings.warn(doubt, DoubtfulResultWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` of the nearest frame outside this package, for whoever calls this."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("kernq."):
        level, frame = level + 1, frame.f_back
    return level
