"""Lets a loop of like jobs be submitted without a round trip for each."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic

_LASTS_SECONDS = 0.05
_UNUSED_SECONDS = 1.0  # after it has had to be settled, which is slower than going without
_MAX_SCRIPTS = 64


class Credit:
    """Counts the jobs that the daemon has promised not to refuse for a full queue.

    `submit` raises a refusal, so it must otherwise wait to hear of one. But nothing else is likely
    to refuse a script that was accepted a moment ago, with no other call since.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs, self._from, self._until = 0, 0.0, 0.0
        self._scripts: set[bytes] = set()
        self._unaccepted: dict[str, Callable[[], object]] = {}

    def grant(self, jobs: int, script: bytes) -> None:
        """A job of this script has been accepted, and so many may follow it."""
        with self._lock:
            if (now := monotonic()) > self._until or len(self._scripts) >= _MAX_SCRIPTS:
                self._scripts = set()
            self._jobs, self._until = jobs, now + _LASTS_SECONDS
            self._scripts.add(script)

    def take(self, id: str, script: bytes, await_acceptance: Callable[[], object]) -> bool:
        """Tell whether a job may go on credit. If so, call `repay` once it is accepted or over."""
        with self._lock:
            covered = len(self._unaccepted) < self._jobs and script in self._scripts
            if covered := covered and self._from <= monotonic() < self._until:
                self._unaccepted[id] = await_acceptance
            return covered

    def repay(self, id: str) -> None:
        self._unaccepted.pop(id, None)

    def settle(self) -> None:
        """Wait until the daemon has all the jobs so far, which a call of its own could overtake."""
        for await_acceptance in self._unaccepted.copy().values():
            await_acceptance()
            self._from = monotonic() + _UNUSED_SECONDS
        with self._lock:
            self._until = 0.0
