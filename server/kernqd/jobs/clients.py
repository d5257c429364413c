"""A connected client: what it owns, and what becomes of that when its connection drops."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Sequence
from typing import Protocol

from kernq._protocol import RESUME_SECONDS
from kernq.errors import Error, Reason
from kernqd.jobs.holdings import Holdings
from kernqd.jobs.job import Job
from kernqd.users import User
from kernqd.workers.device import SharedDevice

_MAX_UNRELEASED_JOBS = 4096


class Stream(Protocol):
    """The connection over which a client hears of its jobs."""

    def notify(self, job: Job) -> None: ...

    def forget(self, job: Job) -> None: ...

    def hang_up(self, why: Error | None) -> None: ...


class Client(Holdings):
    def __init__(self, registry: Clients, user: User, devices: Sequence[SharedDevice]) -> None:
        super().__init__(user, devices)
        self.id = secrets.token_hex(16)
        self.jobs: dict[str, Job] = {}
        self.closed = False
        self._registry = registry
        self._stream: Stream | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def attach(self, stream: Stream) -> None:
        if self._expiry:
            self._expiry.cancel()
        if self._stream:
            self._stream.hang_up(None)
        self._stream = stream
        for job in self.jobs.values():
            stream.notify(job)

    def detach(self, stream: Stream) -> None:
        if self._stream is stream:
            self._stream = None
            if not self.closed:
                self._expiry = asyncio.get_running_loop().call_later(RESUME_SECONDS, self.close)

    def add_job(self, id: str) -> Job | None:
        """Return a new job, or None if this one has been sent before."""
        if id in self.jobs:
            return None
        if len(self.jobs) - self.user.unfinished_jobs >= _MAX_UNRELEASED_JOBS:
            raise Error(Reason.QUEUE_FULL, "Too many ended jobs have not been released.")
        job = self.jobs[id] = Job(id, self, self._on_event)
        return job

    def release(self, id: str) -> None:
        if (job := self.jobs.get(id)) and job.ended:
            del self.jobs[id]
            job.release()
            if self._stream:
                self._stream.forget(job)

    def close(self, why: Error | None = None) -> None:
        """Give up all that it owns. Running jobs stop between slices, which spares the worker."""
        if self.closed:
            return
        self.closed = True
        self._registry.remove(self)
        if self._stream:
            self._stream.hang_up(why)
        for job in self.jobs.values():
            job.stop(why or Error(Reason.CANCELLED, "The job's client has gone."))
            job.release()
        self.jobs.clear()
        self.drop_all()

    def _on_event(self, job: Job) -> None:
        if self._stream and not self.closed:
            self._stream.notify(job)


class Clients:
    def __init__(self) -> None:
        self._clients: dict[str, Client] = {}

    def open(self, user: User, devices: Sequence[SharedDevice]) -> Client:
        client = Client(self, user, devices)
        self._clients[client.id] = client
        return client

    def find(self, user: User, id: str) -> Client:
        client = self._clients.get(id)
        if client is None or client.user is not user:
            raise Error(
                Reason.NOT_FOUND,
                "The daemon does not know this client: it has restarted, or the connection was "
                f"down for more than {RESUME_SECONDS:g} s.",
                missing="client",
            )
        return client

    def remove(self, client: Client) -> None:
        del self._clients[client.id]

    def close_all(self, why: Error) -> None:
        for client in list(self._clients.values()):
            client.close(why)
