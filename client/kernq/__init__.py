"""Run your own compute kernels on a shared GPU.

Names are imported on first use, so that `kernq.errors` can be had without gRPC.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

from kernq.errors import Error, Reason, StillRunning

if TYPE_CHECKING:
    from kernq._arguments import In, InOut, Local, Out
    from kernq._buffer import Buffer
    from kernq._client import Client, connect
    from kernq._job import Job
    from kernq._local import local
    from kernq._program import Kernel, Program
    from kernq._queue import Queue
    from kernq._records import BufferInfo, Device, Event, JobInfo, Limits, Parameter, Report, Usage
    from kernq._steps import Copy, Fill, Launch

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "BufferInfo",
    "Client",
    "Copy",
    "Device",
    "Error",
    "Event",
    "Fill",
    "In",
    "InOut",
    "Job",
    "JobInfo",
    "Kernel",
    "Launch",
    "Limits",
    "Local",
    "Out",
    "Parameter",
    "Program",
    "Queue",
    "Reason",
    "Report",
    "StillRunning",
    "Usage",
    "connect",
    "local",
]

_HOMES = (
    "_arguments",
    "_records",
    "_steps",
    "_buffer",
    "_job",
    "_program",
    "_queue",
    "_client",
    "_local",
)


def __getattr__(name: str) -> object:
    if name in __all__:
        # gRPC's own chatter on standard error would only repeat, less clearly, what is raised.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        for home in _HOMES:
            if found := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
                globals()[name] = found
                return found
    if name == "dask":
        return importlib.import_module(f"{__name__}.dask")
    raise AttributeError(f"module 'kernq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
