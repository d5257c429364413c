"""Waits that begin by polling, while that pays.

A core that sleeps wakes slowly and with cold caches, which more than doubles the time of a small
job. So a thread whose last wait was short polls through the start of its next.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

Result = TypeVar("Result")

POLL_SECONDS = 0.004

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1

# The daemon is on the way there and back, so its polling pays most. Client, daemon and worker may
# all poll at once, and must leave room for real work.
CORES_FOR_DAEMON, CORES_FOR_ALL = 2, 8


class Poller:
    def __init__(self, wanted: bool = True, cores: int = CORES_FOR_ALL) -> None:
        """It polls only on a host with so many `cores`."""
        self._wanted, self._pays = wanted and cores <= CORES, False

    def wait(self, look: Callable[[], Result], block: Callable[[], Result]) -> Result:
        """Return the first true result of `look`, or else that of `block`.

        `look` must let other threads have the interpreter, as any system call does.
        """
        if not self._wanted:
            return block()
        give_up = perf_counter() + POLL_SECONDS
        while self._pays and perf_counter() < give_up:
            if result := look():
                return result
            os.sched_yield()
        result = block()
        self._pays = bool(result) and perf_counter() < give_up
        return result
