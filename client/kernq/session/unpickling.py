"""Finds the connection for a program that has been unpickled."""

from __future__ import annotations

import threading
from typing import ClassVar, NamedTuple

from kernq.errors import Error, invalid
from kernq.session.config import Target, find_target
from kernq.session.session import Session, sessions


class Origin(NamedTuple):
    """Where a program was compiled. It travels in pickles, so it holds no secret."""

    address: str
    device: str
    session_key: bytes


class Resolver:
    """Takes a program back to its own daemon, with the credentials that this process has."""

    current: ClassVar[Resolver]
    """A Dask worker puts another in its place."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: dict[tuple[Target, str], Session] = {}

    def session(self, origin: Origin) -> Session:
        """Use the client that compiled it, or else the latest like it, or else connect."""
        found = [sessions.get(origin.session_key), *(ref() for ref in sessions.valuerefs()[::-1])]
        for session in found:
            suits = session and (session.address, session.device) == origin[:2]
            if session and suits and not session.link.closed:
                return session
        try:
            target = find_target(origin.address)
        except Error as error:
            if "logins" not in error.details:
                raise
            raise invalid(
                f"An unpickled kernel needs {origin.address}, for which you have several logins: "
                f"{', '.join(error.details['logins'])}.\nKeep a client from kernq.connect(name) "
                "open in this process, or set KERNQ_TOKEN.",
                **error.details,
            ) from None
        return self.open(target, origin.device)

    def on_failure(self, error: Error, origin: Origin) -> None:
        """Hear that a kernel's `run` has failed. Unless this raises, the error goes on."""

    def open(self, target: Target, device: str) -> Session:
        """Return a connection that lasts as long as the process."""
        with self._lock:
            if (target, device) not in self._opened:
                self._opened[target, device] = Session(target, device, True, lambda: None)
            return self._opened[target, device]


Resolver.current = Resolver()
