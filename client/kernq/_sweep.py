"""Runs any number of jobs, a few at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from kernq._arguments import Out
from kernq._job import Job, seconds, submit_job
from kernq._records import Report
from kernq._steps import Copy, Launch, Step
from kernq.errors import Error, Reason, invalid
from kernq.session.follower import warn_of_doubt
from kernq.session.session import Session
from kernq.v1.status_pb2 import GetUsageRequest

Item = Step | Iterable[Step]

_JOBS_A_DEVICE = 8
_MAX_UNREPORTED = 1024  # Later jobs go on while a long one holds up their reports.
_RETRY_SECONDS = 0.02


def sweep(
    session: Session, jobs: Iterable[Item], time_limit: float | None, progress: bool
) -> Generator[Report, None, None]:
    if not isinstance(jobs, Iterable):
        raise invalid("Give an iterable of jobs, each a step or a list of steps.")
    return _Sweep(session, seconds(time_limit)).reports(jobs, progress)


class _Sweep:
    """Each job is accepted before the next is sent, so jobs that share a buffer keep their order.

    An error is raised in its job's turn, after the reports of all those before it.
    """

    def __init__(self, session: Session, time_limit: float | None) -> None:
        self._session, self._time_limit = session, time_limit
        (usage,) = session.call("GetUsage", GetUsageRequest(days=1)).users
        self._most = min(
            usage.quotas.get("max_queued_jobs", math.inf) + 1,
            _JOBS_A_DEVICE * len(session.link.welcome.devices),
        )
        self._unreported: deque[Job] = deque()
        self._ends: SimpleQueue[object] = SimpleQueue()
        self._unfinished = self._finished = 0
        self._refusal: Exception | None = None
        self._outputs: WeakValueDictionary[int, NDArray[Any]] = WeakValueDictionary()
        self._outputs_of: dict[int, list[int]] = {}  # the ids of each unreported job's
        self._warned = False

    def reports(self, jobs: Iterable[Item], progress: bool) -> Generator[Report, None, None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._abandon)
            show = stack.enter_context(_counter(operator.length_hint(jobs))) if progress else None
            sending = self._send(jobs)
            for number in itertools.count():
                self._await_oldest(sending, show)
                if not self._unreported:
                    break
                try:
                    report = self._unreported[0].result()
                except Error as error:
                    raise _in_job(error, number) from None
                self._unreported.popleft()
                for key in self._outputs_of.pop(number):
                    self._outputs.pop(key, None)
                yield report
            if show:
                show(number)
            if self._refusal:
                raise self._refusal

    def _await_oldest(self, sending: Iterator[bool], show: Callable[[int], None] | None) -> None:
        """Keep the daemon supplied, until the next report is there or no job is left."""
        unreported = self._unreported
        while True:
            self._count_ends(wait=False)
            if show:
                show(self._finished)
            has_room = self._unfinished < self._most and len(unreported) < _MAX_UNREPORTED
            sent = has_room and next(sending, False)
            if not unreported or unreported[0].done():
                return
            if not sent:
                self._count_ends(wait=True)

    def _count_ends(self, wait: bool) -> None:
        for _ in range(max(self._ends.qsize(), wait)):
            self._ends.get()
            self._unfinished -= 1
            self._finished += 1

    def _send(self, jobs: Iterable[Item]) -> Iterator[bool]:
        """Send one job at each `next`."""
        try:
            for number, item in enumerate(jobs):
                try:
                    steps = list(item) if isinstance(item, Iterable) else [item]
                    self._warn_of_reuse(steps, number)
                    job = self._submit(steps)
                except Error as error:
                    raise _in_job(error, number) from None
                self._unreported.append(job)
                self._unfinished += 1
                job._follower.ended().add_done_callback(self._ends.put)
                yield True
        except Exception as error:
            self._refusal = error

    def _warn_of_reuse(self, steps: list[Step], number: int) -> None:
        """Jobs run ahead of their reports, so an output that two share holds either's results."""
        outputs = {id(array): array for array in _outputs(steps)}
        if not self._warned and any(key in self._outputs for key in outputs):
            self._warned = True
            warn_of_doubt(
                f"Job {number} of the sweep has the same output array as an earlier one, and may "
                "write it before that job's report is yielded. Give each job an array of its own."
            )
        self._outputs.update(outputs)
        self._outputs_of[number] = list(outputs)

    def _submit(self, steps: list[Step]) -> Job:
        """The user's other clients draw on the same quotas, so a refusal may come all the same."""
        while True:
            try:
                return submit_job(self._session, steps, self._time_limit, False)
            except Error as error:
                # A limit on what is held, which has a `given`, does not lift with time alone.
                lasting = "given" in error.details and not self._unfinished
                if error.reason is not Reason.QUEUE_FULL or lasting:
                    raise
            time.sleep(_RETRY_SECONDS)
            self._count_ends(wait=False)

    def _abandon(self) -> None:
        for job in reversed(self._unreported):
            job._follower.abandon(Error(Reason.CANCELLED, "The sweep has ended."))


def _outputs(steps: list[Step]) -> Iterator[NDArray[Any]]:
    """Find the arrays that are only written. A lost update to any other has its own warning."""
    for step in steps:
        if isinstance(step, Launch):
            named = [value.array for value in step.arguments if isinstance(value, Out)]
        else:
            named = [step.to] if isinstance(step, Copy) else []
        yield from (array for array in named if isinstance(array, np.ndarray))


def _counter(total: int) -> contextlib.AbstractContextManager[Callable[[int], None]]:
    from kernq._progress import job_counter

    return job_counter(total or None)


def _in_job(error: Error, number: int) -> Error:
    message = f"In job {number} of the sweep: {error.message}"
    return Error(error.reason, message, **error.details | {"item": number})
