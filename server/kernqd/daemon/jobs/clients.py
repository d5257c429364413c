"""A connected client: what it owns, and what becomes of that when its connection drops."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from typing import Protocol

from kernq.errors import Error, Reason, invalid
from kernq.wire.protocol import MAX_WINDOWS, RESUME_SECONDS
from kernqd.daemon import limits
from kernqd.daemon.jobs.buffers import Buffer
from kernqd.daemon.jobs.holdings import Holdings
from kernqd.daemon.jobs.job import Job
from kernqd.daemon.jobs.programs import Program
from kernqd.daemon.jobs.script_cache import ScriptCache
from kernqd.daemon.jobs.transfers import FOR_EVER, Transfers
from kernqd.daemon.users import Credential, User
from kernqd.daemon.workers.device import SharedDevice
from kernqd.daemon.workers.windows import Window
from kernqd.settings import Settings

MOST_NAMED_WORKERS = 4
"""For one user on a device. A context takes memory that no quota counts."""


class Stream(Protocol):
    """The connection over which a client hears of its jobs."""

    def notify(self, job: Job) -> None: ...

    def forget(self, job: Job) -> None: ...

    def hang_up(self, why: Error | None) -> None: ...


class Client(Holdings):
    def __init__(
        self,
        registry: Clients,
        user: User,
        credential: Credential,
        devices: Sequence[SharedDevice],
        worker: str,
    ) -> None:
        super().__init__(user, devices, worker)
        self.id, self.credential = secrets.token_hex(16), credential
        self.jobs: dict[str, Job] = {}
        """Those that it has submitted or watches, until it releases them."""
        self.windows: dict[int, Window] = {}
        self.scripts = ScriptCache()
        self.transfers = Transfers(registry.stall_seconds)
        self.closed = False
        self._why_closed: Error | None = None
        self._registry = registry
        self._stream: Stream | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def may_stop(self) -> bool:
        return self._registry.private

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

    def follow(self, job: Job) -> None:
        if self.closed:
            self._let_go(job, None)
        elif self.jobs.setdefault(job.id, job) is job:
            job.listeners.add(self._on_event)
            if job.events:
                self._on_event(job)
            limits.UNRELEASED_JOBS.check(len(self.jobs) - self.user.unfinished_jobs)

    def release(self, id: str) -> None:
        """Follow a job no longer. If it is this client's own and needs it, it is cancelled."""
        if job := self.jobs.pop(id, None):
            self._let_go(job, None)
            if self._stream:
                self._stream.forget(job)

    def open_window(self, descriptor: int) -> int:
        if len(self.windows) >= MAX_WINDOWS:
            raise invalid(f"A client may have {MAX_WINDOWS} windows.")
        window = Window(descriptor)
        self.windows[window.number] = window
        return window.number

    def window(self, number: int) -> Window:
        if number not in self.windows:
            raise invalid("There is no such window.")
        return self.windows[number]

    def close_window(self, number: int) -> None:
        if window := self.windows.pop(number, None):
            window.close()

    def check_open(self) -> None:
        """End a long call whose client has been closed for a cause, such as a revoked token."""
        if why := self._why_closed:
            raise Error(why.reason, why.message)

    def close(self, why: Error | None = None) -> None:
        """Give up all that it owns. Running jobs stop between slices, which spares the worker."""
        if self.closed:
            return
        self.closed, self._why_closed = True, why
        self._registry.remove(self)
        if self._stream:
            self._stream.hang_up(why)
        for job in self.jobs.values():
            self._let_go(job, why)
        self.jobs.clear()
        self.scripts = ScriptCache()
        self.drop_all()
        for number in list(self.windows):
            self.close_window(number)

    def _let_go(self, job: Job, why: Error | None) -> None:
        job.listeners.discard(self._on_event)
        if job.owner in (self, None):
            if not (job.detached or job.ended):
                job.stop(why or Error(Reason.CANCELLED, "The job's client has gone."), True)
            job.release()

    def _on_drop(self, held: Buffer | Program) -> None:
        self.scripts.forget(held)

    def _on_event(self, job: Job) -> None:
        if self._stream:
            self._stream.notify(job)


class Clients:
    def __init__(self, settings: Settings) -> None:
        self.private = False
        """The daemon serves one process, which may be stopped for as long as its user likes."""
        self._settings = settings
        self._clients: dict[str, Client] = {}

    def stall_seconds(self) -> float:
        return FOR_EVER if self.private else self._settings.stall_seconds

    def __iter__(self) -> Iterator[Client]:
        return iter(list(self._clients.values()))

    def open(
        self, user: User, credential: Credential, devices: Sequence[SharedDevice], worker: str
    ) -> Client:
        limits.CLIENTS.check(user.clients + 1)
        if worker and len(self._worker_names(user, devices) | {worker}) > MOST_NAMED_WORKERS:
            worker = ""
        client = Client(self, user, credential, devices, worker)
        self._clients[client.id] = client
        user.clients += 1
        return client

    def find(self, user: User | None, id: str) -> Client:
        """Without a `user`, the id alone is the proof: it is secret, and too long to guess."""
        client = self._clients.get(id)
        if client is None or user not in (None, client.user):
            raise Error(
                Reason.NOT_FOUND,
                "The daemon does not know this client: it has restarted, or the connection was "
                f"down for more than {RESUME_SECONDS:g} s.",
                missing="client",
            )
        return client

    def remove(self, client: Client) -> None:
        del self._clients[client.id]
        client.user.clients -= 1

    def _worker_names(self, user: User, devices: Sequence[SharedDevice]) -> set[str]:
        tenants = [client.tenant for client in self if {*client.devices} & {*devices}]
        tenants += [tenant for device in devices for tenant in device.tenants()]
        return {tenant.name for tenant in tenants if tenant.user is user and tenant.name}
