"""A job that has been submitted."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NoReturn, SupportsFloat

from kernq._batch import Batch
from kernq._records import Event, Report
from kernq._steps import Encoded, Launch, Step
from kernq.errors import Error, Reason, StillRunning, at_step, invalid
from kernq.session.follower import JobFollower
from kernq.session.link import check_not_forked
from kernq.session.session import Session
from kernq.v1.service_pb2 import ClientMessage
from kernq.wire.units import counted


def start_job(
    session: Session,
    steps: Iterable[Step | Encoded],
    time_limit: float | None = None,
    *,
    quiet: bool = True,
    detach: bool = False,
    dry_run: bool = False,
    wants_credit: bool = False,
) -> Job:
    batch = Batch(session)
    if not isinstance(steps, Iterable):
        raise invalid("Give a list of steps.")
    message = ClientMessage()
    request = message.submit.add(id=os.urandom(8).hex(), quiet=quiet, detach=detach)
    if dry_run:
        request.dry_run = True
    if limit := seconds(time_limit):
        request.time_limit = limit
    # No list is made of them: so many new objects would set off the collector of cycles.
    step, coming = None, iter(steps)
    for step in coming:
        try:
            batch.add(step)
        except Error as error:
            number = len(batch.calls)
            raise at_step(error, number, number + 1 + sum(1 for _ in coming)) from None
    for resource in () if dry_run else batch.resources:
        resource.flush()
    sent = batch.finish(request)
    follower = JobFollower(session.link, id := request.id, sent)
    try:
        if wants_credit and not (batch.resources or sent.delivery.bytes_to_upload):
            request.on_credit = follower.ask_credit(request.script)
        chunks = sent.delivery.chunks
        session.link.follow(id, follower, message, batch.client_id, chunks, follower.on_credit)
    except Error:
        session.link.credit.repay(id)
        sent.delivery.close(quiet=True)
        raise
    except BaseException:
        follower.abandon(interrupted())
        raise
    count = len(batch.calls)
    label = step.kernel.name if count == 1 and isinstance(step, Launch) else counted(count, "step")
    return Job(follower, label, session)


def submit_job(
    session: Session, steps: Iterable[Step], time_limit: float | None, detach: bool
) -> Job:
    job = start_job(
        session, steps, time_limit, quiet=False, detach=bool(detach), wants_credit=not detach
    )
    if not job._follower.on_credit:
        job._await_submission()
    if detach:
        job._follower.warn()
    return job


def seconds(time_limit: float | None) -> float | None:
    if time_limit is None:
        return None
    try:
        if not isinstance(time_limit, str | bytes) and (limit := float(time_limit)) > 0:
            return limit
    except (TypeError, ValueError, OverflowError):
        pass
    raise invalid(f"time_limit is {time_limit!r}. Give a number of seconds above zero.")


class Job:
    """Its results are written to the caller's arrays as soon as it has finished.

    `await job` is `job.result()` for asyncio. Ctrl-C during a wait cancels the job, unless it is
    detached.
    """

    def __init__(self, follower: JobFollower, label: str, keep_alive: object) -> None:
        self._follower, self._label, self._keep_alive = follower, label, keep_alive

    @property
    def id(self) -> str:
        if self._follower.on_credit:
            self._follower.settle_credit()  # Whoever is given the id must be able to find the job.
        return self._follower.id

    @functools.cached_property
    def future(self) -> Future[Report]:
        """Its report, for `concurrent.futures`. It counts as running: cancel the job itself."""
        future: Future[Report] = Future()
        future.set_running_or_notify_cancel()

        def settle() -> None:
            try:
                future.set_result(self.result())
            except Exception as error:
                future.set_exception(error)

        if self.done():
            settle()
        else:  # A callback may wait for another job, so it must not run on the link's thread.
            aside = threading.Thread(target=settle, name="kernq-future", daemon=True)
            self._follower.ended().add_done_callback(lambda _: aside.start())
        return future

    def done(self) -> bool:
        return self._follower.outcome is not None

    def events(self) -> Iterator[Event]:
        """Yield all the events since submission, as they come. The last is finished or failed."""
        follower, seen = self._follower, 0
        follower.watched = True
        while True:
            with self._interruptible():
                follower.wait_until(lambda: len(follower.events) > seen)  # noqa: B023
            news = follower.events[seen:]
            seen += len(news)
            yield from news
            if news[-1].kind in ("finished", "failed"):
                return

    def result(self, timeout: float | None = None, *, progress: bool = False) -> Report:
        """Wait for the end. After `timeout` seconds raise `StillRunning`, and let the job go on."""
        follower = self._follower
        if timeout is not None:
            if not isinstance(timeout, SupportsFloat) or math.isnan(timeout):
                raise invalid(f"timeout is {timeout!r}. Give a number of seconds, or None.")
            timeout = min(float(timeout), threading.TIMEOUT_MAX)
        with self._interruptible():
            if progress:
                from kernq._progress import follow_with_bar

                follow_with_bar(follower, self._label, timeout)
            else:
                follower.wait_until(self.done, timeout)
        if isinstance(outcome := follower.outcome, Error):
            raise outcome
        if outcome is None:
            raise StillRunning(
                Reason.STILL_RUNNING,
                f"The job has not ended after {timeout:g} s. Wait again, or cancel it.",
            )
        follower.warn()
        return outcome

    def cancel(self) -> None:
        """Ask for it to stop after the slices in flight. `result` then raises `CANCELLED`."""
        check_not_forked()
        self._follower.cancel()

    def __await__(self) -> Generator[Any, None, Report]:
        import asyncio

        with self._interruptible():
            yield from asyncio.wrap_future(self._follower.ended()).__await__()
        return self.result()

    def __reduce__(self) -> NoReturn:
        raise invalid(
            "A Job cannot be pickled: it belongs to one client.\n"
            "Send job.result(), or job.id for Client.job in the other process."
        )

    def __repr__(self) -> str:
        last = self._follower.events[-1:] or [Event("queued")]
        kind, fraction, error = last[0].kind, last[0].fraction, last[0].error
        running = kind in ("started", "progress", "warning", "output")
        state = f"{fraction:.0%} done" if running else kind
        return f"<Job {self._follower.id} {self._label}: {error.reason if error else state}>"

    def _await_submission(self) -> None:
        """Return once the job is queued and no longer reads the caller's arrays."""
        follower, needs_upload = self._follower, self._follower.delivery.bytes_to_upload > 0

        def settled() -> bool:
            if follower.outcome is not None or not follower.accepted:
                return follower.outcome is not None
            waiting = follower.events[-1].kind == "waiting" and not follower.uploading
            return not needs_upload or follower.uploaded or waiting

        try:
            follower.wait_until(settled)
            if needs_upload and not follower.uploaded and not self.done():
                follower.delivery.snapshot()
                # The upload may have begun meanwhile.
                follower.wait_until(
                    lambda: follower.uploaded or not follower.uploading or self.done()
                )
        except BaseException:
            follower.abandon(interrupted())
            raise
        if not follower.accepted and isinstance(follower.outcome, Error):
            raise follower.outcome

    def _await_first_event(self) -> None:
        follower = self._follower
        follower.wait_until(lambda: follower.events)
        if isinstance(error := follower.outcome, Error) and error.details.get("missing") == "job":
            raise error

    def _interruptible(self) -> Interruptible:
        return Interruptible(None if self._follower.detached else self._follower)


class Interruptible:
    """Cancels a job if the wait for it is broken off, as by Ctrl-C."""

    def __init__(self, follower: JobFollower | None) -> None:
        self._follower = follower

    __enter__ = staticmethod(check_not_forked)

    def __exit__(self, kind: object, raised: object, traceback: object) -> None:
        if kind and self._follower:
            self._follower.abandon(interrupted())


def interrupted() -> Error:
    return Error(Reason.CANCELLED, "The wait for the job was interrupted, so it was cancelled.")
