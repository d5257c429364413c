"""Which daemon a Dask worker uses, and what the worker does when that daemon is lost."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections import Counter
from pathlib import Path

import distributed
from distributed.core import Status

from kernq._job import start_job
from kernq.errors import Error, Reason
from kernq.session.config import Target, can_host_daemon, find_target, local_address
from kernq.session.session import Session
from kernq.session.unpickling import Origin, Resolver
from kernq.v1.device_pb2 import ListDevicesRequest

_MAX_RERUNS = 8  # of one task, on one worker whose daemon is in order
_PAUSE_SECONDS = 0.05


class WorkerResolver(Resolver):
    """Takes programs to this Dask worker's daemon: one that it was given, or else its host's."""

    def __init__(self, target: Target | None = None, device: str = "") -> None:
        super().__init__()
        self._target, self._device = target, device
        self._reruns: Counter[object] = Counter()
        self._leaving = threading.Lock()

    def session(self, origin: Origin) -> Session:
        if target := self._target or _on_this_host():
            return self.open(target, self._device)
        return super().session(origin)

    def on_failure(self, error: Error, origin: Origin) -> None:
        """Have Dask run the task again, if the fault was not the task's own."""
        if not (worker := _current_worker()):
            return
        error.__context__ = None  # Dask pickles the whole chain, and gRPC's errors cannot be.
        if error.reason is Reason.QUEUE_FULL and "given" not in error.details:
            time.sleep(_PAUSE_SECONDS)
            raise distributed.Reschedule
        if error.reason not in (Reason.UNAVAILABLE, Reason.BUFFER_LOST):
            return
        if self.is_usable(origin):  # It has restarted, or another task's kernel has crashed.
            self._reruns[task := worker.get_current_task()] += 1
            if self._reruns[task] <= _MAX_RERUNS:
                raise distributed.Reschedule
        elif self._leave(worker, origin):
            raise distributed.Reschedule

    def is_usable(self, origin: Origin) -> bool:
        """Tell whether the daemon takes jobs, and has a healthy device for them."""
        try:
            session = self.session(origin)
            start_job(session, [], dry_run=True).result()
            devices = session.call("ListDevices", ListDevicesRequest()).devices
        except Error as error:
            return error.reason is Reason.QUEUE_FULL
        ours = {device.id for device in session.link.welcome.devices}
        return any(device.id in ours and not device.trouble for device in devices)

    def _leave(self, worker: distributed.Worker, origin: Origin) -> bool:
        """Hand this worker's data to the others and retire, if one of them has a daemon.

        So the last to lose its daemon stays, and tasks fail there where they would else hang.
        """
        with self._leaving:
            if worker.status is not Status.closing_gracefully:
                usable = distributed.get_client().run(_probe, origin, on_error="ignore")
                if not any(usable.values()):
                    return False
                retiring = asyncio.run_coroutine_threadsafe(
                    worker.close_gracefully(restart=False, reason="kernq-daemon-lost"),
                    worker.loop.asyncio_loop,  # type: ignore[attr-defined]
                )
                while worker.status is not Status.closing_gracefully and not retiring.done():
                    time.sleep(_PAUSE_SECONDS)
        return True


class UseDevice(distributed.WorkerPlugin):
    def __init__(self, target: Target, device: str) -> None:
        self._target, self._device = target, device

    def setup(self, worker: distributed.Worker) -> None:
        Resolver.current = WorkerResolver(self._target, self._device)


_for_this_host = WorkerResolver()


def dask_setup(worker: distributed.Worker) -> None:
    """With `--preload kernq.dask`, have every kernel that lands here use this host's daemon."""
    Resolver.current = _for_this_host


def resolver_for_parts() -> Resolver:
    """A launch's parts use the daemon of their worker's host, with or without the preload."""
    return _worker_resolver() if _current_worker() else Resolver.current


def _worker_resolver() -> WorkerResolver:
    return Resolver.current if isinstance(Resolver.current, WorkerResolver) else _for_this_host


async def _probe(origin: Origin) -> bool:
    return await asyncio.to_thread(_worker_resolver().is_usable, origin)


def _current_worker() -> distributed.Worker | None:
    try:
        return distributed.get_worker()
    except ValueError:
        return None


def _on_this_host() -> Target | None:
    """The saved login does not count: in a shared home it would lead all hosts to one daemon."""
    if address := os.environ.get("KERNQ_ADDRESS"):
        return find_target(address)
    if not can_host_daemon():
        return None
    target = Target(local_address())
    return find_target(target.address) if target.socket and Path(target.socket).exists() else None
