"""All that one process of the program has: its objects, its memory and its daemon's client."""

from __future__ import annotations

import contextlib
import secrets
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernq._records import Report
from kernq.errors import Error
from kernq.exec.codes import Refused
from kernq.exec.device import Device
from kernq.exec.memory import Heap
from kernq.exec.messages import Messages
from kernq.exec.peer import Callback, Peer, Thread
from kernq.exec.pointers import explained
from kernq.exec.strays import Strays
from kernq.exec.timeline import Timeline
from kernq.session.config import Target
from kernq.session.session import Session
from kernq.v1 import device_pb2
from kernq.wire.addressing import ACCESSOR

_NOT_THE_USERS = (ACCESSOR, "'_ZTSZN4sycl")  # kernq's own kernels, and the SYCL runtime's


@dataclass(frozen=True)
class Setup:
    """What is the same for all of a program's processes."""

    target: Target
    device: device_pb2.Device
    checked: bool
    time_limit: float | None
    messages: Messages
    worker: str = field(default_factory=lambda: secrets.token_hex(8))
    """The name of the program's own worker."""
    has_device_usm: threading.Event = field(default_factory=threading.Event)


class Process:
    """Its client is its own, so all that it has on the device goes when it does."""

    def __init__(self, peer: Peer, setup: Setup) -> None:
        self.peer, self.setup, self.messages = peer, setup, setup.messages
        self.objects: dict[int, Any] = {}  # by handle
        self.row_copier: Any = None  # the kernel for rectangular copies, once one has needed it
        session = Session(setup.target, setup.device.id, True, lambda: None, setup.worker)
        self.session = session
        session.link.on_warning = setup.messages.note
        self.heap = Heap(session, peer, setup.device.max_allocation, setup.checked)
        self.strays = Strays(peer, self.heap)
        device = Device(session, setup.time_limit, _name_of(peer.pid), self.strays)
        self.timeline = Timeline(device, self._show_report, self.show_failure)
        self._callbacks: list[Callback] = []
        self._idle: Thread | None = None
        self._lock = threading.Lock()

    def call_back(self, callback: Callback | None = None, idle: Thread | None = None) -> None:
        """Take a callback to run, or the shim's thread that runs them, and match them up."""
        with self._lock:
            self._callbacks += [callback] if callback else []
            self._idle = idle or self._idle
            if self._idle and self._callbacks:
                self._idle.answer(1, callbacks=self._callbacks[:1024])
                self._idle, self._callbacks = None, self._callbacks[1024:]

    def show_failure(self, error: Error | Refused, actions: list[Any]) -> None:
        if isinstance(error, Error):
            self.peer.print(error.details.get("output", ""))
            self.messages.error(explained(error, actions, self.heap, self.peer, self.strays.latest))
        elif error.why:
            self.messages.say(error.why)

    def close(self) -> None:
        self.timeline.close()
        self.session.close()

    def _show_report(self, report: Report) -> None:
        if report.output:
            self.peer.print(report.output)
        for note in report.notes:
            if not any(name in note for name in _NOT_THE_USERS):
                self.messages.note(note)


def _name_of(pid: int) -> str:
    """Name a program, or for an interpreter the script."""
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
        scripts = [word for word in words[1:] if word.endswith(".py")]
        return Path(scripts[0] if scripts and "python" in words[0] else words[0]).name
    return ""
