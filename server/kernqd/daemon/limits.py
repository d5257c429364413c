"""Bounds on the size of requests. They are set above real use, and are not settings."""

from __future__ import annotations

from dataclasses import dataclass

from kernq.errors import Error, Reason


@dataclass(frozen=True, slots=True)
class Limit:
    most: int
    what: str
    advice: str
    reason: Reason = Reason.INVALID_ARGUMENT

    def check(self, amount: int) -> None:
        if amount > self.most:
            message = f"That makes {amount:,} {self.what}, and the limit is {self.most:,}."
            raise Error(self.reason, f"{message}\n{self.advice}", given=amount, limit=self.most)


SOURCE_BYTES = Limit(16 << 20, "bytes of source and headers", "Send tables of data as arrays.")
HEADERS = Limit(1024, "headers", "Send only those that are included.")
DEFINES = Limit(1024, "defines, options and instances", "Put the defines in a header.")
ARGUMENTS = Limit(1024, "arguments in a launch", "Pass a struct, or a list of arrays.")
STEPS = Limit(100_000, "steps in a job", "Send them as several jobs.")
ARRAYS = Limit(100_000, "arrays in a job, or table rows in a launch", "Join small arrays into one.")
BATCHES = Limit(64, "unfinished batches of a queue", "Wait for a done event.", Reason.QUEUE_FULL)
COPIES = Limit(64, "unanswered copies in a call", "Wait for an answer.", Reason.QUEUE_FULL)
ITEMS = Limit(100_000, "jobs and ids in one message", "Send them in several.")

_FULL = Reason.QUEUE_FULL
CLIENTS = Limit(128, "clients of one user", "Close some: threads can share one.", _FULL)
CALLS = Limit(512, "calls at once from one user", "Wait for some to end.", _FULL)
TRANSFERS = Limit(4096, "transfers in a client", "End each once it is complete.", _FULL)
PROGRAMS = Limit(4096, "programs in a client", "Let go of those that are done with.", _FULL)
BUFFERS = Limit(65_536, "buffers in a client", "Use ranges of larger buffers.", _FULL)
UNRELEASED_JOBS = Limit(4096, "ended jobs in a client", "Release each once it has ended.", _FULL)
RESULTS = Limit(10_000, "kept results of one user", "Delete some: kernq delete JOB.", _FULL)
KEPT_BUFFERS = Limit(4096, "kept buffers of one user", "Free some: kernq buffers.", _FULL)
HELD_BYTES = Limit(
    1 << 30,
    "bytes of one user's programs, requests and unread results in the daemon",
    "Wait for some jobs to end, or let go of programs that are done with.",
    _FULL,
)
