"""A child's own side: its first steps, and its blocking link to the daemon."""

from __future__ import annotations

import ctypes
import os
import resource
import select
import signal
import socket
import sys
from collections import deque
from typing import Any, Generic

from kernqd.protocol.framing import Incoming, Message, Reader, frame

_PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None, use_errno=True)


def begin() -> list[int]:
    """Tie this process's life to the daemon's, and return the descriptors that it was given."""
    daemon, *descriptors = map(int, sys.argv[1:])
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != daemon:
        os._exit(0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


class Link(Generic[Incoming]):
    def __init__(self, descriptor: int, expected: Any) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader: Reader[Incoming] = Reader(expected, limit=2**32)
        self._inbox: deque[Incoming] = deque()
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def send(self, message: Message) -> None:
        self._socket.sendall(frame(message))

    def receive(self) -> Incoming:
        while not self._inbox:
            if not (data := self._socket.recv(1 << 16)):
                os._exit(0)  # Device runtimes may hang in their exit handlers.
            self._inbox.extend(self._reader.feed(data))
        return self._inbox.popleft()

    def wait(self, seconds: float) -> bool:
        """Tell whether a message has begun to come by then."""
        return bool(self._inbox or self._poll.poll(1000 * seconds))

    def receive_now(self) -> Incoming | None:
        """Return a message only if one has begun to come."""
        return self.receive() if self.wait(0) else None
