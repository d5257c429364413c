"""Gathers a queue's commands into batches, and holds back a caller who runs too far ahead."""

from __future__ import annotations

import os
from collections.abc import Callable

from kernq._batch import Batch
from kernq._job import Interruptible, interrupted
from kernq._records import Report
from kernq._templates import Packer
from kernq._transport import BATCH_BYTES
from kernq.errors import Error, invalid
from kernq.session.delivery import Delivery
from kernq.session.follower import JobFollower, SentBatch
from kernq.session.link import check_not_forked
from kernq.session.pipeline import Resource
from kernq.session.session import Session
from kernq.v1.service_pb2 import ClientMessage

# A batch is sent when it is full. The first few are small, so that the device starts early.
_FIRST_COMMANDS, _MOST_COMMANDS = 64, 1024
# Beyond these, the caller is held back.
_BATCHES_IN_FLIGHT, _BYTES_IN_FLIGHT = 16, 32 << 20
BYTES_ASIDE = 256 << 20  # of large writes, which wait in the client

Put = Callable[[Batch], object]


class Commands:
    """A queue's unsent commands, and the job that runs those since its last `wait`."""

    def __init__(self, session: Session, time_limit: float | None, label: str = "") -> None:
        self.prepared: dict[object, tuple[int, Packer, list[tuple[int, bytes]], int]] = {}
        """For launches that the unsent batch has seen: how to add one more, and up to how many."""
        self.room = _FIRST_COMMANDS
        self.follower: JobFollower | None = None
        self._session, self._time_limit, self._label = session, time_limit, label
        self._lock = session.sender.lock
        self._batch: Batch | None = None
        self._resources: list[Resource] = []  # that it names
        self._adding = False
        self._spent = 0.0
        self._needed = 0  # how many of the job's batches have commands

    def add(self, put: Put, size: int = 0) -> None:
        """Have `put` add a command with `size` bytes of data, once there is room for it."""
        self._give(put, size, send=False)

    def flush(self) -> None:
        with self._lock:
            if self._adding:  # The batch would be sent now, and again with the new command.
                raise invalid("An argument reads a buffer of its own queue. Pass what it reads.")
            if self._batch:
                self._send(more=True)

    def send_if_due(self) -> bool:
        if self._has_room():
            self.flush()
        return self._batch is not None

    def drain(self, put: Put | None = None, size: int = 0) -> bool:
        """Wait for the commands so far, and perhaps one more. Tell whether they have all run."""
        follower, needed = self._give(put, size, send=True)
        self.room = _FIRST_COMMANDS
        if not follower:
            return True
        with Interruptible(follower):
            done = follower.wait_for_batch(needed - 1)
        follower.warn()
        return done

    def end_job(self) -> tuple[JobFollower | None, int]:
        with self._lock:
            if self._batch or self.follower:
                self._send(more=False)
            follower, self.follower, self.room = self.follower, None, _FIRST_COMMANDS
            return follower, self._needed

    def drop(self) -> None:
        """End the job of a queue that nobody can wait for any more."""
        follower, needed = self.end_job()

        def tell(_: object) -> None:
            if follower and follower.done < needed and not self._session.link.closed:
                follower.warn_of_failure()

        if follower:
            follower.ended().add_done_callback(tell)

    def wait(self) -> Report:
        follower, needed = self.end_job()
        if not follower:
            return Report(
                device="",
                slices=0,
                longest_slice_seconds=0.0,
                device_seconds=0.0,
                queue_seconds=0.0,
                local_size=(),
                notes=[],
            )
        with Interruptible(follower):
            follower.wait_for_batch(follower.sent)
        outcome = follower.outcome
        if isinstance(outcome, Error) and follower.so_far and follower.done >= needed:
            outcome = follower.report(follower.so_far)  # It was stopped with nothing left to do.
        if not isinstance(outcome, Report):
            self._spent = 0.0
            assert outcome is not None
            follower.raised = True
            raise outcome
        self._spent += outcome.device_seconds
        follower.warn()
        return outcome

    def abandon(self) -> None:
        with self._lock:
            self._forget_batch()
            follower, self.follower = self.follower, None
        if follower:
            follower.raised = True
            follower.abandon(interrupted())

    def _give(self, put: Put | None, size: int, send: bool) -> tuple[JobFollower | None, int]:
        """Return the job, and how many of its batches have commands."""
        while True:
            check_not_forked()
            with self._lock:
                batch = self._batch
                if batch and (len(batch.calls) >= self.room or batch.size + size > BATCH_BYTES):
                    if self._has_room():
                        self.flush()
                        self.room = min(2 * self.room, _MOST_COMMANDS)
                        continue
                elif batch or self._has_room(slack=2):
                    try:
                        if put:
                            self._put(put)
                        if send:
                            self.flush()
                        else:
                            self._session.sender.send_soon(self)
                    except KeyboardInterrupt:
                        self._break_off()
                        raise
                    return self.follower, self._needed
                follower = self.follower
                assert follower is not None
                oldest = follower.done
            with Interruptible(follower):
                follower.wait_for_batch(min(oldest, follower.sent - 1))

    def _break_off(self) -> None:
        """Fail the queue, since nobody can tell how far an interrupted call had come."""
        self._forget_batch()
        if not self.follower:
            nothing = SentBatch(None, Delivery(self._session.mover))
            self.follower = JobFollower(self._session.link, os.urandom(8).hex(), nothing)
        self._needed = self.follower.sent + 1
        self.follower.abandon(interrupted())

    def _put(self, put: Put) -> None:
        batch = self._batch or Batch(self._session, takes_arrays=False)
        self._adding = True
        try:
            put(batch)
        finally:
            self._adding = False
        self._batch = batch
        while batch.resources:
            resource = batch.resources.pop()
            if resource.unsent is not self:
                resource.flush()
                resource.unsent = self
                self._resources.append(resource)

    def _has_room(self, slack: int = 1) -> bool:
        """Others may flush this queue at any time, so only a new batch is ever refused outright."""
        batches = self.follower.batches.copy() if self.follower else ()
        size = sum(batch.size for batch in batches)
        aside = sum(batch.delivery.bytes_to_upload for batch in batches)
        return max(len(batches) / _BATCHES_IN_FLIGHT, size / _BYTES_IN_FLIGHT) < slack and (
            aside <= BYTES_ASIDE
        )

    def _forget_batch(self) -> None:
        self._batch, self.prepared = None, {}
        while self._resources:
            self._resources.pop().unsent = None

    def _send(self, more: bool) -> None:
        try:
            self._send_batch(more)
            self._forget_batch()
        except BaseException:
            self._break_off()
            raise

    def _send_batch(self, more: bool) -> None:
        link, message, batch = self._session.link, ClientMessage(), self._batch
        id = self.follower.id if self.follower else os.urandom(8).hex()
        request = message.submit.add(id=id, more=more, quiet=True)
        sent = batch.finish(request) if batch else SentBatch(request, Delivery(self._session.mover))
        if follower := self.follower:
            follower.extend(sent, message)
        else:
            assert batch is not None
            request.label, request.queue = self._label, True
            if self._time_limit is not None:
                request.time_limit, request.spent = self._time_limit, self._spent
            follower = self.follower = JobFollower(link, id, sent)
            try:
                link.follow(id, follower, message, batch.client_id, sent.delivery.chunks)
            except Error as error:
                follower.on_lost(error)
        if batch:
            self._needed = follower.sent
            for resource in self._resources:
                running = {f: n for f, n in resource.sent.items() if f.outcome is None}
                resource.sent = running | {follower: follower.sent - 1}
