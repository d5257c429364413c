"""A Dask cluster on this machine, whose workers each drive one device of some daemon."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable
from typing import Any

import dask
import distributed

from kernq._client import Client
from kernq.dask._workers import UseDevice
from kernq.errors import invalid
from kernq.session.config import find_target

_THREADS = 3  # One part is loaded and one is stored while a third is on the device.
_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
_QUIET: dict[str, Any] = {"silence_logs": logging.WARNING}
# These feed a dashboard that is off, and would wake each process 150 times a second.
_UNWATCHED: dict[str, Any] = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}


def cluster(addresses: Iterable[str], *, token: str | None = None) -> distributed.Client:
    """Start a Dask worker here for each device of these daemons, and return their Dask client.

    Each address, or login's name, is completed as by `kernq.connect`. Closing the client stops the
    workers. They get their tokens as they are started, and not by way of the scheduler.
    """
    if isinstance(addresses, str) or not isinstance(addresses, Iterable):
        addresses = [addresses]
    plugins = {}
    for address in addresses:
        target = find_target(address, token)
        with Client(target, None, shared_memory=False) as gpu:
            for device in gpu.devices():
                plugins[f"{target.address}/{device.id}"] = UseDevice(target, device.id)
    if not plugins:
        raise invalid("A cluster needs the address of at least one daemon.")
    options = _LOOPBACK | _QUIET | {"nthreads": _THREADS, "memory_limit": 1 / len(plugins)}
    workers = {
        name: {"cls": distributed.Nanny, "options": options | {"plugins": (plugin,)}}
        for name, plugin in plugins.items()
    }
    options = _LOOPBACK | {"port": 0, "plugins": [_ForgetMessages()]}
    scheduler = {"cls": distributed.Scheduler, "options": options}
    with dask.config.set(_UNWATCHED):
        return _OwningClient(distributed.SpecCluster(workers, scheduler, **_QUIET))


class _ForgetMessages(distributed.SchedulerPlugin):
    """Turns off a debugging log, which would keep thousands of ended tasks in this process."""

    def add_worker(self, scheduler: distributed.Scheduler, worker: str) -> None:
        scheduler.stream_comms[worker].recent_message_log = deque(maxlen=0)


class _OwningClient(distributed.Client):
    """A Dask client whose cluster ends with it."""

    def __init__(self, own: distributed.SpecCluster) -> None:
        self._own = own
        distributed.Client.__init__(self, own)

    def close(self, *args: Any, **options: Any) -> None:
        try:
            distributed.Client.close(self, *args, **options)
        finally:
            self._own.close()
